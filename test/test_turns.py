"""`gae`, `AgentTransitions` and `EpisodeStats`."""

import functools

import pytest
import torch
from envs import Dice, InTurn, Move, Together, knockout
from gymnasium.spaces import Box
from helpers import F, T, flat, refused
from hypothesis import given, settings
from hypothesis import strategies as st
from slow_turns import assert_gae, assert_transitions
from strategies import games
from torchrl.objectives.value.functional import generalized_advantage_estimate

from marlenv import AgentTransitions, Collector, EpisodeStats, PettingZooEnv, VectorEnv, gae


def with_values(data, group, value=lambda seen: seen.flatten(2).float().sum(-1, keepdim=True)):
    for step in (data, data["next"]):
        step[group, "state_value"] = value(step[group, "observation"])
    return data


@settings(max_examples=100)
@given(games(), st.integers(1, 25), st.integers(1, 7))
def test_drawn_games_against_the_slow_version(make, steps, size):
    venv = VectorEnv(make, 2, seed=0)
    start = venv.reset()
    start[[1]] = venv.step_and_maybe_reset(venv.rand_action(start[[1]]))[1]  # So that the rows differ.
    batch = venv.rollout(steps, break_when_any_done=False, tensordict=start)
    assert_gae(batch, "a")
    assert_transitions(batch, "a", size)


def test_loser_is_charged_on_its_own_last_move():
    moves = iter([0, 3, 1, 4, 2])
    data = PettingZooEnv("tictactoe_v3").rollout(
        9, lambda td: td.set(("player", "action"), torch.full((2,), next(moves)))
    )
    turns = AgentTransitions("player")(data)
    assert (turns["action"].tolist(), flat(turns, "next", "reward")) == ([0, 3, 1, 4, 2], [0, 0, 0, -1, 1])
    gae(with_values(data, "player", lambda seen: torch.zeros(5, 2, 1)), "player", gamma=0.5, lmbda=1)
    assert flat(data, "player", "advantage") == [[0.25, 0], [0, -0.5], [0.5, 0], [0, -1], [1, 0]]


def test_where_all_agents_act_it_is_torchrls_gae():
    data = with_values(PettingZooEnv("simple_spread_v4", seed=0).rollout(70, break_when_any_done=False), "agent")
    now, after = gae(data, "agent", gamma=0.9, lmbda=0.8)["agent"], data["next", "agent"]
    expected = generalized_advantage_estimate(
        0.9,
        0.8,
        now["state_value"],
        after["state_value"],
        after["reward"],
        after["done"],
        after["terminated"],
        time_dim=0,
    )
    torch.testing.assert_close((now["advantage"], now["value_target"]), expected)


def test_both_apis_give_the_same_advantages():
    def advantages(parallel):
        env = PettingZooEnv("simple_spread_v4", parallel, seed=0)
        data = env.rollout(99, {"agent": lambda agents: agents.set("action", agents["observation"][:, 4:9].argmax(-1))})
        agents = gae(with_values(data, "agent"), "agent", gamma=0.9, lmbda=0.8)["agent"]
        return agents["advantage"][agents["valid"]]

    torch.testing.assert_close(advantages(False), advantages(True))
    assert len(advantages(False)) == 75


def test_values_on_rows_that_do_not_count_may_be_nan():
    data = with_values(PettingZooEnv(knockout).rollout(9), "p")
    expected = gae(data.clone(), "p", gamma=0.9, lmbda=0.9)["p", "advantage"]
    for step in (data, data["next"]):
        step["p", "state_value"][~step["p", "mask"]] = torch.nan
    assert torch.equal(gae(data, "p", gamma=0.9, lmbda=0.9)["p", "advantage"], expected)


def test_a_failed_step_voids_its_turns_and_its_episode(tmp_path):
    tasks = [Dice, functools.partial(Dice, at=3, once=tmp_path / "struck")]
    batch = VectorEnv(tasks, 2, parallel=False, on_failure="restart").rollout(20, break_when_any_done=False)
    assert_gae(batch, "a")
    assert_transitions(batch, "a", 3)
    assert flat(batch[1, 3:7], "a", "valid") == [[F, T], [F, F], [F, F], [T, F]]
    assert EpisodeStats()(batch)["length"].tolist() == [10, 10, 10]


