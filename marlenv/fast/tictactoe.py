"""The twin of `tictactoe_v3`. A player's marks are nine bits, one for each action."""

from typing import Any

import numpy as np
from gymnasium import spaces

from marlenv.fast._duel import Duel, draw, forfeit, is_legal, win
from marlenv.jit import kernel
from marlenv.layout.leaves import Array

SQUARES = 9
FULL = (1 << SQUARES) - 1
LINES = (0o007, 0o070, 0o700, 0o111, 0o222, 0o444, 0o421, 0o124)  # An octal digit is three squares in a row.


class TicTacToe(Duel):
    """Tic-tac-toe. Nothing is drawn, so `screen_height` has no effect."""

    marks: Array

    def __init__(self, screen_height: int | None = 1000) -> None:
        board = spaces.Box(0, 1, (3, 3, 2), np.int8)
        super().__init__(["player_1", "player_2"], board, SQUARES, {"marks": np.zeros(2, np.uint16)})

    def reset(self, ids: Array, options: Any) -> None:
        """Clear the boards."""
        _reset(ids, self.marks, *self.shown())

    def step(self, ids: Array) -> None:
        """Mark a square."""
        _step(ids, self.marks, *self.shown(), self.action, self.turn, self.reward, self.terminated)


env = TicTacToe


@kernel
def has_three(marks: int) -> bool:
    """Whether these marks fill a line."""
    found = False
    for line in LINES:
        found |= marks & line == line
    return found


@kernel
def show(marks: Array, observation: Array, action_mask: Array, game: int, mover: int) -> None:
    """Each player sees its own marks and then the other's. The free squares are the mover's legal actions."""
    ours, theirs = marks[game, mover], marks[game, 1 - mover]
    for row in range(3):
        for column in range(3):
            square = 3 * row + column
            is_ours, is_theirs = ours >> square & 1, theirs >> square & 1
            observation[game, mover, row, column, 0] = observation[game, 1 - mover, row, column, 1] = is_ours
            observation[game, mover, row, column, 1] = observation[game, 1 - mover, row, column, 0] = is_theirs
            action_mask[game, mover, square] = not is_ours | is_theirs
            action_mask[game, 1 - mover, square] = False


@kernel
def _reset(ids: Array, marks: Array, observation: Array, action_mask: Array) -> None:
    for game in ids:
        marks[game, 0] = marks[game, 1] = 0
        show(marks, observation, action_mask, game, 0)


@kernel
def _step(
    ids: Array,
    marks: Array,
    observation: Array,
    action_mask: Array,
    action: Array,
    turn: Array,
    reward: Array,
    terminated: Array,
) -> None:
    for game in ids:
        player = turn[game] & 1
        square = action[game, player]
        if is_legal(action_mask, game, player, square):
            marks[game, player] |= 1 << square
            if has_three(marks[game, player]):
                win(reward, terminated, game, player)
            elif marks[game, 0] | marks[game, 1] == FULL:
                draw(terminated, game)
        else:
            forfeit(reward, terminated, game, player)
        turn[game] = 1 - player
        show(marks, observation, action_mask, game, 1 - player)
