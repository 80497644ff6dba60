"""The rules of Hanabi over one game's cards and tokens.

A card has two traits, its colour and its rank, and both count from 0. Cards are numbered by colour and then by
rank. A hand has its oldest card first.
"""

from typing import NamedTuple

from marlenv.data.leaves import Array
from marlenv.jit import kernel, random

COLOUR, RANK = 0, 1
NONE = -1  # Either trait of a missing card, and each part of a move that it does not have.
PLAY, DISCARD, HINT = 0, 1, 2  # The kind of a hint is `HINT` plus its trait.
MOVER, KIND, TARGET, NAMED, TOUCHED, SLOT, CARD, SCORED, EARNED = range(9)
"""What everyone learns of a move: who made it, and its kind. For a hint: who got it, the value that it named, and a bit
for each card that it touched. Otherwise: the card and its slot, whether it scored, and whether that earned a token."""
NO_MOVE = (NONE, NONE, NONE, NONE, 0, NONE, NONE, 0, 0)


class Rules(NamedTuple):
    """What is the same in all games. `seer` means that every card is dealt with both traits told."""

    colours: int
    ranks: int
    players: int
    hand_size: int
    deck_size: int
    max_tokens: int
    max_lives: int
    seer: bool


class Table(NamedTuple):
    """The games. Each array has a row for each, which is left out here.

    Attributes:
        deck: How many of each card are yet to be dealt. The deck has no order.
        discards: Likewise, for the cards that were discarded or misplayed.
        fireworks: `[colours]`: how many cards each has.
        hands: `[players, hand_size, 2]`: the traits of each card.
        possible: Like `hands`: a bit for each value that the hints have not ruled out.
        told: Like `hands`: whether a hint has named the trait.
        tokens: The information tokens in stock.
        lives: The life tokens left.
        move: The parts of the last move, from `MOVER` to `EARNED`.
    """

    deck: Array
    discards: Array
    fireworks: Array
    hands: Array
    possible: Array
    told: Array
    tokens: Array
    lives: Array
    move: Array


@kernel
def copies(rank: int, ranks: int) -> int:
    """How many cards of this rank each colour has."""
    return 3 if rank == 0 else 1 if rank == ranks - 1 else 2


@kernel
def seated(player: int, seats: int, players: int) -> int:
    """Who sits so many seats after a player, up to once round the table."""
    return player + seats - (players if player + seats >= players else 0)


@kernel
def card_at(hands: Array, rules: Rules, game: int, player: int, slot: int) -> int:
    """The number of a card in a hand. It is negative if the card is missing."""
    return int(hands[game, player, slot, COLOUR]) * rules.ranks + int(hands[game, player, slot, RANK])


@kernel
def total(counts: Array, game: int) -> int:
    """How many cards the deck or the fireworks have."""
    cards = 0
    for place in range(counts.shape[1]):
        cards += int(counts[game, place])
    return cards


@kernel
def draw(deck: Array, game: int, chance: float) -> int:
    """Take the card that a number from [0, 1) picks.

    shimmy gives each card's probability to `Generator.choice`, which sums them and divides by the last sum. Whole
    numbers would pick another card where that rounds the other way, so the same sums are made here.
    """
    left, whole, so_far = total(deck, game), 0.0, 0.0
    for card in range(deck.shape[1]):
        whole += deck[game, card] / left
    for card in range(deck.shape[1]):
        so_far += deck[game, card] / left
        if chance < so_far / whole:
            break
    deck[game, card] -= 1
    return card


@kernel
def forget_move(move: Array, game: int) -> None:
    """Clear the last move."""
    for part, value in enumerate(NO_MOVE):
        move[game, part] = value


@kernel
def deal(table: Table, rules: Rules, rng: Array, game: int, player: int, slot: int) -> None:
    """Put a card from the deck in a hand."""
    traits = divmod(draw(table.deck, game, random(rng)), rules.ranks)
    for trait, values in enumerate((rules.colours, rules.ranks)):
        table.hands[game, player, slot, trait] = traits[trait]
        table.possible[game, player, slot, trait] = 1 << traits[trait] if rules.seer else (1 << values) - 1
        table.told[game, player, slot, trait] = rules.seer


@kernel
def set_up(table: Table, rules: Rules, rng: Array, game: int) -> None:
    """Start a game. Each hand is filled before the next is begun."""
    for colour in range(rules.colours):
        table.fireworks[game, colour] = 0
        for rank in range(rules.ranks):
            card = colour * rules.ranks + rank
            table.deck[game, card], table.discards[game, card] = copies(rank, rules.ranks), 0
    forget_move(table.move, game)
    table.tokens[game], table.lives[game] = rules.max_tokens, rules.max_lives
    for player in range(rules.players):
        for slot in range(rules.hand_size):
            deal(table, rules, rng, game, player, slot)


@kernel
def take(table: Table, rules: Rules, game: int, player: int, slot: int) -> int:
    """Take a card from a hand, and close the gap. It is always one of the game's, whatever was written to `hands`."""
    hands, possible, told, last = table.hands, table.possible, table.told, rules.hand_size - 1
    card = card_at(hands, rules, game, player, slot) % (rules.colours * rules.ranks)
    for trait in COLOUR, RANK:
        for gap in range(slot, last):
            hands[game, player, gap, trait] = hands[game, player, gap + 1, trait]
            possible[game, player, gap, trait] = possible[game, player, gap + 1, trait]
            told[game, player, gap, trait] = told[game, player, gap + 1, trait]
        hands[game, player, last, trait] = NONE
        possible[game, player, last, trait] = told[game, player, last, trait] = 0
    table.move[game, SLOT], table.move[game, CARD] = slot, card
    return card


@kernel
def play(table: Table, rules: Rules, game: int, card: int) -> None:
    """Add a card to its firework, or lose it and a life. A finished firework brings a token back, if one is spent."""
    colour, rank = divmod(card, rules.ranks)
    table.move[game, KIND] = PLAY
    if table.fireworks[game, colour] == rank:
        table.fireworks[game, colour] += 1
        table.move[game, SCORED] = 1
        if rank == rules.ranks - 1 and table.tokens[game] < rules.max_tokens:
            table.tokens[game] += 1
            table.move[game, EARNED] = 1
    else:
        table.discards[game, card] += 1
        table.lives[game] -= 1


@kernel
def discard(table: Table, game: int, card: int) -> None:
    """Give up a card for a token. The original does not show that token as earned."""
    table.move[game, KIND] = DISCARD
    table.discards[game, card] += 1
    table.tokens[game] += 1


@kernel
def hint(table: Table, rules: Rules, game: int, target: int, trait: int, value: int) -> None:
    """Spend a token to tell another player which of its cards have this colour or rank, and so which have not."""
    table.move[game, KIND], table.move[game, TARGET], table.move[game, NAMED] = HINT + trait, target, value
    table.tokens[game] -= 1
    for slot in range(rules.hand_size):
        if table.hands[game, target, slot, trait] == value:
            table.possible[game, target, slot, trait], table.told[game, target, slot, trait] = 1 << value, True
            table.move[game, TOUCHED] |= 1 << slot
        else:
            table.possible[game, target, slot, trait] &= ~(1 << value)