def test_no_turn_is_joined_to_another_episode():
    env = PettingZooEnv(InTurn([Move({"a_0": 1, "a_1": 1})] * 9))
    transitions = AgentTransitions("a")
    assert [len(transitions(env.rollout(steps))) for steps in (1, 1, 3)] == [0, 0, 2]
    joined = with_values(torch.cat([env.rollout(3), env.rollout(3)]), "a")
    advantage = gae(joined, "a", gamma=1, lmbda=1)["a", "advantage"]
    assert torch.equal(advantage[:3], advantage[3:])
    data = env.rollout(4)
    transitions(data[:1])
    transitions.reset()
    assert transitions(data[1:])["agent"].tolist() == [1, 0]


def test_open_turns_follow_their_env_id_and_keep_the_state():
    data = VectorEnv("simple_spread_v4", 2, parallel=False, return_state=True, seed=0).rollout(3)
    transitions = AgentTransitions("agent")
    assert len(transitions(data[:, :2])) == 0
    turns = transitions(data[[1], 2:])
    assert torch.equal(turns["state"], data["state"][1, :1])
    assert torch.equal(turns["next", "state"], data["next", "state"][1, 2:])


def test_gae_runs_on_a_device_that_cannot_be_read():
    data = with_values(PettingZooEnv(knockout).rollout(9), "p").to("meta")
    assert gae(data, "p", gamma=0.9, lmbda=0.9)["p", "advantage"].device.type == "meta"


@pytest.mark.parametrize("size", [1, 3, 20])
def test_episode_stats_across_batches(size):
    stats = EpisodeStats()
    data = VectorEnv(knockout, 2).rollout(12, break_when_any_done=False)
    episodes = torch.cat([stats(piece) for piece in data.split(size, 1)])
    assert (episodes["length"].tolist(), sorted(episodes["env_id"].tolist())) == ([5] * 4, [0, 0, 1, 1])
    for name, expected in {"return": [1, -1, -5], "length": [5, 5, 2], "turns": [3, 2, 0]}.items():
        assert episodes["p", name].tolist() == [expected] * 4


def test_bad_batches():
    data = VectorEnv(Together, 2).rollout(3)
    with refused(ValueError, "'b'", "['a']"):
        gae(data, "b", gamma=1, lmbda=1)
    with refused(ValueError, "state_value", "critic"):
        gae(data, "a", gamma=1, lmbda=1)
    with refused(ValueError, "use_mask"):
        AgentTransitions("a")(PettingZooEnv(Together, use_mask=False).rollout(3))
    for bad in (data.reshape(-1), data.transpose(0, 1)):
        with refused(ValueError, "batch"):
            AgentTransitions("a")(bad)
        with refused(ValueError, "batch"):
            gae(bad, "a", gamma=1, lmbda=1)


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64"])
def test_unsigned_observations_are_carried_between_batches(dtype):
    space = Box(0, 60_000, (1,), dtype)
    venv = VectorEnv(InTurn, 2, observation_space=space, see=lambda agent, t: [50_000 + t])
    transitions = AgentTransitions("a")
    turns = torch.cat([transitions(batch) for batch in Collector(venv, frames_per_batch=2, total_frames=6)])
    assert flat(turns, "observation") == [50_000, 50_000, 50_001, 50_001]
    venv.send(venv.rand_action(venv.reset()))
    assert venv.recv(2)[0]["a", "observation"].flatten().tolist() == [50_000] * 4


def test_a_key_that_transitions_need_for_themselves_is_refused():
    batch = PettingZooEnv("simple_spread", return_state=True).rollout(3)
    batch["agent", "state"] = batch["agent", "observation"]
    with refused(ValueError, "'state'", "Rename"):
        AgentTransitions("agent")(batch)
