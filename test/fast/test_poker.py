"""The twins of the three pokers, against their tasks. The ranking of hands is in `test_poker_hands.py`."""

import hashlib

import numpy as np
import pytest
import torch
from helpers import refused, run_python, through_a_file
from rlcard.games.base import Card
from rlcard.utils import seeding
from scipy.stats import chisquare
from twins import ENVS, LONG, assert_bits_equal, compare, prove

from marlenv import PettingZooEnv, VectorEnv
from marlenv.fast.poker import twister

# The plain no-limit task's own warning.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*precision lowered")]

LEDUC, LIMIT, NO_LIMIT = "leduc_holdem_v4", "texas_holdem_v4", "texas_holdem_no_limit_v6"
pokers = pytest.mark.parametrize("task", [LEDUC, LIMIT, NO_LIMIT])
either_way = pytest.mark.parametrize("reseed", [True, False])


def rollout(env, steps=12, policy=None, start=None):
    return env.rollout(steps, policy, break_when_any_done=False, tensordict=start)


@pokers
def test_it_equals_the_plain_task(task):
    def arguments(rng):
        return {} if task == LEDUC else {"num_players": int(rng.choice([2, 3, 4, 6, 9, 23]))}

    assert prove(task, arguments, rounds=6, steps=30, long_steps=200, slips=0.2) > 50


@pytest.mark.parametrize(("task", "players"), [(LEDUC, None), (LIMIT, 5), (NO_LIMIT, 3), (NO_LIMIT, 7)])
def test_it_equals_the_plain_task_when_players_seldom_fold(task, players):
    def stubborn(env):
        generator, fold = torch.Generator().manual_seed(0), 0 if task == NO_LIMIT else 2

        def policy(td):
            legal = td["player", "action_mask"]
            scores = torch.rand(legal.shape, generator=generator)
            scores[..., fold] *= 0.5
            return td.set(("player", "action"), (scores + legal).argmax(-1))

        return policy

    arguments = {"num_players": players} if players else {}
    twin, plain = (VectorEnv(name, ENVS, seed=3, **arguments) for name in (f"fast/{task}", task))
    steps = 2000 if LONG else 100
    assert_bits_equal(data := rollout(twin, steps, stubborn(twin)), rollout(plain, steps, stubborn(plain)))
    assert data["next", "done"].sum() > 5


@pokers
def test_everyone_is_shown_the_movers_moves_when_a_hand_is_cut(task):
    data = compare(task, 6, max_episode_steps=1, num_envs=2)["next"]
    masks = data["player", "action_mask"][data["truncated"][..., 0]]
    assert torch.equal(masks[:, 0], masks[:, 1])
    assert not masks.all()


def deck_for(task, hands, board):
    """A deck that deals these cards, as the twin's numbers and as RLCard's cards. A card is its rank and its suit."""
    every = [rank + suit for suit in "shdc" for rank in "A23456789TJQK"]
    every = ["Js", "Jh", "Qs", "Qh", "Ks", "Kh"] if task == LEDUC else every
    hands = [hand.split() for hand in hands]
    dealt = [card for cards in zip(*hands, strict=True) for card in cards] + board.split()
    numbers = [number for number, card in enumerate(every) if card not in dealt] + [every.index(c) for c in dealt[::-1]]
    assert len(numbers) == len(every)

    def cards(names):
        return [Card(name[1].upper(), name[0]) for name in names]

    return numbers, [cards(hand) for hand in hands], cards(board.split()[::-1])


