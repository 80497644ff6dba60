"""`gae`, `AgentTransitions` and `EpisodeStats`."""

import functools

import pytest
import torch
from envs import Dice, InTurn, Move, Together, knockout
from gymnasium.spaces import Box
from helpers import F, T, assert_same, flat, refused
from hypothesis import given, settings
from hypothesis import strategies as st
from slow_turns import assert_gae, assert_sequences, assert_transition_advantages, assert_transitions
from strategies import games
from torchrl.objectives.value.functional import generalized_advantage_estimate

from marlenv import (
    AgentTransitions,
    Collector,
    EpisodeStats,
    PettingZooEnv,
    VectorEnv,
    WholeEpisodes,
    agent_sequences,
    gae,
)


def with_values(data, group, value=lambda seen: seen.flatten(2).float().sum(-1, keepdim=True)):
    for step in (data, data["next"]):
        step[group, "state_value"] = value(step[group, "observation"])
    return data


def no_value(seen):
    return torch.zeros(*seen.batch_size, 1)


@pytest.mark.slow
@settings(max_examples=100)
@given(games(), st.integers(1, 25), st.integers(1, 7))
def test_drawn_games_against_the_slow_version(make, steps, size):
    venv = VectorEnv(make, 2, seed=0)
    start = venv.reset()
    start[[1]] = venv.step_and_maybe_reset(venv.rand_action(start[[1]]))[1]  # So that the envs differ.
    batch = venv.rollout(steps, break_when_any_done=False, tensordict=start)
    assert_gae(batch, "a")
    assert_transitions(batch, "a", size)
    assert_transition_advantages(batch, "a", size)
    assert_sequences(batch, "a", size)


def test_loser_is_charged_on_its_own_last_move():
    moves = iter([0, 3, 1, 4, 2])
    data = PettingZooEnv("tictactoe_v3").rollout(
        9, lambda td: td.set(("player", "action"), torch.full((2,), next(moves)))
    )
    turns = AgentTransitions("player")(data)
    assert (turns["action"].tolist(), flat(turns, "next", "reward")) == ([0, 3, 1, 4, 2], [0, 0, 0, -1, 1])
    gae(with_values(data, "player", no_value), "player", gamma=0.5, lmbda=1)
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


def test_values_on_steps_that_do_not_count_may_be_nan():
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
    assert_transition_advantages(batch, "a", 3)
    assert_sequences(batch, "a", 3)
    assert flat(batch[1, 3:7], "a", "valid") == [[F, T], [F, F], [F, F], [T, F]]
    assert EpisodeStats()(batch)["length"].tolist() == [10, 10, 10]


def test_no_turn_is_joined_to_another_episode():
    env = PettingZooEnv(InTurn([Move({"a_0": 1, "a_1": 1})] * 9))
    transitions = AgentTransitions("a")
    assert [len(transitions(env.rollout(steps))) for steps in (1, 1, 3)] == [0, 0, 2]
    joined = with_values(torch.cat([env.rollout(3), env.rollout(9)]), "a")
    assert len(AgentTransitions("a")(joined)) == 2 + 9
    for estimate in (functools.partial(gae, group="a", gamma=1, lmbda=1), AgentTransitions("a", gamma=1, lmbda=1)):
        with refused(ValueError, "reset", "bias"):
            estimate(joined)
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
    with refused(ValueError, "state_value", "critic"):
        AgentTransitions("a", gamma=1, lmbda=1)(data)
    with refused(ValueError, "both gamma and lmbda"):
        AgentTransitions("a", gamma=1)
    with refused(ValueError, "lmbda", "0 to 1"):
        AgentTransitions("a", gamma=1, lmbda=2)
    with refused(ValueError, "length"):
        agent_sequences(data, "a", 0)


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64"])
def test_unsigned_observations_are_carried_between_batches(dtype):
    space = Box(0, 60_000, (1,), dtype)
    venv = VectorEnv(InTurn, 2, observation_space=space, see=lambda agent, t: [50_000 + t])
    transitions = AgentTransitions("a")
    turns = torch.cat([transitions(batch) for batch in Collector(venv, frames_per_batch=2, total_frames=6)])
    assert flat(turns, "observation") == [50_000, 50_000, 50_001, 50_001]
    assert flat(agent_sequences(venv.rollout(3), "a", 2), "observation")[:2] == [[50_000, 50_002], [50_001, 0]]
    venv.send(venv.rand_action(venv.reset()))
    assert venv.recv(2)[0]["a", "observation"].flatten().tolist() == [50_000] * 4


