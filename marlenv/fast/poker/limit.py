"""The twin of `texas_holdem_v4`."""

from typing import Any

import numpy as np
from gymnasium import spaces

from marlenv.data.leaves import Array
from marlenv.fast.duel import is_legal
from marlenv.fast.poker.betting import ACTIONS, RAISE, bet, offer_bets
from marlenv.fast.poker.hands import CARDS
from marlenv.fast.poker.holdem import BOARD, ROUNDS, Holdem, require_players, share_pots, show_cards, winners
from marlenv.fast.poker.table import BIG_BLIND, end_hand, forfeit, is_uncontested, post_blinds
from marlenv.fast.poker.twister import pick, shuffle
from marlenv.jit import kernel

MAX_RAISES = 4


class LimitHoldem(Holdem):
    """Limit Texas hold'em. Nothing is drawn, so `screen_height` has no effect.

    Attributes:
        raises: How many there have been in each round.
    """

    raises: Array

    def __init__(self, num_players: int = 2, screen_height: int | None = 1000) -> None:
        seen = spaces.Box(0, 1, (CARDS + ROUNDS * (MAX_RAISES + 1),))
        super().__init__(require_players(num_players), CARDS, seen, ACTIONS, {"raises": np.zeros(ROUNDS, np.int16)})

    def reset(self, ids: Array, options: Any) -> None:
        """Shuffle, and post the blinds."""
        _reset(ids.view(np.uintp), self.raises, *self._table())

    def step(self, ids: Array) -> None:
        """Call, raise, fold or check."""
        _step(ids.view(np.uintp), self.action, self.reward, self.terminated, self.raises, *self._table())


env = LimitHoldem


@kernel
def show_raises(raises: Array, observation: Array, game: int) -> None:
    """Show everyone the number of raises in each round, one-hot."""
    for seat in range(observation.shape[1]):
        for betting_round in range(ROUNDS):
            observation[game, seat, CARDS + betting_round * (MAX_RAISES + 1) + raises[game, betting_round]] = 1


@kernel
def _reset(
    ids: Array,
    raises: Array,
    twister: Array,
    deck: Array,
    chips: Array,
    folded: Array,
    rounds: Array,
    content: Array,
    turn: Array,
    observation: Array,
    action_mask: Array,
) -> None:
    players = chips.shape[1]
    for game in ids:
        shuffle(twister, deck, game, 2 * players + BOARD)
        # Quirk: the blinds do not go round the table. They are drawn for each hand.
        turn[game] = post_blinds(chips, folded, game, pick(twister, game, players))
        rounds[game] = content[game] = 0
        for betting_round in range(ROUNDS):
            raises[game, betting_round] = 0
        show_cards(deck, observation, game, rounds[game])
        show_raises(raises, observation, game)
        offer_bets(action_mask, chips, game, turn[game], raises[game, 0] < MAX_RAISES)


@kernel
def _step(
    ids: Array,
    action: Array,
    reward: Array,
    terminated: Array,
    raises: Array,
    twister: Array,
    deck: Array,
    chips: Array,
    folded: Array,
    rounds: Array,
    content: Array,
    turn: Array,
    observation: Array,
    action_mask: Array,
) -> None:
    for game in ids:
        move = action[game, turn[game]]
        if not is_legal(action_mask, game, turn[game], move):
            forfeit(reward, terminated, game, turn[game])
            continue
        raises[game, rounds[game]] += move == RAISE
        rounds[game] += bet(chips, folded, content, turn, game, move, BIG_BLIND if rounds[game] < 2 else 2 * BIG_BLIND)
        if rounds[game] == ROUNDS or is_uncontested(folded, game):
            share_pots(twister, chips, reward, game, winners(deck, folded, game), float(BIG_BLIND))
            end_hand(terminated, game)
        else:
            offer_bets(action_mask, chips, game, turn[game], raises[game, rounds[game]] < MAX_RAISES)
        show_cards(deck, observation, game, rounds[game])
        show_raises(raises, observation, game)