def play(task, hands, board, moves):
    """Play one hand on both, require the same bits for it and the next, and return what it pays.

    `player_0` moves first. The moves are c for call, r for raise, f for fold and k for check. Without a limit, c also
    checks, h raises by half the pot, r by the pot, and a is all in.
    """
    arguments = {} if task == LEDUC else {"num_players": len(hands)}
    twin, plain = (PettingZooEnv(name, **arguments) for name in (f"fast/{task}", task))
    seed = next(seed for seed in range(100) if twin.reset(seed=seed)["player", "mask"][0])
    starts = twin.reset(seed=seed), plain.reset(seed=seed)
    numbers, held, rest = deck_for(task, hands, board)
    twin.unwrapped.deck[0], game = numbers, plain.unwrapped.env.game
    game.dealer.deck = rest
    for player, cards in zip(game.players, held, strict=True):
        player.hand = cards[0] if task == LEDUC else cards
    results, actions = [], [("fchra" if task == NO_LIMIT else "crfk").index(move) for move in moves.replace(" ", "")]
    for env, td in zip((twin, plain), starts, strict=True):
        steps = []
        for action in actions:
            step, td = env.step_and_maybe_reset(td.set(("player", "action"), torch.full((len(hands),), action)))
            steps.append(step)
        results.append(torch.stack([*steps, env.step(env.rand_action(td))]))
    assert_bits_equal(*results, context=(task, moves))
    hand = results[0]["next"][:-1]
    assert hand["done"].flatten().tolist() == [False] * (len(actions) - 1) + [True]
    return hand[-1]["player", "reward"].flatten().tolist()


@pytest.mark.parametrize(
    ("hands", "public", "moves", "big_blinds"),
    [
        pytest.param(["Ks", "Qs"], "Jh", "ck kk", [1, -1], id="the higher card"),
        pytest.param(["Ks", "Js"], "Jh", "rrc rrc", [-7, 7], id="a pair, with every raise"),
        pytest.param(["Qs", "Qh"], "Kh", "rc rc", [0, 0], id="equal cards"),
        pytest.param(["Ks", "Js"], "Kh", "f", [-0.5, 0.5], id="a fold of the small blind"),
        pytest.param(["Js", "Ks"], "Kh", "rc rf", [2, -2], id="a bluff"),
        pytest.param(["Ks", "Js"], "Kh", "rrr", [-1, 0], id="a third raise"),
    ],
)
def test_hands_of_leduc(hands, public, moves, big_blinds):
    assert play(LEDUC, hands, public, moves) == big_blinds


ACES, OTHER_ACES, KINGS, QUEENS, BOARD = "As Ah", "Ad Ac", "Ks Kh", "Qs Qh", "2c 5d 7h 9s Jc"


@pytest.mark.parametrize(
    ("hands", "moves", "big_blinds"),
    [
        pytest.param([KINGS, ACES], "rrrrc rrrrc rrrrc rrrrc", [-25, 25], id="every raise"),
        pytest.param([ACES, KINGS], "rrrrr", [-1, 0], id="a fifth raise"),
        pytest.param([ACES, OTHER_ACES, KINGS], "cck kkk kkk kkk", [0.5, 0.5, -1], id="a split pot"),
        pytest.param([KINGS, ACES, QUEENS], "cfkk kkk kkk kkk", [1.5, -0.5, -1], id="the best cards are folded"),
    ],
)
def test_hands_with_a_limit(hands, moves, big_blinds):
    assert play(LIMIT, hands, BOARD, moves) == big_blinds


@pytest.mark.parametrize(
    ("hands", "moves", "chips"),
    [
        pytest.param([KINGS, ACES], "ac", [-100, 100], id="all in"),
        pytest.param([ACES, OTHER_ACES], "ac", [0, 0], id="all in with equal cards"),
        pytest.param([ACES, OTHER_ACES, KINGS], "acc", [50, 50, -100], id="a split pot"),
        pytest.param([KINGS, ACES], "cf", [2, -2], id="a fold that ends the round"),
        pytest.param([KINGS, ACES], "rc hc rc cc", [-24, 24], id="raises by the pot"),
        pytest.param([ACES, KINGS], "aa", [0, -1], id="all in for no more than a call"),
        pytest.param([ACES, KINGS, QUEENS], "cac c", [200, -100, -100], id="all in after a call"),
    ],
)
def test_hands_without_a_limit(hands, moves, chips):
    assert play(NO_LIMIT, hands, BOARD, moves) == chips


@pytest.mark.parametrize(("task", "moves", "unit"), [(LIMIT, "cfkk kkk kkk kkk", 2), (NO_LIMIT, "cfc cc cc cc", 1)])
def test_an_odd_chip_goes_to_a_drawn_winner(task, moves, unit):
    assert sorted(paid * unit for paid in play(task, [ACES, KINGS, OTHER_ACES], BOARD, moves)) == [-1, 0, 1]


