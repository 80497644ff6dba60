"""What a chess player sees: seven planes about the position, and then thirteen for each of the last eight boards.

The thirteen are the player's own six kinds, the opponent's six, and whether the position had occurred before.
"""

import numpy as np

from marlenv.data.leaves import Array
from marlenv.fast.chess.board import BLACK, KIND, KING, NOWHERE, PAWN, SQUARES
from marlenv.jit import kernel

HISTORY = 8
IS_BLACK, CLOCK, ONES, FIRST_BOARD = range(4, 8)  # The four castling rights come first.
REPEATED, PLANES_A_BOARD = 12, 13
PLANES = FIRST_BOARD + HISTORY * PLANES_A_BOARD

RUSHED_PAWN = KING + 1
"""In the history, the kind of a pawn that has just gone two squares."""


def _places() -> Array:
    player, piece, square = np.indices((2, 2 * BLACK, SQUARES))
    owner, kind = np.divmod(piece, BLACK)
    rushed = kind == RUSHED_PAWN  # It is shown on its owner's back rank, whether or not it can be taken in passing.
    square = np.where(rushed, square % 8 + 56 * owner, square)
    plane = FIRST_BOARD + 6 * (owner != player) + np.where(rushed, PAWN, kind.clip(PAWN)) - PAWN
    return ((square ^ 56 * (1 - player)) * PLANES + plane).astype(np.uint16)  # type: ignore[no-any-return]


PLACE = _places()
"""By player, piece and square: where the latest board shows it in a flat observation, own side at the bottom."""


@kernel
def remember(history: Array, repeats: Array, board: Array, passed: int, repeated: bool) -> None:
    """Put a board at the front of the history."""
    for age in range(HISTORY - 1, 0, -1):
        repeats[age] = repeats[age - 1]
        for square in range(SQUARES):
            history[age, square] = history[age - 1, square]
    repeats[0] = repeated
    for square in range(SQUARES):
        history[0, square] = board[square]
    if passed != NOWHERE:
        history[0, passed ^ 8] |= RUSHED_PAWN  # The pawn is one rank nearer to the middle.


@kernel
def fill(seen: Array, plane: int) -> None:
    """Set a whole plane."""
    for square in range(SQUARES):
        seen[square * PLANES + plane] = True


@kernel
def show_position(seen: Array, player: int, castling: int, clock: int) -> None:
    """Set the first seven planes of a cleared observation."""
    for right in range(4):
        if castling >> (right ^ 2 * player) & 1:
            fill(seen, right)
    for plane in range(IS_BLACK, FIRST_BOARD):
        if plane == ONES or (plane == IS_BLACK and player == 1):
            fill(seen, plane)
    # The clock is one square: a1, b1 and so on, by whole moves.
    seen[(clock // 2 % SQUARES ^ 56 * (1 - player)) * PLANES + CLOCK] = True


@kernel
def show_history(seen: Array, player: int, history: Array, repeats: Array) -> None:
    """Set the planes of the boards in a cleared observation."""
    for age in range(HISTORY):
        shift = age * PLANES_A_BOARD
        for square in range(SQUARES):
            piece = history[age, square] & (BLACK | KIND)
            seen[PLACE[player, piece, square] + shift] |= piece != 0
        if repeats[age]:
            fill(seen, FIRST_BOARD + shift + REPEATED)
