"""What a player of Hanabi sees: one vector of zeros and ones, in which players are counted from the viewer on.

The vector is put together as bits, 32 to a word of `seen`, since that is twice as fast as writing its floats part by
part. Each function sets its part from the place `at`, and returns where the next begins.
"""

from typing import Any

import numpy as np

from marlenv.data.leaves import Array
from marlenv.fast.hanabi.rules import (
    CARD,
    COLOUR,
    EARNED,
    HINT,
    KIND,
    MOVER,
    NAMED,
    NONE,
    RANK,
    SCORED,
    SLOT,
    TARGET,
    TOUCHED,
    Rules,
    Table,
    card_at,
    copies,
    seated,
    total,
)
from marlenv.jit import kernel

KINDS_OF_MOVE = 4
MOST_COLOURS = 5
WORD = 32
_ZERO: Any = np.int64(0)  # A kernel that is given a plain 0 is compiled once more for that value.


def view_size(rules: Rules, with_knowledge: bool) -> int:
    """The length of the vector."""
    cards, traits, held = rules.colours * rules.ranks, rules.colours + rules.ranks, rules.players * rules.hand_size
    hands = (held - rules.hand_size) * cards + rules.players
    board = rules.deck_size - held + cards + rules.max_tokens + rules.max_lives + rules.deck_size
    move = 2 * rules.players + KINDS_OF_MOVE + traits + 2 * rules.hand_size + cards + 2
    return hands + board + move + with_knowledge * held * (cards + traits)


@kernel
def some_of(seen: Array, at: int, size: int, bits: int) -> int:
    """Set a place for each bit, of at most a word."""
    word, moved = np.uintp(at >> 5), (bits & (1 << size) - 1) << (at & WORD - 1)
    seen[word] |= moved & (1 << WORD) - 1
    seen[word + np.uintp(1)] |= moved >> WORD
    return at + size


@kernel
def one_of(seen: Array, at: int, size: int, value: int) -> int:
    """Set the place of a value, unless it is negative."""
    return some_of(seen, at, size, (value >= 0) << (value & WORD - 1))


@kernel
def tally(seen: Array, at: int, size: int, count: int) -> int:
    """Set the first `count` places."""
    count = min(count, size)
    for done in range(0, count, WORD):
        some_of(seen, at + done, min(count - done, WORD), (1 << WORD) - 1)
    return at + size


@kernel
def show_hands(seen: Array, hands: Array, rules: Rules, game: int, viewer: int) -> int:
    """The others' cards, and then who is a card short. Even a seer finds its own cards only among the knowledge."""
    at = short = _ZERO
    for seat in range(rules.players):
        player = seated(viewer, seat, rules.players)
        short |= int(hands[game, player, -1, COLOUR] < 0) << seat
        for slot in range(rules.hand_size if seat else 0):
            at = one_of(seen, at, rules.colours * rules.ranks, card_at(hands, rules, game, player, slot))
    return some_of(seen, at, rules.players, short)


@kernel
def show_board(seen: Array, at: int, table: Table, rules: Rules, game: int) -> int:
    """The size of the deck, the top of each firework, the tokens, the lives and the discards."""
    at = tally(seen, at, rules.deck_size - rules.players * rules.hand_size, total(table.deck, game))
    for colour in range(rules.colours):
        at = one_of(seen, at, rules.ranks, table.fireworks[game, colour] - 1)
    at = tally(seen, at, rules.max_tokens, table.tokens[game])
    at = tally(seen, at, rules.max_lives, table.lives[game])
    for colour in range(rules.colours):
        pile = size = _ZERO
        for rank in range(rules.ranks):
            pile |= (1 << int(table.discards[game, colour * rules.ranks + rank])) - 1 << size
            size += copies(rank, rules.ranks)
        at = some_of(seen, at, size, pile)
    return at


@kernel
def show_move(seen: Array, at: int, move: Array, rules: Rules, game: int, viewer: int) -> int:
    """The last move."""
    kind, back = move[game, KIND], rules.players - viewer
    at = one_of(seen, at, rules.players, seated(move[game, MOVER], back, rules.players) if kind >= 0 else NONE)
    at = one_of(seen, at, KINDS_OF_MOVE, kind)
    at = one_of(seen, at, rules.players, seated(move[game, TARGET], back, rules.players) if kind >= HINT else NONE)
    at = one_of(seen, at, rules.colours, move[game, NAMED] if kind == HINT + COLOUR else NONE)
    at = one_of(seen, at, rules.ranks, move[game, NAMED] if kind == HINT + RANK else NONE)
    at = some_of(seen, at, rules.hand_size, move[game, TOUCHED])
    at = one_of(seen, at, rules.hand_size, move[game, SLOT])
    at = one_of(seen, at, rules.colours * rules.ranks, move[game, CARD])
    return some_of(seen, at, 2, move[game, SCORED] + 2 * move[game, EARNED])


@kernel
def show_knowledge(seen: Array, at: int, possible: Array, told: Array, rules: Rules, game: int, viewer: int) -> int:
    """For each card in each hand: the cards that it may be, its colour if told, and its rank if told.

    A trait that is known only because hints have ruled out the rest does not count as told.
    """
    for seat in range(rules.players):
        player = seated(viewer, seat, rules.players)
        for slot in range(rules.hand_size):
            colours, ranks = int(possible[game, player, slot, COLOUR]), int(possible[game, player, slot, RANK])
            cards = _ZERO
            for colour in range(MOST_COLOURS):  # A loop of a fixed length is unrolled.
                cards |= (colours >> colour & 1) * ranks << colour * rules.ranks
            at = some_of(seen, at, rules.colours * rules.ranks, cards)
            at = some_of(seen, at, rules.colours, colours * told[game, player, slot, COLOUR])
            at = some_of(seen, at, rules.ranks, ranks * told[game, player, slot, RANK])
    return at


@kernel
def unpack(seen: Array, observation: Array, game: int, viewer: int) -> None:
    """Write the bits as floats, and clear them."""
    whole, rest = divmod(observation.shape[2], WORD)
    for word in range(whole):
        bits = seen[word]
        for place in range(WORD):  # This compiles to a few vector instructions.
            observation[game, viewer, np.uintp(WORD * word + place)] = 1.0 if bits & 1 << place else 0.0
    for place in range(rest):
        observation[game, viewer, np.uintp(WORD * whole + place)] = 1.0 if seen[whole] & 1 << place else 0.0
    for word in range(len(seen)):
        seen[word] = 0


@kernel
def show(ids: Array, table: Table, rules: Rules, observation: Array) -> None:
    """Write what each player of these games sees. A minimal observation ends before the knowledge."""
    seen = np.zeros(observation.shape[2] // WORD + 2, np.int64)
    for game in ids:
        for viewer in range(rules.players):
            at = show_hands(seen, table.hands, rules, game, viewer)
            at = show_board(seen, at, table, rules, game)
            at = show_move(seen, at, table.move, rules, game, viewer)
            if at < observation.shape[2]:
                show_knowledge(seen, at, table.possible, table.told, rules, game, viewer)
            unpack(seen, observation, game, viewer)
