"""The ranking of poker hands.

A card is 13 times its suit plus its face, from the ace at 0 to the king at 12, and some cards are an int with a bit for
each. Some ranks are 13 bits, from the two up to the ace, so that of two equally many the better is the greater.
"""

from typing import Any

import numpy as np

from marlenv.jit import kernel

CARDS, RANKS = 52, 13
HIGH_CARD, PAIR, TWO_PAIR, THREE_OF_A_KIND, STRAIGHT, FLUSH, FULL_HOUSE, FOUR_OF_A_KIND, STRAIGHT_FLUSH = range(9)
KICKERS = 5, 3, 1, 2, 0, 0, 1, 1, 0
"""For each kind of hand, how many other ranks break a tie. That of a full house is its pair's."""
NOTHING: Any = np.int64(0)
"""No cards or ranks. For a plain 0, numba would compile each function that gets it once more."""


@kernel
def strength(cards: int) -> int:
    """A number for the best five of five to seven cards. The better hand has the greater, and equal hands the same."""
    once = twice = thrice = four_times = suited = NOTHING  # The ranks held at least so often, and those of a flush.
    for suit in range(4):
        ranks = ranks_in(cards, suit)
        four_times |= thrice & ranks
        thrice |= twice & ranks
        twice |= once & ranks
        once |= ranks
        if count(ranks) >= 5:
            suited = ranks
    if top_of_straight(suited):
        kind, ranks = STRAIGHT_FLUSH, top_of_straight(suited)
    elif four_times:
        kind, ranks = FOUR_OF_A_KIND, four_times
    elif thrice and count(twice) > 1:
        kind, ranks = FULL_HOUSE, best(thrice, 1)
    elif suited:
        kind, ranks = FLUSH, best(suited, 5)
    elif top_of_straight(once):
        kind, ranks = STRAIGHT, top_of_straight(once)
    elif thrice:
        kind, ranks = THREE_OF_A_KIND, thrice
    elif count(twice) > 1:
        kind, ranks = TWO_PAIR, best(twice, 2)
    else:
        kind, ranks = PAIR if twice else HIGH_CARD, twice
    kickers = best((twice if kind == FULL_HOUSE else once) & ~ranks, KICKERS[kind])
    return (kind << RANKS | ranks) << RANKS | kickers


@kernel
def ranks_in(cards: int, suit: int) -> int:
    """The ranks that are held in one suit."""
    faces = cards >> RANKS * suit & (1 << RANKS) - 1
    return faces >> 1 | (faces & 1) << RANKS - 1


@kernel
def top_of_straight(ranks: int) -> int:
    """The rank that the best five in a row end on, or 0. The ace also counts as one."""
    row = ranks << 1 | ranks >> RANKS - 1
    return best(row & row << 1 & row << 2 & row << 3 & row << 4, 1) >> 1


@kernel
def best(ranks: int, wanted: int) -> int:
    """So many of the highest of these ranks."""
    for _ in range(count(ranks) - wanted):
        ranks &= ranks - 1
    return ranks


@kernel
def count(ranks: int) -> int:
    """How many ranks these are."""
    found = 0
    while ranks:
        ranks &= ranks - 1
        found += 1
    return found
