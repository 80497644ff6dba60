"""How the pieces move.

Besides the board and the player to move, a position has `castling`, with a bit for each right that remains (from the
lowest: White kingside, White queenside, and then Black likewise), and `passed`, the square that a pawn has just passed
over, or `NOWHERE`. The kernels that list moves append actions to `moves[:count]`, and return the new count.
"""

import numpy as np

from marlenv.data.leaves import Array
from marlenv.fast.chess.board import (
    ATTACKS,
    BLACK,
    EMPTY,
    FARTHER,
    FIRST_JUMP,
    FIRST_UNDER_PROMOTION,
    KIND,
    KING,
    KNIGHT,
    LEFT,
    NOWHERE,
    PAWN,
    QUEEN,
    RIGHT,
    ROOK,
    SQUARES,
    TARGET,
    UP,
    UP_LEFT,
    UP_RIGHT,
    WAYS,
    action_of,
    belongs_to,
    plain_int,
    rank_for,
    squares_of,
)
from marlenv.jit import kernel

ALL_RIGHTS = 0b1111
RIGHTS_AT = np.zeros(SQUARES, np.int64)
"""The castling rights that end when a piece leaves a square, or is taken on it."""
RIGHTS_AT[[7, 0, 4, 63, 56, 60]] = 0b0001, 0b0010, 0b0011, 0b0100, 0b1000, 0b1100  # h1, a1, e1, h8, a8, e8


@kernel
def find_king(board: Array, player: int) -> int:
    """The square of the player's king."""
    found = 0
    for square in range(SQUARES):
        found |= square * (board[square] == KING + BLACK * player)
    return found


@kernel
def is_attacked(board: Array, player: int, square: int) -> bool:
    """Whether the player's opponent attacks a square. It looks outward from there, along each way that pieces go."""
    for direction in range(FARTHER):
        for way in range(direction, FIRST_JUMP, FARTHER):
            there = TARGET[player, square, way]
            if there == NOWHERE:
                break
            if board[there] != EMPTY:
                if belongs_to(board[there], 1 - player) & ATTACKS[board[there] & KIND, way]:
                    return True
                break
    for way in range(FIRST_JUMP, FIRST_UNDER_PROMOTION):
        there = TARGET[player, square, way]
        if there != NOWHERE and board[there] == KNIGHT + BLACK * (1 - player):
            return True
    return False


@kernel
def is_en_passant(board: Array, source: int, target: int) -> bool:
    """Whether this move takes a pawn in passing: a pawn changes file onto an empty square."""
    return (board[source] & KIND == PAWN) & (source & 7 != target & 7) & (board[target] == EMPTY)  # type: ignore[no-any-return]


@kernel
def beside(source: int, target: int) -> int:
    """The square of the pawn that is taken in passing."""
    return source & ~7 | target & 7


@kernel
def add_pawn_moves(board: Array, player: int, source: int, passed: int, moves: Array, count: int) -> int:
    """Steps, captures and promotions. The plain way to the last rank makes a queen."""
    rank = rank_for(player, source)
    for side, way in enumerate((UP_LEFT, UP, UP_RIGHT)):
        target = TARGET[player, source, way]
        if target == NOWHERE:
            continue
        if board[target] == EMPTY if way == UP else belongs_to(board[target], 1 - player) or target == passed:
            moves[count] = action_of(player, source, way)
            count += 1
            if rank == 6:
                for choice in range(3):
                    moves[count] = action_of(player, source, FIRST_UNDER_PROMOTION + 3 * side + choice)
                    count += 1
            elif rank == 1 and way == UP and board[TARGET[player, source, UP + FARTHER]] == EMPTY:
                moves[count] = action_of(player, source, way + FARTHER)
                count += 1
    return count


