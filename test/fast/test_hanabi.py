"""Plain Hanabi forgets its generator at a reset without a seed, so the comparisons never pass `reseed=False`."""

import math
import pickle

import numpy as np
import pytest
import torch
from helpers import refused, run_python
from scipy.stats import chisquare
from twins import ENVS, LONG, assert_bits_equal, compare, draw_options

from marlenv import MarlEnvError, PettingZooEnv, VectorEnv
from marlenv._errors import ActionError
from marlenv.fast.hanabi.rules import draw

pytestmark = pytest.mark.slow

NAME = "hanabi_v5"
TWIN = f"fast/{NAME}"
SEEN = ("player", "observation", "observation")
DISCARD, PLAY, HINT = 0, 5, 10  # The first action of each kind, with hands of five.
# Where some parts of the default game's observation lie.
SHORT, DECK, FIREWORKS, TOKENS, SCORED, EARNED = (
    slice(125, 127),
    slice(127, 167),
    slice(167, 192),
    slice(192, 200),
    306,
    307,
)


def draw_arguments(rng):
    players, ranks = rng.integers(2, 6, 2).tolist()
    colors = int(rng.integers(players, 6))
    return {
        "players": players,
        "colors": colors,
        "ranks": ranks,
        "hand_size": min(int(rng.integers(2, 6)), 2 * colors * ranks // players),
        "max_information_tokens": int(rng.choice([0, 1, 3, 8, 8, 20])),
        "max_life_tokens": int(rng.choice([1, 3, 3, 10, 50])),
        "observation_type": str(rng.choice(["minimal", "card_knowledge", "seer"])),
    }


def expert(hand, fireworks, legal):
    """Seeing its own cards, it plays one that fits, or drops one that is spent, or hints, or drops its highest."""
    colours, ranks, size = *hand.T, len(hand)
    wishes = [*size + np.flatnonzero(ranks == fireworks[colours]), *np.flatnonzero(ranks < fireworks[colours])]
    wishes += [*range(2 * size, len(legal)), np.where(ranks < 4, ranks, -1).argmax(), size]
    return next(action for action in wishes if legal[action])


def staller(hand, fireworks, legal):
    return np.flatnonzero(legal)[-1] if legal[HINT:].any() else DISCARD


def reckless(hand, fireworks, legal):
    """An expert until the score is 6."""
    return expert(hand, fireworks, legal) if fireworks.sum() < 6 else PLAY


def playing(env, strategy):
    """A policy for a twin, which reads the cards from its arrays."""

    def policy(td):
        games = zip(*map(env.get_attr, ("hands", "fireworks", "action_mask", "turn")), strict=True)
        actions = [int(strategy(hands[turn], fireworks, legal[turn])) for hands, fireworks, legal, turn in games]
        return td.set(("player", "action"), torch.tensor(actions)[:, None] * td["player", "mask"])

    return policy


def assert_plain_repeats(data, seed, **arguments):
    """Give the plain task the actions of a twin's rollout, and require the same data."""
    actions = iter(data["player", "action"].unbind(1))
    with VectorEnv(NAME, len(data), seed=seed, **arguments) as env:
        plain = env.rollout(
            data.shape[1], lambda td: td.set(("player", "action"), next(actions)), break_when_any_done=False
        )
    assert_bits_equal(data, plain, context=(seed, arguments))


def play(strategy, seed, **arguments):
    """One game, which must be the same in both envs."""
    with VectorEnv(TWIN, 1, seed=seed, **arguments) as env:
        data = env.rollout(200, playing(env, strategy))
    assert_plain_repeats(data, seed, **arguments)
    return data[0]


def rewards(game):
    return game["next", "player", "reward"][..., 0]


def count(frames, part):
    """How many places of a part are set in the first player's observation."""
    return frames[SEEN][..., 0, part].sum(-1).int().tolist()


def endings(data):
    return np.array([int(data["next", flag].sum()) for flag in ("terminated", "truncated")])


@pytest.mark.parametrize("skilled", [False, True], ids=["random play", "good play"])
def test_it_equals_the_plain_task(skilled):
    """`prove` cannot be used: some of its rounds do not reseed, and its seeds are too large for OpenSpiel."""
    steps = 200 if LONG else 75 if skilled else 30
    rounds, ended = -(-LONG // (2 * steps * ENVS)) if LONG else 3 if skilled else 6, 0
    for index in range(rounds):
        rng = np.random.default_rng([index, skilled])
        seed, arguments = int(rng.integers(2**31)), draw_arguments(rng) if index % 8 else {}
        if skilled:
            with VectorEnv(TWIN, ENVS, seed=seed, **arguments) as env:
                data = env.rollout(steps, playing(env, expert), break_when_any_done=False)
            assert_plain_repeats(data, seed, **arguments)
        else:
            data = compare(NAME, steps, seed, 0.05 * (index % 2), **draw_options(rng) | arguments | {"reseed": True})
        ended += endings(data)
    print(f"\n{NAME}: {rounds * steps * ENVS:,} steps and {sum(ended):,} episodes are equal, in {rounds} settings.")
    assert ended[0] > rounds


@pytest.mark.parametrize("observation_type", ["minimal", "card_knowledge", "seer"])
def test_each_observation_type_equals_the_plain_one(observation_type):
    compare(NAME, 15, num_envs=2, players=3, observation_type=observation_type, random_start_player=False)


def test_a_draw_rounds_as_numpy_does():
    deck = np.array([[3, 0, 2, 1, 1, 2, 2, 0, 2, 1, 3, 1, 2, 2, 0, 1, 2, 2, 2, 1, 3, 2, 1, 2, 1]], np.int8)
    edges = (deck.ravel() / deck.sum()).cumsum()
    edges /= edges[-1]
    assert (edges != deck.cumsum() / deck.sum()).any()
    for chance in 0.0, *edges[:-1], *np.nextafter(edges, 0):
        assert draw(deck.copy(), 0, chance) == edges.searchsorted(chance, "right")


@pytest.fixture(scope="module")
def perfect():
    return play(expert, seed=0)


def test_a_perfect_game_ends_with_its_last_card(perfect):
    assert rewards(perfect).sum(0).tolist() == [25, 25]
    assert rewards(perfect)[-1].tolist() == [1, 1]
    assert perfect[-1]["next", "terminated"]
    assert count(perfect[-1], DECK) > 0


def test_the_last_observation_repeats_the_one_before(perfect):
    assert (perfect["next"][SEEN] == perfect[SEEN]).flatten(1).all(1).nonzero().tolist() == [[len(perfect) - 1]]


def test_a_finished_firework_brings_a_token_back_unless_none_is_spent():
    game = play(expert, seed=0)
    fives = game["next"][SEEN][:, 0, FIREWORKS][:, 4::5].sum(-1)
    moves = game[1:][fives.diff() > 0]
    found = zip(count(moves, TOKENS), count(moves["next"], TOKENS), moves["next"][SEEN][:, 0, EARNED], strict=True)
    assert {(before == 8, after - before, bool(shown)) for before, after, shown in found} == {
        (False, 1, True),
        (True, 0, False),
    }


def test_each_player_has_one_move_after_the_last_card_is_dealt():
    game = play(expert, seed=4)
    assert count(game[-3:], DECK) == [1, 0, 0]
    assert count(game[-3:], SHORT) == [0, 0, 1]
    assert game[-1]["next", "terminated"]
    assert 0 < rewards(game).sum(0)[0] < 25


@pytest.mark.parametrize("players", [3, 4, 5])
def test_the_last_round_has_a_move_for_each_of_more_players(players):
    game = play(lambda *_: 2, 0, players=players, hand_size=2, max_life_tokens=50)  # Everyone plays the oldest card.
    assert len(game) == 50 - 2 * players + players
    assert game[-1]["next", "terminated"]


def test_hands_that_take_the_whole_deck_leave_one_round():
    assert len(play(expert, 0, colors=2, ranks=2, hand_size=4)) == 2


def test_the_last_life_costs_the_whole_score():
    paid = rewards(play(reckless, 0))
    assert paid[-1, 0] <= -6
    assert paid.sum(0).tolist() == [0, 0]


def test_an_illegal_move_costs_the_offender_one_point():
    game = play(
        lambda hand, fireworks, legal: expert(hand, fireworks, legal) if fireworks.sum() < 3 else legal.argmin(), 0
    )
    assert rewards(game).sum(0).tolist() == (3 - game[-1]["player", "mask"].int()).tolist()
    assert game[-1]["next", "terminated"]


@pytest.mark.parametrize("colors", [4, 5])
def test_the_longest_games_are_played_to_their_end(colors):
    game = play(staller, 0, colors=colors)
    assert len(game) > 15 * colors
    assert game[-1]["next", "terminated"]


def test_a_length_that_is_set_cuts_a_slow_game():
    whole = play(expert, 109)
    with VectorEnv(TWIN, 1, seed=109) as env:
        env.set_attr("max_game_length", 118)
        cut = env.rollout(200, playing(env, expert))[0]
    found = [(len(game), rewards(game)[:, 0].sum(), game[-1]["next", "truncated"]) for game in (cut, whole)]
    assert found == [(69, 15, True), (71, 17, False)]


def test_without_reseeding_the_first_game_is_the_plain_one_and_later_ones_repeat():
    assert_bits_equal(*(PettingZooEnv(task, seed=5, reseed=False).rollout(100) for task in (TWIN, NAME)))
    one, other = (VectorEnv(TWIN, 1, seed=5, reseed=False).rollout(100, break_when_any_done=False) for _ in range(2))
    assert_bits_equal(one, other)
    starts = one[SEEN][one["is_init"][..., 0]]
    assert len(starts.unique(dim=0)) == len(starts) > 3


@pytest.mark.parametrize("task", [TWIN, NAME])
def test_a_seeded_run_repeats(task):
    one, other = (VectorEnv(task, 2, seed=0).rollout(60, break_when_any_done=False) for _ in range(2))
    assert_bits_equal(one, other)
    starts = one[SEEN][one["is_init"][..., 0]]
    assert len(starts.unique(dim=0)) == len(starts) > 4


def test_the_plain_task_says_that_a_seed_is_too_large():
    with pytest.raises(MarlEnvError, match=r"only seeds below 2\*\*31"):
        VectorEnv(NAME, 1, seed=2**31).reset()
    with PettingZooEnv(NAME) as env:
        with pytest.raises(MarlEnvError, match=r"only seeds below 2\*\*31"):
            env.reset(seed=2**31)
        assert_bits_equal(env.reset(seed=2**31 - 1), PettingZooEnv(TWIN).reset(seed=2**31 - 1))


def test_workers_give_the_same_data():
    with VectorEnv(TWIN, 3, seed=2, num_workers=2, players=3) as env:
        assert_plain_repeats(env.rollout(20, break_when_any_done=False), 2, players=3)


def test_a_restored_game_goes_on_alike_and_a_seed_changes_only_the_cards_to_come():
    env, other = VectorEnv(TWIN, 1, seed=0), VectorEnv(TWIN, 2, seed=1)
    game = env.rollout(200, playing(env, expert))
    env.rollout(20, playing(env, expert), tensordict=env.reset(seed=0))
    snapshot = pickle.loads(pickle.dumps(env.snapshot([0, 0])))

    def go_on(steps, **seed):
        return other.rollout(steps, playing(other, expert), tensordict=other.restore(snapshot, **seed))

    assert_bits_equal(go_on(200)[1]["next", "player"], game[0, 20:]["next", "player"])
    branches = go_on(15, seed=7)
    assert_bits_equal(branches, go_on(15, seed=7))
    assert (branches[:, 0][SEEN] == game[0, 20][SEEN]).all()
    assert len(torch.cat([branches[:, -1][SEEN], game[:, 34][SEEN]]).unique(dim=0)) == 3


def test_after_restoring_with_a_seed_each_card_of_the_deck_is_as_likely_to_come_next():
    game, branches = PettingZooEnv(TWIN, seed=0), VectorEnv(TWIN, 3000)
    game.reset()
    deck, hands = game.unwrapped.deck[0], game.unwrapped.hands[0]
    td = branches.restore(game.snapshot(), seed=1)
    assert (np.stack(branches.get_attr("hands")) == hands).all()
    branches.step(td.set(("player", "action"), torch.full((3000, 2), PLAY)))
    counts = np.bincount(np.stack(branches.get_attr("hands"))[:, 0, -1] @ [5, 1], minlength=25)
    assert not counts[deck == 0].any()
    assert chisquare(counts[deck > 0], deck[deck > 0] / deck.sum() * 3000).pvalue > 1e-4


BUILD_ALONE = f"""
import sys
sys.modules.update(pyspiel=None, open_spiel=None, shimmy=None, pygame=None, torch=None)
from marlenv.envs.tasks import recipes
recipes.resolve("{TWIN}", None, {{}})
from marlenv.fast.hanabi.game import env
env()
"""


def test_it_needs_no_openspiel():
    run_python("-c", BUILD_ALONE)


@pytest.mark.parametrize("action", [-1, 20])
@pytest.mark.parametrize("task", [TWIN, NAME])
def test_an_action_out_of_bounds_is_an_error(task, action):
    with PettingZooEnv(task) as env, pytest.raises(ActionError):
        env.step(env.reset().set(("player", "action"), torch.full((2,), action)))


@pytest.mark.parametrize(
    "arguments",
    [
        {"colors": 1},
        {"ranks": 6},
        {"players": 2.0},
        {"players": 4, "colors": 3},
        {"hand_size": 1},
        {"hand_size": 5, "colors": 2, "ranks": 2},
        {"max_information_tokens": -1},
        {"max_life_tokens": True},
        {"observation_type": "full"},
    ],
)
def test_bad_arguments_are_refused_by_name(arguments):
    with refused(ValueError, *arguments):
        VectorEnv(TWIN, 1, **arguments)


@pytest.mark.parametrize("arguments", [{"random_start_player": True}, {"render_mode": "rgb_array"}])
def test_what_is_not_reproduced_is_left_to_the_plain_task(arguments):
    with refused(Exception, *arguments, f"plain task '{NAME}'"):
        VectorEnv(TWIN, 1, **arguments)


def test_tokens_beyond_memory_are_refused():
    with refused(MemoryError, "max_life_tokens=1,000,000,000,000"):
        VectorEnv(TWIN, 1, max_life_tokens=10**12)


@pytest.mark.parametrize("length", [None, 0, math.nan])
def test_a_bad_length_is_refused(length):
    with refused(ValueError, "max_game_length", "math.inf"):
        VectorEnv(TWIN, 1).set_attr("max_game_length", length)
