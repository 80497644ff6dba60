"""The start of the SHA-512 of a number's digits, for many numbers at once.

Each hand's seed is hashed, and a call of `hashlib` for each would cost more than playing the hand. The names of the
steps are those of FIPS 180-4.
"""

import math
from typing import Any

import numpy as np

from marlenv.data.leaves import Array
from marlenv.jit import kernel

_ROUNDS, _BLOCK_WORDS = 80, 16
_PRIMES = [n for n in range(2, 410) if all(n % divisor for divisor in range(2, math.isqrt(n) + 1))]
_TEN = np.uint64(10)


def _root_fraction(number: int, degree: int) -> int:
    """The first 64 bits after the point of a root."""
    root = 0
    for bit in reversed(range(64 + 5)):
        if (root | 1 << bit) ** degree <= number << 64 * degree:
            root |= 1 << bit
    return root % 2**64


_FIRST_STATE = np.array([_root_fraction(prime, 2) for prime in _PRIMES[:8]], np.uint64)
_ROUND_CONSTANTS = np.array([_root_fraction(prime, 3) for prime in _PRIMES], np.uint64)


@kernel
def first_words(numbers: Array) -> Array:
    """For each uint64, the first eight bytes of the digest of its decimal digits, read as a big-endian uint64."""
    digests, words = np.empty(len(numbers), np.uint64), np.empty(_ROUNDS, np.uint64)
    for row in range(len(numbers)):
        _write_block(words, numbers[row])
        digests[row] = _compress(words)
    return digests


@kernel
def _write_block(words: Array, number: Any) -> None:
    """Write the digits, the byte that ends a message, and in the block's last word the message's length in bits."""
    digits, rest = 1, number // _TEN
    while rest:
        digits, rest = digits + 1, rest // _TEN
    for place in range(_BLOCK_WORDS):
        words[place] = 0
    words[_BLOCK_WORDS - 1] = 8 * digits
    _write_byte(words, digits, np.uint64(0x80))
    for place in range(digits - 1, -1, -1):
        _write_byte(words, place, np.uint64(0x30) + number % _TEN)
        number //= _TEN


@kernel
def _write_byte(words: Array, place: int, byte: Any) -> None:
    words[place >> 3] |= byte << np.uint64(56 - 8 * (place & 7))


@kernel
def _rotated(word: Any, bits: int) -> Any:
    return word >> np.uint64(bits) | word << np.uint64(64 - bits)


@kernel
def _compress(words: Array) -> Any:
    """The first word of the hash of the block with which `words` starts. The rest of `words` is overwritten."""
    a, b, c, d = _FIRST_STATE[0], _FIRST_STATE[1], _FIRST_STATE[2], _FIRST_STATE[3]
    e, f, g, h = _FIRST_STATE[4], _FIRST_STATE[5], _FIRST_STATE[6], _FIRST_STATE[7]
    for step in range(_ROUNDS):
        if step >= _BLOCK_WORDS:
            early, late = words[step - 15], words[step - 2]
            sigma_0 = _rotated(early, 1) ^ _rotated(early, 8) ^ early >> np.uint64(7)
            sigma_1 = _rotated(late, 19) ^ _rotated(late, 61) ^ late >> np.uint64(6)
            words[step] = words[step - 16] + sigma_0 + words[step - 7] + sigma_1
        choice, majority = g ^ e & (f ^ g), a & b | c & (a | b)
        sum_0 = _rotated(a, 28) ^ _rotated(a, 34) ^ _rotated(a, 39)
        sum_1 = _rotated(e, 14) ^ _rotated(e, 18) ^ _rotated(e, 41)
        mixed = h + sum_1 + choice + _ROUND_CONSTANTS[step] + words[step]
        a, b, c, d, e, f, g, h = mixed + sum_0 + majority, a, b, c, d + mixed, e, f, g
    return _FIRST_STATE[0] + a
