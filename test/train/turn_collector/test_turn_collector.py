"""A `TurnCollector` gives the turns and episodes of the general tools."""

import functools

import numpy as np
import pytest
import torch
from envs import Dice, InTurn, Move, Together
from gymnasium import spaces
from helpers import assert_same, both_apis, refused
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import games
from turn_oracle import Player, assert_as_the_tools_give, in_order, names

from marlenv import (
    AgentTransitions,
    Collector,
    League,
    MarlGroupMapType,
    PettingZooEnv,
    TurnCollector,
    VectorEnv,
    agent_sequences,
)

SETTINGS = {"gamma": 1, "lmbda": 0.5}


def league(learner, **options):
    league = League(learner, seed=0, **options)
    league.add("random", None)
    league.freeze("old")
    return league


def compare(task, steps, player=None, policy=lambda player: player, env=(), **options):
    player = player or Player()
    make_env = functools.partial(VectorEnv, task, 3, seed=0, **dict(env))
    return assert_as_the_tools_give(make_env, lambda: policy(player), steps, critic=player, **options)


@pytest.mark.slow
@settings(max_examples=60)
@given(games(), st.integers(1, 9), st.sampled_from(["ignore", "credit"]), st.booleans(), st.booleans(), st.data())
def test_drawn_games_against_the_general_tools(make, steps, after_death, memory, in_league, data):
    env = {
        "max_episode_steps": data.draw(st.none() | st.integers(1, 6)),
        "group_map": data.draw(st.sampled_from([None, {"x": ["a_0", "a_2"], "y": ["a_1"]}])),
    }
    policy = league if in_league else lambda player: player
    compare(make, steps, Player(memory=memory), policy, env, after_death=after_death)


