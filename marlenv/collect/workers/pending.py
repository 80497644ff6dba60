"""The parent's side of a batch that the workers play."""

import pickle
import weakref

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType

from marlenv._errors import ArgumentError, TooLargeError, WorkerError
from marlenv.collect.driver import Driver
from marlenv.collect.play.runner import Runner
from marlenv.collect.workers.check import CopyChecker
from marlenv.collect.workers.shared_memory import SMALLEST, Plan, Segments, are_mappings_scarce
from marlenv.collect.workers.tensors import Form, TensorPickler
from marlenv.collect.workers.worker import BatchPart, Orders, WorkerCollector
from marlenv.data.leaves import Array, Arrays, Key
from marlenv.data.memory import Lender, fresh
from marlenv.data.transfer import CPU
from marlenv.envs.pettingzoo.infos import OtherInfo
from marlenv.pool.batches import BatchRequest
from marlenv.pool.pool import Pool

# An env's segments last as long as its other memory for batches: until it is closed.
_SEGMENTS: weakref.WeakKeyDictionary[Lender, Segments] = weakref.WeakKeyDictionary()


class PendingBatch:
    """One batch that the workers play, from its start until it is handed out.

    Attributes:
        outcome: The batch or its error, once the pool has settled it.
        moves: The pool's count at which the batch after it can go on.
    """

    def __init__(self, outcome: TensorDict | Exception | None = None, moves: int | None = None) -> None:
        self.outcome, self.moves = outcome, moves
        self._other_infos: list[OtherInfo] = []

    def start(
        self,
        driver: Driver,
        runner: Runner,
        checker: CopyChecker,
        forms: dict[Key, Form],
        *,
        steps: int,
        exploration: InteractionType,
        goes_on: bool,
    ) -> None:
        """Copy the policy as it is now, and set the workers going. Unless it `goes_on`, they reset all envs first.

        `forms` has the keys of the collector's earlier batches, and gets those of this one.
        """
        actor = runner.actor
        self._driver, self._actor, self._forms, self._steps = driver, actor, forms, steps
        pool, self._shared = driver.pool, Arrays()
        actor.refresh()
        if not goes_on:
            pool.drop(driver.everyone.ids)
            actor.begin(None)
        policies, build = actor.for_workers()
        parcels = checker.pack(policies)
        self._plan, memory = Plan(dict(forms), driver.num_envs), None
        if (board := pool.dispatcher.backend.board) is not None and self._plan.size >= SMALLEST:
            segments = _SEGMENTS.setdefault(driver.lender, Segments())
            lent, address = segments.lend(self._plan.sizes, board)
            self._shared, memory = self._plan.rows(lent), (self._plan, address, segments.names)
        seed = int(torch.randint(2**62, (), device=CPU))
        check, self._judge = checker.start_check(policies, seed)
        dtype = torch.get_default_dtype()
        common = Orders(steps, exploration, build, runner.make_tape, driver.state_keys, seed, dtype, check, memory)
        self._shares = [slice(worker.envs.start, worker.envs.stop) for worker in pool.dispatcher.workers]
        orders = [{"common": common, "actor_rows": TensorPickler.dumps(actor.memory[envs])} for envs in self._shares]
        BatchRequest(pool, WorkerCollector, parcels, orders, self._end).send()
        if checker.must_wait and pool.pending is not None:
            pool.pending.settle()

    def fail(self, error: Exception, moves: int | None) -> None:
        """Note that `start` raised. If no env has moved since the count `moves`, the next batch goes on from there."""
        self.moves, self.outcome = moves, error

    def hand_out(self, pool: Pool) -> TensorDict | Exception | None:
        """The outcome, whose other infos become the pool's latest."""
        pool.other_infos = self._other_infos
        return self.outcome

    def _end(self, results: list[BatchPart] | WorkerError) -> None:
        """Take the workers' results. The pool may call this again after an interrupt."""
        driver, actor = self._driver, self._actor
        if self.outcome is not None:
            return
        if isinstance(results, WorkerError):
            self.outcome = results
            return
        for envs, result in zip(self._shares, results, strict=True):
            actor.memory[envs] = pickle.loads(result.actor)
            driver.state_keys |= result.state_keys
        actor.pause()
        try:
            self._judge([result.report for result in results])
            batch = self._join(results)
        except (ArgumentError, TooLargeError) as error:
            self.outcome = error
        else:
            self._other_infos = [info for result in results for info in result.other_infos]
            self.moves, self.outcome = driver.pool.moves, batch
        self._shared = {}
        del self._judge  # It holds the policies.

    def _join(self, results: list[BatchPart]) -> TensorDict:
        driver, tensors = self._driver, {}
        for key in dict.fromkeys(key for result in results for key in result.keys):
            parts = [result.keys.get(key) for result in results]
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
            tensors[key], self._forms[key] = form.tensor(raw), form
        return driver.nest_steps(tensors, self._steps)

    def _room(self, key: Key, form: Form) -> Array:
        driver = self._driver
        shape, is_large = (driver.num_envs, form.nbytes), self._plan.size in driver.lender.SIZES
        return driver.lender.empty(key, shape, np.dtype(np.uint8)) if is_large else fresh(shape, np.dtype(np.uint8))
