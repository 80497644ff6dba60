"""The twin of `connect_four_v3`.

A player's pieces are the bits `8 * row + column` of one integer, with row 0 at the top. The eighth column stays empty,
so that no line runs off one side and onto the other.
"""

from typing import Any

import numpy as np
from gymnasium import spaces

from marlenv.fast._duel import Duel, draw, forfeit, is_legal, win
from marlenv.jit import kernel
from marlenv.layout.leaves import Array

ROWS, COLUMNS = 6, 7
DOWN = 8
TOP_ROW = (1 << COLUMNS) - 1
FIRST_COLUMN = sum(1 << DOWN * row for row in range(ROWS))
FLOOR = TOP_ROW << DOWN * ROWS


class ConnectFour(Duel):
    """Connect Four. Nothing is drawn, so `screen_scaling` has no effect."""

    pieces: Array

    def __init__(self, screen_scaling: int = 9) -> None:
        board = spaces.Box(0, 1, (ROWS, COLUMNS, 2), np.int8)
        super().__init__(["player_0", "player_1"], board, COLUMNS, {"pieces": np.zeros(2, np.int64)})

    def reset(self, ids: Array, options: Any) -> None:
        """Clear the boards."""
        _reset(ids, self.pieces, *self.shown())

    def step(self, ids: Array) -> None:
        """Drop a piece."""
        _step(ids, self.pieces, *self.shown(), self.action, self.turn, self.reward, self.terminated)


env = ConnectFour


@kernel
def landing(taken: int, column: int) -> int:
    """The bit on which a piece comes to rest: the free one in its column that has something under it."""
    return (taken | FLOOR) >> DOWN & ~taken & FIRST_COLUMN << column


@kernel
def has_four(pieces: int) -> bool:
    """Whether four of these pieces are in line."""
    fours = 0
    for stride in (1, DOWN - 1, DOWN, DOWN + 1):
        pairs = pieces & pieces >> stride
        fours |= pairs & pairs >> 2 * stride
    return fours != 0


@kernel
def show(pieces: Array, observation: Array, action_mask: Array, game: int, mover: int) -> None:
    """Each player sees its own pieces and then the other's. The columns with room are the mover's legal actions."""
    ours, theirs = pieces[game, mover], pieces[game, 1 - mover]
    for row in range(ROWS):
        for column in range(COLUMNS):
            bit = DOWN * row + column
            is_ours, is_theirs = ours >> bit & 1, theirs >> bit & 1
            observation[game, mover, row, column, 0] = observation[game, 1 - mover, row, column, 1] = is_ours
            observation[game, mover, row, column, 1] = observation[game, 1 - mover, row, column, 0] = is_theirs
    for column in range(COLUMNS):
        action_mask[game, mover, column] = not (ours | theirs) >> column & 1
        action_mask[game, 1 - mover, column] = False


@kernel
def _reset(ids: Array, pieces: Array, observation: Array, action_mask: Array) -> None:
    for game in ids:
        pieces[game, 0] = pieces[game, 1] = 0
        show(pieces, observation, action_mask, game, 0)


@kernel
def _step(
    ids: Array,
    pieces: Array,
    observation: Array,
    action_mask: Array,
    action: Array,
    turn: Array,
    reward: Array,
    terminated: Array,
) -> None:
    for game in ids:
        player = turn[game] & 1
        column = action[game, player]
        if is_legal(action_mask, game, player, column):
            pieces[game, player] |= landing(pieces[game, 0] | pieces[game, 1], column)
            if has_four(pieces[game, player]):
                win(reward, terminated, game, player)
            elif (pieces[game, 0] | pieces[game, 1]) & TOP_ROW == TOP_ROW:
                draw(terminated, game)
        else:
            forfeit(reward, terminated, game, player)
        turn[game] = 1 - player
        show(pieces, observation, action_mask, game, 1 - player)