def test_a_key_that_transitions_need_for_themselves_is_refused():
    batch = PettingZooEnv("simple_spread", return_state=True).rollout(3)
    batch["agent", "state"] = batch["agent", "observation"]
    with refused(ValueError, "'state'", "Rename"):
        AgentTransitions("agent")(batch)


def test_no_loss_is_lost_at_one_step_a_batch():
    data = with_values(
        PettingZooEnv("tictactoe_v3", seed=0).rollout(200, break_when_any_done=False), "player", no_value
    )
    transitions = AgentTransitions("player", gamma=1, lmbda=1)
    advantage = torch.cat([transitions(step) for step in data.split(1)])["advantage"]
    assert (advantage == -1).sum() == (advantage == 1).sum() == (data["next", "player", "reward"] == 1).sum() > 10


def test_each_part_of_a_vector_reward_is_credited_like_a_scalar():
    def credit(reward, value):
        data["next", "p", "reward"], data["p", "v"], data["next", "p", "v"] = reward, *value
        settings = {"gamma": 0.9, "lmbda": 0.8, "value_key": "v", "after_death": "credit"}
        transitions, stats = AgentTransitions("p", **settings), EpisodeStats()
        turns = torch.cat([transitions(piece) for piece in data.split(2, 1)])
        returns = torch.cat([stats(piece) for piece in data.split(2, 1)])["p", "return"]
        steps = gae(data[:, :10].clone(), "p", **settings)["p"]
        assert steps["valid"].shape == (2, 10, 3, 1)
        assert returns.shape == (4, 3, 4)[: 2 if reward.shape[-1] == 1 else 3]
        per_turn = [turns[key] for key in ("advantage", "value_target", ("next", "reward"))]
        return [*per_turn, returns.reshape(4, 3, -1), steps["advantage"], steps["value_target"]]

    data = VectorEnv(knockout, 2).rollout(12, break_when_any_done=False)
    reward, *value = torch.randn(3, 2, 12, 3, 4, generator=torch.Generator().manual_seed(0))
    apart = [credit(reward[..., [k]], [side[..., [k]] for side in value]) for k in range(4)]
    torch.testing.assert_close(credit(reward, value), [torch.cat(parts, -1) for parts in zip(*apart, strict=True)])
    with refused(ValueError, "(2, 2, 3, 4)", "each part of the reward"):
        credit(reward, [side[..., :1] for side in value])


def test_only_a_leagues_learner_counts():
    data = VectorEnv("tictactoe_v3", 4, seed=0).rollout(30, break_when_any_done=False)
    with_values(data, "player", lambda seen: seen["observation"].flatten(3).sum(-1, keepdim=True).float())
    learner = (data["is_init"].cumsum(1) + torch.arange(2)) % 2 == 0  # It changes sides with each game.
    league = data.set(("player", "ours"), learner).clone()
    for step in (league, league["next"]):
        step["player", "league"] = {"learner": learner, "policy": 3 * ~learner}

    whole = [WholeEpisodes()(batch) for batch in (data, league)]
    everyone, ours = (gae(batch, "player", gamma=0.9, lmbda=0.8)["player"] for batch in whole)
    for key in ("valid", "advantage", "value_target"):
        assert torch.equal(ours[key], everyone[key] * everyone["ours"][..., None])
    tools = [AgentTransitions("player", gamma=0.9, lmbda=0.8) for _ in range(2)]
    for pieces in zip(data.split(4, 1), league.split(4, 1), strict=True):
        everyone, ours = (tool(piece) for tool, piece in zip(tools, pieces, strict=True))
        assert_same(ours.exclude("league", ("next", "league")), everyone[everyone["ours"]])
    everyone, ours = (agent_sequences(batch, "player", 3) for batch in (data, league))
    assert_same(ours.exclude("league"), everyone[everyone["ours"][:, 0]])
    lineups, last = EpisodeStats()(league)["player", "league"], data["next", "done"][..., 0]
    assert_same(lineups, league["player", "league"][last])


