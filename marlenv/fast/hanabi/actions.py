"""Hanabi's actions: a discard for each slot, a play for each slot, the hints of colours, and the hints of ranks.

The hints of a trait go by their target, from the next player on, and then by value.
"""

from marlenv.data.leaves import Array
from marlenv.fast.hanabi.rules import (
    COLOUR,
    MOVER,
    NONE,
    RANK,
    Rules,
    Table,
    discard,
    forget_move,
    hint,
    play,
    seated,
    take,
)
from marlenv.jit import kernel


def count_actions(rules: Rules) -> int:
    """How many actions there are, legal or not."""
    return 2 * rules.hand_size + (rules.players - 1) * (rules.colours + rules.ranks)


@kernel
def act(table: Table, rules: Rules, game: int, player: int, action: int) -> None:
    """Make a legal move."""
    forget_move(table.move, game)
    table.move[game, MOVER] = player
    if action < 2 * rules.hand_size:
        card = take(table, rules, game, player, action % rules.hand_size)
        if action < rules.hand_size:
            discard(table, game, card)
        else:
            play(table, rules, game, card)
        return
    number, colour_hints = action - 2 * rules.hand_size, (rules.players - 1) * rules.colours
    trait = COLOUR if number < colour_hints else RANK
    between, value = divmod(number, rules.colours) if trait == COLOUR else divmod(number - colour_hints, rules.ranks)
    hint(table, rules, game, seated(player, 1 + between, rules.players), trait, value)


@kernel
def offer(ids: Array, table: Table, rules: Rules, turn: Array, action_mask: Array) -> None:
    """In each of these games, give the mover its legal actions, and the others none.

    A discard needs a spent token. A hint needs one in stock, and must point at a card. The mover's hand is always
    full, since nobody moves again after a card that could not be replaced.
    """
    for game in ids:
        mover = turn[game] % rules.players
        for player in range(rules.players):
            for action in range(action_mask.shape[2]):
                action_mask[game, player, action] = False
        for slot in range(rules.hand_size):
            action_mask[game, mover, slot] = table.tokens[game] < rules.max_tokens
            action_mask[game, mover, rules.hand_size + slot] = True
        first = 2 * rules.hand_size
        for trait, values in enumerate((rules.colours, rules.ranks)):
            for seat in range(1, rules.players):
                target = seated(mover, seat, rules.players)
                for slot in range(rules.hand_size):
                    value = int(table.hands[game, target, slot, trait])
                    if NONE < value < values:
                        action_mask[game, mover, first + value] = table.tokens[game] > 0
                first += values
