"""How the particles of the MPE tasks move.

A body is an agent or a landmark, and the agents come first. Kernels see a position or a velocity as one complex
number. They scale its two parts one by one, since a complex product would change the sign of a zero. The order of
all arithmetic is mpe2's, so that it rounds alike.
"""

import math
from typing import NamedTuple

import numpy as np

from marlenv.data.leaves import Array
from marlenv.jit import kernel

BATCH = 128
"""The kernels that cost most loop over this many envs innermost, which is quick while their rows stay in the cache."""

_TIME_STEP, _KEPT_SPEED = 0.1, 0.75
_STIFFNESS, _SOFTNESS = 100.0, 0.001

# A contact force fades with the gap between two bodies. Past the first gap it underflows to zero. Past the second it
# is below 1e-27, so it is rounded away when it is added to a force or a velocity above `_NOTICEABLE`.
_NO_FORCE_GAP, _FAINT_FORCE_GAP, _NOTICEABLE = 0.75, 0.06, 1e-6


class Body(NamedTuple):
    """An agent or a landmark. An agent with no `thrust` cannot move itself, and only `solid` bodies push each other."""

    radius: float = 0.05
    solid: bool = False
    thrust: float = 0.0
    top_speed: float = math.inf


def as_table(bodies: list[Body]) -> Array:
    """The bodies as records, which a kernel reads by the same names."""
    return np.array(bodies, np.dtype((np.record, np.dtype(list(Body.__annotations__.items()), align=True))))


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
def times(vector: complex, factor: float) -> complex:
    """A vector scaled by a factor."""
    return complex(vector.real * factor, vector.imag * factor)


@kernel
def _over(vector: complex, divisor: float) -> complex:
    return complex(vector.real / divisor, vector.imag / divisor)


@kernel
def _contact_force(offset: complex, touching: float) -> complex:
    """The push on a body at `offset` from another, which it would touch at the distance `touching`."""
    distance = length(offset)
    depth = (touching - distance) / _SOFTNESS
    tail = math.exp(-abs(depth))
    overlap = max(depth, 0.0) + (tail if tail < 2.0**-54 else math.log1p(tail))  # This is logaddexp(0, depth).
    return times(_over(times(offset, _STIFFNESS), distance), overlap * _SOFTNESS)


@kernel
def _is_under_way(force: complex, velocity: complex) -> bool:
    """Whether a faint force would be rounded away along both axes."""
    across, upward = max(abs(force.real), abs(velocity.real)), max(abs(force.imag), abs(velocity.imag))
    return min(across, upward) > _NOTICEABLE


@kernel
def _add_contacts(ids: Array, agent: int, force: Array, position: Array, velocity: Array, bodies: Array) -> None:
    """Add the pushes of other bodies to the force on a solid agent, in the envs where they can change its motion.

    The envs that need a push worked out are listed without a branch, which could not be predicted.
    """
    affected, pushed = np.empty(len(ids), np.bool_), np.empty(len(ids), np.uint64)
    for row in range(len(ids)):
        affected[row] = not _is_under_way(force[row, agent], velocity[ids[row], agent])
    for other in range(len(bodies)):
        if other != agent and bodies[other].solid:
            near = (bodies[agent].radius + bodies[other].radius + _FAINT_FORCE_GAP) ** 2
            for row in range(len(ids)):
                affected[row] |= squared(position[ids[row], agent] - position[ids[row], other]) < near
    rows, count = np.empty(len(ids), np.uint64), 0
    for row in range(len(ids)):
        rows[count] = row
        count += affected[row]
    for other in range(len(bodies)):
        if other != agent and bodies[other].solid:
            touching, pushes = bodies[agent].radius + bodies[other].radius, 0
            for index in range(count):
                env, pushed[pushes] = ids[rows[index]], rows[index]
                pushes += squared(position[env, agent] - position[env, other]) < (touching + _NO_FORCE_GAP) ** 2
            for index in range(pushes):
                env = ids[pushed[index]]
                force[pushed[index], agent] += _contact_force(position[env, agent] - position[env, other], touching)


@kernel
def _accelerated(velocity: complex, force: complex, top_speed: float) -> complex:
    new = times(velocity, _KEPT_SPEED) + times(force, _TIME_STEP)
    if squared(new) > 0.99 * top_speed * top_speed and length(new) > top_speed:  # The first test spares most roots.
        return times(_over(new, length(new)), top_speed)
    return new


@kernel
def move(all_ids: Array, forces: Array, position: Array, velocity: Array, bodies: Array) -> None:
    """Let one time step pass. `forces` holds the agents' own thrusts, in the order of the ids, and is used up."""
    for start in range(0, len(all_ids), BATCH):
        ids, force = all_ids[start : start + BATCH], forces[start : start + BATCH]
        for agent in range(velocity.shape[1]):
            if bodies[agent].solid:
                _add_contacts(ids, agent, force, position, velocity, bodies)
        for agent in range(velocity.shape[1]):
            top_speed = bodies[agent].top_speed
            for row in range(len(ids)):
                env = ids[row]
                position[env, agent] += times(velocity[env, agent], _TIME_STEP)  # mpe2 moves before it accelerates.
                velocity[env, agent] = _accelerated(velocity[env, agent], force[row, agent], top_speed)
