"""The twin of `leduc_holdem_v4`. The deck has two jacks, two queens and two kings, numbered in that order."""

from typing import Any

import numpy as np
from gymnasium import spaces

from marlenv.data.leaves import Array
from marlenv.fast.duel import is_legal
from marlenv.fast.poker.betting import ACTIONS, RAISE, bet, offer_bets
from marlenv.fast.poker.table import BIG_BLIND, Poker, blank, dealt, end_hand, forfeit, is_uncontested, post_blinds
from marlenv.fast.poker.twister import fetch, pick, shuffle
from marlenv.jit import kernel

PLAYERS, CARDS, RANKS, ROUNDS, MAX_RAISES = 2, 6, 3, 2, 2
OWN_CARD, PUBLIC_CARD, OWN_CHIPS, OTHER_CHIPS, SEEN = 0, 3, 6, 21, 36  # Where each one-hot part of a view starts.


class Leduc(Poker):
    """Leduc hold'em. Nothing is drawn, so `screen_height` has no effect.

    Attributes:
        raises: How many there have been in this round.
    """

    raises: Array

    def __init__(self, screen_height: int | None = 1000) -> None:
        super().__init__(PLAYERS, CARDS, spaces.Box(0, 1, (SEEN,)), ACTIONS, {"raises": 0})

    def reset(self, ids: Array, options: Any) -> None:
        """Shuffle, and post the blinds."""
        fetch(self.twister, ids)
        _reset(ids.view(np.uintp), self.raises, *self._table())

    def step(self, ids: Array) -> None:
        """Call, raise, fold or check."""
        _step(ids.view(np.uintp), self.action, self.reward, self.terminated, self.raises, *self._table())

    def _cards_dealt(self, ids: Array) -> Array:
        return np.where(self.round[ids] > 0, PLAYERS + 1, PLAYERS)


env = Leduc


@kernel
def ranks(deck: Array, game: int, seat: int) -> tuple[int, int]:
    """The rank of a player's card, and that of the public one, which is dealt after theirs."""
    return dealt(deck, game, seat) >> 1, int(deck[game, CARDS - 1 - PLAYERS]) >> 1


@kernel
def strength(deck: Array, folded: Array, game: int, seat: int) -> int:
    """A pair with the public card beats any other card, and any card beats a fold."""
    own, public = ranks(deck, game, seat)
    return -1 if folded[game, seat] else RANKS if own == public else own


@kernel
def pay(deck: Array, chips: Array, folded: Array, reward: Array, game: int) -> None:
    """Give the winner the loser's chips, counted in big blinds. Equal cards have made equal bets, and keep them."""
    for seat in range(PLAYERS):
        if strength(deck, folded, game, seat) > strength(deck, folded, game, 1 - seat):
            reward[game, seat] = chips[game, 1 - seat] / BIG_BLIND
            reward[game, 1 - seat] = -reward[game, seat]


@kernel
def show(deck: Array, chips: Array, observation: Array, game: int, is_public: bool) -> None:
    """Show each player its card, the public one once it is turned, and what both have bet."""
    for seat in range(PLAYERS):
        own, public = ranks(deck, game, seat)
        blank(observation, game, seat)
        observation[game, seat, OWN_CARD + own] = 1
        observation[game, seat, PUBLIC_CARD + public] = is_public
        observation[game, seat, OWN_CHIPS + chips[game, seat]] = 1
        observation[game, seat, OTHER_CHIPS + chips[game, 1 - seat]] = 1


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
    for game in ids:
        shuffle(twister, deck, game, chips.shape[1] + 1)
        # Quirk: the textbook game has an ante of 1 each. RLCard has blinds, and draws who posts the small one.
        turn[game] = post_blinds(chips, folded, game, pick(twister, game, chips.shape[1]))
        rounds[game] = content[game] = raises[game] = 0
        show(deck, chips, observation, game, rounds[game] > 0)
        offer_bets(action_mask, chips, game, turn[game], raises[game] < MAX_RAISES)


@kernel
def _step(
    ids: Array,
    action: Array,
    reward: Array,
    terminated: Array,
    raises: Array,
    _twister: Array,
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
        raises[game] += move == RAISE
        if bet(chips, folded, content, turn, game, move, BIG_BLIND << rounds[game]):
            rounds[game], raises[game] = rounds[game] + 1, 0
        if rounds[game] == ROUNDS or is_uncontested(folded, game):
            pay(deck, chips, folded, reward, game)
            end_hand(terminated, game)
        show(deck, chips, observation, game, rounds[game] > 0)
        offer_bets(action_mask, chips, game, turn[game], raises[game] < MAX_RAISES)
