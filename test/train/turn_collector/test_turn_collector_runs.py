"""A `TurnCollector` in a long run: its bias, states, workers, evaluations and interrupts."""

import itertools

import pytest
import torch
from batched_envs import Sticks
from gamble import Gamble
from helpers import assert_same, refused, through_a_file
from interrupts import interrupt_before
from turn_oracle import Player, names

from marlenv import Collector, League, TurnCollector, VectorEnv, evaluate

SETTINGS = {"gamma": 1, "lmbda": 0.5, "frames_per_batch": 12}


def sticks(**options):
    return VectorEnv(Sticks, 4, **{"seed": 0, "max_episode_steps": 5} | options)


def alone():
    return Player(memory=True)


def league():
    league = League(alone(), seed=0)
    league.freeze("old")
    return league


def take(batches, count):
    return list(itertools.islice(batches, count))


def assert_same_batches(ours, theirs):
    for (turns, episodes), (expected, ended) in zip(ours, theirs, strict=True):
        assert_same(turns["player"], expected["player"])
        assert_same(episodes, ended)
    assert any(turns["player"]["next", "truncated"].any() for turns, _ in ours)


@pytest.mark.parametrize("steps", [1, 2, 3, 4, 7])
def test_an_exact_critic_leaves_no_mean_advantage(steps):
    def policy(agents):
        return agents.update({"logits": torch.zeros(len(agents), 2), "state_value": torch.zeros(len(agents), 1)})

    sizes = {"frames_per_batch": 2000 * steps, "total_frames": 2000 * 28}
    collector = TurnCollector(VectorEnv(Gamble, 2000, seed=0), policy, gamma=1, lmbda=1, **sizes)
    turns = torch.cat([turns["a"] for turns, _ in collector])
    first_moves = turns["advantage"][turns["episode_step"] == 0]
    assert abs(first_moves.mean()) < 0.02  # Looking ahead to every turn that closed would give 0.07 or more.
    assert first_moves.any() == (steps > 2)


@pytest.mark.parametrize("make", [alone, league])
def test_its_state_is_all_that_a_run_must_save(make):
    collector = TurnCollector(sticks(), make(), **SETTINGS)
    take(batches := iter(collector), 2)
    state = through_a_file(collector.state_dict())
    resumed = TurnCollector(sticks(seed=1), make(), **SETTINGS)
    resumed.load_state_dict(state)
    assert_same_batches(take(resumed, 4), take(batches, 4))

    resumed.load_state_dict(state, games=False)
    assert take(resumed, 1)[0][0]["player"]["episode_step"].max() < 3


def test_another_kind_of_state_is_refused_and_changes_nothing():
    collector, twin = (TurnCollector(sticks(), alone(), **SETTINGS) for _ in range(2))
    take(collector, 1), take(twin, 1)
    with refused(ValueError, "saved by Collector"):
        collector.load_state_dict(Collector(sticks(), frames_per_batch=12).state_dict())
    with refused(ValueError, "value_key"):
        collector.load_state_dict(TurnCollector(sticks(), Player(key="v"), value_key="v", **SETTINGS).state_dict())
    assert_same_batches(take(collector, 4), take(twin, 4))


@pytest.mark.slow
def test_workers_give_the_same_turns_and_a_state_holds_the_batch_ahead():
    with sticks(num_workers=2) as env:
        for make, lag in (alone, 0), (league, 1):
            env.set_seed(0)
            collector = TurnCollector(env, make(), policy_in_workers=True, lag=lag, **SETTINGS)
            first = take(collector, 2)
            state, rest = through_a_file(collector.state_dict()), take(collector, 3)
            assert_same_batches(first + rest, take(TurnCollector(sticks(), make(), **SETTINGS), 5))
            collector.load_state_dict(state)
            assert_same_batches(take(collector, 3), rest)
        sizes = {**SETTINGS, "frames_per_batch": 2400, "keep": [("player", "observation")]}  # Memory is then shared.
        env.set_seed(0)
        ours = take(TurnCollector(env, Player(), policy_in_workers=True, **sizes), 2)
        assert_same_batches(ours, take(TurnCollector(sticks(), Player(), **sizes), 2))


@pytest.mark.parametrize("make", [alone, league])
def test_an_evaluation_between_batches_leaves_no_trace(make):
    env, policy, ours = sticks(), make(), []
    for batch in itertools.islice(TurnCollector(env, policy, **SETTINGS), 4):
        ours.append(batch)
        evaluate(env, League(Player()) if make is alone else policy, episodes=4)
    assert_same_batches(ours, take(TurnCollector(sticks(), make(), **SETTINGS), 4))


@pytest.mark.slow
def test_after_ctrl_c_anywhere_every_turn_is_true_and_comes_once():
    def policy(agents):
        left = agents["observation"].float()[:, None]
        return agents.update({"logits": -99 * torch.arange(3.0).expand(len(agents), 3), "state_value": left})

    collector, seen = TurnCollector(VectorEnv(Sticks, 4, seed=0), policy, **SETTINGS | {"lmbda": 0}), []
    for line in range(0, 4000, 149):
        try:
            with interrupt_before(line):
                seen += take(collector, 1)
        except KeyboardInterrupt:
            seen += take(collector, 4)
    turns, episodes = torch.cat([turns["player"] for turns, _ in seen]), torch.cat([ended for _, ended in seen])
    assert len(set(names(turns))) == len(turns) > 500
    assert torch.equal(turns["observation"], 10 - turns["episode_step"])  # Each move takes one stick.
    assert (turns["advantage"][~turns["next", "done"]] == -2).all()
    assert episodes["length"].unique().tolist() == [10]
