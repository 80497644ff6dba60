"""An env that compiles as it steps."""

import time

import numba.extending
from envs import Counter


class Compiles(Counter):
    """Its first step has numba compile for at least `seconds`. With `hangs`, the compiled code never returns."""

    def __init__(self, seconds, hangs=False):
        super().__init__()
        self.seconds, self.hangs = seconds, hangs

    def step(self, actions):
        if not self.t:
            compile_slowly(self.seconds)(int(self.hangs))
        return super().step(actions)


def compile_slowly(seconds):
    def halve(number):
        raise NotImplementedError

    @numba.extending.overload(halve)
    def _(number):
        time.sleep(seconds)
        return lambda number: (number + 1) // 2

    @numba.njit
    def run_down(number):
        while number:
            number = halve(number)
            if number > 1:
                print(number)  # Keeps the loop from being optimised away.
        return number

    return run_down
