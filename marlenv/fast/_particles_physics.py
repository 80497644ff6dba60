"""How the particles of the MPE tasks move.

A body is an agent or a landmark, and the agents come first. Kernels see a position or a velocity as one complex
number. They scale its two parts one by one, since a complex product would change the sign of a zero. The order of
all arithmetic is mpe2's, so that it rounds alike.
"""

import math
from typing import NamedTuple

import numpy as np

from marlenv.jit import kernel
from marlenv.layout.leaves import Array

MOVES = 5
"""Stay, left, right, down and up."""

_DIRECTIONS = np.array([0, complex(-1, 0), complex(1, 0), complex(0, -1), complex(0, 1)])
_TIME_STEP, _KEPT_SPEED = 0.1, 0.75
_STIFFNESS, _SOFTNESS = 100.0, 0.001

# A contact force fades with the gap between two bodies. Past the first gap it underflows to zero. Past the second it
# is below 1e-35, so it is rounded away when it is added to a force or a velocity above `_NOTICEABLE`.
_NO_FORCE_GAP, _FAINT_FORCE_GAP, _NOTICEABLE = 0.75, 0.08, 1e-12


class Body(NamedTuple):
    """An agent or a landmark. A body with no `thrust` stays where it is, and only `solid` bodies push each other."""

    radius: float = 0.05
    solid: bool = False
    thrust: float = 0.0
    top_speed: float = math.inf


def as_table(bodies: list[Body]) -> Array:
    """The bodies as records, which a kernel reads by the same names."""
    return np.array(bodies, np.dtype(list(Body.__annotations__.items()), align=True))


def as_points(pairs: Array) -> Array:
    """A complex view of an array whose last dimension is x and y."""
    return pairs.view(np.complex128)[..., 0]


@kernel
def squared(vector: complex) -> float:
    """The square of a vector's length."""
    return vector.real * vector.real + vector.imag * vector.imag


@kernel
def length(vector: complex) -> float:
    """A vector's length. `abs` would round it differently."""
    return math.sqrt(squared(vector))


@kernel
def _times(vector: complex, factor: float) -> complex:
    return complex(vector.real * factor, vector.imag * factor)


@kernel
def _over(vector: complex, divisor: float) -> complex:
    return complex(vector.real / divisor, vector.imag / divisor)


@kernel
def steer_by_choice(ids: Array, action: Array, direction: Array) -> None:
    """Write the direction that each agent's discrete action asks for."""
    for row in range(len(ids)):
        for agent in range(direction.shape[1]):
            direction[row, agent] = _DIRECTIONS[np.uint64(action[ids[row], agent]) % np.uint64(MOVES)]


@kernel
def _clipped(throttle: float) -> np.float32:
    return np.float32(min(max(throttle, 0.0), 1.0))


@kernel
def steer_by_throttles(ids: Array, action: Array, direction: Array) -> None:
    """Likewise for continuous actions. mpe2 clips them, and subtracts them in float32."""
    for row in range(len(ids)):
        env = ids[row]
        for agent in range(direction.shape[1]):
            across = _clipped(action[env, agent, 2]) - _clipped(action[env, agent, 1])
            upward = _clipped(action[env, agent, 4]) - _clipped(action[env, agent, 3])
            direction[row, agent] = complex(across + 0.0, upward + 0.0)  # Adding 0 turns -0 into 0.


@kernel
def _contact_force(offset: complex, touching: float) -> complex:
    """The push on a body at `offset` from another, which it would touch at the distance `touching`."""
    distance = length(offset)
    depth = (touching - distance) / _SOFTNESS
    tail = math.exp(-abs(depth))
    overlap = max(depth, 0.0) + (tail if tail < 2.0**-54 else math.log1p(tail))  # This is logaddexp(0, depth).
    return _times(_over(_times(offset, _STIFFNESS), distance), overlap * _SOFTNESS)


@kernel
def _is_under_way(force: complex, velocity: complex) -> bool:
    """Whether a faint force would be rounded away along both axes."""
    across, upward = max(abs(force.real), abs(velocity.real)), max(abs(force.imag), abs(velocity.imag))
    return min(across, upward) > _NOTICEABLE


@kernel
def move(ids: Array, direction: Array, position: Array, velocity: Array, bodies: Array, solids: Array) -> None:
    """Let one time step pass. `solids` lists the solid bodies."""
    agents = velocity.shape[1]
    force = np.empty(agents, np.complex128)
    for row in range(len(ids)):
        env = ids[row]
        for agent in range(agents):
            body, here = bodies[agent], position[env, agent]
            total = _times(direction[row, agent], body.thrust)
            if body.solid:
                close = 0  # This counts the agent itself.
                for index in range(len(solids)):
                    other = solids[index]
                    reach = body.radius + bodies[other].radius + _FAINT_FORCE_GAP
                    close += squared(here - position[env, other]) < reach * reach
                if close > 1 or not _is_under_way(total, velocity[env, agent]):
                    for index in range(len(solids)):
                        other = solids[index]
                        offset, touching = here - position[env, other], body.radius + bodies[other].radius
                        if np.int64(other) != agent and squared(offset) < (touching + _NO_FORCE_GAP) ** 2:
                            total += _contact_force(offset, touching)
            force[agent] = total
        for agent in range(agents):
            body, old = bodies[agent], velocity[env, agent]
            if body.thrust:
                position[env, agent] += _times(old, _TIME_STEP)  # mpe2 moves a body before it accelerates it.
                new = _times(old, _KEPT_SPEED) + _times(force[agent], _TIME_STEP)
                if body.top_speed < math.inf and length(new) > body.top_speed:
                    new = _times(_over(new, length(new)), body.top_speed)
                velocity[env, agent] = new
