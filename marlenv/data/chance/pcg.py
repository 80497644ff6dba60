"""NumPy's default generator, for thousands of envs at once.

A `Generator` serves one env, and takes microseconds to seed and to call. Here each env's generator is a row of
five uint64: the halves of PCG64's state, those of its increment, and a spare 32-bit draw. The numbers are the same.
"""

from collections.abc import Callable, Sequence

import numpy as np

from marlenv.data.leaves import Array

WORDS = 5
HIGH, LOW, STEP_HIGH, STEP_LOW, SPARE = range(WORDS)
MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645
HAS_SPARE = np.uint64(1 << 32)
LOW_HALF = np.uint64(0xFFFFFFFF)

_1, _11, _32, _58, _63 = map(np.uint64, (1, 11, 32, 58, 63))

FEW = 12
"""Up to this many envs, a generator of NumPy's own for each is quicker."""

# The constants of NumPy's `SeedSequence`: a first value and a multiplier for each of its two hashes, and two to mix.
ABSORBING, EMITTING, MIXING = (0x43B0D7E5, 0x931E8875), (0x8B51F9DD, 0x58F38DED), (0xCA01F9DD, 0x4973F715)


def hashed(entropy: Sequence[Array], count: int) -> list[Array]:
    """What `SeedSequence(entropy).generate_state(count)` gives, where each word is an array over envs."""
    absorb, emit = _hasher(*ABSORBING), _hasher(*EMITTING)
    words = [word.astype(np.uint32) for word in entropy] + [np.zeros(1, np.uint32)] * (4 - len(entropy))
    pool = [absorb(word) for word in words[:4]]
    for source in range(len(words)):
        for target in range(4):
            if source != target:
                stirred = absorb(pool[source] if source < 4 else words[source])
                pool[target] = _folded(np.uint32(MIXING[0]) * pool[target] - np.uint32(MIXING[1]) * stirred)
    return [emit(pool[index % 4]) for index in range(count)]


def seeded(seeds: Array, spawn_key: tuple[int, ...] = ()) -> Array:
    """A generator for each seed, like `default_rng(SeedSequence(seed, spawn_key=spawn_key))`."""
    if seeds.dtype == object or len(seeds) <= FEW:
        sequences = (np.random.SeedSequence(seed, spawn_key=spawn_key) for seed in seeds.tolist())
        return np.array([row_of(np.random.PCG64(one)) for one in sequences], np.uint64).reshape(-1, WORDS)
    entropy = [seeds, seeds >> 32, *(np.array([word]) for word in (0, 0, *spawn_key))]
    halves = [word.astype(np.uint64) for word in hashed(entropy, 8)]
    high, low, step_high, step_low = (halves[index] | halves[index + 1] << _32 for index in range(0, 8, 2))
    step_high, step_low = step_high << _1 | step_low >> _63, step_low << _1 | _1
    high, low = _advanced(*_sum(high, low, step_high, step_low), step_high, step_low)
    return np.stack([high, low, step_high, step_low, np.zeros_like(low)], 1)


def row_of(generator: np.random.PCG64) -> list[int]:
    """The row of a generator that holds no spare draw."""
    state = generator.state["state"]
    return [*divmod(state["state"], 1 << 64), *divmod(state["inc"], 1 << 64), 0]


def skipped(generators: Array, counts: Array) -> Array:
    """These generators after so many 64-bit draws each, like `PCG64.advance`. They must hold no spare draw."""
    high, low, step_high, step_low, spare = generators.T
    jump_high, jump_low, times = step_high, step_low, MULTIPLIER
    while counts.any():  # Two jumps of one length make a jump of twice that, with its own multiplier and increment.
        moved, odd = _advanced(high, low, jump_high, jump_low, times), counts & 1 == 1
        high, low = np.where(odd, moved[0], high), np.where(odd, moved[1], low)
        jump_high, jump_low = _advanced(jump_high, jump_low, jump_high, jump_low, times)
        times, counts = times * times % (1 << 128), counts >> 1
    return np.stack([high, low, step_high, step_low, spare], 1)


