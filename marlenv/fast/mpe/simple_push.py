"""The twin of simple_push: an adversary shoves an agent away from a goal that only the agent knows."""

from dataclasses import dataclass

import numpy as np

from marlenv.data.leaves import Array
from marlenv.fast.particles.physics import Body
from marlenv.fast.particles.views import View
from marlenv.fast.particles.world import SightedParticles

_ADVERSARY, _AGENT, _LANDMARKS, _GOAL = 0, 1, range(2, 4), 4
_PUSHER = Body(solid=True, thrust=5.0)
_AGENT_COLOURS = np.array([[0.25, 0.75, 0.25], [0.25, 0.25, 0.75]])  # By goal.
_LANDMARK_COLOURS = np.array([0.1, 0.9, 0.1, 0.1, 0.1, 0.9])


@dataclass(eq=False, repr=False, kw_only=True)
class SimplePush(SightedParticles):
    """The agent pays its distance from the goal. The adversary earns that, less its own distance."""

    def __post_init__(self) -> None:
        adversary = View(_ADVERSARY).velocity().offsets(_LANDMARKS).offsets([_AGENT])
        agent = View(_AGENT).velocity().offsets([_GOAL]).blank(3).offsets(_LANDMARKS).blank(6).offsets([_ADVERSARY])
        self._own_colour, self._landmark_colours = agent.blanks
        self._declare({"adversary_0": _PUSHER, "agent_0": _PUSHER}, [Body()] * 3, [adversary, agent])

    def _set_up(self, ids: Array) -> None:
        goal = self._choose(ids, len(_LANDMARKS))
        self._scatter(ids, range(_GOAL))
        self._points[ids, _GOAL] = self._points[ids, _LANDMARKS.start + goal]
        self.observation[ids, _AGENT, self._own_colour] = _AGENT_COLOURS[goal]
        self.observation[ids, _AGENT, self._landmark_colours] = _LANDMARK_COLOURS

    def _pay(self, ids: Array) -> None:
        distance = self._distance(ids, _AGENT, _GOAL)
        self.reward[ids, _AGENT] = -distance
        self.reward[ids, _ADVERSARY] = distance - self._distance(ids, _ADVERSARY, _GOAL)


parallel_env = SimplePush
