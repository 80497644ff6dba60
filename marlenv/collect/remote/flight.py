"""The parent's side of a batch that the workers play."""

import pickle
import weakref

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType

from marlenv._errors import ArgumentError, TooLargeError, WorkerError
from marlenv.collect.driver import Driver
from marlenv.collect.play.actor import Actor
from marlenv.collect.remote.check import Examiner
from marlenv.collect.remote.guest import Orders, Player, Rows
from marlenv.collect.remote.plan import SMALLEST, Plan, own_forms
from marlenv.collect.remote.segments import Segments, are_mappings_scarce
from marlenv.collect.remote.tensors import Form, TensorPickler
from marlenv.data.leaves import Array, Arrays, Key
from marlenv.data.memory import Lender, fresh
from marlenv.data.transfer import CPU
from marlenv.envs.pettingzoo.infos import OtherInfo
from marlenv.pool.base import Pool
from marlenv.pool.loan import Loan
from marlenv.pool.vector import VectorPool

# An env's segments last as long as its other memory for batches: until it is closed.
_SEGMENTS: weakref.WeakKeyDictionary[Lender, Segments] = weakref.WeakKeyDictionary()


class Launcher:
    """Starts one collector's batches in the workers.

    Attributes:
        forms: The keys that its batches have had so far.
    """

    def __init__(
        self, driver: Driver[VectorPool], actor: Actor, steps: int, exploration: InteractionType, lag: int
    ) -> None:
        self.driver, self.actor, self.steps, self.exploration = driver, actor, steps, exploration
        self.forms = own_forms(driver.layout, steps)
        self.examiner = Examiner(driver.device, exploration, bool(lag), driver.pool.dispatcher.backend.board)
        driver.pool.lends = True


class Flight:
    """One batch, from its start until it is handed out.

    Attributes:
        outcome: The batch or its error, once the pool has settled it.
        moves: The pool's count at which the batch after it can go on.
    """

    def __init__(self, outcome: TensorDict | Exception | None = None, moves: int | None = None) -> None:
        self.outcome, self.moves = outcome, moves
        self._other_infos: list[OtherInfo] = []

    def start(self, launcher: Launcher, goes_on: bool) -> None:
        """Copy the policy as it is now, and set the workers going. Unless it `goes_on`, they reset all envs first."""
        self._launcher, driver, actor = launcher, launcher.driver, launcher.actor
        pool, self._shared = driver.pool, Arrays()
        actor.refresh()
        if not goes_on:
            pool.drop(driver.everyone.ids)
            actor.begin(None)
        policies, build = actor.for_workers()
        parcels = launcher.examiner.pack(policies)
        self._plan, memory = Plan(dict(launcher.forms), driver.num_envs), None
        if (board := pool.dispatcher.backend.board) is not None and self._plan.size >= SMALLEST:
            segments = _SEGMENTS.setdefault(driver.lender, Segments())
            lent, address = segments.lend(self._plan.sizes, board)
            self._shared, memory = self._plan.rows(lent), (self._plan, address, segments.names)
        seed = int(torch.randint(2**62, (), device=CPU))
        exam, self._judge = launcher.examiner.set_exam(policies, seed)
        common = Orders(
            launcher.steps,
            launcher.exploration,
            build,
            driver.state_keys,
            seed,
            torch.get_default_dtype(),
            exam,
            memory,
        )
        self._shares = [slice(worker.envs.start, worker.envs.stop) for worker in pool.dispatcher.workers]
        orders = [{"common": common, "actor_rows": TensorPickler.dumps(actor.memory[envs])} for envs in self._shares]
        Loan(pool, Player, parcels, orders, self._end).start(pool)
        if launcher.examiner.must_wait and pool.loan is not None:
            pool.loan.settle()

    def fail(self, error: Exception, moves: int | None) -> None:
        """Note that `start` raised. If no env has moved since the count `moves`, the next batch goes on from there."""
        self.moves, self.outcome = moves, error

    def hand_out(self, pool: Pool) -> TensorDict | Exception | None:
        """The outcome, whose other infos become the pool's latest."""
        pool.other_infos = self._other_infos
        return self.outcome

    def _end(self, results: list[Rows] | WorkerError) -> None:
        """Take the workers' results. The pool may call this again after an interrupt."""
        driver, actor = self._launcher.driver, self._launcher.actor
        if self.outcome is not None:
            return
        if isinstance(results, WorkerError):
            self.outcome = results
            return
        for envs, rows in zip(self._shares, results, strict=True):
            actor.memory[envs] = pickle.loads(rows.actor)
            driver.state_keys |= rows.state_keys
        actor.pause()
        try:
            self._judge([rows.report for rows in results])
            batch = self._join(results)
        except (ArgumentError, TooLargeError) as error:
            self.outcome = error
        else:
            self._other_infos = [info for rows in results for info in rows.other_infos]
            self.moves, self.outcome = driver.pool.moves, batch
        self._shared = {}
        del self._judge  # It holds the policies.

    def _join(self, results: list[Rows]) -> TensorDict:
        driver, tensors = self._launcher.driver, {}
        for key in dict.fromkeys(key for rows in results for key in rows.keys):
            parts = [rows.keys.get(key) for rows in results]
            form, *others = {part[0] for part in parts if part}
            if others:
                raise ArgumentError(f"The policy wrote {key} as {form} in one worker, and as {others[0]} in another.")
            is_shared = self._shared and self._plan.forms.get(key) == form
            stays = is_shared and key in self._plan.apart and not are_mappings_scarce()
            raw = self._shared[key] if stays else self._room(key, form)
            if is_shared and not stays:
                raw[...] = self._shared[key]
            for envs, part in zip(self._shares, parts, strict=True):
                if part is None or part[1] is not None:  # A league's learner may not have acted in some worker.
                    raw[envs] = 0 if part is None else part[1]
            tensors[key], self._launcher.forms[key] = form.tensor(raw), form
        return driver.nest_steps(tensors, self._launcher.steps)

    def _room(self, key: Key, form: Form) -> Array:
        driver = self._launcher.driver
        shape, is_large = (driver.num_envs, form.nbytes), self._plan.size in driver.lender.SIZES
        return driver.lender.empty(key, shape, np.dtype(np.uint8)) if is_large else fresh(shape, np.dtype(np.uint8))
