"""Each known fault of a stock task, on the bare env and mended. Those of lbforaging and RWARE are in test_real_gym.py.

When a test of a bare env fails, the fault is gone upstream, and so can its mend be.
"""

import copy
import functools
import pickle

import numpy as np
import pettingzoo
import pyspiel
import pytest
import supersuit
from helpers import assert_same, refused, run_python
from pettingzoo.butterfly.cooperative_pong import cooperative_pong
from pettingzoo.butterfly.knights_archers_zombies import knights_archers_zombies
from pettingzoo.butterfly.pistonball import pistonball
from pettingzoo.classic.go import go
from pettingzoo.classic.hanabi import hanabi
from pettingzoo.utils import BaseWrapper
from pettingzoo.utils.conversions import parallel_wrapper_fn
from shimmy import OpenSpielCompatibilityV0
from stock import ENTRIES, SHORT

from marlenv import MarlEnvError, PettingZooEnv, VectorEnv
from marlenv.envs.pettingzoo import replay
from marlenv.envs.tasks.mends import has_known_keys, mend
from marlenv.envs.tasks.recipes import resolve

FEW_PISTONS = functools.partial(pistonball.parallel_env, n_pistons=4)
BLIND = pytest.mark.parametrize("make", [FEW_PISTONS, cooperative_pong.parallel_env])


def turns(env, seed, choose):
    """Play an AEC env to its end. Returns what each turn showed: observation, reward, two flags and info."""
    env.reset(seed=seed)
    shown = []
    for agent in env.agent_iter():
        shown.append(copy.deepcopy(env.last()))
        seen, _, terminated, truncated, info = shown[-1]
        mask = (seen if isinstance(seen, dict) else info).get("action_mask")
        legal = None if mask is None else np.flatnonzero(mask)
        env.step(None if terminated or truncated else choose(legal, env.action_space(agent)))
    return shown


def at_random(legal, space):
    return space.sample() if legal is None else legal[space.np_random.integers(len(legal))]


def images_move(data, group):
    images = data[group, "observation"].flatten(0, data.ndim - 1)[:8]
    return bool((images[4:] != images[3]).any())


@BLIND
@pytest.mark.filterwarnings("ignore:.*without specifying any render mode")
def test_bare_butterflies_are_blind(make):
    env = make()
    first = env.reset(seed=0)[0]
    for _ in range(8):
        seen = env.step({agent: env.action_space(agent).sample() for agent in env.agents})[0]
    assert all(np.array_equal(first[agent], seen[agent]) for agent in first)


@BLIND
@pytest.mark.parametrize("parallel", [True, False])
def test_butterflies_see_as_with_a_render_mode(make, parallel):
    drawn = PettingZooEnv(make, parallel, seed=0, render_mode="rgb_array").rollout(8)
    for task in (make, make(), lambda: make(render_mode=None)):
        assert_same(PettingZooEnv(task, parallel, seed=0).rollout(8), drawn)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_pistonball_sees_under_supersuit(num_workers):
    def make():
        return supersuit.frame_stack_v1(supersuit.color_reduction_v0(FEW_PISTONS()), 2)

    with VectorEnv(make, 1, seed=0, num_workers=num_workers) as env:
        assert images_move(env.rollout(8), "piston")


def test_a_subclass_is_mended_under_a_wrapper_that_hides_it():
    class Mine(pistonball.raw_env):
        pass

    class Holder:
        def __init__(self):
            self.games = {"one": BaseWrapper(Mine(n_pistons=4))}

    assert mend(Holder()).games["one"].render_mode == "rgb_array"


@BLIND
def test_a_chosen_render_mode_stays(make):
    assert mend(make(render_mode="human")).unwrapped.render_mode == "human"


def test_a_game_that_a_release_without_mends_saved_blind_is_restored(monkeypatch):
    blind, env = PettingZooEnv(FEW_PISTONS, seed=0), PettingZooEnv(FEW_PISTONS, seed=0)
    blind.unwrapped.render_mode = None
    blind.rollout(5)
    last = env.rollout(5)[-1]["next", "piston", "observation"]
    with refused(RuntimeError, "another", "observation"):
        env.restore(blind.snapshot())
    monkeypatch.setattr(
        replay, "pickled", lambda saved: pickle.dumps({k: v for k, v in saved.items() if k != "mended"})
    )
    assert env.restore(blind.snapshot())["piston", "observation"].equal(last)


def last_legal(legal, space):
    return legal[-1] if legal[-1] >= 10 or legal[0] > 4 else legal[0]


LONG_GAMES = pytest.mark.parametrize(
    ("make", "choose"),
    [
        (hanabi.env, last_legal),
        (functools.partial(OpenSpielCompatibilityV0, game_name="leduc_poker"), lambda legal, space: legal[-1]),
        (functools.partial(OpenSpielCompatibilityV0, game_name="kuhn_poker"), lambda legal, space: legal[-1]),
    ],
)


@LONG_GAMES
def test_bare_shimmy_cuts_long_games(make, choose):
    assert turns(make(), 0, choose)[-1][3]


