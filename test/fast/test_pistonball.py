import copy
import pickle
import warnings

import numpy as np
import pygame
import pytest
import supersuit
from pettingzoo.butterfly.pistonball import pistonball as plain
from pettingzoo.test import api_test, parallel_api_test
from twins import compare, prove

from marlenv import PettingZooEnv
from marlenv._errors import ArgumentError
from marlenv.fast import pistonball as fast

NAME = "pistonball_v6"


def draw_arguments(rng):
    return {
        "n_pistons": int(rng.integers(2, 7)),
        "time_penalty": float(rng.uniform(-1, 0)),
        "continuous": bool(rng.integers(2)),
        "random_drop": bool(rng.integers(2)),
        "random_rotate": bool(rng.integers(2)),
        "ball_mass": float(rng.uniform(0.2, 3)),
        "ball_friction": float(rng.uniform(0, 1)),
        "ball_elasticity": float(rng.uniform(0, 3)),
        "max_cycles": int(rng.integers(3, 40)),
        "return_state": bool(rng.integers(2)),
        "render_mode": "rgb_array",
    }


def both(**arguments):
    return fast.parallel_env(**arguments), plain.parallel_env(render_mode="rgb_array", **arguments)


def random_actions(env, rng):
    return {agent: rng.uniform(-1, 1, 1).astype(np.float32) for agent in env.agents}


def assert_same(found, expected):
    """Two results of `step` or `reset`."""
    assert list(found[0]) == list(expected[0])
    assert all(np.array_equal(found[0][agent], seen) for agent, seen in expected[0].items())
    assert found[1:] == expected[1:]


@pytest.mark.slow
def test_twin_equals_the_plain_task():
    assert prove(NAME, draw_arguments, rounds=5, steps=6, long_steps=20, long_share=0.02) > 0


@pytest.mark.parametrize("continuous", [True, False])
def test_turn_based_form_equals_the_plain_task(continuous):
    data = compare(NAME, 16, parallel=False, n_pistons=3, max_cycles=4, continuous=continuous, return_state=True)
    assert data["next", "done"].any()


def test_whole_episodes_equal_bare_pettingzoo_to_the_left_wall():
    twin, bare = both(n_pistons=4, max_cycles=30)
    rng, wins = np.random.default_rng(0), 0
    for seed in range(4):
        assert_same(twin.reset(seed=seed), bare.reset(seed=seed))
        while bare.agents:
            actions = random_actions(bare, rng)
            assert_same(found := twin.step(actions), bare.step(actions))
            assert twin.agents == bare.agents
        wins += found[2]["piston_0"]
    assert wins


def test_ball_thrown_about_the_arena_and_into_its_walls_leaves_the_same_pixels():
    """Only part of the arena is wiped on each step, which relies on how PettingZoo draws."""
    twin, bare = both(n_pistons=5, max_cycles=1000)
    rng = np.random.default_rng(0)
    assert_same(twin.reset(seed=0), bare.reset(seed=0))
    for step in range(80):
        position, velocity = (rng.uniform(130, 230), rng.uniform(20, 480)), (0, rng.uniform(-400, 400))
        actions = {agent: np.ones(1, np.float32) for agent in bare.agents} if step < 20 else random_actions(bare, rng)
        for env in twin, bare:
            env.unwrapped.ball.position, env.unwrapped.ball.velocity = position, velocity
        assert_same(twin.step(actions), bare.step(actions))
        assert np.array_equal(twin.state(), bare.state())
        if step % 9 == 0:
            assert np.array_equal(twin.render(), bare.render())
        if not bare.agents:
            assert_same(twin.reset(), bare.reset())


def test_pettingzoo_still_has_the_parts_that_the_twin_replaces():
    game = plain.raw_env(n_pistons=3, render_mode="rgb_array")
    assert game.render_rect == pygame.Rect(40, 40, 120, 457)
    for sprite in game.piston_sprite, game.piston_body_sprite:
        assert set(np.unique(pygame.surfarray.array_alpha(sprite))) <= {0, 255}
        assert not (pygame.surfarray.array3d(sprite) == fast._CLEAR).all(-1).any()
    game.reset(seed=0)
    for _ in range(2):
        game.step(np.ones(1, np.float32))
        assert not any(game.rewards.values())


def test_observations_see_and_are_contiguous_arrays_of_their_own():
    env = fast.parallel_env(n_pistons=4)
    first = [*env.reset(seed=0)[0].values(), env.state(), env.render()]
    kept = copy.deepcopy(first)
    later = env.step(random_actions(env, np.random.default_rng(0)))[0]
    assert all(image.flags.c_contiguous and image.flags.owndata for image in first)
    assert all(map(np.array_equal, first, kept))
    assert not np.array_equal(later["piston_3"], first[3])


def test_supersuit_wrappers_go_round_it():
    twin, bare = (
        supersuit.frame_stack_v1(supersuit.resize_v1(supersuit.color_reduction_v0(env, "B"), 16, 32), 3)
        for env in both(n_pistons=3, max_cycles=5)
    )
    rng = np.random.default_rng(0)
    assert_same(twin.reset(seed=1), bare.reset(seed=1))
    while bare.agents:
        actions = random_actions(bare, rng)
        assert_same(twin.step(actions), bare.step(actions))


def test_pettingzoo_accepts_both_forms():
    with warnings.catch_warnings(action="ignore"):
        api_test(fast.env(n_pistons=3, max_cycles=4), num_cycles=5)
        parallel_api_test(fast.parallel_env(n_pistons=3, max_cycles=4), num_cycles=5)


def test_pickled_env_keeps_its_arguments():
    env = fast.parallel_env(n_pistons=3, random_drop=False)
    assert_same(pickle.loads(pickle.dumps(env)).reset(seed=0), env.reset(seed=0))


def test_window_is_refused_and_the_plain_task_named():
    with pytest.raises(ArgumentError, match=r"'human'.*plain task 'pistonball_v6'"):
        PettingZooEnv(f"fast/{NAME}", render_mode="human")
