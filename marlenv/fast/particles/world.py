"""What the twins of the MPE tasks share: their arguments, their spaces and the course of a step."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from gymnasium import spaces

from marlenv._errors import ArgumentError, require_flag
from marlenv._limits import require_room
from marlenv.data.leaves import Array
from marlenv.fast.particles.actions import MOVES, continuous_thrusts, discrete_thrusts, say_blend, say_word
from marlenv.fast.particles.physics import Body, as_points, as_table, move, squared
from marlenv.fast.particles.views import View, show_messages, show_motion, show_state, table_of
from marlenv.fast.twin import Twin
from marlenv.jit import _below, kernel, random

_ONLY_AT_DEFAULT = {
    "benchmark_data": False,
    "curriculum": False,
    "num_agent_neighbors": None,
    "num_landmark_neighbors": None,
    "radius": None,
    "knn_mode": "compact",
}
_BYTES_A_PAIR = 300  # What it takes to describe one agent's view of one body.


@dataclass(eq=False, repr=False, kw_only=True)
class Particles(Twin):
    """An MPE task. The fields are its arguments, as in mpe2, and its `__post_init__` calls `_declare`.

    Attributes:
        position: `[num_envs, bodies, 2]`, the agents and then the landmarks. Where a landmark is drawn as a goal, one
            more body lies on it to mark it.
        velocity: `[num_envs, agents, 2]`.
        message: `[num_envs, agents, words]`, what each agent last said. Only tasks with speakers have it.
        cycles: `[num_envs]`, the steps of the episode so far.
    """

    max_cycles: int = 25
    continuous_actions: bool = False
    dynamic_rescaling: bool = True  # It bears only on drawing.
    benchmark_data: bool = False

    position: Array = field(init=False)
    velocity: Array = field(init=False)
    message: Array = field(init=False)
    cycles: Array = field(init=False)

    def _declare(
        self,
        agents: Mapping[str, Body],
        landmarks: Sequence[Body],
        views: Sequence[View],
        *,
        speakers: Collection[int] = (),
        words: int = 0,
        arrays: Mapping[str, Any] | None = None,
    ) -> None:
        """Describe the world. The agents at `speakers` say one of `words` on each step, or a blend of them."""
        for name, default in _ONLY_AT_DEFAULT.items():
            if (value := getattr(self, name, default)) != default:
                raise ArgumentError(
                    f"The twin takes only {name}={default!r}, not {value!r}. "
                    f"For other values, use the plain task {self._plain_task()!r}."
                )
        for name, require in _READ_IN_PLAY.items():
            if hasattr(self, name):
                require(getattr(self, name))
        self._bodies = as_table([*agents.values(), *landmarks])
        self._is_continuous = require_flag("continuous_actions", self.continuous_actions)
        self._moves = [MOVES if body.thrust else 0 for body in agents.values()]
        self._speakers, self._words = speakers, words
        self._motion_parts = [table_of(views, kind) for kind in ("position", "velocity", "offset")]
        self._message_parts = table_of(views, "message")
        self._sizes = np.array([view.size for view in views])
        own = {"position": np.zeros((len(self._bodies), 2)), "velocity": np.zeros((len(agents), 2)), "cycles": 0}
        if speakers:
            own["message"] = np.zeros((len(agents), words), np.float32)
        Twin.__init__(
            self,
            list(agents),
            {name: _unbounded(view.size) for name, view in zip(agents, views, strict=True)},
            {name: self._action_space(agent) for agent, name in enumerate(agents)},
            arrays={**own, **(arrays or {})},
            state_space=_unbounded(int(self._sizes.sum())),
            compiled=True,
        )

    def reset(self, ids: Array, options: Any) -> None:
        """Start new episodes. mpe2 reads no options."""
        ids = _unsigned(ids)
        self.velocity[ids] = self.cycles[ids] = 0
        if self._speakers:
            self.message[ids] = 0
        self._set_up(ids)
        self._show(ids)

    def step(self, ids: Array) -> None:
        """Move, speak, pay and observe."""
        ids = _unsigned(ids)
        thrusts, say = (continuous_thrusts, say_blend) if self._is_continuous else (discrete_thrusts, say_word)
        if any(self._moves):
            move(ids, thrusts(ids, self.action, self._bodies), self._points, as_points(self.velocity), self._bodies)
        for speaker in self._speakers:
            say(ids, self.action, self.message, speaker, self._moves[speaker])
        self._pay(ids)
        _count_cycle(ids, self.cycles, self.truncated, float(self.max_cycles))
        self._show(ids)

    def _check_setting(self, name: str, value: Any) -> None:
        if name in _READ_IN_PLAY:
            _READ_IN_PLAY[name](value)
        elif name in (arguments := [one.name for one in fields(self) if one.init]):
            raise ArgumentError(
                f"A twin reads {name} only as it is made, so set_attr would change nothing. Pass {name}= to a new env. "
                f"set_attr can change {', '.join(one for one in arguments if one in _READ_IN_PLAY)}."
            )

    def _set_up(self, ids: Array) -> None:
        """Make the draws of a new episode, in mpe2's order."""
        self._scatter(ids, range(len(self._bodies)))

    @abstractmethod
    def _pay(self, ids: Array) -> None:
        """Write the rewards of the step."""

    def _observe(self, ids: Array) -> None:
        """Write what the views list."""
        show_motion(ids, self.observation, self._points, as_points(self.velocity), *self._motion_parts)
        if self._speakers:
            show_messages(ids, self.observation, self.message, self._message_parts)

    @property
    def _points(self) -> Array:
        return as_points(self.position)

    def _scatter(self, ids: Array, bodies: range, reach: float = 1.0) -> None:
        """Put these bodies at random places up to `reach` from the centre along each axis."""
        _scatter(ids, self.rng, self.position, bodies.start, bodies.stop, reach)

    def _choose(self, ids: Array, choices: int) -> Array:
        """For each env, a draw from 0 to `choices - 1`."""
        return _choose(ids, self.rng, choices)

    def _squared_distance(self, ids: Array, one: int, other: int) -> Array:
        """For each env, the square of the distance between two bodies."""
        return _squared_distance(ids, self._points, one, other)

    def _distance(self, ids: Array, one: int, other: int) -> Array:
        return np.sqrt(self._squared_distance(ids, one, other))

    def _show(self, ids: Array) -> None:
        self._observe(ids)
        if self.state is not None:
            show_state(ids, self.state, self.observation, self._sizes)

    def _action_space(self, agent: int) -> spaces.Space[Any]:
        moves, words = self._moves[agent], self._words * (agent in self._speakers)
        if self._is_continuous:
            return spaces.Box(0, 1, (moves + words,))
        return spaces.Discrete((moves or 1) * (words or 1))