@kernel
def add_piece_moves(board: Array, player: int, source: int, moves: Array, count: int) -> int:
    """The moves of anything but a pawn, which go wherever it attacks."""
    kind = board[source] & KIND
    first = FIRST_JUMP if kind == KNIGHT else 0
    for direction in range(first, first + FARTHER):
        way = direction
        while ATTACKS[kind, way]:
            target = TARGET[player, source, way]
            if target == NOWHERE or belongs_to(board[target], player):
                break
            moves[count] = action_of(player, source, way)
            count += 1
            if board[target] != EMPTY or kind == KNIGHT:
                break
            way += FARTHER
    return count


@kernel
def add_castling(board: Array, player: int, castling: int, moves: Array, count: int) -> int:
    """The king goes two squares toward a rook, with nothing between them, and not out of, through or into check."""
    king = 4 + 56 * player
    for wing, (way, step, rook) in enumerate(((RIGHT, 1, king + 3), (LEFT, -1, king - 4))):
        allowed = castling >> 2 * player + wing & 1 == 1
        for square in range(king + step, rook, step):
            allowed &= board[square] == EMPTY
        for square in range(king, king + 3 * step, step):
            allowed = allowed and not is_attacked(board, player, square)
        if allowed:
            moves[count] = action_of(player, king, way + FARTHER)
            count += 1
    return count


@kernel
def leaves_king_safe(board: Array, player: int, king: int, source: int, target: int) -> bool:
    """Try a move, look at the king, and take the move back."""
    taken_at = beside(source, target) if is_en_passant(board, source, target) else target
    piece, taken = board[source], board[taken_at]
    board[source] = board[taken_at] = EMPTY
    board[target] = piece
    safe = not is_attacked(board, player, target if source == king else king)
    board[target] = EMPTY
    board[source], board[taken_at] = piece, taken
    return safe


@kernel
def is_free(board: Array, player: int, king: int, source: int) -> bool:
    """Whether the king would be safe without this piece, which can then go anywhere."""
    piece, board[source] = board[source], EMPTY
    free = source != king and not is_attacked(board, player, king)
    board[source] = piece
    return free


@kernel
def legal_moves(board: Array, player: int, castling: int, passed: int, moves: Array) -> int:
    """List the player's legal actions at the start of `moves`, and return how many there are."""
    king, count = find_king(board, player), plain_int(0)
    for source in range(SQUARES):
        if not belongs_to(board[source], player):
            continue
        if board[source] & KIND == PAWN:
            end = add_pawn_moves(board, player, source, passed, moves, count)
        else:
            end = add_piece_moves(board, player, source, moves, count)
        free = end > count and is_free(board, player, king, source)
        for index in range(count, end):
            target = squares_of(player, moves[index])[1]
            # Taking in passing removes a second piece, so it can uncover the king even if the first is free.
            if (free and target != passed) or leaves_king_safe(board, player, king, source, target):
                moves[count] = moves[index]
                count += 1
    return add_castling(board, player, castling, moves, count)


@kernel
def play(board: Array, player: int, castling: int, action: int) -> tuple[int, int]:
    """Make a legal move on the board, and return the new `castling` and `passed`."""
    source, target = squares_of(player, action)
    piece, way, passed = board[source], action % WAYS, NOWHERE
    if is_en_passant(board, source, target):
        board[beside(source, target)] = EMPTY
    elif piece & KIND == PAWN and way == UP + FARTHER:
        passed = (source + target) // 2
    elif piece & KIND == PAWN and rank_for(player, target) == 7:
        kind = QUEEN if way < FIRST_UNDER_PROMOTION else KNIGHT + (way - FIRST_UNDER_PROMOTION) % 3
        piece = kind + BLACK * player
    elif piece & KIND == KING and abs(target - source) == 2:
        board[source | 7 if target > source else source & ~7] = EMPTY
        board[(source + target) // 2] = ROOK + BLACK * player
    board[source], board[target] = EMPTY, piece
    return castling & ~(RIGHTS_AT[source] | RIGHTS_AT[target]), passed
