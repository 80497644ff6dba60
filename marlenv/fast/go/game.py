"""The twin of `go_v6`: its turns, its endings and what its players see. The stones' rules are in `rules.py`."""

import numbers
from typing import Any

import numpy as np
from gymnasium import spaces

from marlenv._errors import ArgumentError
from marlenv._limits import require_room
from marlenv.data.leaves import Array
from marlenv.fast.duel import Duel, draw, forfeit, is_legal, win
from marlenv.fast.go.rules import BLACK, EDGE, EMPTY, NOWHERE, STONE, black_lead, is_suicide, neighbours, place
from marlenv.jit import kernel

REMEMBERED = 16  # Planes of stones: two for each of the last eight positions.
PLANES = REMEMBERED + 1
_BYTES_A_POINT = 300  # For the spaces and one game.
BITS_AS_BYTES = np.unpackbits(np.arange(256, dtype=np.uint8), bitorder="little").view("<u8")


class Go(Duel):
    """Go on a board of any size. Nothing is drawn, so `screen_height` has no effect.

    Attributes:
        board: The colour of each point. `rules.py` describes it, `chains` and `breaths`.
        history: For each point, in the order of the actions, a bit for each plane of stones.
        passed: Whether the last move was a pass.
    """

    board: Array
    chains: Array
    breaths: Array
    history: Array
    passed: Array
    _empty_board: Array
    _komi: float

    def __init__(self, board_size: int = 19, komi: float = 7.5, screen_height: int | None = 800) -> None:
        if not isinstance(board_size, int | np.integer) or isinstance(board_size, bool) or board_size < 1:
            raise ArgumentError(f"board_size must be a whole number of at least 1, not {board_size!r}.")
        if not isinstance(komi, numbers.Real):
            raise ArgumentError(f"komi must be a number, not {komi!r}.")
        size, self._komi = int(board_size), float(komi)
        require_room(size * size * _BYTES_A_POINT, f"board_size={size:,}", "Use a smaller board.")
        self._empty_board = np.pad(np.full((size, size), EMPTY, np.uint8), 1, constant_values=EDGE).ravel()
        counts = np.zeros(self._empty_board.size, np.uint32)
        arrays = {
            "board": self._empty_board,
            "chains": counts,
            "breaths": counts,
            "history": np.zeros(size * size, np.uint16),
            "passed": False,
        }
        super().__init__(["black_0", "white_0"], spaces.Box(0, 1, (size, size, PLANES), bool), size * size + 1, arrays)

    def reset(self, ids: Array, options: Any) -> None:
        """Clear the boards."""
        self.board[ids] = self._empty_board
        self.chains[ids] = self.breaths[ids] = self.history[ids] = self.passed[ids] = 0
        planes, action_mask = self.shown()
        planes[ids] = action_mask[ids] = 0
        planes[ids, 1, ..., REMEMBERED] = 1
        action_mask[ids, 0] = planes.shape[2] > 1  # On a board of one point, any stone is suicide.
        action_mask[ids, 0, -1] = True

    def step(self, ids: Array) -> None:
        """Play a stone, or pass."""
        position = self.board, self.chains, self.breaths, self.history, self.passed
        _step(ids, *position, *self.shown(), self.action, self.turn, self.reward, self.terminated, self._komi)

    def shown(self) -> tuple[Array, Array]:
        """As for any duel, but with the planes as the bytes that they are."""
        planes, action_mask = super().shown()
        return planes.view(np.uint8), action_mask


env = Go


@kernel
def point_at(row: int, column: int, size: int) -> int:
    """Where a point is on a board with its edge."""
    return (row + 1) * (size + 2) + column + 1


@kernel
def remember(board: Array, history: Array, game: int, colour: int, size: int) -> None:
    """Add the position to the history. The original puts the stones of whoever just moved first, for both players."""
    for row in range(size):
        for column in range(size):
            stone, index = board[game, np.uintp(point_at(row, column, size))], np.uintp(row * size + column)
            history[game, index] = history[game, index] << 2 | (stone == STONE - colour) << 1 | (stone == colour)


@kernel
def show(history: Array, planes: Array, game: int) -> None:
    """Both players see the same history, and then a plane that is set for White."""
    size = planes.shape[2]
    for player in range(2):
        for row in range(size):
            for column in range(size):
                bits = history[game, np.uintp(row * size + column)]
                recent, earlier = BITS_AS_BYTES[bits & 255], BITS_AS_BYTES[bits >> 8]
                for plane in range(8):  # Each of these loops compiles to one store.
                    planes[game, player, row, column, plane] = recent >> np.uint64(8 * plane)
                for plane in range(8):
                    planes[game, player, row, column, 8 + plane] = earlier >> np.uint64(8 * plane)
                planes[game, player, row, column, REMEMBERED] = player


@kernel
def offer_pass(action_mask: Array, game: int, mover: int) -> None:
    """Leave the mover no legal action but to pass, and the other player none."""
    for player in range(2):
        for action in range(action_mask.shape[2]):
            action_mask[game, player, action] = False
    action_mask[game, mover, -1] = True


@kernel
def offer_points(
    board: Array, chains: Array, breaths: Array, action_mask: Array, game: int, mover: int, ko: int, size: int
) -> None:
    """Let the mover play on any empty point that is neither suicide nor forbidden by ko."""
    for row in range(size):
        for column in range(size):
            point = point_at(row, column, size)
            legal, hemmed_in = (board[game, np.uintp(point)] == EMPTY) & (point != ko), True
            for near in neighbours(point, size + 2):
                hemmed_in &= board[game, np.uintp(near)] != EMPTY
            if legal & hemmed_in:
                legal = not is_suicide(board, chains, breaths, game, point, BLACK + mover, size + 2)
            action_mask[game, mover, np.uintp(row * size + column)] = legal


@kernel
def settle(reward: Array, terminated: Array, game: int, margin: float) -> None:
    """End the game, which Black leads by `margin` after komi."""
    if abs(margin) > 0:
        win(reward, terminated, game, 0 if margin > 0 else 1)
    else:
        draw(terminated, game)


@kernel
def _step(
    ids: Array,
    board: Array,
    chains: Array,
    breaths: Array,
    history: Array,
    passed: Array,
    planes: Array,
    action_mask: Array,
    action: Array,
    turn: Array,
    reward: Array,
    terminated: Array,
    komi: float,
) -> None:
    size = planes.shape[2]
    for game in ids:
        player = turn[game] & 1
        move, colour, ko = action[game, player], BLACK + player, NOWHERE
        if not is_legal(action_mask, game, player, move):
            forfeit(reward, terminated, game, player)
            continue
        passes = move == size * size
        if not passes:
            ko = place(board, chains, breaths, game, point_at(move // size, move % size, size), colour, size + 2)
        remember(board, history, game, colour, size)
        show(history, planes, game)
        offer_pass(action_mask, game, 1 - player)
        if passes and passed[game]:
            settle(reward, terminated, game, black_lead(board, game, size + 2) - komi)
        else:
            offer_points(board, chains, breaths, action_mask, game, 1 - player, ko, size)
        passed[game], turn[game] = passes, 1 - player
