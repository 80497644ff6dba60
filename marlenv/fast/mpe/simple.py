"""The twin of simple: one agent walks to one landmark."""

from dataclasses import dataclass

from marlenv.data.leaves import Array
from marlenv.fast.particles.physics import Body
from marlenv.fast.particles.views import View
from marlenv.fast.particles.world import Particles

_AGENT, _LANDMARK = range(2)


@dataclass(eq=False, repr=False, kw_only=True)
class Simple(Particles):
    """The agent pays the square of its distance from the landmark."""

    def __post_init__(self) -> None:
        self._declare({"agent_0": Body(thrust=5.0)}, [Body()], [View(_AGENT).velocity().offsets([_LANDMARK])])

    def _pay(self, ids: Array) -> None:
        self.reward[ids, _AGENT] = -self._squared_distance(ids, _AGENT, _LANDMARK)


parallel_env = Simple
