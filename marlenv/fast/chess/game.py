"""The twin of `chess_v6`."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from marlenv.data.leaves import Array
from marlenv.fast.chess.board import ACTIONS, EMPTY, NOWHERE, SQUARES, START, plain_int, squares_of
from marlenv.fast.chess.draws import (
    FIFTY_MOVES,
    REPEATED,
    SOURCE,
    TARGET,
    can_claim_fifty_moves,
    can_take_en_passant,
    lacks_material,
    look_back,
    resets_clock,
)
from marlenv.fast.chess.moves import ALL_RIGHTS, find_king, is_attacked, legal_moves, play
from marlenv.fast.chess.planes import HISTORY, PLANES, remember, show_history, show_position
from marlenv.fast.duel import Duel, draw, forfeit, is_legal, win
from marlenv.jit import kernel


class Games(NamedTuple):
    """The state arrays.

    Attributes:
        board: The piece on each square.
        castling: The rights that remain.
        clock: The number of moves, by either player, since a capture or a pawn's move.
        trail: The moves through which a position could recur.
        trail_length: How many of those there are.
        en_passant: Whether the player to move can take in passing, which sets this position apart from any later one.
        history: The last boards, newest first. PettingZoo leaves out the first, so a new game shows no pieces.
        repeats: Whether each of those positions had occurred before.
    """

    board: Any
    castling: Any
    clock: Any
    trail: Any
    trail_length: Any
    en_passant: Any
    history: Any
    repeats: Any


NEW_GAME = Games(
    board=START,
    castling=np.uint8(ALL_RIGHTS),
    clock=np.uint8(0),
    trail=np.zeros((FIFTY_MOVES, 3), np.uint8),
    trail_length=np.uint8(0),
    en_passant=np.False_,
    history=np.full((HISTORY, SQUARES), EMPTY, np.int8),
    repeats=np.zeros(HISTORY, bool),
)


class Chess(Duel):
    """Chess. Nothing is drawn, so `screen_height` has no effect."""

    def __init__(self, screen_height: int | None = 800) -> None:
        planes = spaces.Box(0, 1, (8, 8, PLANES), np.bool_)  # type: ignore[arg-type]
        super().__init__(["player_0", "player_1"], planes, ACTIONS, NEW_GAME._asdict())

    def reset(self, ids: Array, options: Any) -> None:
        """Set up the pieces."""
        for array, first in zip(self._arrays(), NEW_GAME, strict=True):
            array[ids] = first
        _reset(ids, self._arrays(), *self.shown())

    def step(self, ids: Array) -> None:
        """Make a move."""
        _step(ids, self._arrays(), *self.shown(), self.action, self.turn, self.reward, self.terminated)

    def _arrays(self) -> tuple[Array, ...]:
        """The fields of `Games`. numba takes far longer to recognise a named tuple than a plain one."""
        return tuple(getattr(self, name) for name in Games._fields)


env = Chess


@kernel
def make_move(games: Games, game: int, player: int, action: int) -> int:
    """Play a legal move, and keep the clock and the trail. Returns the square that a pawn passed over, if any."""
    board, rights, length = games.board[game], plain_int(games.castling[game]), games.trail_length[game]
    source, target = squares_of(player, action)
    games.clock[game] = 0 if resets_clock(board, source, target) else games.clock[game] + 1
    games.castling[game], passed = play(board, player, rights, action)
    if games.clock[game] == 0 or games.castling[game] != rights or games.en_passant[game] or length >= FIFTY_MOVES:
        games.trail_length[game] = 0
    else:
        games.trail[game, length, SOURCE], games.trail[game, length, TARGET] = source, target
        games.trail_length[game] = length + 1
    return passed


@kernel
def show(games: Games, game: int, mover: int, moves: Array, observation: Array, action_mask: Array) -> None:
    """Write what both players see. Only the mover has legal actions."""
    for player in range(2):
        seen, legal = observation[game, player].reshape(-1), action_mask[game, player]
        seen[:] = legal[:] = False
        show_position(seen, player, games.castling[game], games.clock[game])
        show_history(seen, player, games.history[game], games.repeats[game])
    for action in moves:
        action_mask[game, mover, action] = True


@kernel
def _reset(ids: Array, arrays: tuple[Array, ...], observation: Array, action_mask: Array) -> None:
    games, white, moves = Games(*arrays), plain_int(0), np.empty(ACTIONS, np.int64)
    for game in ids:
        count = legal_moves(games.board[game], white, plain_int(ALL_RIGHTS), plain_int(NOWHERE), moves)
        show(games, game, white, moves[:count], observation, action_mask)


@kernel
def _step(
    ids: Array,
    arrays: tuple[Array, ...],
    observation: Array,
    action_mask: Array,
    action: Array,
    turn: Array,
    reward: Array,
    terminated: Array,
) -> None:
    games, room, spare_board = Games(*arrays), np.empty(ACTIONS, np.int64), np.empty(SQUARES, np.int8)
    for game in ids:
        player = turn[game] & 1
        if not is_legal(action_mask, game, player, action[game, player]):
            forfeit(reward, terminated, game, player)
            continue
        passed = make_move(games, game, player, action[game, player])
        board, opponent = games.board[game], 1 - player
        moves = room[: legal_moves(board, opponent, plain_int(games.castling[game]), passed, room)]
        games.en_passant[game] = passed != NOWHERE and can_take_en_passant(board, opponent, moves)

        trail = games.trail[game, : games.trail_length[game]]
        repeated, can_claim_repetition = look_back(board, opponent, trail, moves, spare_board)
        if len(trail):
            trail[-1, REPEATED] = repeated

        if len(moves) == 0 and is_attacked(board, opponent, find_king(board, opponent)):
            win(reward, terminated, game, player)
        elif (
            len(moves) == 0
            or lacks_material(board)
            or can_claim_repetition
            or can_claim_fifty_moves(board, opponent, games.clock[game], moves)
        ):
            draw(terminated, game)

        turn[game] = opponent
        remember(games.history[game], games.repeats[game], board, passed, repeated)
        show(games, game, opponent, moves, observation, action_mask)