@dataclass(eq=False, repr=False, kw_only=True)
class SightedParticles(Particles):
    """A task in which mpe2 can limit what an agent sees. The twins take these arguments only at their defaults."""

    num_agent_neighbors: int | None = None
    num_landmark_neighbors: int | None = None
    radius: float | None = None
    knn_mode: str = "compact"


def numbered(role: str, count: int, body: Body) -> dict[str, Body]:
    """Agents that are alike, by their names."""
    return {f"{role}_{number}": body for number in range(count)}


def require_room_for(agents: int, bodies: int, **arguments: int) -> None:
    """Refuse `arguments` that make too large a world, before it is described. Each agent sees every body."""
    given = ", ".join(f"{name}={value:,}" for name, value in arguments.items())
    require_room((agents + 1) * bodies * _BYTES_A_PAIR, f"A world with {given}", "Use fewer agents or landmarks.")


def _require_cycles(max_cycles: object) -> None:
    if not isinstance(max_cycles, int | float | np.integer):
        raise ArgumentError(f"max_cycles must be a number, not {max_cycles!r}.")


def _require_ratio(local_ratio: object) -> None:
    """Refuse what is not a share. With a float32, mpe2 would blend its rewards in float32."""
    if not (isinstance(local_ratio, int | float) and 0 <= local_ratio <= 1):
        raise ArgumentError(f"local_ratio must be a Python float from 0 to 1, not {local_ratio!r}.")


_READ_IN_PLAY: dict[str, Callable[[Any], object]] = {
    "max_cycles": _require_cycles,
    "local_ratio": _require_ratio,
    "terminate_on_success": bool,
}
"""The arguments that each step reads anew, and the check of each."""


def _unbounded(size: int) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, (size,))


def _unsigned(ids: Array) -> Array:
    """The ids in a type that spares a kernel the test for a negative index."""
    return ids.astype(np.uint64)


@kernel
def _scatter(ids: Array, rng: Array, position: Array, first: int, stop: int, reach: float) -> None:
    for env in ids:
        stream = rng[env]
        for body in range(first, stop):
            for axis in range(2):
                position[env, body, axis] = 2 * reach * random(stream) - reach


@kernel
def _choose(ids: Array, rng: Array, choices: int) -> Array:
    chosen = np.empty(len(ids), np.int64)
    for row in range(len(ids)):
        chosen[row] = _below(rng[ids[row]], choices)
    return chosen


@kernel
def _squared_distance(ids: Array, position: Array, one: int, other: int) -> Array:
    squares = np.empty(len(ids))
    for row in range(len(ids)):
        squares[row] = squared(position[ids[row], one] - position[ids[row], other])
    return squares


@kernel
def _count_cycle(ids: Array, cycles: Array, truncated: Array, max_cycles: float) -> None:
    for env in ids:
        cycles[env] += 1
        if cycles[env] >= max_cycles:
            for agent in range(truncated.shape[1]):
                truncated[env, agent] = True
