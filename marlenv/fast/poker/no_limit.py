"""The twin of `texas_holdem_no_limit_v6`. Everyone starts each hand with the same stack."""

from typing import Any

import numpy as np
from gymnasium import spaces

from marlenv.data.leaves import Array
from marlenv.fast.duel import is_legal
from marlenv.fast.poker.hands import CARDS
from marlenv.fast.poker.holdem import BOARD, ROUNDS, Holdem, require_players, share_pots, show_cards, winners
from marlenv.fast.poker.table import (
    end_hand,
    forfeit,
    highest,
    is_uncontested,
    left_of,
    next_in_hand,
    offer,
    post_blinds,
    total,
)
from marlenv.fast.poker.twister import pick, shuffle
from marlenv.jit import kernel

FOLD, CHECK_OR_CALL, RAISE_HALF_POT, RAISE_POT, ALL_IN = range(ACTIONS := 5)
STACK = 100
NOBODY = -1


class NoLimitHoldem(Holdem):
    """No-limit Texas hold'em. Nothing is drawn, so `screen_height` has no effect.

    Attributes:
        bets: What each player counts as having bet in this round.
        retired: How many moves of this hand were a fold, or left the mover without chips.
        dealer: The seat of the dealer.
        has_dealer: Whether one has been drawn since the last seed.
    """

    bets: Array
    retired: Array
    dealer: Array
    has_dealer: Array

    def __init__(self, num_players: int = 2, screen_height: int | None = 1000) -> None:
        players = require_players(num_players)
        seen = spaces.Box(0, np.array([1] * CARDS + [STACK, STACK], np.float32))
        arrays = {
            "bets": np.zeros(players, np.int16),
            "retired": 0,
            "dealer": 0,
            "has_dealer": False,
        }
        super().__init__(players, CARDS, seen, ACTIONS, arrays)

    def on_seed(self, ids: Array, seeds: Array) -> None:
        """Quirk: the dealer is drawn for the first hand after a seed, and stays until the next seed."""
        super().on_seed(ids, seeds)
        self.has_dealer[ids] = False  # A hand that was restored with a seed is played out with the dealer that it has.

    def reset(self, ids: Array, options: Any) -> None:
        """Shuffle, and post the blinds."""
        _reset(ids.view(np.uintp), self.has_dealer, self.dealer, self.bets, self.retired, *self._table())

    def step(self, ids: Array) -> None:
        """Fold, check or call, raise by half the pot or all of it, or go all in."""
        _step(
            ids.view(np.uintp),
            self.action,
            self.reward,
            self.terminated,
            self.dealer,
            self.bets,
            self.retired,
            *self._table(),
        )


env = NoLimitHoldem


@kernel
def offer_bets(action_mask: Array, chips: Array, bets: Array, game: int, mover: int) -> None:
    """Offer the raises that the mover can afford, if they come to more than a call."""
    stack, pot, to_call = STACK - chips[game, mover], total(chips, game), highest(bets, game) - bets[game, mover]
    may_raise = to_call == 0 or to_call < stack  # Quirk: a player with no chips may go all in again.
    offer(
        action_mask,
        game,
        (True, True, may_raise and to_call < pot // 2 <= stack, may_raise and pot <= stack, may_raise),
    )


@kernel
def bet(chips: Array, bets: Array, game: int, seat: int, action: int) -> None:
    """Put chips in the pot. Quirk: a raise includes the call, and a call that falls short counts as a full one."""
    stack, pot, to_call = STACK - chips[game, seat], total(chips, game), highest(bets, game) - bets[game, seat]
    if action == ALL_IN:
        amount = stack
    elif action == CHECK_OR_CALL:
        amount = to_call
    else:
        amount = 0 if action == FOLD else pot if action == RAISE_POT else pot // 2
    bets[game, seat] += amount
    chips[game, seat] += min(amount, stack)


@kernel
def move(
    chips: Array, folded: Array, bets: Array, content: Array, retired: Array, game: int, seat: int, action: int
) -> bool:
    """Fold or bet. Returns whether that ends the round.

    Quirk: a player who is all in still gets its turns, may fold, and is counted as retired once more on each. So a
    round can end before everyone has answered a raise.
    """
    bet(chips, bets, game, seat, action)
    folds, is_all_in = action == FOLD, chips[game, seat] == STACK
    folded[game, seat] = folds
    retired[game] += folds or is_all_in
    content[game] = (content[game] if action <= CHECK_OR_CALL else 0) + (not folds and not is_all_in)
    is_over: bool = content[game] + retired[game] >= chips.shape[1]
    return is_over


@kernel
def opener(chips: Array, folded: Array, bets: Array, game: int, dealer: int) -> int:
    """Who opens the next round: the first after the dealer who can still bet.

    That is `NOBODY` if none can, or if only one can and it has nothing to call.
    """
    first, able, seat = NOBODY, 0, dealer
    for _ in range(chips.shape[1]):
        seat = left_of(seat, chips.shape[1])
        if (not folded[game, seat]) & (chips[game, seat] < STACK):
            first, able = first if able else seat, able + 1
    has_matched = bets[game, first] == highest(bets, game)
    return NOBODY if able == 1 and has_matched else first


@kernel
def next_round(bets: Array, rounds: Array, content: Array, turn: Array, game: int, first: int) -> None:
    """Have `first` open the next round. Quirk: with `NOBODY` the board is dealt out, even after the last fold."""
    rounds[game] = ROUNDS if first == NOBODY else rounds[game] + 1
    turn[game], content[game] = max(first, 0), 0
    for seat in range(bets.shape[1]):
        bets[game, seat] = 0


@kernel
def show_chips(chips: Array, observation: Array, game: int) -> None:
    """Show each player what it has put in the pot, and the most that anyone has."""
    most = highest(chips, game)
    for seat in range(chips.shape[1]):
        observation[game, seat, CARDS], observation[game, seat, CARDS + 1] = chips[game, seat], most


@kernel
def _reset(
    ids: Array,
    has_dealer: Array,
    dealer: Array,
    bets: Array,
    retired: Array,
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
        if not has_dealer[game]:
            dealer[game], has_dealer[game] = pick(twister, game, players), True
        shuffle(twister, deck, game, 2 * players + BOARD)
        # Quirk: the small blind is left of the dealer also when there are only two players.
        turn[game] = post_blinds(chips, folded, game, left_of(dealer[game], players))
        rounds[game] = content[game] = retired[game] = 0
        for seat in range(players):
            bets[game, seat] = chips[game, seat]
        show_cards(deck, observation, game, rounds[game])
        show_chips(chips, observation, game)
        offer_bets(action_mask, chips, bets, game, turn[game])


@kernel
def _step(
    ids: Array,
    action: Array,
    reward: Array,
    terminated: Array,
    dealer: Array,
    bets: Array,
    retired: Array,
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
        mover = turn[game]
        if not is_legal(action_mask, game, mover, action[game, mover]):
            forfeit(reward, terminated, game, mover)
            continue
        if move(chips, folded, bets, content, retired, game, mover, action[game, mover]):
            next_round(bets, rounds, content, turn, game, opener(chips, folded, bets, game, dealer[game]))
        else:
            turn[game] = next_in_hand(folded, game, mover)
        if rounds[game] == ROUNDS or is_uncontested(folded, game):
            # Quirk: the reward is in chips, where the other pokers count big blinds.
            share_pots(twister, chips, reward, game, winners(deck, folded, game), 1.0)
            end_hand(terminated, game)
        show_cards(deck, observation, game, rounds[game])
        show_chips(chips, observation, game)
        offer_bets(action_mask, chips, bets, game, turn[game])
