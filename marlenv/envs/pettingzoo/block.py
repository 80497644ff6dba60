"""The block that is a list of sims."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import psutil

from marlenv._errors import ArgumentError, EnvAttributeError
from marlenv._limits import require_room
from marlenv._warnings import Warner
from marlenv.data.chance.seeds import as_int64, as_optional, as_seeds
from marlenv.data.frames import NO_IDS, Buffers
from marlenv.data.layout import EPISODE_SEED, EPISODE_STEP, Layout
from marlenv.data.leaves import Array
from marlenv.data.options import Options
from marlenv.data.survey import Survey
from marlenv.envs.block import Attributes, Entries, Maker, OnError, own_copy
from marlenv.envs.pettingzoo.player import make_sim
from marlenv.envs.pettingzoo.replay import replay, save
from marlenv.envs.pettingzoo.sim import EpisodeLog, Sim
from marlenv.envs.pettingzoo.spares import Spare, survey_by_trial
from marlenv.envs.pettingzoo.survey import survey_env
from marlenv.envs.pettingzoo.wrappers import assign, is_env, owner, unwrapped

_SAMPLE = 64  # Envs to build before their memory is taken as a guide to that of the rest.


class SimBlock:
    """A `Block` of PettingZoo envs, which fail one by one.

    Args:
        envs: The ids that the envs have outside the block.
        neighbours: How many envs share this machine's memory.
        spares: For each env, what the spare of its task showed, or None.
    """

    def __init__(
        self, envs: range, neighbours: int, spares: Array, options: Options, warner: Warner, on_error: OnError
    ) -> None:
        self._range, self._neighbours, self._spares = envs, neighbours, spares
        self._options, self._warner, self._on_error = options, warner, on_error
        self._envs: dict[int, Any] = {}
        self._sims: dict[int, Sim] = {}
        self._attributes: dict[int, Attributes] = {}
        self._places: dict[int, int] = {}  # By the identity of the unwrapped env.

    def build(self, ids: Array, makers: Sequence[Maker], seeds: Array) -> Survey | None:
        merged: Survey | None = None
        memory: list[int] = []
        for count, (index, seed) in enumerate(zip(ids.tolist(), as_optional(seeds, len(ids)), strict=True)):
            try:
                if merged and count in (_SAMPLE // 2, _SAMPLE):
                    self._require_room(merged, memory)
                survey = self._build_one(index, makers[count], seed)
                if merged is not None and survey is not merged:
                    merged.merge(survey, self._range[index])
                merged = merged or survey
            except Exception as error:
                self._on_error(np.array([index]), error)
                return None
        return merged

    def attach(self, ids: Array, buffers: Buffers) -> None:
        self._buffers, frames = buffers, buffers.current
        for index in ids.tolist():
            env, row = self._envs[index], frames.rows[index]
            self._attributes[index] = Attributes(functools.partial(_read, env), functools.partial(assign, env))
            self._sims[index] = make_sim(env, frames.layout, row, self._warner)

    def reset(self, ids: Array, seeds: Array | None, options: Callable[[], Any]) -> None:
        own_seeds = iter(as_optional(seeds, len(ids)))
        self._each(ids, lambda index: self._sims[index].reset(next(own_seeds), options()))

    def step(self, ids: Array) -> Array:
        ended = []
        for index in ids.tolist():
            try:
                if self._sims[index].step():
                    ended.append(index)
            except Exception as error:
                self._on_error(np.array([index]), error)
        return np.array(ended) if ended else NO_IDS

    def keep_final(self, ids: Array) -> None:
        self._buffers.final.copy_from(self._buffers.current, ids)

    def get_attr(self, ids: Array, name: str) -> list[Any]:
        return self._each(ids, lambda index: own_copy(_read(self._envs[index], name)))

    def set_attr(self, ids: Array, name: str, value: Any, for_all: bool) -> None:
        logged = own_copy(value)  # One copy for the logs of all these envs.

        def set_one(index: int) -> None:
            self._attributes[index].assign(name, logged)
            self._sims[index].log.note_setting(name, logged)

        self._each(ids, set_one)

    def tell(self, ids: Array, values: Mapping[str, Any], names: set[str]) -> None:
        def set_one(index: int) -> None:
            self._sims[index].log = EpisodeLog({-1: values})
            self._attributes[index].assign_only(values)

        self._each(ids, set_one)

    def call(self, ids: Array, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        def call_one(index: int) -> Any:
            method = _read(self._envs[index], name)
            if not callable(method):
                raise EnvAttributeError(f"The env's {name!r} is not a method. Read it with get_attr.")
            return own_copy(method(*own_copy(args), **own_copy(kwargs)))

        return self._each(ids, call_one)

    def snapshot(self, ids: Array, afresh: bool) -> Entries:
        return Entries({("episode",): np.array([save(self._sims[index]) for index in ids.tolist()], object)})

    def restore(self, ids: Array, entries: Entries, seeds: Array | None, shared: Mapping[str, Any] | None) -> None:
        if ("episode",) not in entries.arrays:
            raise ArgumentError("The snapshot is of a batched env, and this is a PettingZoo env of the same name.")
        arrays = self._buffers.current.arrays
        for index, saved in zip(ids.tolist(), np.broadcast_to(entries.arrays[("episode",)], len(ids)), strict=True):
            seed, arrays[EPISODE_STEP][index] = replay(self._sims[index], self._attributes[index], saved)
            arrays[EPISODE_SEED][index] = as_int64(as_seeds([seed]))[0]

    def sim(self, index: int) -> Sim:
        """The sim of an attached env."""
        return self._sims[index]

    def unwrapped(self) -> Any:
        return unwrapped(self._envs[0])

    def close(self) -> None:
        self._sims.clear()
        self._attributes.clear()
        self._each(np.array(list(self._envs)), lambda index: self._envs.pop(index).close())

    def _each(self, ids: Array, act: Callable[[int], Any]) -> list[Any]:
        results = [None] * len(ids)
        for place, index in enumerate(ids.tolist()):
            try:
                results[place] = act(index)
            except Exception as error:
                self._on_error(np.array([index]), error)
        return results

    def _build_one(self, index: int, make: Maker, seed: int | None) -> Survey:
        """Make an env and learn what it is like."""
        self._sims.pop(index, None)
        if index in self._envs:
            with contextlib.suppress(Exception):  # It has already failed once.
                self._envs.pop(index).close()
        env = make()
        if not is_env(env):
            raise ArgumentError(f"Env {self._range[index]} is a batched env, which cannot be one of a list of tasks.")
        inner = unwrapped(env)
        other = self._places.get(id(inner))
        if other in self._envs and unwrapped(self._envs[other]) is inner:
            raise ArgumentError(
                f"Envs {self._range[other]} and {self._range[index]} are one object. "
                "The task must make a new one each call."
            )
        self._envs[index], self._places[id(inner)] = env, index
        spare: Spare | None = self._spares[index]
        if spare is not None:
            spare.require_alike(env, self._range[index])
            return spare.survey
        if self._options.probe_steps and self._range[index] == 0:
            return survey_by_trial(env, self._options)
        return survey_env(env, self._options, seed)

    def _require_room(self, survey: Survey, memory: list[int]) -> None:
        """Measure this process, and refuse to go on if the envs since the last measure are too large."""
        memory.append(psutil.Process().memory_info().rss)
        each = (memory[-1] - memory[0]) / (_SAMPLE // 2) + Buffers.size(Layout(survey, self._options), 1)
        require_room(
            each * self._neighbours,
            f"num_envs={self._neighbours:,}",
            "Use fewer envs.",
            processes=self._neighbours / len(self._range),
        )


def _read(env: Any, name: str) -> Any:
    return getattr(owner(env, name), name)
