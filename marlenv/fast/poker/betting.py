"""Betting with a fixed limit, as in Leduc and limit hold'em."""

from marlenv.data.leaves import Array
from marlenv.fast.poker.table import highest, next_in_hand, offer
from marlenv.jit import kernel

CALL, RAISE, FOLD, CHECK = range(ACTIONS := 4)


@kernel
def bet(chips: Array, folded: Array, content: Array, turn: Array, game: int, action: int, raise_by: int) -> bool:
    """Make the mover's bet, and pass the turn on. Returns whether that ends the round.

    Quirk: a round takes as many calls and checks as there are seats, folded or not, so after a fold some players check
    twice. The next round starts with whoever is next, wherever the blinds sit.
    """
    seat, stake = turn[game], highest(chips, game) + raise_by * (action == RAISE)
    folded[game, seat] = action == FOLD
    chips[game, seat] = chips[game, seat] if action == FOLD else stake
    moves = 1 if action == RAISE else content[game] + (action != FOLD)
    is_over: bool = moves == chips.shape[1]
    turn[game], content[game] = next_in_hand(folded, game, seat), 0 if is_over else moves
    return is_over


@kernel
def offer_bets(action_mask: Array, chips: Array, game: int, mover: int, may_raise: bool) -> None:
    """Offer the mover a call if it is behind, and a check if it is not. It may always fold."""
    is_behind = chips[game, mover] < highest(chips, game)
    offer(action_mask, game, (is_behind, may_raise, True, not is_behind))
