"""The twin of simple_spread: agents cover as many landmarks as they are, and avoid each other."""

import math
from dataclasses import dataclass

from marlenv._errors import require_count
from marlenv.data.leaves import Array
from marlenv.fast.particles.physics import Body, length, squared
from marlenv.fast.particles.views import View
from marlenv.fast.particles.world import SightedParticles, numbered, require_room_for
from marlenv.jit import kernel

_RADIUS = 0.15
_COVERED = 0.1  # A landmark is covered by an agent that is nearer than this.


@dataclass(eq=False, repr=False, kw_only=True)
class SimpleSpread(SightedParticles):
    """All pay for each landmark's distance from the nearest agent, and each pays for its own collisions."""

    N: int = 3
    local_ratio: float = 0.5
    curriculum: bool = False
    terminate_on_success: bool = False

    def __post_init__(self) -> None:
        count = require_count("N", self.N)
        require_room_for(count, 2 * count, N=count)
        agents, landmarks = range(count), range(count, 2 * count)
        silence = 2 * (count - 1)  # mpe2 shows a message of two words from each other agent, but none can speak.
        self._declare(
            numbered("agent", count, Body(_RADIUS, solid=True, thrust=5.0)),
            [Body()] * count,
            [View(agent).velocity().position().offsets(landmarks).offsets(agents).blank(silence) for agent in agents],
        )

    def _pay(self, ids: Array) -> None:
        _pay(ids, self._points, self.reward, self.terminated, float(self.local_ratio), bool(self.terminate_on_success))


@kernel
def _pay(ids: Array, position: Array, reward: Array, terminated: Array, local_ratio: float, can_win: bool) -> None:
    agents = reward.shape[1]
    for env in ids:
        shared, widest = 0.0, 0.0
        for landmark in range(agents, 2 * agents):
            nearest = math.inf
            for agent in range(agents):
                nearest = min(nearest, squared(position[env, agent] - position[env, landmark]))
            shared -= math.sqrt(nearest)
            widest = max(widest, math.sqrt(nearest))
        for agent in range(agents):
            for other in range(agent):
                collide = length(position[env, agent] - position[env, other]) < 2 * _RADIUS
                reward[env, agent] -= collide
                reward[env, other] -= collide
        for agent in range(agents):
            reward[env, agent] = shared * (1 - local_ratio) + reward[env, agent] * local_ratio
            terminated[env, agent] = can_win and widest < _COVERED


parallel_env = SimpleSpread
