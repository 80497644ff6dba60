"""Every task that PettingZoo and mpe2 ship, against bare PettingZoo."""

import importlib
from fractions import Fraction

import pettingzoo
import pytest
import torch
from helpers import both_apis
from replay import assert_replays
from stock import ENTRIES, SHORT, pairs

from marlenv import MarlGroupMapType, PettingZooEnv, check_env_specs
from marlenv.envs.tasks import catalog

pytestmark = pytest.mark.oldest

CURRENT = hasattr(pettingzoo, "aec_registry")
GROUPINGS = [None, MarlGroupMapType.ALL_IN_ONE_GROUP, MarlGroupMapType.ONE_GROUP_PER_AGENT]


def name_of(stem):
    return catalog.find(stem).name


def bare(name, parallel, **kwargs):
    if name.startswith(("pistonball", "cooperative_pong")):
        kwargs["render_mode"] = "rgb_array"  # They draw nothing without it.
    module = importlib.import_module(ENTRIES[name].module)
    env = (module.parallel_env if parallel else module.env)(**kwargs)
    if hasattr(spawning := getattr(env.unwrapped, "zombie_spawn_interval", None), "reset"):
        reinit = env.unwrapped.reinit
        env.unwrapped.reinit = lambda: (spawning.reset(), reinit())  # As a new env would start.
    return env


@pytest.mark.skipif(not CURRENT, reason="older releases ship other tasks")
def test_there_are_26_tasks_and_44_pairs():
    assert (len(ENTRIES), len(pairs())) == (26, 44)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "parallel"), pairs())
def test_rollout_replays_on_bare_pettingzoo(name, parallel):
    kwargs = SHORT.get(name.rpartition("_v")[0], {})
    has_state = hasattr(bare(name, parallel, **kwargs), "state_space")
    env = PettingZooEnv(name, parallel, seed=3, return_state=has_state, **kwargs)
    steps = 55 if parallel else 30 + 26 * sum(map(len, env.group_map.values()))
    if name.startswith(("piston", "coop", "pursuit")):
        steps = 12 if parallel else 50
    # One game of chess or gin rummy is long enough, and Hanabi forgets its generator after one.
    one_game = name.startswith(("chess", "gin_rummy", "hanabi"))
    data = env.rollout(10**9 if one_game else steps, break_when_any_done=one_game)
    assert assert_replays(data, env.group_map, bare(name, parallel, **kwargs), 3) >= 1


@pytest.mark.parametrize("name", ["tictactoe", "rps", "simple_world_comm", "knights_archers_zombies", "leduc_holdem"])
def test_data_agrees_with_the_specs(name):
    env = PettingZooEnv(name, seed=0)
    check_env_specs(env, steps=30)
    fake, row = env.fake_tensordict(), env.rollout(1)[0]
    assert {key: (value.shape, value.dtype) for key, value in fake.items(True, True)} == {
        key: (value.shape, value.dtype) for key, value in row.items(True, True)
    }


@both_apis
@pytest.mark.parametrize(
    ("stem", "kwargs"),
    [
        ("knights_archers_zombies", {"spawn_delay" if CURRENT else "spawn_rate": 2}),
        ("multiwalker", {"terminate_on_fall": False}),
    ],
)
def test_agents_die_in_mid_game(stem, kwargs, parallel):
    for seed in range(3, 30):
        env = PettingZooEnv(stem, parallel, seed=seed, **kwargs)
        data = env.rollout(10**9)
        assert assert_replays(data, env.group_map, bare(name_of(stem), parallel, **kwargs), seed) == 1
        if any(data[group, "terminated"].any() for group in env.group_map):
            return
    pytest.fail("No agent died before the end of a game.")


@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.parametrize(
    "group_map", [*GROUPINGS, {"o": ["player_2"], "x": ["player_1"]}, {"b": ["player_2", "player_1"]}]
)
def test_tictactoe_in_every_grouping_and_encoding(group_map, one_hot):
    env = PettingZooEnv("tictactoe_v3", group_map=group_map, categorical_actions=not one_hot, seed=0)
    data = env.rollout(60, break_when_any_done=False)
    assert assert_replays(data, env.group_map, bare("tictactoe_v3", False), 0, one_hot=one_hot) >= 6
    assert data.names == ["time"]


@both_apis
@pytest.mark.parametrize("actions", ["continuous", "index", "one_hot"])
@pytest.mark.parametrize("group_map", [*GROUPINGS, {"even": ["piston_2", "piston_0"], "odd": ["piston_1", "piston_3"]}])
def test_pistonball_in_every_grouping_and_encoding(group_map, actions, parallel):
    kwargs = {"n_pistons": 4, "max_cycles": 2, "continuous": actions == "continuous"}
    env = PettingZooEnv(
        "pistonball_v6", parallel, group_map=group_map, categorical_actions=actions != "one_hot", seed=1, **kwargs
    )
    data = env.rollout(10, break_when_any_done=False)
    assert assert_replays(
        data, env.group_map, bare("pistonball_v6", parallel, **kwargs), 1, one_hot=actions == "one_hot"
    )


@both_apis
@pytest.mark.parametrize("stem", ["simple_tag", "simple_speaker_listener"])
def test_uneven_agents_are_padded_into_one_group(stem, parallel):
    env = PettingZooEnv(stem, parallel, group_map=MarlGroupMapType.ALL_IN_ONE_GROUP, seed=0)
    assert assert_replays(env.rollout(200), env.group_map, bare(name_of(stem), parallel), 0) == 1


@pytest.mark.slow
def test_random_tictactoe_has_its_exact_odds():
    data = PettingZooEnv("tictactoe_v3", seed=0, observe="acting").rollout(40_000, break_when_any_done=False)
    ends = data["next", "done"].squeeze(-1)
    results, games = data["next", "player", "reward"][ends, 0, 0], int(ends.sum())
    for result, odds in ((1, Fraction(737, 1260)), (-1, Fraction(121, 420))):
        assert (results == result).float().mean() == pytest.approx(float(odds), abs=3 * (0.25 / games) ** 0.5)
    assert len(data) / games == pytest.approx(3203 / 420, abs=3 * 1.3 / games**0.5)


def test_an_illegal_move_goes_to_the_env():
    env = PettingZooEnv("tictactoe_v3")
    data = env.rollout(9, lambda td: td.set(("player", "action"), torch.tensor([4, 4])))
    assert data["next", "player", "reward"].squeeze(-1).tolist() == [[0, 0], [0, -1]]
    assert (data["next", "terminated"][-1], data["next", "truncated"][-1]) == (True, False)


@both_apis
def test_state_is_the_envs_own(parallel):
    data = PettingZooEnv("simple_spread", parallel, return_state=True, seed=0).rollout(100)
    for step in (data, data["next"]):
        assert torch.equal(step["state"], step["agent", "observation"].flatten(1))


def test_reseed_makes_hanabi_repeat():
    one, other = (PettingZooEnv("hanabi", seed=1, reseed=True).rollout(80, break_when_any_done=False) for _ in range(2))
    assert one["is_init"].sum() > 2
    assert (one == other).all()
