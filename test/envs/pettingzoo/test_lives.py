"""Agents that die, vanish, join, come back and retire, and how episodes end."""

import numpy as np
import pytest
from envs import InTurn, Move, Together, in_api, knockout
from helpers import F, T, both_apis, flat, refused, returns
from pettingzoo.utils import BaseWrapper, wrappers

from marlenv import PettingZooEnv

pytestmark = pytest.mark.oldest


def play(game, **options):
    return PettingZooEnv(game, seed=0, **options).rollout(50)


def movers(data, group):
    return data[group, "mask"].int().argmax(-1).tolist()


@pytest.mark.parametrize(("private", "observe"), [(False, "all"), (True, "acting")])
def test_death_in_turns(private, observe):
    data = play(knockout(private=private), observe=observe)
    assert movers(data, "p") == [0, 1, 0, 1, 0]
    assert returns(data, "p") == [1, -1, -5]
    assert data["next", "p", "terminated"][:, 2, 0].tolist() == [F, T, T, T, T]
    assert not data["next", "p", "truncated"].any()


def test_observing_the_acting_agent_only():
    seen = play(knockout(private=True), observe="acting")["next", "p", "observation"][..., 0]
    assert seen.tolist() == [[0, 1, 0], [2, 0, 2], [0, 3, 0], [4, 0, 0], [5, 5, 0]]


def test_views_out_of_turn_point_to_observe_acting():
    with refused(ValueError, "'p_1'", "observe='acting'"):
        play(knockout(private=True))


def test_death_then_time_limit():
    data = play(Together(events={2: {"a_0": "terminate"}}))
    assert returns(data, "a") == [2, 4]
    assert data["next", "a", "observation"][:, 0, 0].tolist() == [1, 2, 0, 0]
    last = data[-1]["next"]
    assert (flat(last, "a", "terminated"), flat(last, "a", "truncated")) == ([T, F], [F, T])
    assert (flat(last, "terminated"), flat(last, "truncated")) == (F, T)


def test_late_joiner():
    data = play(Together(absent=["a_1"], events={2: {"a_1": "join"}}))
    assert data["a", "mask"][:, 1].tolist() == [F, F, T, T]
    assert data["next", "a", "done"][:, 1, 0].tolist() == [F, F, F, T]
    assert returns(data, "a") == [4, 2]


def test_an_agent_that_comes_back_loses_its_flag():
    data = play(Together(events={1: {"a_1": "both"}, 3: {"a_1": "join"}}))
    assert data["next", "a", "terminated"][:, 1, 0].tolist() == [T, T, F, F]
    assert data["a", "mask"][:, 1].tolist() == [T, F, F, T]


def test_an_agent_that_retires_late_is_alive_and_paid_until_then():
    moves = [Move(events={"a_0": "terminate"}), Move({"a_0": 2}), Move({"a_0": 3}), Move({"a_0": 9}), Move()]
    data = play(InTurn(moves, ["a_0", "a_1", "a_2"], retire="late"))
    assert data["next", "a", "alive"][:, 0].tolist() == [T, T, F, F, F]
    assert returns(data, "a") == [5, 0, 0]


def test_an_agent_may_act_twice_running():
    assert movers(play(InTurn([Move(again=True), Move(), Move(again=True), Move()])), "a") == [0, 0, 1, 1]


def test_an_env_that_never_retires_its_agents_still_ends():
    data = play(knockout(retire="never"))
    assert movers(data, "p") == [0, 1, 0, 1, 0]
    assert returns(data, "p") == [1, -1, -5]


@pytest.mark.parametrize("observe", ["all", "acting"])
def test_an_env_that_ignores_dead_steps(observe):
    class Deaf(InTurn):
        def step(self, action):
            if action is not None:
                super().step(action)

    data = play(Deaf([Move(), Move({"a_0": 1, "a_1": -1})]), observe=observe)
    assert (len(data), returns(data, "a")) == (2, [1, -1])
    with refused(ValueError, "'a_1'", "_was_dead_step"):
        play(Deaf([Move(events={"a_1": "terminate"}), Move()]), observe=observe)


def test_a_parallel_env_that_never_removes_its_agents():
    class Hoarder(Together):
        def step(self, actions):
            self.agents = list(actions)
            observations, rewards, terminations, *rest = super().step(actions)
            self.agents = ["a_0", "a_1"]
            return observations, {"a_0": 0} | rewards, {"a_0": True} | terminations, *rest

    assert returns(play(Hoarder(events={2: {"a_0": "terminate"}})), "a") == [2, 4]


def test_a_retirement_may_pay_the_others():
    class Bequest(InTurn):
        def step(self, action):
            super().step(action)
            if action is None:
                self.rewards = dict.fromkeys(self.agents, 10)
                self._accumulate_rewards()

    moves = [Move(events={"a_2": "terminate"}), Move(), Move()]
    data = play(Bequest(moves, ["a_0", "a_1", "a_2"]))
    assert flat(data, "next", "a", "reward") == [[10, 10, 0], [0, 0, 0], [0, 10, 0]]


def test_a_reward_at_reset_goes_into_the_first_step():
    class Ante(InTurn):
        def reset(self, seed=None, options=None):
            super().reset(seed, options)
            self._cumulative_rewards = {"a_0": -1, "a_1": -2}

    assert flat(play(Ante()), "next", "a", "reward") == [[-1, -2], [0, 0], [0, 0], [0, 0]]


