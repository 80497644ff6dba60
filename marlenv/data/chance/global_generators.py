"""The random generators that a whole process shares."""

import random
import sys

import numpy as np


class GlobalGenerators:
    """The present states of Python's and NumPy's global generators, and of torch's if it is loaded."""

    def __init__(self) -> None:
        self._torch = sys.modules.get("torch")
        self._states = random.getstate(), np.random.get_state(), self._torch and self._torch.get_rng_state()

    def put_back(self) -> None:
        """Return the generators to those states."""
        random.setstate(self._states[0])
        np.random.set_state(self._states[1])
        if self._torch:
            self._torch.set_rng_state(self._states[2])


def seed_global_generators(entropy: list[int] | None) -> None:
    """Seed Python's and NumPy's global generators, from the system if `entropy` is None."""
    python, numpy = np.random.SeedSequence(entropy).generate_state(8).reshape(2, 4)
    random.seed(python.tobytes())
    np.random.seed(numpy)
