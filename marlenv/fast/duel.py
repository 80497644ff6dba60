"""What PettingZoo's board games for two have in common: their spaces, their turns and their endings.

The kernels take whole arrays and the number of one game, since a slice costs more than these rules do.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from marlenv.data.leaves import Array
from marlenv.fast.twin import Twin
from marlenv.jit import kernel


class Duel(Twin):
    """A game in which two players take turns. Each sees a board of planes, and only the one to move has legal moves.

    Args:
        players: The two names, in the order of play.
        board: The space of what a player sees.
        num_actions: How many moves there are, legal or not.
        arrays: The game's state, as `BatchedEnv` takes it.
    """

    def __init__(self, players: Sequence[str], board: spaces.Box, num_actions: int, arrays: Mapping[str, Any]) -> None:
        seen = spaces.Dict({"observation": board, "action_mask": spaces.Box(0, 1, (num_actions,), np.int8)})
        super().__init__(players, seen, spaces.Discrete(num_actions), arrays=arrays, turn_based=True, compiled=True)

    def shown(self) -> tuple[Array, Array]:
        """The arrays that show the players the game: the boards and the action masks."""
        return self.observation["observation"], self.action_mask


@kernel
def is_legal(action_mask: Array, game: int, player: int, action: int) -> bool:
    """Whether the player was offered this action."""
    return 0 <= action < action_mask.shape[2] and action_mask[game, player, action]


@kernel
def draw(terminated: Array, game: int) -> None:
    """End the game, and pay nobody."""
    terminated[game, 0] = terminated[game, 1] = True


@kernel
def win(reward: Array, terminated: Array, game: int, winner: int) -> None:
    """End the game with 1 for the winner and -1 for the loser."""
    reward[game, winner], reward[game, 1 - winner] = 1, -1
    terminated[game, 0] = terminated[game, 1] = True


@kernel
def forfeit(reward: Array, terminated: Array, game: int, offender: int) -> None:
    """End the game on an illegal move, which is not played. As in `TerminateIllegalWrapper`, nobody wins."""
    reward[game, offender] = -1
    terminated[game, 0] = terminated[game, 1] = True


@kernel
def show_pieces(board: Array, flat: Array, game: int, squares: int) -> None:
    """Show each player its own pieces and then the other's, square by square.

    A square of `board` is 0 if it is free, or 1 plus its owner. `flat` is the observations with one dimension for each
    game. With that, and with `squares` a constant, the loop compiles to vector instructions.
    """
    for square in range(squares):
        piece = board[game, square]
        first, second = 2 * square, 2 * (squares + square)
        flat[game, first], flat[game, first + 1] = piece & 1, piece >> 1
        flat[game, second], flat[game, second + 1] = piece >> 1, piece & 1


@kernel
def offer_free(board: Array, action_mask: Array, game: int, mover: int, actions: int) -> None:
    """Make an action legal for the mover, and for nobody else, if the square of the same number is free."""
    for action in range(actions):
        action_mask[game, mover, action] = board[game, action] == 0
    for action in range(actions):
        action_mask[game, 1 - mover, action] = False


@kernel
def is_full(board: Array, game: int, actions: int) -> bool:
    """Whether `offer_free` would offer nothing."""
    full = True
    for action in range(actions):
        full &= board[game, action] != 0
    return full
