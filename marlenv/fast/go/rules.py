"""The rules of Go over one game's stones: no suicide, simple ko and area scoring.

A board is flat, with a ring of `EDGE` round it, so a point's neighbours are 1 and `width` away. Stones that touch form
a chain, which is named for one of its points. `breaths` holds, for each chain, how many times one of its stones
touches an empty point. That counts some liberties twice, and so is cheap to keep. It is still enough for the rules: a
point is a chain's last liberty just when it accounts for all of the chain's breaths.
"""

import numpy as np

from marlenv.data.leaves import Array
from marlenv.jit import kernel

EMPTY, BLACK, WHITE, EDGE = 0, 1, 2, 4
STONE = BLACK | WHITE
NOWHERE = 0  # A point of the edge. It is also the chain of every point without a stone.


@kernel
def neighbours(point: int, width: int) -> tuple[int, int, int, int]:
    """The four points that touch this one."""
    return point - width, point - 1, point + 1, point + width


@kernel
def chain_at(chains: Array, game: int, point: int) -> int:
    """The chain of a stone. It is always an index into the board, whatever was written to `chains`."""
    return min(int(chains[game, point]), chains.shape[1] - 1)


@kernel
def is_last_liberty(chains: Array, breaths: Array, game: int, point: int, chain: int, width: int) -> bool:
    """Whether this empty point is the only one that the chain touches."""
    touches = 0
    for near in neighbours(point, width):
        touches += chains[game, near] == chain
    return breaths[game, chain] == touches  # type: ignore[no-any-return]


@kernel
def is_suicide(board: Array, chains: Array, breaths: Array, game: int, point: int, colour: int, width: int) -> bool:
    """Whether a stone here, with no empty neighbour, would neither capture nor join a chain with another liberty."""
    survives = False
    for near in neighbours(point, width):
        doomed = is_last_liberty(chains, breaths, game, point, chain_at(chains, game, near), width)
        survives |= board[game, near] == (STONE - colour if doomed else colour)
    return not survives


@kernel
def join(chains: Array, breaths: Array, game: int, chain: int, other: int) -> None:
    """Make `other` part of `chain`."""
    breaths[game, chain] += breaths[game, other]
    for point in range(chains.shape[1]):
        chains[game, point] = chain if chains[game, point] == other else chains[game, point]


@kernel
def capture(board: Array, chains: Array, breaths: Array, game: int, chain: int, width: int) -> int:
    """Take a chain off the board, and return how many stones it had."""
    taken = 0
    for point in range(width, board.shape[1] - width):
        if chains[game, point] == chain and board[game, point] & STONE:
            board[game, point], chains[game, point] = EMPTY, NOWHERE
            taken += 1
            for near in neighbours(point, width):
                if board[game, near] & STONE:
                    breaths[game, chain_at(chains, game, near)] += 1
    return taken


@kernel
def place(board: Array, chains: Array, breaths: Array, game: int, point: int, colour: int, width: int) -> int:
    """Play a legal stone. Returns the point that ko forbids on the next move, or `NOWHERE`."""
    board[game, point], chains[game, point], breaths[game, point] = colour, point, 0
    in_enemy_eye = True
    for near in neighbours(point, width):
        in_enemy_eye &= board[game, near] != EMPTY and board[game, near] != colour
        if board[game, near] == EMPTY:
            breaths[game, point] += 1
        elif board[game, near] & STONE:
            breaths[game, chain_at(chains, game, near)] -= 1

    taken, last_taken = 0, NOWHERE
    for near in neighbours(point, width):
        chain = chain_at(chains, game, near)
        if board[game, near] == colour and chain != point:
            join(chains, breaths, game, point, chain)
        elif board[game, near] == STONE - colour and breaths[game, chain] == 0:
            taken, last_taken = taken + capture(board, chains, breaths, game, chain, width), near
    return last_taken if in_enemy_eye and taken == 1 else NOWHERE


@kernel
def black_lead(board: Array, game: int, width: int) -> int:
    """Black's area less White's, before komi. An area is a player's stones and the empty points that reach no other."""
    reached = np.zeros(board.shape[1], np.uint8)  # The colours that each point leads to.
    spreading = True
    while spreading:
        spreading = False
        for point in range(width, board.shape[1] - width):
            colours = board[game, point] & STONE
            if board[game, point] == EMPTY:
                for near in neighbours(point, width):
                    colours |= reached[near]
            spreading |= colours != reached[point]
            reached[point] = colours
    lead = 0
    for colours in reached:
        lead += int(colours == BLACK) - int(colours == WHITE)
    return lead
