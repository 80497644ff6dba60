"""`pcg.seeded` in one kernel. Every episode has a seed, and NumPy would take longer over it than over a step."""

from typing import Any

import numpy as np

from marlenv.data.chance.pcg import ABSORBING, EMITTING, HIGH, LOW, LOW_HALF, MIXING, SPARE, STEP_HIGH, STEP_LOW
from marlenv.data.leaves import Array
from marlenv.jit import _advanced, kernel

_0, _1, _16, _32, _63 = map(np.uint64, (0, 1, 16, 32, 63))
_KEEPING, _TAKING = map(np.uint64, MIXING)
# The values that the constant of each hash goes through, which are the same for every seed.
_ABSORBING, _EMITTING = (
    np.array([first * multiplier**turn % 2**32 for turn in range(17)], np.uint64)
    for first, multiplier in (ABSORBING, EMITTING)
)


@kernel
def _folded(word: Any) -> Any:
    word &= LOW_HALF
    return word ^ word >> _16


@kernel
def _hashed(word: Any, constants: Array, turn: int) -> Any:
    return _folded((word ^ constants[turn]) * constants[turn + 1])


@kernel
def _emitted(pool: Array, turn: int) -> Any:
    return _hashed(pool[turn % 4], _EMITTING, turn) | _hashed(pool[(turn + 1) % 4], _EMITTING, turn + 1) << _32


@kernel
def seed_generators(generators: Array, ids: Array, seeds: Array) -> None:
    """Give each of these envs the generator of its int64 seed. One with a negative seed keeps its own."""
    pool = np.empty(4, np.uint64)
    for place, env in enumerate(ids):
        if seeds[place] < 0:
            continue
        seed, turn = np.uint64(seeds[place]), 4
        pool[0], pool[1], pool[2], pool[3] = seed & LOW_HALF, seed >> _32, _0, _0
        for index in range(4):
            pool[index] = _hashed(pool[index], _ABSORBING, index)
        for source in range(4):
            for target in range(4):
                if source != target:
                    stirred, turn = _hashed(pool[source], _ABSORBING, turn), turn + 1
                    pool[target] = _folded(_KEEPING * pool[target] - _TAKING * stirred)
        high, low, step_high, step_low = _emitted(pool, 0), _emitted(pool, 2), _emitted(pool, 4), _emitted(pool, 6)
        step_high, step_low = step_high << _1 | step_low >> _63, step_low << _1 | _1
        low += step_low
        high, low, _ = _advanced(high + step_high + np.uint64(low < step_low), low, step_high, step_low)
        generators[env, HIGH], generators[env, LOW], generators[env, SPARE] = high, low, _0
        generators[env, STEP_HIGH], generators[env, STEP_LOW] = step_high, step_low
