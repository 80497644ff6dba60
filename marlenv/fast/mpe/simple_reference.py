"""The twin of simple_reference: each of two agents knows the other's goal, and has ten words to tell it."""

from dataclasses import dataclass

import numpy as np

from marlenv.data.leaves import Array
from marlenv.fast.particles.physics import Body
from marlenv.fast.particles.views import View
from marlenv.fast.particles.world import Particles, numbered

_AGENTS, _LANDMARKS, _GOALS = range(2), range(2, 5), range(5, 7)  # Each agent knows one goal, which is its partner's.
_WORDS = 10
_COLOURS = 0.25 + 0.5 * np.eye(3)  # By landmark.


@dataclass(eq=False, repr=False, kw_only=True)
class SimpleReference(Particles):
    """An agent pays its partner's distance from the partner's goal, blended with the mean of both distances."""

    local_ratio: float = 0.5

    def __post_init__(self) -> None:
        views = [View(agent).velocity().offsets(_LANDMARKS).blank(3).message(1 - agent, _WORDS) for agent in _AGENTS]
        (self._colour,) = views[0].blanks
        self._declare(numbered("agent", 2, Body(thrust=5.0)), [Body()] * 5, views, speakers=_AGENTS, words=_WORDS)

    def _set_up(self, ids: Array) -> None:
        goals = [self._choose(ids, len(_LANDMARKS)) for _ in _AGENTS]
        self._scatter(ids, range(_GOALS.start))
        for agent, goal in enumerate(goals):
            self._points[ids, _GOALS[agent]] = self._points[ids, _LANDMARKS.start + goal]
            self.observation[ids, agent, self._colour] = _COLOURS[goal]

    def _pay(self, ids: Array) -> None:
        own = [-self._distance(ids, 1 - agent, _GOALS[agent]) for agent in _AGENTS]
        shared = (own[0] + own[1]) / 2
        for agent in _AGENTS:
            self.reward[ids, agent] = shared * (1 - self.local_ratio) + own[agent] * self.local_ratio


parallel_env = SimpleReference
