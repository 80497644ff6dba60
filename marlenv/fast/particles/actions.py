"""What the actions of the MPE tasks mean.

A discrete action is `word * MOVES + move`, or only the word for an agent that cannot move. A continuous one is a
throttle for each move and then a loudness for each word, all clipped to between 0 and 1.
"""

import numpy as np

from marlenv.data.leaves import Array
from marlenv.fast.particles.physics import times
from marlenv.jit import kernel

MOVES = 5
_STAY, _LEFT, _RIGHT, _DOWN, _UP = range(MOVES)
_DIRECTIONS = np.array([0, complex(-1, 0), complex(1, 0), complex(0, -1), complex(0, 1)])


@kernel
def _clipped(amount: float) -> np.float32:
    return np.float32(min(max(amount, 0.0), 1.0) + 0.0)  # Adding 0 turns -0 into 0, as mpe2's noise of 0 does.


@kernel
def discrete_thrusts(ids: Array, action: Array, bodies: Array) -> Array:
    """`[len(ids), agents]`: the force with which each agent drives itself."""
    force = np.empty((len(ids), action.shape[1]), np.complex128)
    for row in range(len(ids)):
        for agent in range(action.shape[1]):
            direction = _DIRECTIONS[np.uint64(action[ids[row], agent]) % np.uint64(MOVES)]
            force[row, agent] = times(direction, bodies[agent].thrust)
    return force


@kernel
def continuous_thrusts(ids: Array, action: Array, bodies: Array) -> Array:
    """Likewise for continuous actions. mpe2 subtracts opposite throttles in float32, and goes on in float64."""
    force = np.empty((len(ids), action.shape[1]), np.complex128)
    for row in range(len(ids)):
        env = ids[row]
        for agent in range(action.shape[1]):
            across = np.float64(_clipped(action[env, agent, _RIGHT]) - _clipped(action[env, agent, _LEFT]))
            upward = np.float64(_clipped(action[env, agent, _UP]) - _clipped(action[env, agent, _DOWN]))
            force[row, agent] = times(complex(across, upward), bodies[agent].thrust)
    return force


@kernel
def say_word(ids: Array, action: Array, message: Array, speaker: int, moves: int) -> None:
    """Write the message in the discrete action of a speaker that has this many `moves`."""
    for env in ids:
        said = action[env, speaker] // MOVES if moves else action[env, speaker]
        for word in range(message.shape[2]):
            message[env, speaker, word] = word == said


@kernel
def say_blend(ids: Array, action: Array, message: Array, speaker: int, moves: int) -> None:
    """Likewise for a continuous action."""
    for env in ids:
        for word in range(message.shape[2]):
            message[env, speaker, word] = _clipped(action[env, speaker, moves + word])
