"""The loop behind `rollout` and `Collector`: act, record, step."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from tensordict import TensorDict

from marlenv._errors import ArgumentError
from marlenv._limits import require_room
from marlenv.collect.driver import Driver
from marlenv.collect.play.actor import Actor
from marlenv.collect.play.modes import exploring
from marlenv.collect.play.policy import has_values
from marlenv.collect.tape import Tape
from marlenv.data.layout import EPISODE_SEED, EPISODE_STEP
from marlenv.data.leaves import Array, Arrays
from marlenv.data.selection import Selection
from marlenv.data.tensors import Tensors
from marlenv.envs.pettingzoo.infos import OtherInfo, shifted

MakeTape = Callable[..., Tape]
"""Makes the tape of a run, from the arguments of `Tape`."""


class Runner:
    """Plays a policy in an env. Each run goes on where the last one stopped."""

    def __init__(self, driver: Driver, actor: Actor, make_tape: MakeTape = Tape) -> None:
        self._driver, self.actor, self.make_tape = driver, actor, make_tape
        self._opening: list[OtherInfo] = []  # The other infos of the resets that the next run starts from.

    def start(self) -> None:
        """Reset all envs."""
        self._driver.pool.reset(self._driver.everyone.ids, automatic=True)
        self._opening = self._driver.pool.other_infos
        self.actor.begin(None)

    def start_from(self, given: Tensors) -> None:
        """Take up the envs where they are. `given` is their latest input."""
        self._require_latest(given)
        arrays = self._driver.arrays
        try:
            self.actor.begin({key: value for key, value in given.items() if key not in arrays and key[0] != "next"})
        finally:
            # A collector may share this actor, whose state changes before the envs move, so it must not go on from
            # here. The count cannot change sooner, since `begin` reads it.
            self._driver.pool.moves += 1

    def restart_finished(self, carried: Iterable[OtherInfo] = ()) -> None:
        """Reset the envs that cannot step. `carried` is what the last `run_apart` left for this run."""
        self._opening = list(carried)
        if len(ids := self._driver.pool.unready(self._driver.everyone.ids)):
            self._driver.pool.reset(ids, automatic=True)
            self._opening += self._driver.pool.other_infos
            self.actor.restart(ids)

    def run(self, steps: int, *, until_done: bool, into: Arrays | None = None) -> TensorDict:
        """Step all envs together. They are reset as they finish, except by the last step. See `Tape` for `into`."""
        driver, everyone = self._driver, self._driver.everyone
        driver.pool.require_ready(everyone.ids)
        tape = self.make_tape(driver, steps, grows=until_done, into=into)
        take_step, actor, all_ready = driver.pool.step, self.actor, driver.pool.all_ready
        pool, infos, self._opening = driver.pool, self._opening, []
        try:
            with exploring():
                for step in range(steps):
                    tape.play(actor, everyone, step)
                    restarted = take_step(everyone.ids, not until_done and step < steps - 1)
                    if pool.other_infos:
                        infos += shifted(pool.other_infos, steps=step)
                    if len(restarted):
                        self._restart(tape, everyone, step, restarted)
                    elif until_done and not all_ready():
                        break
        finally:
            pool.other_infos = infos
        self.actor.pause()
        return tape.finish(step + 1)

    def run_apart(self, steps: int) -> tuple[TensorDict, list[OtherInfo]]:
        """Step each env as soon as it is ready, until all have taken `steps`.

        Returns the steps, and the other infos of the resets after the last step, which belong to the next run.
        """
        pool, ready = self._driver.pool, self._driver.everyone.ids
        pool.require_ready(ready)
        tape, taken = self.make_tape(self._driver, steps, in_step=False), np.zeros(len(ready), np.intp)
        infos, self._opening = self._opening, []
        try:
            while len(ready) or len(pool.in_flight):
                if len(ready):
                    tape.play(self.actor, Selection.of(ready), taken[ready])
                    pool.send(ready)
                ready, restarted = pool.recv(1, None)
                infos += [info._replace(step=info.step + int(taken[info.env_id])) for info in pool.other_infos]
                if len(restarted):
                    self._restart(tape, Selection.of(ready), taken[ready], restarted)
                taken[ready] += 1
                ready = ready[taken[ready] < steps]
        finally:
            pool.abandon()
            pool.other_infos = [info for info in infos if info.step < steps]
        self.actor.pause()
        return tape.finish(steps), shifted((info for info in infos if info.step == steps), steps=-steps)

    def require_room(self, steps: int, runs: int = 1, step_size: int | None = None) -> None:
        """Refuse a run that cannot fit in memory, if so many `runs` are held at once.

        `step_size` is the bytes that the tape takes for a step of one env, if it does not record whole frames.
        """
        layout, total = self._driver.layout, steps * self._driver.num_envs
        advice = "Ask for fewer steps, or gather them in batches with a Collector."
        what = f"{total:,} steps" if runs == 1 else f"With a lag, {runs} batches of {total:,} steps"
        require_room(runs * total * (step_size or layout.row_size + layout.frame_size), what, advice)

    def _require_latest(self, given: Tensors) -> None:
        """Refuse an input that is not the env's latest. It may have been cast, and may lack keys."""
        driver, place = self._driver, (EPISODE_STEP, EPISODE_SEED)
        for key in dict.fromkeys([*place, *driver.layout.inputs]):
            if key in given and not has_values(given[key], driver.arrays[key][driver.everyone.index]):
                if_edited = " If you changed that key, as by normalising, leave it out or use a key of your own."
                raise ArgumentError(
                    f"The tensordict= given to rollout is not the env's latest input: they differ in {key}. To go "
                    f"back to an earlier point, use snapshot and restore.{'' if key in place else if_edited}"
                )

    def _restart(self, tape: Tape, selection: Selection, step: Any, restarted: Array) -> None:
        tape.record_finals(selection, step, restarted)
        self.actor.restart(restarted)
