"""What the three pokers have in common: their spaces, their deck and generator, their seats and an illegal move.

The kernels take whole arrays and the number of one game, since a slice costs more than these rules do.
"""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from marlenv.data.leaves import Array
from marlenv.fast.poker import twister
from marlenv.fast.twin import Twin
from marlenv.jit import kernel, shuffle

SMALL_BLIND, BIG_BLIND = 1, 2


class Poker(Twin):
    """A game of poker. An episode is one hand.

    Args:
        players: How many sit at the table.
        cards: The size of the deck.
        seen: The space of what a player sees.
        num_actions: How many moves there are, legal or not.
        arrays: The rest of the game's state, as `BatchedEnv` takes it.

    Attributes:
        twister: The generator, which `twister.py` describes.
        deck: The shuffled cards, dealt or not. They are dealt from the end.
        chips: What each player has put in the pot.
        folded: Whether each player has folded.
        round: How many rounds of betting are over.
        content: How many moves in a row have let the stakes stand, counting the raise that set them.
    """

    twister: Array
    deck: Array
    chips: Array
    folded: Array
    round: Array
    content: Array

    def __init__(self, players: int, cards: int, seen: spaces.Box, num_actions: int, arrays: Mapping[str, Any]) -> None:
        common = {
            "twister": twister.UNSEEDED,
            "deck": np.arange(cards, dtype=np.uint8),
            "chips": np.zeros(players, np.int16),
            "folded": np.zeros(players, bool),
            "round": 0,
            "content": 0,
        }
        super().__init__(
            [f"player_{seat}" for seat in range(players)],
            spaces.Dict({"observation": seen, "action_mask": spaces.Box(0, 1, (num_actions,), np.int8)}),
            spaces.Discrete(num_actions),
            arrays={**common, **arrays},
            turn_based=True,
            compiled=True,
        )

    def on_seed(self, ids: Array, seeds: Array) -> None:
        """Give these games the generator that RLCard makes of each seed, and a hand in progress new cards to come."""
        twister.seed(self.twister, ids, twister.keys_of(seeds))
        if len(playing := ids[~self.terminated[ids, 0]]):
            shuffle_undealt(playing, self.rng, self.deck, self._cards_dealt(playing))

    @abstractmethod
    def _cards_dealt(self, ids: Array) -> Array:
        """For each of these games, how many cards the players hold or have been shown."""

    def _table(self) -> tuple[Array, ...]:
        """The arrays that every poker's `reset` and `step` write, in the order in which their kernels take them."""
        shown = self.observation["observation"], self.action_mask
        return self.twister, self.deck, self.chips, self.folded, self.round, self.content, self.turn, *shown


@kernel
def dealt(deck: Array, game: int, place: int) -> int:
    """The card that is dealt after `place` others."""
    return int(deck[game, deck.shape[1] - 1 - place])


@kernel
def shuffle_undealt(ids: Array, rng: Array, deck: Array, cards_dealt: Array) -> None:
    """Shuffle the cards that are yet to be dealt. They are sorted first, so their old order has no part in the new one.

    It draws from `rng`, which leaves RLCard's generator to deal the next hand as it would after a reset with that seed.
    """
    is_undealt = np.empty(deck.shape[1], np.bool_)
    for row, game in enumerate(ids):
        is_undealt[:] = True
        for place in range(cards_dealt[row]):
            is_undealt[dealt(deck, game, place) % len(is_undealt)] = False
        count = 0
        for card in range(len(is_undealt)):
            if is_undealt[card]:
                deck[game, count], count = card, count + 1
        shuffle(rng[game], deck[game, :count])


@kernel
def left_of(seat: int, players: int) -> int:
    """The next seat round the table."""
    return seat + 1 if seat + 1 < players else 0


@kernel
def post_blinds(chips: Array, folded: Array, game: int, small: int) -> int:
    """Start a hand with the small blind at that seat and the big one on its left. Returns the seat after both."""
    players = chips.shape[1]
    for seat in range(players):
        chips[game, seat], folded[game, seat] = 0, False
    big = left_of(small, players)
    chips[game, small], chips[game, big] = SMALL_BLIND, BIG_BLIND
    return left_of(big, players)


@kernel
def next_in_hand(folded: Array, game: int, seat: int) -> int:
    """The first player after `seat` who has not folded."""
    players = folded.shape[1]
    seat = left_of(seat, players)
    for _ in range(players - 1):  # With a `break`, numba would count references to the arrays of every caller.
        seat = left_of(seat, players) if folded[game, seat] else seat
    return seat


@kernel
def is_uncontested(folded: Array, game: int) -> bool:
    """Whether all players but one have folded."""
    players: int = folded.shape[1]
    return total(folded, game) == players - 1


@kernel
def total(amounts: Array, game: int) -> int:
    """The sum over the players."""
    result = 0
    for seat in range(amounts.shape[1]):
        result += amounts[game, seat]
    return result


@kernel
def highest(amounts: Array, game: int) -> int:
    """The most that any player has."""
    result = 0
    for seat in range(amounts.shape[1]):
        result = amounts[game, seat] if amounts[game, seat] > result else result
    return result


@kernel
def offer(action_mask: Array, game: int, legal: tuple[bool, ...]) -> None:
    """Show the legal moves. Quirk: PettingZoo shows the mover's to everyone, which is seen when an episode is cut."""
    for seat in range(action_mask.shape[1]):
        for action in range(len(legal)):
            action_mask[game, seat, action] = legal[action]


@kernel
def blank(observation: Array, game: int, seat: int) -> None:
    """Clear what a player sees."""
    for place in range(observation.shape[2]):
        observation[game, seat, place] = 0


@kernel
def end_hand(terminated: Array, game: int) -> None:
    """End the episode. A player who has folded stays in it until now."""
    for seat in range(terminated.shape[1]):
        terminated[game, seat] = True


@kernel
def forfeit(reward: Array, terminated: Array, game: int, offender: int) -> None:
    """End the hand on an illegal move. Quirk: `TerminateIllegalWrapper` charges 1, whatever is in the pot."""
    reward[game, offender] = -1
    end_hand(terminated, game)
