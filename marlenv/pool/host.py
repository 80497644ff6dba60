"""The host: the one thing that runs a block of envs, whether the pool calls it directly or sends it requests."""

import functools
import math
import pickle
import traceback
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np

from marlenv._errors import ArgumentError, ArgumentTypeError, EnvDataError, MarlEnvError
from marlenv._pickling import dumps
from marlenv._warnings import Warner
from marlenv.data.chance.seeds import NO_SEED, GlobalGenerators, as_int64, seed_global_generators
from marlenv.data.frames import NO_IDS, Buffers
from marlenv.data.layout import EPISODE_SEED, EPISODE_STEP, Layout
from marlenv.data.leaves import Array
from marlenv.data.options import Options
from marlenv.data.survey import Survey
from marlenv.envs.batched.block import BatchedBlock
from marlenv.envs.batched.env import BatchedEnv
from marlenv.envs.block import Block, Entries, OnError, own_copy
from marlenv.envs.pettingzoo.block import SimBlock
from marlenv.envs.pettingzoo.infos import Found, OtherInfo, OtherInfos
from marlenv.envs.pettingzoo.replay import sent_actions
from marlenv.envs.pettingzoo.spares import Spare
from marlenv.pool.settings import ValueByEnv, places_by_identity

_PICKLING = "Whatever goes to or comes from a worker must be picklable, and importable there."

Warnings = list[tuple[Hashable, str]]
"""Warnings that are yet to be shown, each with its topic."""


class Request(NamedTuple):
    """A call of `Host.<method>`, or else of `Block.<method>`, for some envs of one worker.

    Attributes:
        parcels: Large values by name, which several workers get. A backend may send each only once.
    """

    method: str
    ids: Array
    arguments: dict[str, Any]
    parcels: Mapping[str, bytes] | None = None


@dataclass(frozen=True, eq=False)
class Failure:
    """Why a request failed for some envs.

    Attributes:
        ids: The envs. In a reply, None stands for all those of the request.
        refusal: The error itself, if it was marlenv turning down an argument.
        cause: The exception, if it was raised in this process.
        lost: The envs that a worker took with it, when it died or fell silent.
        seed: As in `WorkerError`, and so are `actions`.
    """

    ids: Any
    message: str
    refusal: MarlEnvError | None = None
    cause: Exception | None = None
    lost: range = range(0)
    seed: int | None = None
    actions: list[dict[Any, Any]] | None = None

    @classmethod
    def of(cls, ids: Array | None, error: Exception) -> "Failure":
        """The failure for an exception."""
        refusal = error if isinstance(error, MarlEnvError) and not isinstance(error, EnvDataError) else None
        trace = "".join(traceback.format_exception(error))
        return cls(ids, f"{type(error).__name__}: {error}\n\n{trace}", refusal, error)

    def __reduce__(self) -> tuple[Any, ...]:
        # An env's exception may not survive a pickle.
        return Failure, (self.ids, self.message, self.refusal, None, self.lost, self.seed, self.actions)


@dataclass
class Reply:
    """The outcome of a request."""

    result: Any = None
    failures: list[Failure] = field(default_factory=list)
    warnings: Warnings = field(default_factory=list)
    other_infos: Sequence[OtherInfo] = ()


class BatchPlayer(Protocol):
    """Plays whole batches on a worker's host. It needs torch, so a worker imports it only when it is first asked to."""

    def prepare(self, *parcels: Any, **orders: Any) -> None:
        """Get ready for a batch, with the list of its parcels and the orders for this worker."""

    def play(self) -> object:
        """Play that batch."""


def own_buffers(layout: Layout, envs: range, num_envs: int) -> Buffers:
    """Buffers for a host that shares no memory with another process."""
    return Buffers(layout, envs)


