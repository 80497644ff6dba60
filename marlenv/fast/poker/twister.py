"""RLCard's source of chance: NumPy's `RandomState`, which is the Mersenne Twister MT19937, seeded through SHA-512.

A game's generator is a row of `twister`: its 624 words, and then the place of the next word to draw, which is 624
until it has a seed.
"""

import itertools
from typing import Any

import numpy as np

from marlenv.data.leaves import Array
from marlenv.fast.poker import sha512
from marlenv.jit import kernel

WORDS = PLACE = 624
UNSEEDED = np.zeros(WORDS + 1, np.uint32)

_PARTNER = 397  # How far ahead the word lies that a twist mixes in.
_WITH_KEY, _WITHOUT_KEY = 1664525, 1566083941  # The multipliers of the two rounds of seeding.
_LANES = 64  # How many generators are seeded side by side.
_VECTOR = 32  # Lanes are used in multiples of this, since one that is left over costs more than a whole vector.
_STRIP = 16  # How many words of each lane are copied out at a time, so that they stay in the cache. It divides 624.
_BEFORE_KEY = np.array(
    [*itertools.accumulate(range(1, WORDS), lambda a, i: ((a ^ a >> 30) * 1812433253 + i) % 2**32, initial=19650218)],
    np.uint32,
)


def keys_of(seeds: Array) -> Array:
    """Two words for each seed: the start of the SHA-512 of its digits. RLCard drops all but a seed's lowest 64 bits."""
    numbers = (seeds % 2**64 if seeds.dtype == object else seeds).astype(np.uint64)
    return sha512.first_words(numbers).byteswap().view(np.uint32).reshape(len(seeds), 2)


@kernel
def seed(twister: Array, ids: Array, keys: Array) -> None:
    """Give each of these games the generator `RandomState(key)`.

    Each word depends on the one before, so one generator would keep the processor waiting. Many are made at once, one
    in each column of `words`, which compiles to vector instructions.
    """
    words, stirs = np.empty((WORDS, _LANES), np.uint32), np.zeros((2, _LANES), np.uint32)
    for first in range(0, len(ids), _LANES):
        games = ids[first : first + _LANES]
        for lane in range(len(games)):
            low, high = keys[first + lane, 0], keys[first + lane, 1]
            # RLCard leaves out a high word of 0, and a key of one word is stirred in on every step.
            stirs[0, lane], stirs[1, lane] = low, high + np.uint32(1) if high else low
        _stir(words, stirs, len(games) + -len(games) % _VECTOR)
        _hand_out(words.reshape(-1), twister, games)


@kernel
def _stir(words: Array, stirs: Array, lanes: int) -> None:
    """Go twice round words 1 to 623 of each lane: first with its key, and then without. Word 1 ends each round."""
    latest = np.full(_LANES, _BEFORE_KEY[0], np.uint32)
    for step in range(WORDS - 1):
        row, parity, start = np.uint64(1 + step), np.uint64(step & 1), _BEFORE_KEY[1 + step]
        for lane in range(lanes):
            latest[lane] = words[row, lane] = (start ^ _spread(latest[lane], _WITH_KEY)) + stirs[parity, lane]
    for lane in range(lanes):
        latest[lane] = words[1, lane] = (words[1, lane] ^ _spread(latest[lane], _WITH_KEY)) + stirs[1, lane]
    for place in range(2, WORDS + 1):
        row = np.uint64(place if place < WORDS else 1)
        for lane in range(lanes):
            latest[lane] = words[row, lane] = (words[row, lane] ^ _spread(latest[lane], _WITHOUT_KEY)) - np.uint32(row)


@kernel
def _spread(word: Any, multiplier: int) -> Any:
    return np.uint32(np.uint32(word ^ word >> np.uint32(30)) * np.uint32(multiplier))


@kernel
def _hand_out(words: Array, twister: Array, games: Array) -> None:
    """Copy each lane of the flattened words to its game."""
    for strip in range(0, WORDS, _STRIP):
        for lane in range(len(games)):
            game = np.uint64(games[lane])
            for offset in range(_STRIP):
                place = np.uint64(strip + offset)
                twister[game, place] = words[place * np.uint64(_LANES) + np.uint64(lane)]
    for game in games:
        twister[game, 0], twister[game, PLACE] = 1 << 31, 0


@kernel
def _draw(twister: Array, game: int, place: Any) -> tuple[Any, Any]:
    """The 32 bits at `place`, and the next place. A word is twisted only as it is drawn: a hand needs few of them."""
    at = np.int64(place)  # As an index, an unsigned number is spared the test for a negative one.
    following = np.uint64(0 if at == WORDS - 1 else at + 1)
    partner = np.uint64(at + (_PARTNER if at < WORDS - _PARTNER else _PARTNER - WORDS))
    joined = np.int64(twister[game, place]) & 0x80000000 | np.int64(twister[game, following]) & 0x7FFFFFFF
    bits = np.int64(twister[game, partner]) ^ joined >> 1 ^ (joined & 1) * 0x9908B0DF
    twister[game, place] = bits
    bits ^= bits >> 11
    bits ^= bits << 7 & 0x9D2C5680
    bits ^= bits << 15 & 0xEFC60000
    return bits ^ bits >> 18, following


@kernel
def fetch(twister: Array, ids: Array) -> int:
    """Bring the words that these games draw next into the cache, all at once. The result only keeps the reads."""
    mixed = 0
    for game in ids:
        at = np.int64(twister[game, PLACE])
        mixed ^= twister[game, at] ^ twister[game, (at + _PARTNER) % WORDS]
    return mixed


@kernel
def _span(most: int) -> int:
    """All the bits that a number up to `most` can have. `most` is below 256."""
    most |= most >> 1
    most |= most >> 2
    return most | most >> 4


@kernel
def pick(twister: Array, game: int, choices: int) -> int:
    """What `RandomState.randint(choices)` gives, for 2 to 256 choices."""
    place, drawn = np.uint64(twister[game, PLACE]), choices
    while drawn >= choices:
        bits, place = _draw(twister, game, place)
        drawn = bits & _span(choices - 1)
    twister[game, PLACE] = place
    return drawn


@kernel
def shuffle(twister: Array, deck: Array, game: int, needed: int) -> None:
    """Make the last `needed` cards of a game's deck those of `RandomState.permutation`, and take all of its draws."""
    place, last = np.uint64(twister[game, PLACE]), deck.shape[1] - 1
    for card in range(last + 1):
        deck[game, card] = card
    span, unneeded = _span(last), last - needed
    while last:
        bits, place = _draw(twister, game, place)
        drawn = bits & span
        if last > unneeded:
            other = min(drawn, last)  # A draw that is too large swaps nothing, which is quicker than a branch.
            deck[game, last], deck[game, other] = deck[game, other], deck[game, last]
        last -= drawn <= last
        span >>= last <= span >> 1
    twister[game, PLACE] = place
