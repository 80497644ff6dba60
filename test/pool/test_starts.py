"""What an episode starts from: reset options and seeds, also where marlenv does the resetting."""

import os
import pickle
import signal
import warnings
from functools import partial

import pytest
import torch
from batched_envs import Race
from envs import Dice, levels
from gymnasium.spaces import Discrete
from helpers import both_apis, refused

from marlenv import Collector, PettingZooEnv, VectorEnv

pytestmark = pytest.mark.oldest


def levels_of(data):
    """The level of each episode of four steps."""
    return data["next", "a", "observation"][..., 3::4, 1, 0].int().tolist()


@pytest.fixture(autouse=True)
def _no_warning_goes_unseen():
    with warnings.catch_warnings(action="error", category=UserWarning):
        yield


@both_apis
def test_standing_options_reach_every_reset_that_has_none(parallel):
    env, options = PettingZooEnv(lambda: levels(parallel)), {"level": 5}
    env.set_options(options)
    options["level"] = 6
    assert levels_of(next(iter(Collector(env, frames_per_batch=12)))) == [5, 5, 5]
    td = env.reset(options={"level": 1})
    assert levels_of(env.rollout(8, tensordict=td, break_when_any_done=False)) == [1, 5]
    env.set_options(None)
    assert levels_of(env.rollout(4)) == [0]


@pytest.mark.parametrize("num_workers", [0, 2])
def test_each_env_has_options_of_its_own(num_workers):
    with VectorEnv(levels, 4, num_workers=num_workers) as venv:
        venv.set_options({"level": 2})
        venv.set_options([{"level": 1}, None], ids=[3, 0])
        batch = next(iter(Collector(venv, frames_per_batch=32, asynchronous=True)))
        assert levels_of(batch) == [[0, 0], [2, 2], [2, 2], [1, 1]]
        with refused(ValueError, "2 entries for 4 envs"):
            venv.set_options([None, None])


def test_standing_options_survive_a_restart():
    with VectorEnv(levels, 2, num_workers=1, on_failure="restart") as venv:
        venv.set_options(({"level": 7}, None))
        os.kill(venv.worker_pids[0], signal.SIGKILL)
        assert levels_of(venv.rollout(8, break_when_any_done=False)) == [[7, 7], [0, 0]]


@pytest.mark.parametrize(
    "go_on",
    [
        lambda env, td: env.rollout(12, tensordict=td, break_when_any_done=False),
        lambda env, td: env.rollout(1),
        lambda env, td: list(Collector(env, frames_per_batch=4, total_frames=12)),
        lambda env, td: [env.step_and_maybe_reset(env.rand_action(td)) for _ in range(9)],
    ],
)
def test_options_that_served_one_reset_get_one_warning(go_on):
    env = PettingZooEnv(levels)
    with pytest.warns(UserWarning, match="set_options") as caught:
        go_on(env, env.reset(options={"level": 5}))
    assert len(caught) == 1


def test_a_reset_that_the_user_asks_for_without_options_is_no_surprise():
    env = PettingZooEnv(levels)
    env.reset(options={"level": 5})
    assert levels_of(env.rollout(8, tensordict=env.reset(), break_when_any_done=False)) == [0, 0]


@pytest.mark.parametrize("num_workers", [0, 2])
def test_set_seed_reaches_each_envs_next_autoreset(num_workers):
    with VectorEnv(Dice, 2, num_workers=num_workers, reseed=False) as venv:
        batches = iter(Collector(venv, frames_per_batch=8))
        next(batches)
        venv.set_seed([99, 2**70])
        next(batches), next(batches)
        assert venv.get_attr("seeds") == [[None, 99, None], [None, 2**70, None]]


def test_a_seed_given_while_a_step_is_in_flight_waits_for_the_reset_after():
    with VectorEnv(Dice, 1, length=1, seed=3) as venv:
        venv.send(venv.rand_action(venv.reset()))
        venv.set_seed(99)
        venv.step_and_maybe_reset(venv.rand_action(venv.recv()[1]))
        assert venv.get_attr("seeds")[0][-1] == 99