@pytest.mark.parametrize("steps", [1, 8])
@pytest.mark.parametrize("env", [{}, {"max_episode_steps": 6, "observe": "acting"}, {"categorical_actions": False}])
def test_tic_tac_toe(steps, env):
    turns = compare("tictactoe_v3", steps, env=env, batches=24 // steps)["player"]
    assert len(turns) >= 66
    assert turns["next", "truncated"].any() == ("max_episode_steps" in env)
    assert "logits" not in turns.keys()


@pytest.mark.parametrize("policy", [lambda player: player, league], ids=["alone", "league"])
@pytest.mark.parametrize("steps", [1, 7])
def test_one_env(policy, steps):
    player = Player(memory=True, key=("critic", "value"))
    make_env = functools.partial(PettingZooEnv, "tictactoe_v3", seed=0, max_episode_steps=7)
    turns = assert_as_the_tools_give(make_env, lambda: policy(player), steps, 28 // steps, critic=player)["player"]
    assert turns["memory"].any()
    assert "env_id" not in turns.keys()


@both_apis
def test_continuous_actions_and_vector_rewards(parallel):
    def make():
        if not parallel:
            return InTurn(action_space=spaces.Box(-1, 1, (2,)))
        env = Together(action_space=spaces.Box(-1, 1, (2,)), pay=lambda agent, t: np.array([t, -1.0]))
        env.reward_space = lambda agent: spaces.Box(-9, 9, (2,))
        return env

    turns = compare(make, 5, Player(box=2, parts=1 + parallel))["a"]
    assert (turns["action"].shape[1], turns["advantage"].shape[1]) == (2, 1 + parallel)


def test_the_global_state_and_groups_of_other_shapes():
    env = {"return_state": True, "max_cycles": 4}
    turns = compare("simple_adversary_v3", 3, env=env)
    assert turns.keys() == {"adversary", "agent"}
    assert turns["agent"]["state"].any()


def test_only_the_groups_that_the_learner_plays_have_turns():
    env = {"group_map": MarlGroupMapType.ONE_GROUP_PER_AGENT}
    assert compare("tictactoe_v3", 5, None, lambda player: {"player_2": player}, env).keys() == {"player_2"}
    assert compare("tictactoe_v3", 5, None, functools.partial(league, learner_teams=[0]), env).keys() == {"player_1"}


def test_keep_gives_infos_observations_actions_and_outputs():
    def make():
        return InTurn([Move()] * 5, tell=lambda agent, t: {"score": t} if t < 3 else {})

    keep = [("a", "info", "score"), ("a", "observation"), ("a", "action"), ("a", "state_value"), "episode_step"]
    assert compare(make, 4, keep=keep, env={"max_episode_steps": 5})["a"]["info", "score"].any()


def test_a_failed_step_voids_its_turns(tmp_path):
    faults = iter(range(2))

    def make_env():
        once = str(tmp_path / str(next(faults)))
        return VectorEnv(functools.partial(Dice, "raise", 3, once), 2, seed=0, on_failure="restart")

    turns = assert_as_the_tools_give(make_env, Player, 4, critic=Player())["a"]
    assert 20 < len(turns) < 60


def test_long_estimates_equal_those_of_agent_transitions_away_from_the_end_of_a_batch():
    player, estimate = Player(), {"gamma": 0.9, "lmbda": 0.7}
    make_env = functools.partial(VectorEnv, "tictactoe_v3", 4, seed=0, max_episode_steps=7)
    turns = next(iter(TurnCollector(make_env(), player, frames_per_batch=160, **estimate)))[0]["player"]
    batch = next(iter(Collector(make_env(), League(player), frames_per_batch=160)))
    with torch.no_grad():
        batch["next", "player", "state_value"] = player.value(batch["next", "player"])
    expected = AgentTransitions("player", **estimate)(batch)
    early = batch["episode_seed"][:, :28].unique()
    ours, theirs = (in_order(one[torch.isin(one["episode_seed"], early)]) for one in (turns, expected))
    assert len(ours) > 100
    torch.testing.assert_close(ours["advantage"], theirs["advantage"])


def test_the_policy_sees_only_those_that_act_and_each_truncated_agent_once():
    shown = []

    def policy(agents):
        shown.append(agents["mask"].tolist())
        return Player()(agents)

    next(iter(TurnCollector(VectorEnv("tictactoe_v3", 2, max_episode_steps=2), policy, frames_per_batch=8, **SETTINGS)))
    assert shown == [[True] * 2, [True] * 2, [False] * 4] * 2


def test_a_network_along_the_sequences_gives_what_was_collected():
    player = Player(memory=True)
    for turns, _ in TurnCollector(
        VectorEnv("tictactoe_v3", 4, seed=0), player, frames_per_batch=28, total_frames=84, **SETTINGS
    ):
        sequences = agent_sequences(turns["player"], length=3)
        memory = sequences["memory"][:, 0]
        for step in sequences.unbind(1):
            memory = player.signal(step.clone().set("memory", memory))
            assert torch.equal(memory[step["filled"]], step["state_value"][step["filled"]])
        assert sequences["filled"].sum() == len(turns["player"])


def test_logits_are_kept_if_the_policy_chose():
    def policy(agents):
        return Player()(agents).set("action", agents["action_mask"].int().argmax(-1))

    assert "logits" in compare("tictactoe_v3", 5, None, lambda _: policy)["player"].keys()


def test_a_policy_may_write_into_the_same_tensor_each_step():
    value = torch.zeros(3, 1)

    def policy(agents):
        return Player()(agents).set("state_value", value.copy_(agents["state_value"]))

    compare("tictactoe_v3", 5, None, lambda _: policy)


def test_a_reset_from_outside_drops_the_open_turns_and_episodes():
    env = VectorEnv("tictactoe_v3", 2, seed=0)
    batches = iter(TurnCollector(env, Player(), frames_per_batch=8, **SETTINGS))
    first = next(batches)[0]["player"]
    env.reset()
    second = next(batches)[0]["player"]
    assert first["episode_step"].tolist() == second["episode_step"].tolist() == [0, 1, 0, 1]
    assert not {*names(first)} & {*names(second)}


def test_the_turns_are_the_users_to_keep_and_change():
    def run(spoil):
        kept = []
        env = VectorEnv(functools.partial(Together, observation_space=spaces.Box(0, 9, (40_000,))), 2, seed=0)
        for turns, _ in TurnCollector(env, Player(), frames_per_batch=8, total_frames=40, **SETTINGS):
            kept.append(turns["a"].clone() if spoil else turns["a"])
            if spoil:
                turns["a"].zero_()
        return torch.cat(kept)

    assert_same(run(spoil=True), run(spoil=False))


def test_mistakes_are_refused():
    def first(policy, task="tictactoe_v3", **options):
        return next(iter(TurnCollector(VectorEnv(task, 2), policy, frames_per_batch=12, **SETTINGS | options)))

    with refused(ValueError, "state_value", "no such key", "value_key="):
        first(Player(key="value"))
    with refused(ValueError, "(2, 1)", "(2, 3)"):
        first(Player(parts=3))
    with refused(ValueError, "plays no group"):
        first(None)
    with refused(ValueError, "gamma"):
        first(Player(), gamma=2)
    with refused(ValueError, "keep names", "won"):
        first(Player(), keep=[("player", "info", "won")])
    with refused(ValueError, "other values"):
        first(lambda agents: Player()(agents.set(("observation", "observation"), agents["action_mask"].long())))
    with refused(ValueError, "episode_step"):
        first(lambda agents: Player()(agents).set("episode_step", agents["agent"]))


def test_a_reward_for_the_dead_needs_a_choice():
    class Team(Together):
        def step(self, actions):
            seen, _, *rest = super().step(actions)
            return seen, dict.fromkeys(self.possible_agents, 1.0), *rest

    make = functools.partial(Team, events={1: {"a_1": "terminate"}})
    with refused(ValueError, "after_death='credit'"):
        compare(make, 6)
    for choice, earned in ("ignore", 1), ("credit", 4):
        turns = compare(make, 6, after_death=choice)["a"]
        assert set(turns["next", "reward"][turns["agent"] == 1].flatten().tolist()) == {earned}