def test_returns_follow_last_where_rewards_disagree():
    class Stale(InTurn):
        def step(self, action):
            super().step(action)
            self.rewards = dict.fromkeys(self.agents, 7) if action is not None else self.rewards

    with pytest.warns(UserWarning, match="follows last"):
        assert returns(play(Stale([Move({"a_0": 1}), Move({"a_1": 2}), Move()])), "a") == [1, 2]


def test_a_users_wrapper_is_never_read_beneath():
    class Doubling(wrappers.OrderEnforcingWrapper):
        rewards = property(lambda self: {agent: 2 * reward for agent, reward in self.env.rewards.items()})
        _cumulative_rewards = property(lambda self: {a: 2 * r for a, r in self.env._cumulative_rewards.items()})

    assert returns(play(wrappers.AssertOutOfBoundsWrapper(Doubling(knockout()))), "p") == [2, -2, -10]


@pytest.mark.filterwarnings("ignore:.*follows last")
def test_a_users_own_last_is_what_counts():
    class Tripling(BaseWrapper):
        def last(self, observe=True):
            observation, reward, *rest = super().last(observe)
            return observation, 3 * reward, *rest

    assert returns(play(Tripling(knockout())), "p") == [3, -3, -15]


def test_an_env_that_reuses_one_observation_buffer():
    buffer = np.zeros(2, np.float32)

    def see(agent, t):
        buffer[:] = t, int(agent[-1])
        return buffer

    assert play(InTurn(see=see))["a", "observation"].tolist() == [[[t, 0], [t, 1]] for t in range(4)]


@both_apis
def test_max_episode_steps_truncates_and_observes_everyone(parallel):
    last = play(in_api(parallel, agents=["a_0", "a_1", "a_2"], absent=["a_2"]), max_episode_steps=2)[-1]["next"]
    assert last["a", "observation"][:, 0].tolist() == [2, 2, 0]
    assert (flat(last, "a", "truncated"), flat(last, "truncated")) == ([T, T, T], T)
    assert not last["a", "alive"].any()


def test_done_on_any_truncates_the_others():
    data = play(knockout(), done_on_any=True)
    assert flat(data, "next", "p", "truncated") == [[F, F, F], [T, T, F]]
    assert flat(data, "next", "truncated") == [F, T]


@both_apis
def test_a_finished_env_must_be_reset(parallel):
    env = PettingZooEnv(in_api(parallel))
    last = env.rollout(50)[-1]
    with refused(RuntimeError, "reset"):
        env.step(last)
    assert len(env.rollout(50)) == 4


@pytest.mark.parametrize(
    ("method", "result", "word"),
    [("reset", {"a_0": 0, "a_1": 0}, "(observations, infos)"), ("step", ({}, {}, {}, {}), "five dicts")],
)
def test_an_env_of_the_old_api_is_told_so(method, result, word):
    game = Together()
    setattr(game, method, lambda *args, **kwargs: result)
    with refused(ValueError, word):
        play(game)


@pytest.mark.parametrize("observe", ["all", "acting"])
def test_a_wrapper_that_starts_the_next_game_keeps_the_episode_going(observe):
    data = play(wrappers.MultiEpisodeEnv(knockout(), 3), observe=observe)
    assert (len(data), returns(data, "p")) == (15, [3, -3, -15])
    assert data["p", "alive"][3:7].tolist() == [[T, T, F], [T, T, F], [T, T, T], [T, T, T]]
    assert data["p", "observation"][5].abs().sum() == 0  # The first view of the next game.
    assert not data["p", "done"][5].any()


def test_agents_that_arrive_when_the_last_one_retires_play_on():
    class Waves(InTurn):
        def leave(self, agent):
            super().leave(agent)
            if agent == "a_0":
                self.agents.append("a_1")
                self.enter("a_1")

    data = play(Waves([Move({"a_0": 1}, {"a_0": "terminate"}), Move({"a_1": 2})], absent=["a_1"]))
    assert (flat(data, "next", "a", "terminated"), returns(data, "a")) == ([[T, F], [T, F]], [1, 2])


def test_agents_that_are_flagged_and_removed_at_once_keep_their_last_view():
    class Abrupt(InTurn):
        def step(self, action):
            super().step(action)
            self.agents = [agent for agent in self.agents if not self.truncations[agent]]

    last = play(Abrupt())[-1]["next", "a"]
    assert (last["observation"].tolist(), flat(last, "truncated")) == ([[4, 4], [4, 4]], [T, T])


def spoilt(place, value):
    """An env whose step returns `value` in that place."""

    class Spoilt(Together):
        def step(self, actions):
            result = list(super().step(actions))
            result[place] = value
            return result

    return Spoilt()


@pytest.mark.parametrize(
    "rewards",
    [{0: 1.0, 1: 1.0}, {"a_0": 1, "a_2": [0, 1]}, {"a_0": 1, "why": "luck"}, {"__all__": 1}, {"a_0": 1, "__all__": 3}],
)
def test_rewards_under_other_ids_are_refused(rewards):
    with refused(ValueError, "the agents are ['a_0', 'a_1']"):
        play(spoilt(1, rewards))


@pytest.mark.parametrize("extra", [{"referee": 0}, {"referee": np.zeros(2)}, {"__all__": 4}, {"__all__": 2.0}])
def test_zeros_and_summaries_under_other_ids_lose_nothing(extra):
    assert returns(play(spoilt(1, {"a_0": 1, "a_1": 3} | extra)), "a") == [4, 12]


@pytest.mark.parametrize(("place", "name"), [(0, "observations"), (1, "rewards"), (4, "infos")])
def test_lists_in_place_of_dicts_are_refused(place, name):
    with refused(ValueError, name, "dict by agent"):
        play(spoilt(place, [1.0, 1.0]))