@both_apis
def test_an_action_space_that_changes_with_a_late_episode_is_refused(parallel):
    env = PettingZooEnv(game := levels(parallel))
    env.rollout(100, break_when_any_done=False)
    game.spaces = game.spaces[0], Discrete(5)
    with refused(ValueError, "changed", "Discrete(5)"):
        env.rollout(1)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_an_env_that_changes_its_options_leaves_those_of_the_others_alone(num_workers):
    with VectorEnv(levels, 3, num_workers=num_workers) as venv:
        assert levels_of(venv.rollout(4, tensordict=venv.reset(options={"level": 3}))) == [[3]] * 3


def test_standing_options_survive_pickling():
    with PettingZooEnv(levels) as env, VectorEnv(levels, 2) as venv:
        env.set_options({"level": 4})
        venv.set_options({"level": 5}, ids=1)
    assert [levels_of(pickle.loads(pickle.dumps(one)).rollout(4)) for one in (env, venv)] == [[4], [[0], [5]]]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}])
@pytest.mark.parametrize("asynchronous", [False, True])
def test_each_step_says_which_seed_its_env_was_given_and_how_far_it_is(options, asynchronous):
    with VectorEnv(Dice, 3, length=3, **options) as venv:
        venv.set_seed([None, 2**70, 5])
        batches = torch.cat(list(Collector(venv, frames_per_batch=12, total_frames=24, asynchronous=asynchronous)), 1)
        given = [seeds[-3:] for seeds in venv.get_attr("seeds")]
    assert (given[1][0], given[2][0], len({seed for seeds in given for seed in seeds} - {None})) == (2**70, 5, 9)
    shown = [[seeds[step // 3] if seeds[step // 3] < 2**63 else -1 for step in range(8)] for seeds in given]
    assert batches["episode_seed"].tolist() == batches["next", "episode_seed"].tolist() == shown
    assert batches["episode_step"].tolist() == [[0, 1, 2, 0, 1, 2, 0, 1]] * 3
    assert batches["next", "episode_step"].tolist() == [[1, 2, 3, 1, 2, 3, 1, 2]] * 3


@pytest.mark.parametrize("task", [partial(Dice, length=9), Race, "fast/simple_spread_v4"])
def test_an_episode_repeats_from_the_seed_in_the_data(task):
    if isinstance(task, str):
        pytest.importorskip("numba")
    data = PettingZooEnv(task, max_episode_steps=2).rollout(200, break_when_any_done=False)
    env = PettingZooEnv(task, max_episode_steps=2)
    for start in data[0], data[198]:
        first = env.reset(seed=int(start["episode_seed"]))
        assert (first == start.select(*first.keys(True, True))).all()
    assert len(data["episode_seed"].unique()) == 100


def test_an_episode_without_a_seed_shows_minus_one():
    data = PettingZooEnv(Dice, length=2, seed=4, reseed=False).rollout(4, break_when_any_done=False)
    assert data["episode_seed"].tolist() == [4, 4, -1, -1]


@pytest.mark.parametrize("task", [Dice, Race])
def test_a_restored_game_keeps_its_seed_and_step(task):
    game, branches = PettingZooEnv(task, seed=6), VectorEnv(task, 2, seed=1)
    game.rollout(1)
    td = branches.restore(game.snapshot())
    assert (td["episode_seed"].tolist(), td["episode_step"].tolist()) == ([6, 6], [1, 1])
    if task is Race:
        assert branches.restore(game.snapshot(), seed=[None, 3])["episode_seed"].tolist() == [6, -1]


def test_a_failed_step_counts_as_a_step(tmp_path):
    tasks = [partial(Dice, "raise", 2, tmp_path / "struck")]
    data = VectorEnv(tasks, 1, seed=1, on_failure="restart").rollout(4, break_when_any_done=False)[0]
    assert data["next", "failed"].flatten().tolist() == [False, True, False, False]
    assert (data["episode_step"].tolist(), data["next", "episode_step"].tolist()) == ([0, 1, 0, 1], [1, 2, 1, 2])
    assert data["next", "episode_seed"][1] == 1 != data["episode_seed"][2]