SEEDS = [0, 1, 2**31 - 1, 2**63 + 5, 2**64 + 1]


def test_the_generator_is_rlcards_past_its_first_words():
    seeds = np.array([*SEEDS, *range(100, 170)], object)  # More than are seeded side by side.
    ids, decks = np.arange(len(seeds))[::-1].copy(), np.zeros((len(seeds), 52), np.uint8)
    generators = np.tile(twister.UNSEEDED, (len(seeds), 1))
    twister.seed(generators, ids, twister.keys_of(seeds))
    for game, seed in zip(ids, seeds, strict=True):
        theirs = seeding.np_random(seed)[0]
        for choices in range(2, 24):
            twister.shuffle(generators, decks, np.uint64(game), 52)
            assert decks[game].tolist() == theirs.permutation(52).tolist()
            assert twister.pick(generators, np.uint64(game), choices) == theirs.randint(choices)


def test_a_key_is_the_start_of_a_sha_512_for_any_number_of_digits():
    seeds = [10**power + offset for power in range(20) for offset in (-1, 0)] + [2**64 - 1, 1234567890987654321]
    expected = [hashlib.sha512(str(seed).encode()).digest()[:8] for seed in seeds]
    assert [key.tobytes() for key in twister.keys_of(np.array(seeds, object))] == expected


def test_a_key_whose_high_word_is_zero_has_one_word():
    generators, deck = twister.UNSEEDED[None].copy(), np.zeros((1, 52), np.uint8)
    twister.seed(generators, np.arange(1), np.array([[7, 0]], np.uint32))
    twister.shuffle(generators, deck, np.uint64(0), 52)
    assert deck[0].tolist() == np.random.RandomState([7]).permutation(52).tolist()


@either_way
def test_seeds_for_some_envs_and_of_any_size(reseed):
    def data(name):
        env = VectorEnv(name, len(SEEDS), seed=SEEDS, num_players=4, reseed=reseed)
        return torch.cat([rollout(env), rollout(env, start=env.reset(seed=[None, 8, None, 9, 0]))], 1)

    assert_bits_equal(data(f"fast/{NO_LIMIT}"), data(NO_LIMIT))


@pokers
@either_way
def test_games_without_a_seed_differ(task, reseed):
    def decks():
        env = VectorEnv(f"fast/{task}", 200, reseed=reseed)
        env.reset()
        return [bytes(deck) for deck in env.get_attr("deck")]

    assert len(set(decks())) > 60
    assert decks() != decks()


def test_in_workers_with_a_seed_for_each_hand():
    with VectorEnv(f"fast/{NO_LIMIT}", 3, num_workers=2, seed=5) as twin:
        assert_bits_equal(rollout(twin), rollout(VectorEnv(NO_LIMIT, 3, seed=5)))


@pytest.mark.parametrize("task", [NO_LIMIT, f"fast/{NO_LIMIT}"])
def test_each_seat_opens_some_hands_without_a_limit(task):
    data = rollout(PettingZooEnv(task, seed=0, num_players=3), 200)
    opened = data["player", "mask"][data["is_init"][:, 0]].sum(0)
    assert opened.min() > opened.sum() / 6


def call_or_check(td):
    legal = td["player", "action_mask"]
    liking = torch.tensor([0, 1, 0, 0, 0] if legal.shape[-1] == 5 else [1, 0, 0, 1])
    return td.set(("player", "action"), (legal * liking).argmax(-1))


@pokers
def test_without_reseeding_a_snapshot_holds_the_hand_and_those_to_come(task):
    env, other = (VectorEnv(f"fast/{task}", 4, seed=seed, reseed=False) for seed in (1, None))
    rollout(env, 5)
    saved = through_a_file(env.snapshot())
    assert_bits_equal(*(rollout(one, 30, call_or_check, one.restore(saved)) for one in (env, other)))


