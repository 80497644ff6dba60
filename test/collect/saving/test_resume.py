"""A `Collector` that is saved and loaded, against one that never stopped."""

import copy
import pickle
import signal

import cloudpickle
import pytest
import torch
from batched_envs import Race
from envs import Dice, levels
from helpers import ROOT, assert_same, refused, run_python, through_a_file

from marlenv import Collector, PettingZooEnv, VectorEnv

pytestmark = pytest.mark.slow


def assert_all_same(batches, expected):
    assert expected
    for batch, other in zip(batches, expected, strict=True):
        assert_same(batch, other)


@pytest.mark.parametrize("task", ["tictactoe_v3", "fast/tictactoe_v3"])
def test_a_killed_script_goes_on_to_the_same_batches_and_weights(task, tmp_path):
    script = ROOT / "test/support/resumable.py"
    whole = run_python(script, task, 0, tmp_path / "whole.pt").stdout.splitlines()
    killed = run_python(script, task, 2, tmp_path / "parts.pt", 3, check=False)
    assert killed.returncode == -signal.SIGKILL
    resumed = run_python(script, task, 1, tmp_path / "parts.pt")
    assert (killed.stdout + resumed.stdout).splitlines() == whole
    assert len({line.split()[1] for line in whole}) >= 7


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("done", [0, 1, 3])
@pytest.mark.parametrize(("task", "reseed"), [(Race, False), (Race, True), (Dice, True), (levels, True)])
def test_the_first_iterator_yields_what_was_left(task, reseed, done, asynchronous):
    def make(seed):
        env = VectorEnv(task, 3, seed=seed, reseed=reseed)
        return env, Collector(env, frames_per_batch=12, total_frames=72, asynchronous=asynchronous)

    (env, collector), (_, other) = make(0), make(1)
    env.set_options([{"level": 2, "start": 1}, None, None])
    batches = iter(collector)
    for _ in range(done):
        next(batches)
    state = through_a_file(collector.state_dict())
    left = list(batches)
    next(iter(other))
    for resumed in (other, collector):
        resumed.load_state_dict(state)
        resumed.load_state_dict(resumed.state_dict())
        assert_all_same(resumed, left)
    assert (len(left), len(list(other))) == (6 - done, 6)


def test_a_collector_that_loads_its_own_state_keeps_its_count_without_reseed():
    collector = Collector(VectorEnv(Dice, 3, seed=0, reseed=False), frames_per_batch=12, total_frames=72)
    next(iter(collector))
    collector.load_state_dict(collector.state_dict(games=False))
    assert len(list(collector)) == 5


@pytest.mark.parametrize("reseed", [True, False])
def test_a_state_can_be_taken_after_a_failed_step(reseed, tmp_path):
    def make():
        env = VectorEnv(Dice, 2, seed=0, reseed=reseed, on_failure="restart", at=2, once=tmp_path / "struck")
        return Collector(env, frames_per_batch=4)

    collector, other = make(), make()
    assert next(iter(collector))["next", "failed"][:, -1].flatten().tolist() == [True, False]
    other.load_state_dict(collector.state_dict())
    resumed = next(iter(other))
    assert_same(resumed, next(iter(collector)))
    assert resumed["is_init"][0, 0]


def cut_deep(state):
    state["streams"]["actions"]["taken"].pop()


@pytest.mark.parametrize(
    ("task", "num_envs", "damage", "word"),
    [
        (Dice, 2, lambda state: state.pop("games"), "cut short"),
        (Dice, 2, cut_deep, "cut short"),
        (Dice, 2, lambda state: state.update(format_version=4), "Upgrade"),
        (Dice, 4, lambda state: None, "num_envs"),
        (Race, 2, lambda state: None, "task"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_before_anything_changes(task, num_envs, damage, word):
    source = Collector(VectorEnv(Dice, 2), frames_per_batch=4)
    next(iter(source))
    damage(state := source.state_dict())
    collector, calm = (Collector(VectorEnv(task, num_envs, seed=0), frames_per_batch=4) for _ in range(2))
    next(iter(collector)), next(iter(calm))
    with refused(ValueError, word):
        collector.load_state_dict(state)
    assert_same(next(iter(collector)), next(iter(calm)))


@pytest.mark.parametrize("save", [pickle.dumps, cloudpickle.dumps, copy.deepcopy, through_a_file])
def test_pickling_a_collector_is_refused_at_once(save):
    with refused(TypeError, "state_dict"):
        save(Collector(PettingZooEnv(Dice), frames_per_batch=1))


def test_a_state_is_a_copy():
    def counting(agents):
        agents["next", "count"] = agents.get("count", torch.zeros(agents.batch_size)) + 1
        return agents.set("action", torch.zeros(agents.batch_size, dtype=torch.int64))

    collector = Collector(VectorEnv(Race, 2, seed=0), {"runner": counting}, frames_per_batch=4, asynchronous=True)
    next(iter(collector))
    state, expected = collector.state_dict(), next(iter(collector))
    for _ in range(2):
        collector.load_state_dict(state)
        assert_same(next(iter(collector)), expected)
    assert expected["runner", "count"][0, :, 0].tolist() == [2, 3]


def test_a_state_taken_after_the_env_was_used_for_something_else_keeps_its_settings():
    env, other = VectorEnv(Dice, 2, seed=0), VectorEnv(Dice, 2)
    collector, resumed = (Collector(one, frames_per_batch=12) for one in (env, other))
    next(iter(collector))
    env.set_attr("length", 2)
    env.rollout(1)
    resumed.load_state_dict(collector.state_dict())
    assert_same(next(iter(resumed)), next(iter(collector)))


def test_a_state_that_would_replay_the_first_episodes_is_refused():
    env = VectorEnv(Dice, 2, seed=0, reseed=False)
    collector = Collector(env, frames_per_batch=12)
    next(iter(collector))
    env.rollout(1)
    with refused(RuntimeError, "reseed=True"):
        collector.state_dict()


def test_a_state_taken_after_an_error_does_not_replay_the_first_episodes(tmp_path):
    def make():
        return Collector(VectorEnv(Dice, 2, seed=0, reseed=False, at=3, once=tmp_path / "struck"), frames_per_batch=4)

    collector, resumed = make(), make()
    batches = iter(collector)
    first = next(batches)
    with refused(RuntimeError, "fell off the table"):
        next(batches)
    resumed.load_state_dict(collector.state_dict())
    unseeded = PettingZooEnv(Dice, seed=0).unwrapped.rng.random(2, "float32")  # What follows the building reset.
    seen = next(iter(resumed))["a", "observation"][0, 0, 0].tolist()
    assert seen not in (first["a", "observation"][0, 0, 0].tolist(), unseeded.tolist())
