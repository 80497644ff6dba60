"""The draws of chess. PettingZoo ends a game as soon as a player could claim one, even by announcing a move.

Repetitions are found exactly, by taking moves back. The *trail* lists the moves since the last one that can never be
undone. Each entry is a `SOURCE`, a `TARGET`, and `REPEATED`: whether the position that it led to had occurred before.
"""

from marlenv.data.leaves import Array
from marlenv.fast.chess.board import BISHOP, EMPTY, KIND, KING, KNIGHT, PAWN, SQUARES, squares_of
from marlenv.fast.chess.moves import is_en_passant
from marlenv.jit import kernel

FIFTY_MOVES = 100
"""The clock counts each player's moves. No trail is longer than this."""
SOURCE, TARGET, REPEATED = range(3)


@kernel
def lacks_material(board: Array) -> bool:
    """Whether the kings have only one knight with them, or only bishops on squares of one colour."""
    knights = bishop_colours = 0
    for square in range(SQUARES):
        kind = board[square] & KIND
        if kind == KNIGHT:
            knights += 1
        elif kind == BISHOP:
            bishop_colours |= 1 << ((square ^ square >> 3) & 1)
        elif kind != EMPTY and kind != KING:
            return False
    return bishop_colours != 0b11 if knights == 0 else knights == 1 and bishop_colours == 0


@kernel
def resets_clock(board: Array, source: int, target: int) -> bool:
    """Whether this is a pawn's move or a capture."""
    return board[source] & KIND == PAWN or board[target] != EMPTY  # type: ignore[no-any-return]


@kernel
def can_claim_fifty_moves(board: Array, player: int, clock: int, moves: Array) -> bool:
    """Whether fifty moves are up, or one of `moves` completes them. python-chess counts even one that would mate."""
    if clock == FIFTY_MOVES - 1:
        for action in moves:
            source, target = squares_of(player, action)
            if not resets_clock(board, source, target):
                return True
    return clock >= FIFTY_MOVES


@kernel
def can_take_en_passant(board: Array, player: int, moves: Array) -> bool:
    """Whether one of `moves` takes in passing. If so, the position can never occur again."""
    found = False
    for action in moves:
        source, target = squares_of(player, action)
        found |= is_en_passant(board, source, target)
    return found


@kernel
def can_return_to(earlier: Array, board: Array, player: int, moves: Array) -> bool:
    """Whether one of `moves` turns `board` into `earlier`, given that they differ on just two squares."""
    for action in moves:
        source, target = squares_of(player, action)
        if earlier[target] == board[source] and earlier[source] == board[target] == EMPTY:
            return True
    return False


@kernel
def look_back(board: Array, player: int, trail: Array, moves: Array, earlier: Array) -> tuple[bool, bool]:
    """Whether this position has occurred before, and whether one of `moves` brings a position about a third time.

    The game ends on that claim, so the third time itself never comes. `earlier` is a spare board.
    """
    for square in range(SQUARES):
        earlier[square] = board[square]
    repeated, can_claim, differences = False, False, 0
    for back in range(1, len(trail) + 1):
        index = len(trail) - back
        source, target = trail[index, SOURCE] % SQUARES, trail[index, TARGET] % SQUARES
        for square, piece in ((source, earlier[target]), (target, earlier[source])):
            differences += int(piece != board[square]) - int(earlier[square] != board[square])
            earlier[square] = piece
        if back % 2 == 0:
            repeated |= differences == 0
        elif differences == 2 and index > 0 and trail[index - 1, REPEATED]:
            can_claim |= can_return_to(earlier, board, player, moves)
    return repeated, can_claim