@pytest.mark.parametrize(("task", "arguments"), [(LEDUC, {}), (LIMIT, {}), (NO_LIMIT, {"num_players": 3})])
def test_without_reseeding_the_hands_after_a_restored_one_are_those_of_its_seed(task, arguments):
    twin, plain = (VectorEnv(name, 6, seed=1, reseed=False, **arguments) for name in (f"fast/{task}", task))
    twin.reset()
    saved = twin.snapshot()
    as_it_was = twin.rollout(50, call_or_check, tensordict=twin.restore(saved))
    length = as_it_was.shape[1]
    seeded = rollout(twin, 3 * length, call_or_check, twin.restore(saved, seed=9))
    assert torch.equal(seeded[:, :length]["player", "mask"], as_it_was["player", "mask"])
    expected = rollout(plain, 2 * length, call_or_check, plain.reset(seed=9))
    assert_bits_equal(
        *(one.exclude("episode_seed", ("next", "episode_seed")) for one in (seeded[:, length:], expected))
    )


def branch(task, moves, count, **arguments):
    """A hand after so many calls and checks, and envs to restore it into."""
    game, branches = PettingZooEnv(f"fast/{task}", seed=4, **arguments), VectorEnv(f"fast/{task}", count, **arguments)
    td = game.reset()
    for _ in range(moves):
        td = game.step_and_maybe_reset(call_or_check(td))[1]
    return game, branches


def decks_of(env):
    """Each env's cards, in the order in which they are dealt."""
    return np.stack(env.get_attr("deck"))[:, ::-1]


@pytest.mark.parametrize(
    ("task", "players", "moves", "dealt"),
    [
        (LEDUC, None, 0, 2),
        (LEDUC, None, 2, 3),
        *((task, 2, *stage) for task in (LIMIT, NO_LIMIT) for stage in [(1, 4), (2, 7), (4, 8), (6, 9)]),
        (LIMIT, 23, 0, 46),
        (NO_LIMIT, 5, 5, 13),
    ],
)
def test_restoring_with_a_seed_shuffles_the_cards_that_are_not_yet_dealt(task, players, moves, dealt):
    game, branches = branch(task, moves, 2000, **({"num_players": players} if players else {}))
    real, saved = game.unwrapped.deck[0, ::-1], through_a_file(game.snapshot())
    shown = branches.restore(saved)["player"].clone()
    assert (decks_of(branches) == real).all()
    assert_bits_equal(branches.restore(saved, seed=1)["player"], shown)
    decks = decks_of(branches)
    assert (decks[:, :dealt] == real[:dealt]).all()
    assert (np.sort(decks) == np.arange(len(real))).all()
    for place in dealt, dealt + 1, -1:
        counts = np.bincount(decks[:, place], minlength=len(real))[real[dealt:]]
        assert chisquare(counts).pvalue > 1e-4
    for seed, is_same in (1, True), (2, False):
        branches.restore(saved, seed=seed)
        assert np.array_equal(decks_of(branches), decks) == is_same


@pokers
def test_branches_are_shown_new_cards_that_owe_nothing_to_the_real_ones(task):
    game, branches = branch(task, 0, 50)

    def last_sights():
        data = branches.rollout(9, call_or_check, tensordict=branches.restore(game.snapshot(), seed=1))
        return data["next", "player", "observation", "observation"][:, -1]

    sights, undealt = last_sights(), game.unwrapped.deck[0][: -2 if task == LEDUC else -4]
    assert len(sights.unique(dim=0)) > 1
    undealt[:] = undealt[::-1].copy()
    assert torch.equal(last_sights(), sights)


@pytest.mark.parametrize(
    ("task", "kind", "name", "value"),
    [
        (LEDUC, TypeError, "num_players", 3),
        (LIMIT, ValueError, "num_players", 1),
        (LIMIT, TypeError, "num_players", 2.5),
        (NO_LIMIT, ValueError, "num_players", 24),
        (NO_LIMIT, TypeError, "render_mode", "rgb_array"),
    ],
)
def test_other_arguments_are_refused_by_name(task, kind, name, value):
    with refused(kind, name):
        VectorEnv(f"fast/{task}", 1, **{name: value})


def test_the_twins_need_neither_rlcard_nor_pygame():
    absent = "import sys; sys.modules.update(rlcard=None, pyspiel=None, shimmy=None, pygame=None)"
    made = f"[resolve('fast/' + task, None, {{}}).make() for task in {[LEDUC, LIMIT, NO_LIMIT, 'rps_v2']}]"
    run_python("-c", f"{absent}; from marlenv.envs.tasks.recipes import resolve; {made}")
