"""The twin of `hanabi_v5`: its arguments, its turns and its endings."""

import math
import numbers
from typing import Any

import numpy as np
from gymnasium import spaces

from marlenv._errors import ArgumentError
from marlenv._limits import require_room
from marlenv.data.leaves import Array
from marlenv.fast.duel import is_legal
from marlenv.fast.hanabi.actions import act, count_actions, offer
from marlenv.fast.hanabi.rules import HINT, KIND, NO_MOVE, SCORED, Rules, Table, deal, set_up, total
from marlenv.fast.hanabi.view import MOST_COLOURS, show, view_size
from marlenv.fast.twin import Twin
from marlenv.jit import kernel

OBSERVATION_TYPES = ("minimal", "card_knowledge", "seer")
_BYTES_A_TOKEN = 300  # For the spaces and one game.


class Hanabi(Twin):
    """Hanabi of any size that PettingZoo takes. `Table` describes the arrays that hold the cards and tokens.

    At a reset without a seed, the original takes a new generator from the system. The twin goes on with its own.

    Attributes:
        max_game_length: A game is cut once its moves and dealt cards add up to this. By default no game is.
        length: That sum.
        last_turns: How many moves are left once the deck is empty.
    """

    max_game_length: float
    length: Array
    last_turns: Array
    _rules: Rules

    def __init__(
        self,
        colors: int = 5,
        ranks: int = 5,
        players: int = 2,
        hand_size: int = 5,
        max_information_tokens: int = 8,
        max_life_tokens: int = 3,
        observation_type: str = "card_knowledge",
        random_start_player: bool = False,
    ) -> None:
        if random_start_player:
            raise ArgumentError("The twin does not reproduce random_start_player. Use the plain task 'hanabi_v5'.")
        if not isinstance(observation_type, str) or observation_type not in OBSERVATION_TYPES:
            raise ArgumentError(f"observation_type must be one of {OBSERVATION_TYPES}, not {observation_type!r}.")
        colors, ranks = _whole("colors", colors, 2, MOST_COLOURS), _whole("ranks", ranks, 2, 5)
        players, hand_size = _whole("players", players, 2, 5), _whole("hand_size", hand_size, 2, 5)
        tokens = _tokens("max_information_tokens", max_information_tokens, 0)
        lives, deck_size = _tokens("max_life_tokens", max_life_tokens, 1), 2 * colors * ranks
        if players > colors:
            raise ArgumentError(f"players must be at most colors, as in the plain task, but {players} > {colors}.")
        if players * hand_size > deck_size:
            raise ArgumentError(
                f"{players} hands of {hand_size} need more than the deck's {deck_size} cards. "
                "Use a smaller hand_size, or more colors or ranks."
            )
        self._rules = Rules(colors, ranks, players, hand_size, deck_size, tokens, lives, observation_type == "seer")
        self.max_game_length = math.inf

        actions, size = count_actions(self._rules), view_size(self._rules, observation_type != "minimal")
        seen: dict[str, spaces.Space[Any]] = {
            "observation": spaces.Box(-np.inf, np.inf, (size,), np.float64),
            "action_mask": spaces.Box(0, 1, (actions,), np.int8),
        }
        cards, traits = np.zeros(colors * ranks, np.int8), np.zeros((players, hand_size, 2), np.int8)
        counts = np.array(tokens), np.array(lives)
        table = Table(cards, cards, cards[:colors], traits, traits, traits.astype(bool), *counts, np.array(NO_MOVE))
        super().__init__(
            [f"player_{seat}" for seat in range(players)],
            spaces.Dict(seen),
            spaces.Discrete(actions),
            arrays=table._asdict() | {"length": 0, "last_turns": 0},
            turn_based=True,
            compiled=True,
        )

    def reset(self, ids: Array, options: Any) -> None:
        """Deal the hands."""
        table = self._table()
        _reset(ids, table, self._rules, self.rng, self.length, self.last_turns)
        self._show(ids, table)

    def step(self, ids: Array) -> None:
        """Play a card, discard one or give a hint."""
        table, clocks = self._table(), (self.length, self.last_turns, float(self.max_game_length))
        moves, outcome = (self.action_mask, self.action, self.turn), (self.reward, self.terminated, self.truncated)
        _step(ids, table, self._rules, self.rng, *clocks, *moves, *outcome)
        # shimmy observes no finished game, so the last observation repeats the one before.
        self._show(ids[~self.terminated[ids, 0]], table)

    def _table(self) -> Table:
        return Table(*[getattr(self, name) for name in Table._fields])

    def _show(self, ids: Array, table: Table) -> None:
        show(ids, table, self._rules, self.observation["observation"])
        offer(ids, table, self._rules, self.turn, self.action_mask)

    def _check_setting(self, name: str, value: Any) -> None:
        if name == "max_game_length" and not (isinstance(value, numbers.Real) and float(value) > 1):
            raise ArgumentError(f"max_game_length must be a number above 1, or math.inf for no cut, not {value!r}.")


env = Hanabi


def _whole(name: str, value: Any, least: int, most: float = math.inf) -> int:
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or not least <= int(value) <= most:
        wanted = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ArgumentError(f"{name} must be a whole number {wanted}, not {value!r}.")
    return int(value)


def _tokens(name: str, value: Any, least: int) -> int:
    count = _whole(name, value, least)
    require_room(count * _BYTES_A_TOKEN, f"{name}={count:,}", "Use fewer tokens.")
    return count


@kernel
def pay_all(reward: Array, game: int, amount: int) -> None:
    """The players share one score."""
    for player in range(reward.shape[1]):
        reward[game, player] = amount


@kernel
def end(flags: Array, game: int) -> None:
    """Terminate or truncate every player."""
    for player in range(flags.shape[1]):
        flags[game, player] = True


@kernel
def _reset(ids: Array, table: Table, rules: Rules, rng: Array, length: Array, last_turns: Array) -> None:
    for game in ids:
        set_up(table, rules, rng[game], game)
        length[game], last_turns[game] = rules.players * rules.hand_size, rules.players


@kernel
def _step(
    ids: Array,
    table: Table,
    rules: Rules,
    rng: Array,
    length: Array,
    last_turns: Array,
    max_length: float,
    action_mask: Array,
    action: Array,
    turn: Array,
    reward: Array,
    terminated: Array,
    truncated: Array,
) -> None:
    for game in ids:
        player = turn[game] % rules.players
        if not is_legal(action_mask, game, player, action[game, player]):
            # As in `TerminateIllegalWrapper`, the offender pays 1. PettingZoo's page says that it loses the score.
            reward[game, player] = -1
            end(terminated, game)
            continue
        can_deal = total(table.deck, game) > 0
        act(table, rules, game, player, action[game, player])
        length[game] += 1
        last_turns[game] -= not can_deal
        score, is_lost = total(table.fireworks, game), table.lives[game] <= 0
        pay_all(reward, game, -score if is_lost else table.move[game, SCORED])
        if is_lost or score == rules.colours * rules.ranks or last_turns[game] <= 0:
            end(terminated, game)
            continue
        if can_deal and table.move[game, KIND] < HINT:
            deal(table, rules, rng[game], game, player, rules.hand_size - 1)
            length[game] += 1
        if length[game] >= max_length:
            end(truncated, game)
        turn[game] = (player + 1) % rules.players
