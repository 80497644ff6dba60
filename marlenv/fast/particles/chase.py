"""What the two chases, simple_tag and simple_world_comm, have in common."""

import math

from marlenv.fast.particles.physics import Body
from marlenv.jit import kernel

HUNTER = Body(0.075, solid=True, thrust=3.0, top_speed=1.0)
OBSTACLE = Body(0.2, solid=True)
LANDMARK_REACH = 0.9
"""How far from the centre a landmark can lie, along each axis."""


def prey(radius: float) -> Body:
    """One of the hunted agents, which are faster than the hunters."""
    return Body(radius, solid=True, thrust=4.0, top_speed=1.3)


@kernel
def straying(coordinate: float) -> float:
    """The fine of a prey that nears or passes the edge of the field along one axis."""
    out = abs(coordinate)
    if out < 1.0:
        return max(out - 0.9, 0.0) * 10
    return min(math.exp(2 * out - 2), 10.0)
