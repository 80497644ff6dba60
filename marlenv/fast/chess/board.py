"""How the chess twin numbers pieces, squares and actions.

A board is 64 pieces, from a1, b1, ... to h8. A piece is its kind, plus `BLACK` if it is player 1's. An action is the
square that a piece leaves and one of 73 *ways* to go from there, both as the mover sees them: Black sees the ranks
reversed, so that each player's pawns go up.
"""

import itertools
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from marlenv.data.leaves import Array
from marlenv.jit import kernel

plain_int = cast(Callable[[Any], int], np.int64)
"""numba compiles a kernel again for each constant or width of integer that it is given. This spares it that."""

EMPTY, PAWN, KNIGHT, BISHOP, ROOK, QUEEN, KING = range(7)
KIND, BLACK = 7, 8
"""A piece's kind is `piece & KIND`."""

SQUARES, NOWHERE = 64, -1

_BACK_RANK = np.array([ROOK, KNIGHT, BISHOP, QUEEN, KING, BISHOP, KNIGHT, ROOK])
START = np.array([*_BACK_RANK, *[PAWN] * 8, *[EMPTY] * 32, *[BLACK + PAWN] * 8, *BLACK + _BACK_RANK], np.int8)

_COMPASS = [step for step in itertools.product((-1, 0, 1), repeat=2) if any(step)]
_SLIDES = [(distance * right, distance * up) for distance in range(1, 8) for right, up in _COMPASS]
_JUMPS = [(right, up) for right, up in itertools.product(range(-2, 3), repeat=2) if abs(right * up) == 2]
_UNDER_PROMOTIONS = [(right, 1) for right in (-1, 0, 1) for _kind in (KNIGHT, BISHOP, ROOK)]
_WAYS = _SLIDES + _JUMPS + _UNDER_PROMOTIONS

WAYS, ACTIONS = len(_WAYS), SQUARES * len(_WAYS)
FIRST_JUMP, FIRST_UNDER_PROMOTION = len(_SLIDES), len(_SLIDES + _JUMPS)
FARTHER = len(_COMPASS)
"""Add this to the way of a slide to go one square farther."""
LEFT, RIGHT, UP_LEFT, UP, UP_RIGHT = map(_WAYS.index, [(-1, 0), (1, 0), (-1, 1), (0, 1), (1, 1)])


def _targets() -> Array:
    player, rank, file, way = np.indices((2, 8, 8, WAYS))
    right, up = np.array(_WAYS).T
    rank, file = rank + up[way] * (1 - 2 * player), file + right[way]
    on_board = (rank >= 0) & (rank < 8) & (file >= 0) & (file < 8)
    return np.where(on_board, 8 * rank + file, NOWHERE).astype(np.int8).reshape(2, SQUARES, WAYS)


def _attacks() -> Array:
    table = np.zeros((KIND + 1, WAYS), bool)
    table[PAWN, [UP_LEFT, UP_RIGHT]] = True
    table[KNIGHT, FIRST_JUMP:FIRST_UNDER_PROMOTION] = True
    table[BISHOP, :FIRST_JUMP] = [0 not in slide for slide in _SLIDES]
    table[ROOK, :FIRST_JUMP] = [0 in slide for slide in _SLIDES]
    table[QUEEN, :FIRST_JUMP] = table[KING, :FARTHER] = True
    return table


TARGET = _targets()
"""By player, square and way: the square that it leads to, or `NOWHERE`."""
ATTACKS = _attacks()
"""By kind and way: whether such a piece captures that way, if nothing stands between."""


@kernel
def belongs_to(piece: int, player: int) -> bool:
    """Whether this is one of the player's pieces."""
    return (piece != EMPTY) & (piece & BLACK == BLACK * player)


@kernel
def rank_for(player: int, square: int) -> int:
    """A square's rank, counted from 0 on the player's own side."""
    return square >> 3 ^ 7 * player


@kernel
def action_of(player: int, source: int, way: int) -> int:
    """The action that moves the piece on `source`. Actions count squares file by file."""
    return (8 * (source & 7) + rank_for(player, source)) * WAYS + way


@kernel
def squares_of(player: int, action: int) -> tuple[int, int]:
    """The squares that an action moves from and to."""
    origin = action // WAYS
    source = 8 * (origin & 7 ^ 7 * player) + (origin >> 3)
    return source, plain_int(TARGET[player, source, action - origin * WAYS])
