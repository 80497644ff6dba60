"""A host: one block, its standing reset options, autoreset, and where each episode is."""

import functools
import math
from collections.abc import Mapping
from typing import Any

from marlenv._errors import ArgumentError
from marlenv._warnings import Warner
from marlenv.data.chance.seeds import NO_SEED, GlobalGenerators, as_int64, seed_global_generators
from marlenv.data.frames import Buffers
from marlenv.data.layout import EPISODE_SEED, EPISODE_STEP
from marlenv.data.leaves import Array
from marlenv.data.options import Options
from marlenv.data.survey import Survey
from marlenv.envs.batched.block import BatchedBlock
from marlenv.envs.batched.env import BatchedEnv
from marlenv.envs.block import Block, Entries, OnError, own_copy
from marlenv.envs.pettingzoo.block import SimBlock
from marlenv.envs.pettingzoo.infos import Found
from marlenv.envs.pettingzoo.spares import Spare
from marlenv.pool.values import ValueByEnv, places_by_identity, places_in


class Host:
    """Runs a block. Ids count from its first env, and `seeds` has an entry for each id, or is None.

    Attributes:
        block: The envs, once they are built.
        tasks: What each was first built from.
        other_infos: What its sims have written since the caller last cleared this.
    """

    block: Block
    tasks: Array

    def __init__(self, warner: Warner, on_error: OnError) -> None:
        self._warner, self._on_error = warner, on_error
        self._options: ValueByEnv | None = None
        self.other_infos: Found = {}
        self._made: dict[int, Any] = {}  # The envs that the block is yet to take.

    def study(
        self, ids: Array, tasks: Array, envs: range, workers: list[range], options: Options, timeout: float = math.inf
    ) -> list[Spare | None] | None:
        """Try a spare of each task, one after the other. An env that turns out to need none is kept for `build`."""
        spares: list[Spare | None] = []
        for index, task in zip(ids.tolist(), tasks, strict=True):
            before = GlobalGenerators()
            try:
                env = task.make(**_place(envs, workers), vector_index=index)
                if not task.is_spare(env):
                    self._made[index] = env
                    spares.append(None)
                    continue
                spares.append(Spare.study(env, options, timeout if workers else math.inf))
                del env
            except Exception as error:
                self._on_error(ids[ids == index], error)
                return None
            before.put_back()
        return spares

    def build(
        self,
        ids: Array,
        tasks: Array,
        seeds: Array,
        spares: Array,
        envs: range,
        workers: list[range],
        neighbours: int,
        options: Options,
    ) -> Survey | None:
        """Make these envs, or make them again.

        `envs` are all the block's ids outside it, and `workers` those of every worker. It is empty in the parent.
        """
        is_new = not hasattr(self, "block")
        if is_new:
            self.tasks, self._size, self._place = tasks, len(envs), _place(envs, workers)
            try:
                first = self._made[0] = self._make(0)
            except Exception as error:
                self._on_error(ids[:1], error)
                return None
            if not isinstance(first, BatchedEnv):
                self.block = SimBlock(envs, neighbours, spares, options, self._warner, self._on_error)
            elif all(task is tasks[0] or task == tasks[0] for task in tasks):
                self._made.clear()
                self.block = BatchedBlock(first, len(envs), neighbours, options)
            else:
                raise ArgumentError("One batched env holds all the envs, so give one task and not a list of them.")
        one_by_one = ids.tolist() if isinstance(self.block, SimBlock) else []
        survey = self.block.build(ids, [functools.partial(self._make, index) for index in one_by_one], seeds)
        if is_new and workers:  # Many envs seed these as they are made, alike in every worker.
            seed_global_generators(None if seeds[0] == NO_SEED else [envs.start + 1, int(seeds[0])])
        return survey

    def attach(self, ids: Array, buffers: Buffers) -> None:
        """Give built envs their place in the block's own buffers."""
        arrays = buffers.current.arrays
        self._failed, self._steps, self._seeds = arrays.get(("failed",)), arrays[EPISODE_STEP], arrays[EPISODE_SEED]
        self.block.attach(ids, buffers)
        if isinstance(self.block, SimBlock):
            for index in ids.tolist():
                self.block.sim(index).keep_other_infos(self.other_infos, index)

    def set_options(self, ids: Array, options: Array) -> None:
        """Give each env the options for its resets that have none of their own."""
        self._options = self._options or ValueByEnv(self._size)
        self._options.assign(ids, options)

    def tell(self, ids: Array, options: Array, values: Array, names: set[str]) -> None:
        """Give each env all its settings. See `Settings.briefing`."""
        if self._options is not None or any(one is not None for one in options):
            self.set_options(ids, options)
        for places in places_by_identity(values) if names else ():
            self.block.tell(ids[places], values[places[0]], names)

    def reset(self, ids: Array, seeds: Array | None, options: Any = None) -> None:
        """Start new episodes."""
        self._steps[ids], self._seeds[ids] = 0, NO_SEED if seeds is None else as_int64(seeds)
        # An env may change the options that it is given, so it gets a copy of any that serve another reset too.
        if options is not None or self._options is None:
            is_shared = options is not None and len(ids) > 1
            self.block.reset(ids, seeds, lambda: own_copy(options) if is_shared else options)
            return
        for places, standing in self._options.shared(ids):
            self.block.reset(
                ids[places], None if seeds is None else seeds[places], functools.partial(own_copy, standing)
            )

    def step(self, ids: Array, seeds: Array | None, autoreset: bool) -> Array:
        """Step, and return the ids whose episode ended. With `autoreset`, those start again from `seeds`."""
        ended = self.block.step(ids)
        if self._size == 1 and len(ids):
            self._steps[0] += 1  # An array of ids would add a fiftieth to a cheap move.
        else:
            self._steps[slice(None) if len(ids) == self._size else ids] += 1
        if autoreset and len(ended):
            self.block.keep_final(ended)
            self.reset(ended, None if seeds is None else seeds[places_in(ids, ended)])
        return ended

    def restore(self, ids: Array, entries: Entries, seeds: Array | None, shared: Mapping[str, Any] | None) -> None:
        """Put these envs into saved games, in which they have not failed."""
        self.block.restore(ids, entries, seeds, shared)
        if seeds is not None:  # The seed of its reset no longer gives the game.
            self._seeds[ids[seeds != NO_SEED]] = NO_SEED
        if self._failed is not None:
            self._failed[ids] = False

    def close(self) -> None:
        """Close the envs, if there are any."""
        if hasattr(self, "block"):
            self.block.close()

    def _make(self, index: int) -> Any:
        if index in self._made:
            return self._made.pop(index)
        return self.tasks[index].make(**self._place, vector_index=index)


def _place(envs: range, workers: list[range]) -> dict[str, int]:
    """Where a block runs, as RLlib counts: the parent is 0, and workers start at 1."""
    return {"worker_index": workers.index(envs) + 1 if workers else 0, "num_workers": len(workers)}