def uniform(generators: Array, ids: Array, count: int) -> Array:
    """`[len(ids), count]` draws from [0, 1), like `Generator.random`."""
    return (raw(generators, ids, count) >> _11) * 2.0**-53


def below(generators: Array, ids: Array, limits: Array) -> Array:
    """One draw for each env from 0 up to its limit, like `Generator.integers`. Limits go from 1 to 2**32."""
    drawn, limits = np.zeros(len(ids), np.int64), limits.astype(np.uint64)
    waiting = np.flatnonzero(limits > _1)
    while len(waiting):  # Lemire's method: scale a 32-bit draw, and reject the few that would bias it.
        limit = limits[waiting]
        scaled = _half(generators, ids[waiting]) * limit
        drawn[waiting] = scaled >> _32
        waiting = waiting[scaled & LOW_HALF < HAS_SPARE % limit]
    return drawn


def up_to(generators: Array, ids: Array, most: int) -> Array:
    """One draw for each env from 0 to `most`, as `Generator.shuffle` makes them. `most` is from 1 to 2**32 - 1."""
    drawn, waiting = np.empty(len(ids), np.int64), np.arange(len(ids))
    while len(waiting):  # Keep as many bits as `most` has, and reject what is too large.
        drawn[waiting] = _half(generators, ids[waiting]) & np.uint64((1 << most.bit_length()) - 1)
        waiting = waiting[drawn[waiting] > most]
    return drawn


def _half(generators: Array, ids: Array) -> Array:
    """32 bits for each env: its spare ones, or else the lower half of a new draw."""
    half: Array = generators[ids, SPARE]
    lacking = half == 0
    bits = raw(generators, ids[lacking], 1)[:, 0]
    half[lacking] = bits
    generators[ids, SPARE] = 0
    generators[ids[lacking], SPARE] = bits >> _32 | HAS_SPARE
    return half & LOW_HALF


def raw(generators: Array, ids: Array, count: int) -> Array:
    """`[len(ids), count]` draws of 64 bits, like `PCG64.random_raw`."""
    high, low, step_high, step_low, _ = generators.take(ids, 0).T.copy()
    bits = np.empty((len(ids), count), np.uint64)
    for column in bits.T:
        high, low = _advanced(high, low, step_high, step_low)
        mixed, turn = high ^ low, high >> _58
        column[...] = mixed >> turn | mixed << (-turn & _63)
    generators[ids, HIGH], generators[ids, LOW] = high, low
    return bits


def _advanced(
    high: Array, low: Array, step_high: Array, step_low: Array, times: int = MULTIPLIER
) -> tuple[Array, Array]:
    """`state * times + increment`, in 128 bits."""
    times_high, times_low = map(np.uint64, divmod(times, 1 << 64))
    upper, lower = low >> _32, low & LOW_HALF
    middle = upper * (times_low & LOW_HALF) + (lower * (times_low & LOW_HALF) >> _32)
    other = lower * (times_low >> _32) + (middle & LOW_HALF)
    carry = upper * (times_low >> _32) + (middle >> _32) + (other >> _32)
    return _sum(high * times_low + low * times_high + carry, low * times_low, step_high, step_low)


def _sum(high: Array, low: Array, other_high: Array, other_low: Array) -> tuple[Array, Array]:
    total = low + other_low
    return high + other_high + (total < low), total


def _hasher(constant: int, multiplier: int) -> Callable[[Array], Array]:
    """A hash of 32-bit words whose constant moves on with each call."""

    def hash_word(word: Array) -> Array:
        nonlocal constant
        before, constant = constant, constant * multiplier % (1 << 32)
        return _folded((word ^ np.uint32(before)) * np.uint32(constant))

    return hash_word


def _folded(word: Array) -> Array:
    return word ^ word >> np.uint32(16)  # type: ignore[no-any-return]
