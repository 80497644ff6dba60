"""The twin of `tictactoe_v3`. Squares have the numbers of their actions, and hold 0 or 1 plus their owner."""

from typing import Any

import numpy as np
from gymnasium import spaces

from marlenv.data.leaves import Array
from marlenv.fast.duel import Duel, draw, forfeit, is_full, is_legal, offer_free, show_pieces, win
from marlenv.jit import kernel

SQUARES = 9
LINES = ((0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6))


class TicTacToe(Duel):
    """Tic-tac-toe. Nothing is drawn, so `screen_height` has no effect."""

    board: Array

    def __init__(self, screen_height: int | None = 1000) -> None:
        planes = spaces.Box(0, 1, (3, 3, 2), np.int8)
        super().__init__(["player_1", "player_2"], planes, SQUARES, {"board": np.zeros(SQUARES, np.int8)})

    def reset(self, ids: Array, options: Any) -> None:
        """Clear the boards."""
        _reset(ids, self.board, *self.shown())

    def step(self, ids: Array) -> None:
        """Mark a square."""
        _step(ids, self.board, *self.shown(), self.action, self.turn, self.reward, self.terminated)


env = TicTacToe


@kernel
def has_three(board: Array, game: int) -> bool:
    """Whether a player holds a line. Each player's mark is a bit, so only three alike have a bit in common."""
    common = 0
    for start, middle, end in LINES:
        common |= board[game, start] & board[game, middle] & board[game, end]
    return common != 0


@kernel
def _reset(ids: Array, board: Array, observation: Array, action_mask: Array) -> None:
    flat = observation.reshape(len(board), -1)
    for game in ids:
        for square in range(SQUARES):
            board[game, square] = 0
        show_pieces(board, flat, game, SQUARES)
        offer_free(board, action_mask, game, 0, SQUARES)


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
        square = action[game, player]
        if is_legal(action_mask, game, player, square):
            board[game, square] = 1 + player
            if has_three(board, game):
                win(reward, terminated, game, player)
            elif is_full(board, game, SQUARES):
                draw(terminated, game)
        else:
            forfeit(reward, terminated, game, player)
        turn[game] = 1 - player
        show_pieces(board, flat, game, SQUARES)
        offer_free(board, action_mask, game, 1 - player, SQUARES)
