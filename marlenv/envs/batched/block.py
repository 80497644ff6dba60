"""The block that is one batched env, and the rows in which it saves and restores games."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from marlenv._errors import ArgumentError, EnvAttributeError, EnvDataError
from marlenv._limits import require_room
from marlenv.data.frames import Buffers, Frames, take_rows
from marlenv.data.layout import Layout
from marlenv.data.leaves import Array, Role
from marlenv.data.options import Options
from marlenv.data.survey import Survey
from marlenv.data.values import Misfit, brief, cast
from marlenv.envs.batched.copying import RowAccessor
from marlenv.envs.batched.env import BatchedEnv, declaration_of
from marlenv.envs.batched.sim import BatchedSim
from marlenv.envs.block import Attributes, Entries, Maker, own_copy
from marlenv.migrate import with_latest_observations


class BatchedBlock:
    """A `Block` whose envs are the rows of a `BatchedEnv`. An exception fails all the envs of its call.

    Args:
        size: How many envs it holds.
        neighbours: How many envs share this machine's memory.
    """

    def __init__(self, env: BatchedEnv, size: int, neighbours: int, options: Options) -> None:
        if "num_envs" in vars(env):
            raise ArgumentError(f"This {type(env).__name__} is in use. The task must make a new one each call.")
        self._env, self._declaration = env, declaration_of(env)
        self._survey = self._declaration.survey(options)
        each = sum(first.nbytes for first in self._declaration.arrays.values())
        each += Buffers.size(Layout(self._survey, options), 1) * 3 // 2  # The env's own arrays are a third frame.
        require_room(each * neighbours, f"num_envs={neighbours:,}", "Use fewer envs.", processes=neighbours / size)
        self._sim: BatchedSim
        self._was_reached = False  # By a user, who may have written into its arrays outside a reset or a step.
        self._attributes = Attributes(functools.partial(getattr, env), functools.partial(setattr, env))

    def build(self, ids: Array, makers: Sequence[Maker], seeds: Array) -> Survey:
        if hasattr(self, "_sim"):  # All that an env is lies in its rows.
            for name, first in self._declaration.arrays.items():
                getattr(self._env, name)[ids] = first
            self._sim.unseeded[ids] = True
        return self._survey

    def attach(self, ids: Array, buffers: Buffers) -> None:
        if not hasattr(self, "_sim"):
            sim = BatchedSim(self._env, buffers)
            self._games, self._sim = GameRows(sim, buffers.current), sim

    def reset(self, ids: Array, seeds: Array | None, options: Callable[[], Any]) -> None:
        self._sim.seed(ids, seeds)
        self._sim.reset(ids, options())

    def step(self, ids: Array) -> Array:
        return self._sim.step(ids)

    def keep_final(self, ids: Array) -> None:
        self._sim.framer.keep_final(ids)

    def get_attr(self, ids: Array, name: str) -> list[Any]:
        value = getattr(self._env, name)
        return list(value[ids]) if self._has_rows(name) else [own_copy(value)] * len(ids)

    def set_attr(self, ids: Array, name: str, value: Any, for_all: bool) -> None:
        old = getattr(self._env, name)
        if name in self._declaration.arrays:
            try:
                old[ids] = cast(value, old.shape[1:], old.dtype)
            except Misfit:
                raise ArgumentError(
                    f"set_attr was given {brief(value)} for {name!r}, but one env's value is {old.dtype} of shape "
                    f"{old.shape[1:]}. Give one such value; to give envs different ones, make a call for each."
                ) from None
        elif name in BatchedEnv.__annotations__:
            raise ArgumentError(f"{name!r} is for the env itself to write. set_attr reaches the arrays it declares.")
        elif for_all:
            self._env._check_setting(name, value)
            self._attributes.assign(name, value)
        else:
            raise ArgumentError(
                f"{name!r} is one value for all the envs of a batched env, so it cannot be set for some. "
                "Leave ids= out, or have the env declare it in arrays=."
            )

    def tell(self, ids: Array, values: Mapping[str, Any], names: set[str]) -> None:
        arrays = self._declaration.arrays
        for name in names & arrays.keys():
            self.set_attr(ids, name, values.get(name, arrays[name]), for_all=False)
        self._attributes.assign_only({name: value for name, value in values.items() if name not in arrays})

    def call(self, ids: Array, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        method = getattr(self._env, name)
        if not callable(method):
            raise EnvAttributeError(f"The env's {name!r} is not a method. Read it with get_attr.")
        self._was_reached = True
        results = method(ids.copy(), *own_copy(args), **own_copy(kwargs))
        if results is not None and (not isinstance(results, list | tuple | np.ndarray) or len(results) != len(ids)):
            raise EnvDataError(f"{name}(ids) returned {brief(results)}. It must return None, or one entry for each id.")
        return [None] * len(ids) if results is None else list(own_copy(results))

    def snapshot(self, ids: Array, afresh: bool) -> Entries:
        return self._games.take_afresh(ids) if afresh and self._was_reached else self._games.take(ids)

    def restore(self, ids: Array, entries: Entries, seeds: Array | None, shared: Mapping[str, Any] | None) -> None:
        entries = Entries(with_latest_observations(entries.arrays, self._sim.arrays.latest.arrays))
        entries.require_types(self._games.types, "The snapshot")
        if shared is not None:
            self._attributes.assign_only(shared)
        self._games.put(ids, entries)
        self._sim.unseeded[ids] = False
        try:
            self._sim.seed(ids, seeds)
        except ArgumentError as error:  # That kind would say that nothing has changed.
            raise EnvDataError(f"{type(self._env).__name__}.on_seed failed: {error}") from error

    def unwrapped(self) -> Any:
        self._was_reached = True
        return self._env

    def close(self) -> None:
        self._env.close()

    def _has_rows(self, name: str) -> bool:
        provided = name in BatchedEnv.__annotations__ and name != "num_envs"
        if provided and not isinstance(getattr(self._env, name), np.ndarray):
            raise ArgumentError(f"The env's {name!r} is no single array. Read it from the TensorDicts.")
        return provided or name in self._declaration.arrays


_UNSAVED = (Role.ENV_ID, Role.FAILED, Role.ACTION)


class GameRows:
    """The rows that make up each game. A call costs in proportion to its ids.

    Attributes:
        types: The dtypes and shapes of the entries that fit.
    """

    def __init__(self, sim: BatchedSim, frames: Frames) -> None:
        self._framer, self._frames, leaves = sim.framer, frames, frames.layout.leaves
        self._arrays = {("frame", *key): one for key, one in frames.arrays.items() if leaves[key].role not in _UNSAVED}
        self._arrays |= {("game", *key): array for key, array in sim.arrays.game.items()}
        self._rows = {key: RowAccessor(array) for key, array in self._arrays.items()}
        self._all = Entries(self._arrays)
        self.types = self._all.types()

    def take(self, ids: Array) -> Entries:
        """These games, with the frames that their last step wrote."""
        self._all.require_room(len(ids))
        return Entries({key: take_rows(array, ids) for key, array in self._arrays.items()})

    def take_afresh(self, ids: Array) -> Entries:
        """These games, with frames that show what the env's arrays hold now. The env's own frames stay as they are."""
        last, frames = self.take(ids), self._frames.take(ids)
        try:
            self._framer.show_again(ids)
            fresh = self.take(ids)
        finally:
            self._frames.put(ids, frames)
        for key, array in fresh.arrays.items():
            if key[0] == "frame" and key[1] in self._frames.layout.groups:  # A finished agent keeps its last sight.
                out = np.nonzero(~last.arrays["frame", key[1], "alive"])
                array[out] = last.arrays[key][out]
        return fresh

    def put(self, ids: Array, entries: Entries) -> None:
        """Write games that fit: one for each id, or one for all."""
        for key, array in entries.arrays.items():
            self._rows[key].put(ids, array)
