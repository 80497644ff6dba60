"""The in-process pool. Every backend ends in one, so autoreset is written here alone."""

import copy
from collections.abc import Sequence
from typing import Any

from marlenv._errors import ArgumentError, EnvAttributeError
from marlenv._warnings import Warner
from marlenv.layout.layout import Layout
from marlenv.layout.options import Options
from marlenv.layout.survey import Survey
from marlenv.pool.base import Buffers
from marlenv.sim.base import Sim
from marlenv.sim.build import make_sim, probe
from marlenv.sim.survey import survey_env
from marlenv.sim.wrappers import owner
from marlenv.tasks.recipes import Task


class LocalPool:
    """Envs in this process, by id. Each is built, then attached once the layout is known."""

    buffers: Buffers

    def __init__(self, warner: Warner) -> None:
        self.envs: dict[int, Any] = {}
        self._sims: dict[int, Sim] = {}
        self._ids: dict[int, int] = {}  # By the identity of the unwrapped env.
        self._warner = warner

    def build(self, env_id: int, task: Task, options: Options, seed: int | None, probing: bool) -> Survey:
        """Make an env and reset it once to learn what it is like."""
        env = task.make()
        twin = self._ids.get(id(env.unwrapped))
        if twin in self.envs and self.envs[twin].unwrapped is env.unwrapped:
            raise ArgumentError(f"Envs {twin} and {env_id} are one object. The task must make a new one each call.")
        self.envs[env_id], self._ids[id(env.unwrapped)] = env, env_id
        survey = survey_env(env, options, seed)
        if probing:
            probe(env, survey, options, seed)
        return survey

    def attach(self, env_id: int, layout: Layout, buffers: Buffers) -> None:
        """Give an env its row."""
        self.buffers = buffers
        self._sims[env_id] = make_sim(self.envs[env_id], layout, buffers.rows[env_id], self._warner)

    def reset(self, ids: Sequence[int], seeds: Sequence[int | None], options: Any) -> None:
        """See `Pool.reset`."""
        for env_id, seed in zip(ids, seeds, strict=True):
            self._sims[env_id].reset(seed, options)

    def step(self, ids: Sequence[int], autoreset: bool) -> list[int]:
        """See `Pool.step`."""
        ended = []
        for env_id in ids:
            sim = self._sims[env_id]
            if sim.step():
                ended.append(env_id)
                if autoreset:
                    self.buffers.final_rows[env_id] = self.buffers.rows[env_id]
                    sim.reset()
        return ended

    def call(self, ids: Sequence[int], method: str, *args: Any) -> list[Any]:
        """See `Pool.call`."""
        return [getattr(self, method)(env_id, *args) for env_id in ids]

    def get_attr(self, env_id: int, name: str) -> Any:
        """Read an attribute of the layer that defines it."""
        return own_copy(getattr(owner(self.envs[env_id], name), name))

    def set_attr(self, env_id: int, name: str, value: Any) -> None:
        """Write an attribute of the layer that defines it."""
        setattr(owner(self.envs[env_id], name), name, own_copy(value))

    def call_method(self, env_id: int, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a method of the layer that defines it."""
        method = getattr(owner(self.envs[env_id], name), name)
        if not callable(method):
            raise EnvAttributeError(f"The env's {name!r} is not a method. Read it with get_attr.")
        return own_copy(method(*own_copy(args), **own_copy(kwargs)))

    def discard(self, env_id: int) -> None:
        """Close one env, if it exists."""
        self._sims.pop(env_id, None)
        if env_id in self.envs:
            self.envs.pop(env_id).close()

    def close(self) -> None:
        """See `Pool.close`."""
        for env_id in list(self.envs):
            self.discard(env_id)


def own_copy(value: Any) -> Any:
    """A copy where one can be made, so that envs share nothing here that they would not in workers."""
    try:
        return copy.deepcopy(value)
    except Exception:
        return value