class Host:
    """Runs a block, with its standing reset options and autoreset. Ids count from the block's first env.

    Args:
        find_buffers: Gives the block's buffers, for a `layout`, the block's `envs` and `num_envs` in all.
        warner: Only for the one env of a `PettingZooEnv`. Its warnings go straight there, and its exceptions pass
            through. Any other host collects both.

    Attributes:
        block: The envs, once they are built.
        tasks: What each env was first built from.
        failures: The exceptions of the latest call.
        warnings: Those that the pool is yet to take.
        other_infos: What the sims wrote in the latest call.
        calls: Counts the calls, so that `LifeWatch` can tell that it gets on.
        pulse: While it plays a batch, the seconds between two signs of life.
    """

    block: Block
    tasks: Array

    def __init__(self, find_buffers: Callable[..., Buffers] = own_buffers, warner: Warner | None = None) -> None:
        self.is_single, self.calls = warner is not None, 0
        self.buffers: Buffers | None = None
        self.pulse: float | None = None
        self.other_infos: Found = {}
        # The callbacks hold these lists and not the host, so that it is freed as soon as it is dropped.
        self.failures = failures = list[Failure]()
        self.warnings = warnings = Warnings()
        self._warner = warner or Warner(lambda *warning: warnings.append(warning))
        self._on_error: OnError = _raise if warner else lambda ids, error: failures.append(Failure.of(ids, error))
        self._find_buffers = find_buffers
        self._options: ValueByEnv | None = None
        self._made: dict[int, Any] = {}  # The envs that the block is yet to take.
        self._player: BatchPlayer | None = None
        self._parcels: dict[str, bytes] = {}

    def run(self, method: str, ids: Array, arguments: Mapping[str, Any]) -> Reply:
        """Call `Host.<method>`, or else `Block.<method>`, and gather all that came of it."""
        self.calls += 1
        self.failures.clear()
        self.other_infos.clear()
        result = None
        try:
            result = getattr(self if hasattr(Host, method) else self.block, method)(ids, **arguments)
        except Exception as error:
            self._on_error(ids, error)
        if method == "reset":
            self._add_episodes()
        infos = self.good_infos() if self.other_infos and method in ("reset", "step_sent") else ()
        return Reply(result, self.failures[:], self.take_warnings(), infos)

    def serve(self, message: bytes, parcels: Mapping[str, bytes] | None = None, bulk: list[Any] | None = None) -> bytes:
        """`run` a pickled `Request`. `parcels` came beside the message, and `bulk` takes the reply's arrays."""
        try:
            request: Request = pickle.loads(message)
            self._parcels |= parcels or request.parcels or {}
            return dumps(self.run(request.method, request.ids, request.arguments), bulk)
        except Exception as error:
            return pickle.dumps(_unpicklable(error))

    def good_infos(self) -> OtherInfos:
        """The latest call's other infos, without those of the envs that failed in it."""
        infos = OtherInfos.of(self.other_infos)
        if failed := {env_id for failure in self.failures for env_id in failure.ids.tolist()}:
            return OtherInfos(info for info in infos if info.env_id not in failed)
        return infos

    def take_warnings(self) -> Warnings:
        """The warnings since this was last called."""
        taken, self.warnings[:] = self.warnings[:], []
        return taken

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

    def attach(self, ids: Array, layout: Layout, envs: range, num_envs: int) -> None:
        """Give built envs their place in the buffers."""
        buffers = self.buffers = self.buffers or self._find_buffers(layout, envs, num_envs)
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
        """Give each env all its settings. See `Settings.of_envs`."""
        if self._options is not None or any(one is not None for one in options):
            self.set_options(ids, options)
        for places in places_by_identity(values) if names else ():
            self.block.tell(ids[places], values[places[0]], names)

    def reset(self, ids: Array, seeds: Array | None, options: Any = None) -> None:
        """Start new episodes. `seeds` has an entry for each id."""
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

    def step(self, ids: Array, next_seeds: Array | None, autoreset: bool) -> Array:
        """Step, and return the ids whose episode ended.

        With `autoreset`, those start again from `next_seeds`, which has an entry for every env of the block.
        """
        self.calls += 1
        if self.other_infos or self.failures:
            self.failures.clear()
            self.other_infos.clear()
        try:
            ended = self.block.step(ids)
            if self._size == 1:
                self._steps[0] += 1  # An array of ids would add a fiftieth to a cheap move.
            elif len(ids) == self._size:
                self._steps += 1
            else:
                self._steps[ids] += 1
            if autoreset and len(ended):
                self.block.keep_final(ended)
                self.reset(ended, None if next_seeds is None else next_seeds[ended])
        except Exception as error:
            self._on_error(ids, error)
            return NO_IDS
        if self.failures:
            self._add_episodes()
        return ended

    def step_sent(self, ids: Array, seeds: Array | None, autoreset: bool) -> Array:
        """`step` as a request has it, with a seed for each id alone."""
        if seeds is None:
            return self.step(ids, None, autoreset)
        next_seeds = np.empty(self._size, seeds.dtype)
        next_seeds[ids] = seeds
        return self.step(ids, next_seeds, autoreset)

    def restore(self, ids: Array, entries: Entries, seeds: Array | None, shared: Mapping[str, Any] | None) -> None:
        """Put these envs into saved games, in which they have not failed."""
        self.block.restore(ids, entries, seeds, shared)
        if seeds is not None:  # The seed of its reset no longer gives the game.
            self._seeds[ids[seeds != NO_SEED]] = NO_SEED
        if self._failed is not None:
            self._failed[ids] = False

    def keep_parcels(self, ids: Array, names: list[str]) -> None:
        """Let go of all parcels but these."""
        self._parcels = {name: self._parcels[name] for name in names}

    def prepare(
        self, ids: Array, names: list[str], player: Callable[["Host", range], BatchPlayer], envs: range, orders: Any
    ) -> None:
        """Get ready to play a batch, with the parcels of these `names`."""
        self._player = self._player or player(self, envs)
        self._player.prepare([self._parcels[name] for name in names], **orders)

    def play(self, ids: Array, pulse: float) -> object:
        """Play the batch that was prepared."""
        try:
            self.pulse = pulse
            return self._player and self._player.play()
        finally:
            self.pulse = None
            self.failures.clear()  # The player's own pool has dealt with those.

    def close(self) -> None:
        """Close the envs, if there are any."""
        try:
            if hasattr(self, "block"):
                self.block.close()
        except Exception as error:
            self._on_error(NO_IDS, error)

    def _add_episodes(self) -> None:
        """Give the failure of each sim in a reset or a step the seed and the actions of its episode."""
        for place, failure in enumerate(self.failures):
            if isinstance(self.block, SimBlock) and len(failure.ids) == 1:
                sim = self.block.sim(int(failure.ids[0]))
                self.failures[place] = replace(failure, seed=sim.log.seed, actions=sent_actions(sim))

    def _make(self, index: int) -> Any:
        if index in self._made:
            return self._made.pop(index)
        return self.tasks[index].make(**self._place, vector_index=index)


def _place(envs: range, workers: list[range]) -> dict[str, int]:
    """Where a block runs, as RLlib counts: the parent is 0, and workers start at 1."""
    return {"worker_index": workers.index(envs) + 1 if workers else 0, "num_workers": len(workers)}


def _raise(_ids: Array, error: Exception) -> NoReturn:
    raise error


def pack(request: Request) -> bytes:
    """A request as bytes. Lambdas and classes of a script or notebook travel by value."""
    try:
        return dumps(request)
    except Exception as error:
        raise ArgumentTypeError(
            f"Workers need a task, and arguments, that can be pickled, but: {error}. "
            "Create what cannot be pickled inside the function that makes the env."
        ) from error


def unpack(message: bytes, bulk: Iterable[Any] = ()) -> Reply:
    """The reply that `Host.serve` gave."""
    try:
        return pickle.loads(message, buffers=bulk)  # type: ignore[no-any-return]
    except Exception as error:
        return _unpicklable(error)


def _unpicklable(error: Exception) -> Reply:
    error.add_note(_PICKLING)
    return Reply(failures=[Failure.of(None, error)])