@LONG_GAMES
def test_long_games_are_played_to_their_end(make, choose):
    env = mend(make())
    assert turns(env, 0, choose)[-1][2:4] == (True, False)
    assert getattr(env.unwrapped, "hanabi_env", env).game_state.is_terminal()


@pytest.mark.parametrize("way", ["env", "game_name"])
def test_a_games_parameters_are_lost_at_a_bare_reset_and_kept_at_a_mended_one(way):
    def columns(treat):
        game = "connect_four(columns=5)"
        env = treat(OpenSpielCompatibilityV0(**{way: pyspiel.load_game(game) if way == "env" else game}))
        env.reset(seed=0)
        return len(env.game_state.legal_actions())

    assert (columns(lambda env: env), columns(mend)) == (7, 5)


def test_a_large_seed_of_hanabi_is_openspiels_error_when_bare_and_ours_when_mended():
    with pytest.raises((RuntimeError, TypeError)):
        hanabi.env().reset(seed=2**31)
    with pytest.raises(MarlEnvError, match=r"below 2\*\*31"):
        PettingZooEnv(hanabi.env).reset(seed=2**31)


def zombies_repeat(env):
    first, second = ([seen for seen, *_ in turns(env, 0, lambda legal, space: 0)] for _ in range(2))
    assert np.any(first[0] != first[-1])
    return np.array_equal(first, second)


def test_a_seed_of_bare_zombies_depends_on_the_episode_before():
    assert not zombies_repeat(knights_archers_zombies.env(max_cycles=27))


def test_a_seed_of_zombies_repeats():
    assert zombies_repeat(mend(knights_archers_zombies.env(max_cycles=27)))


def test_a_second_size_of_bare_go_corrupts_the_first():
    first, _second = go.env(board_size=7), go.env(board_size=5)
    first.reset()
    assert first.last()[0]["action_mask"].sum() == 5 * 5 + 1


def test_two_sizes_of_go_are_played_side_by_side():
    def make(size):
        return PettingZooEnv("go_v6", board_size=size, seed=0, render_mode="rgb_array")

    alone = {size: ((env := make(size)).rollout(30), env.render()) for size in (7, 5)}
    envs, bare = {size: make(size) for size in alone}, go.env(board_size=3)
    for size, env in envs.items():
        assert_same(env.rollout(30), alone[size][0])
        assert np.array_equal(env.render(), alone[size][1])
    bare.reset()
    assert bare.last()[0]["action_mask"].sum() == 3 * 3 + 1


def test_mending_twice_is_mending_once():
    env = mend(go.raw_env(board_size=5))
    step = env.step
    assert mend(env).step is step


def test_the_table_imports_no_family():
    families = "{'pygame', 'shimmy', 'pyspiel', 'mpe2', 'pettingzoo.classic', 'pettingzoo.butterfly'}"
    run_python("-c", f"import sys, marlenv.envs.tasks.mends; assert not {families} & sys.modules.keys()")


def numeric_keys(info, path=()):
    """Empty lists, such as chess gives at its end, hold nothing to keep."""
    if isinstance(info, dict):
        return {key for name, value in info.items() for key in numeric_keys(value, (*path, name))}
    return set() if isinstance(info, list) and not info else {path}


def keys_of_steps_alone(task):
    shown = turns(task.make(), 0, at_random)
    return set().union(*(numeric_keys(turn[4]) for turn in shown)) - numeric_keys(shown[0][4])


@pytest.mark.parametrize("name", ENTRIES)
def test_a_stock_task_shows_all_its_info_keys_at_reset(name):
    task = resolve(name, False, SHORT.get(name.rpartition("_v")[0], {}))
    assert has_known_keys(task)
    assert not keys_of_steps_alone(task)


def test_the_keys_of_benchmark_data_are_not_known():
    task = resolve("simple_spread", False, {"benchmark_data": True})
    assert keys_of_steps_alone(task)
    assert not has_known_keys(task)


class Mine(pistonball.raw_env):
    pass


@pytest.mark.parametrize("task", [pistonball, pistonball.env, pistonball.raw_env, FEW_PISTONS, "fast/pistonball_v6"])
def test_the_keys_of_a_stock_factory_are_known(task):
    assert has_known_keys(resolve(task, None, {}))


@pytest.mark.parametrize(
    "task",
    [Mine, parallel_wrapper_fn(Mine), lambda: pistonball.env(), functools.partial(pettingzoo.make, id="my_env-v0")],
)
def test_the_keys_of_a_users_factory_are_not_known(task):
    assert not has_known_keys(resolve(task, None, {}))


@pytest.mark.parametrize(
    ("task", "arguments"),
    [
        ("hanabi_v5", {"return_state": True}),
        ("hanabi_v5", {"colors": 1}),
        ("hanabi_v5", {"colours": 2}),
        ("tictactoe_v3", {"parallel": True}),
        ("rps_v2", {"num_actions": 4}),
    ],
)
def test_a_twin_does_not_name_a_plain_task_that_fails_too(task, arguments):
    with pytest.raises((MarlEnvError, ValueError, AssertionError)):
        VectorEnv(task, 1, **arguments)
    with pytest.raises(MarlEnvError) as refusal:
        VectorEnv(f"fast/{task}", 1, **arguments)
    assert "use the plain task" not in str(refusal.value).lower()
