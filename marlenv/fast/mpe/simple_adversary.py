"""The twin of simple_adversary: a team nears a goal without showing an adversary which landmark it is."""

from dataclasses import dataclass

import numpy as np

from marlenv._errors import require_count
from marlenv.data.leaves import Array
from marlenv.fast.particles.physics import Body
from marlenv.fast.particles.views import View
from marlenv.fast.particles.world import SightedParticles, numbered, require_room_for

_ADVERSARY = 0


@dataclass(eq=False, repr=False, kw_only=True)
class SimpleAdversary(SightedParticles):
    """The adversary pays its distance from the goal. The team earns that, less the distance of its nearest member."""

    N: int = 2

    def __post_init__(self) -> None:
        count = require_count("N", self.N)
        require_room_for(count + 1, 2 * count + 1, N=count)
        agents, self._team = range(count + 1), range(1, count + 1)
        self._landmarks = range(count + 1, 2 * count + 1)
        self._goal = self._landmarks.stop
        views = [View(_ADVERSARY), *(View(agent).offsets([self._goal]) for agent in self._team)]
        self._declare(
            {"adversary_0": Body(thrust=5.0)} | numbered("agent", count, Body(thrust=5.0)),
            [Body()] * (count + 1),
            [view.offsets(self._landmarks).offsets(agents) for view in views],
        )

    def _set_up(self, ids: Array) -> None:
        goal = self._choose(ids, len(self._landmarks))
        self._scatter(ids, range(self._goal))
        self._points[ids, self._goal] = self._points[ids, self._landmarks.start + goal]

    def _pay(self, ids: Array) -> None:
        adversary = self._distance(ids, _ADVERSARY, self._goal)
        nearest = np.min([self._distance(ids, agent, self._goal) for agent in self._team], 0)
        self.reward[ids, _ADVERSARY] = -adversary
        self.reward[ids, self._team.start :] = (adversary - nearest)[:, None]


parallel_env = SimpleAdversary
