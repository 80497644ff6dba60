"""The ranking of hands and the sharing of pots, against what is known of poker and against RLCard."""

import itertools

import numpy as np
import pytest
from rlcard.games.limitholdem.judger import LimitHoldemJudger
from rlcard.games.limitholdem.utils import compare_hands
from rlcard.utils import seeding
from twins import LONG

from marlenv.fast.poker import twister
from marlenv.fast.poker.hands import RANKS, strength
from marlenv.fast.poker.holdem import share_pots
from marlenv.jit import kernel

pytestmark = pytest.mark.slow

CARDS = [rank + suit for suit in "shdc" for rank in "A23456789TJQK"]


def strength_of(cards):
    return strength(sum(1 << CARDS.index(card) for card in set(cards)))


def rlcards_winners(*hands):
    return compare_hands([[card[1].upper() + card[0] for card in hand] for hand in hands])


@kernel
def strengths(hands):
    for index in range(len(hands)):
        hands[index] = strength(hands[index])


def test_the_known_counts_of_five_card_hands():
    hands = np.zeros(1, np.int64)
    for _ in range(5):  # Add a card above all those that are held.
        hands = np.concatenate([hands[hands < 1 << card] | 1 << card for card in range(52)])
    strengths(hands)
    counts = [1_302_540, 1_098_240, 123_552, 54_912, 10_200, 5_108, 3_744, 624, 40]
    assert np.bincount(hands >> 2 * RANKS).tolist() == counts
    assert np.bincount(np.unique(hands) >> 2 * RANKS).tolist() == [1277, 2860, 858, 858, 10, 1277, 156, 156, 10]


# From the worst up. The hands of one line are equal.
LADDER = """
    9s 8h 7d 5c 4s 3h 2d
    As Qh Td 8c 5s 3h 2d = As Qh Td 8c 5s 4h 3c
    As Qh Td 8c 6s 3h 2d
    As Kh Qd 4c 3s 2h 7d
    2s 2h Ad Kc 9s 5h 4d = 2s 2h Ad Kc 9s 8h 7d
    2s 2h Ad Kc Ts 5h 4d
    3s 3h 9d 8c 7s 5h 2d
    9s 9h 8d 8c 4s 4h 5d = 9s 9h 8d 8c 5s 3h 2d
    9s 9h 8d 8c 6s 6h 2d
    Ts Th 2d 2c 4s 5h 7d
    Ts Th 3d 3c 4s 5h 7d
    2s 2h 2d Ac 9s 5h 4d = 2s 2h 2d Ac 9s 8h 7d
    2s 2h 2d Ac Ts 5h 4d
    3s 3h 3d 9c 7s 5h 2d
    As 2h 3d 4c 5s Kh Qd = As 2h 3d 4c 5s 5h 5d
    As 2h 3d 4c 5s 6h Kd
    Ts Jh Qd Kc As 2h 3d = Ts Jh Qd Kc As 9h 8d
    7s 5s 4s 3s 2s 6h Ad
    Ah Qh 9h 7h 4h 3h 2h = Ad Qd 9d 7d 4d Ks Kc
    Ah Qh 9h 7h 5h 3c 2d
    3s 3h 3d 2c 2s Ah Kd = 3s 3h 3d 2c 2s 2h 4d
    3s 3h 3d 2c 2s 4h 4d
    4s 4h 4d 2c 2s 6h 7d
    2s 2h 2d 2c 5s 5h 5d = 2s 2h 2d 2c 5s 4h 4d
    2s 2h 2d 2c 6s 3h 3d
    3s 3h 3d 3c 2s 2h 2d
    As 2s 3s 4s 5s 6h Ks = Ah 2h 3h 4h 5h Ad Ac
    As 2s 3s 4s 5s 6s Ks
    Tc Jc Qc Kc Ac 9c 8c = Td Jd Qd Kd Ad 2s 2h
"""


def test_every_rank_of_hand_and_its_ties():
    rungs = [[hand.split() for hand in line.split("=")] for line in LADDER.strip().splitlines()]
    hands = [(height, hand) for height, rung in enumerate(rungs) for hand in rung]
    for (height, hand), (other_height, other) in itertools.combinations(hands, 2):
        assert np.sign(strength_of(hand) - strength_of(other)) == np.sign(height - other_height), (hand, other)
        assert rlcards_winners(hand, other) == [height == other_height, True], (hand, other)


@pytest.mark.parametrize("ranks", ["A23456789TJQK", "A23456", "TJQKA2", "27A"])
def test_a_showdown_equals_the_plain_tasks(ranks):
    """Few ranks make the rare hands common."""
    rng, deck = np.random.default_rng(0), [card for card in CARDS if card[0] in ranks]
    for _ in range(25_000 if LONG else 300):
        cards = rng.permutation(deck).tolist()
        hands = cards[:7], cards[2:9]
        ours = [strength_of(hand) for hand in hands]
        assert [one == max(ours) for one in ours] == rlcards_winners(*hands), hands


def shared(chips, winners, seed=0):
    generators, paid = twister.UNSEEDED[None].copy(), np.zeros((1, len(chips)))
    twister.seed(generators, np.arange(1), twister.keys_of(np.array([seed])))
    won = sum(int(wins) << seat for seat, wins in enumerate(winners))
    share_pots(generators, np.array([chips], np.int16), paid, np.uint64(0), won, 1.0)
    return paid[0].tolist()


@pytest.mark.parametrize(
    ("chips", "winners", "paid"),
    [
        pytest.param([10, 50, 50], [1, 0, 0], [20, -10, -10], id="a side pot without a winner goes back"),
        pytest.param([10, 50, 50], [1, 1, 0], [5, 45, -50], id="one winner shares only the main pot"),
        pytest.param([100, 20, 0], [1, 0, 0], [20, -20, 0], id="what nobody matched is not won"),
    ],
)
def test_side_pots(chips, winners, paid):
    assert shared(chips, winners) == paid


def test_sharing_pots_equals_the_plain_tasks():
    rng = np.random.default_rng(0)
    for seed in range(20_000 if LONG else 300):
        chips = rng.choice([0, 1, 2, 7, 33, 100], rng.integers(2, 10))
        winners = (rng.permutation(len(chips)) <= rng.integers(4)).astype(int).tolist()
        theirs = LimitHoldemJudger(seeding.np_random(seed)[0]).split_pots_among_players(chips.tolist(), winners)
        assert shared(chips, winners, seed) == (theirs - chips).tolist(), (chips, winners)
