"""What limit and no-limit Texas hold'em share: who holds and sees which cards, and who wins the pots."""

import numpy as np

from marlenv._errors import ArgumentError, require_count
from marlenv.data.leaves import Array
from marlenv.fast.poker.hands import CARDS, NOTHING, strength
from marlenv.fast.poker.table import Poker, blank, dealt, highest, is_uncontested
from marlenv.fast.poker.twister import pick
from marlenv.jit import kernel

ROUNDS, BOARD = 4, 5
MAX_PLAYERS = (CARDS - BOARD) // 2
_ON_BOARD = np.array([0, 3, 4, BOARD, BOARD])  # By the number of rounds that are over.


class Holdem(Poker):
    """A poker in which each player holds two cards, and five more are turned up for all."""

    def _cards_dealt(self, ids: Array) -> Array:
        on_board: Array = _ON_BOARD.take(self.round[ids], mode="clip")
        return on_board + 2 * int(self.chips.shape[1])


def require_players(num_players: object) -> int:
    """Return the number of players, if a hand can be played by so many."""
    if (players := require_count("num_players", num_players, minimum=2)) > MAX_PLAYERS:
        raise ArgumentError(f"num_players can be at most {MAX_PLAYERS}, not {players}: the deck has {CARDS} cards.")
    return players


@kernel
def card_of(deck: Array, game: int, players: int, seat: int, which: int) -> int:
    """One of the seven cards that a player can use: its own two, and then the board. Quirk: no card is burnt."""
    return dealt(deck, game, which * players + seat if which < 2 else 2 * players + which - 2)


@kernel
def show_cards(deck: Array, observation: Array, game: int, rounds_over: int) -> None:
    """Show each player its own cards and the board so far, and nothing else. Quirk: it cannot tell which are which."""
    players, on_board = observation.shape[1], _ON_BOARD[min(max(rounds_over, 0), ROUNDS)]
    for seat in range(players):
        blank(observation, game, seat)
        for which in range(2 + on_board):
            observation[game, seat, card_of(deck, game, players, seat, which)] = 1


@kernel
def winners(deck: Array, folded: Array, game: int) -> int:
    """A bit for each seat, set for those with the best hand that has not been folded."""
    players, is_shown = folded.shape[1], not is_uncontested(folded, game)
    seats = to_beat = 0
    for seat in range(players):
        if not folded[game, seat]:
            cards = NOTHING
            for which in range(2 + BOARD):
                cards |= 1 << card_of(deck, game, players, seat, which)
            hand = strength(cards) if is_shown else 0
            if hand >= to_beat:
                seats, to_beat = (seats if hand == to_beat else 0) | 1 << seat, hand
    return seats


@kernel
def share_pots(twister: Array, chips: Array, reward: Array, game: int, won: int, unit: float) -> None:
    """Pay each player what it wins less what it bet, counting `unit` chips as 1. The seats `won` have the best hand.

    The pots are layers: each reaches from one player's total up to the next higher one. Quirk: a side pot in which no
    winner has a part is not played for. It goes back to those who paid it, even if they have folded.
    """
    players, floor = chips.shape[1], 0
    while True:
        ceiling, payers, takers = highest(chips, game), 0, NOTHING
        for seat in range(players):
            if chips[game, seat] > floor:
                ceiling, payers, takers = min(ceiling, chips[game, seat]), payers + 1, takers + (won >> seat & 1)
        if takers in (0, payers):
            return
        share, odd_chips = divmod((ceiling - floor) * payers, takers)
        # Quirk: all the chips that cannot be split go to one winner, who is drawn with the deck's generator.
        until_lucky = pick(twister, game, takers) if odd_chips else 0
        for seat in range(players):
            if chips[game, seat] > floor:
                reward[game, seat] -= (ceiling - floor) / unit
                if won >> seat & 1:
                    reward[game, seat] += (share + (odd_chips if until_lucky == 0 else 0)) / unit
                    until_lucky -= 1
        floor = ceiling
