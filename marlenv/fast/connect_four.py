"""The twin of `connect_four_v3`. Squares are numbered row by row from the top, and hold 0 or 1 plus their owner."""

from typing import Any

import numpy as np
from gymnasium import spaces

from marlenv.data.leaves import Array
from marlenv.fast.duel import Duel, draw, forfeit, is_full, is_legal, offer_free, show_pieces, win
from marlenv.jit import kernel

ROWS, COLUMNS = 6, 7
SQUARES = ROWS * COLUMNS
LINES = tuple(
    (
        down * COLUMNS + right,
        sum(1 << square for square in range(SQUARES) if 0 <= square % COLUMNS + 3 * right < COLUMNS),
    )
    for down, right in ((0, 1), (1, -1), (1, 0), (1, 1))
)
"""For each direction: the step between squares, and a bit for each square from which four stay within the sides."""


class ConnectFour(Duel):
    """Connect Four. Nothing is drawn, so `screen_scaling` has no effect."""

    board: Array

    def __init__(self, screen_scaling: int = 9) -> None:
        planes = spaces.Box(0, 1, (ROWS, COLUMNS, 2), np.int8)
        super().__init__(["player_0", "player_1"], planes, COLUMNS, {"board": np.zeros(SQUARES, np.int8)})

    def reset(self, ids: Array, options: Any) -> None:
        """Clear the boards."""
        _reset(ids, self.board, *self.shown())

    def step(self, ids: Array) -> None:
        """Drop a piece."""
        _step(ids, self.board, *self.shown(), self.action, self.turn, self.reward, self.terminated)


env = ConnectFour


@kernel
def drop_piece(board: Array, game: int, player: int, column: int) -> None:
    """Put a piece on the lowest free square of a column."""
    row = 0
    for below in range(1, ROWS):
        row += board[game, below * COLUMNS + column] == 0
    board[game, row * COLUMNS + column] = 1 + player


@kernel
def squares_held(board: Array, game: int, player: int) -> int:
    """A bit for each square, set where the player has a piece."""
    bits = 0
    for square in range(SQUARES):
        bits |= (board[game, square] >> player & 1) << square
    return bits


@kernel
def has_four(pieces: int) -> bool:
    """Whether four of these pieces are in line."""
    fours = 0
    for stride, starts in LINES:
        pairs = pieces & pieces >> stride
        fours |= pairs & pairs >> 2 * stride & starts
    return fours != 0


@kernel
def _reset(ids: Array, board: Array, observation: Array, action_mask: Array) -> None:
    flat = observation.reshape(len(board), -1)
    for game in ids:
        for square in range(SQUARES):
            board[game, square] = 0
        show_pieces(board, flat, game, SQUARES)
        offer_free(board, action_mask, game, 0, COLUMNS)


@kernel
def _step(
    ids: Array,
    board: Array,
    observation: Array,
    action_mask: Array,
    action: Array,
    turn: Array,
    reward: Array,
    terminated: Array,
) -> None:
    flat = observation.reshape(len(board), -1)
    for game in ids:
        player = turn[game] & 1
        column = action[game, player]
        if is_legal(action_mask, game, player, column):
            drop_piece(board, game, player, column)
            if has_four(squares_held(board, game, player)):
                win(reward, terminated, game, player)
            elif is_full(board, game, COLUMNS):
                draw(terminated, game)
        else:
            forfeit(reward, terminated, game, player)
        turn[game] = 1 - player
        show_pieces(board, flat, game, SQUARES)
        offer_free(board, action_mask, game, 1 - player, COLUMNS)