def test_kept_keys_are_read_on_an_episodes_last_step():
    data = VectorEnv(knockout, 2).rollout(12, break_when_any_done=False)
    data["clock"] = torch.arange(24).reshape(2, 12)
    episodes = EpisodeStats(keep=["clock", ("p", "reward"), ("p", "terminated")])(data)
    assert episodes["clock"].tolist() == [4, 9, 16, 21]
    assert (flat(episodes, "p", "reward"), flat(episodes, "p", "terminated")) == ([[1, -1, 0]] * 4, [[T, T, T]] * 4)
    for keep in (("p", "reward"), [("done", "deeper")]):
        with refused(ValueError, "keep", "whole keys"):
            EpisodeStats(keep=keep)(data)
    with refused(ValueError, "writes itself"):
        EpisodeStats(keep=["length"])(data.set("length", data["clock"]))
    with refused(TypeError, "keep=['clock']"):
        EpisodeStats(keep="clock")


@pytest.mark.parametrize("odd", [1e30, torch.inf, torch.nan])
def test_an_odd_reward_stays_in_its_own_episode(odd):
    def credit():
        advantage = gae(data.clone(), "p", gamma=0.9, lmbda=0.9, after_death="credit")["p", "advantage"]
        return EpisodeStats()(data)["p", "return"][[0, 2, 3, 4, 5]], advantage[0, :5], advantage[0, 10:], advantage[1]

    data = with_values(
        VectorEnv(knockout, 2).rollout(15, break_when_any_done=False), "p", lambda _: torch.ones(2, 15, 3, 1)
    )
    expected = credit()
    data["next", "p", "reward"][0, 5:10] = odd
    torch.testing.assert_close(credit(), expected, rtol=0, atol=0)


def test_episodes_follow_their_env_id_as_envs_come_and_go():
    data, stats = VectorEnv(knockout, 4).rollout(5, break_when_any_done=False), EpisodeStats()
    data["next", "p", "reward"] *= torch.arange(4).view(4, 1, 1, 1)
    pieces = data[[1, 0], :2], data[[3], :4], data[:2, 2:4], data[[3, 2, 0, 1], 4:]
    episodes = torch.cat([stats(piece) for piece in pieces])
    assert episodes["env_id"].tolist() == [3, 0, 1]
    assert episodes["p", "return"].tolist() == [[3, -3, -15], [0, 0, 0], [1, -1, -5]]
    assert episodes["p", "turns"].tolist() == [[3, 2, 0]] * 3


def test_the_tools_leave_the_batch_as_it_was():
    data = with_values(
        VectorEnv(knockout, 2).rollout(15, break_when_any_done=False), "p", lambda _: torch.ones(2, 15, 3, 1)
    )
    before = data.clone()
    EpisodeStats()(data), AgentTransitions("p", gamma=0.9, lmbda=0.9)(data), agent_sequences(data, "p", 3)
    gae(data, "p", gamma=0.9, lmbda=0.9)
    written = [("p", name) for name in ("advantage", "value_target", "valid", "shifted_valid")]
    assert_same(data.exclude("shifted_valid", *written), before)


@pytest.mark.parametrize("size", [1, 4])
def test_a_turn_says_where_it_opened(size):
    data = VectorEnv("tictactoe_v3", 3, seed=0).rollout(20, break_when_any_done=False)
    data["player", "place"] = torch.arange(60).view(3, 20, 1).repeat(1, 1, 2)
    transitions = AgentTransitions("player")
    turns = torch.cat([transitions(piece) for piece in data.split(size, 1)])
    keys = ("env_id", "episode_seed", "episode_step")
    assert_same(turns.select(*keys), data.reshape(-1)[turns["place"]].select(*keys))
    assert "env_id" not in AgentTransitions("p")(PettingZooEnv(knockout).rollout(9)).keys()


def test_an_episode_has_its_seed_and_says_whether_it_was_cut():
    data = VectorEnv("tictactoe_v3", 3, seed=0, max_episode_steps=7).rollout(30, break_when_any_done=False)
    episodes, last = EpisodeStats()(data), data[data["next", "done"][..., 0]]
    assert torch.equal(episodes["episode_seed"], last["episode_seed"])
    assert episodes["truncated"].tolist() == (episodes["player", "return"][:, 0] == 0).tolist()
    assert 0 < episodes["truncated"].sum() < len(episodes)
    kept = EpisodeStats(keep=["truncated", "episode_seed", "env_id"])(data)
    assert_same(kept, episodes.set("truncated", last["next", "truncated"]))
