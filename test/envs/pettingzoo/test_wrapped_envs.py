"""Wrappers that change what an env gives, above all in `last()`, and attributes set through wrappers."""

import numpy as np
import pytest
from envs import InTurn, Move, Together, knockout
from gymnasium.spaces import Box
from helpers import F, T, assert_same, flat, refused, returns
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper, OrderEnforcingWrapper, aec_to_parallel, parallel_to_aec

from marlenv import PettingZooEnv
from marlenv.envs.pettingzoo.wrappers import assign, owner

FIELDS = ("observation", "reward", "terminated", "truncated", "info")


class Edited(BaseWrapper):
    """Changes the named things that `last()` gives, each by a function of itself."""

    def __init__(self, env, **edits):
        super().__init__(env)
        self.edits = edits

    def last(self, observe=True):
        given = zip(FIELDS, self.env.last(observe), strict=True)
        return tuple(self.edits[name](x) if name in self.edits and x is not None else x for name, x in given)


class Counting(BaseWrapper):
    """Adds to each reward the number of calls of `last()` so far, as a normaliser would keep statistics."""

    def __init__(self, env):
        super().__init__(env)
        self.calls = []

    def last(self, observe=True):
        observation, reward, *rest = self.env.last(observe)
        self.calls.append(reward)
        return observation, reward + len(self.calls), *rest


def play(game, **options):
    return PettingZooEnv(game, seed=0, **options).rollout(9)


def paying(reward=1.0):
    return InTurn([Move({f"a_{t % 2}": reward}) for t in range(4)])


def plain_loop(game):
    """What each mover saw, and each agent's return."""
    game.reset()
    seen, totals = [], dict.fromkeys(game.possible_agents, 0)
    for agent in game.agent_iter():
        observation, reward, terminated, truncated, _ = game.last()
        totals[agent] += reward
        seen += [] if terminated or truncated else [observation.tolist()]
        game.step(None if terminated or truncated else 0)
    return seen, list(totals.values())


def tenfold(game):
    return Edited(game, observation=lambda seen: 10 * seen, reward=lambda paid: 10 * paid)


@pytest.mark.parametrize("retire", ["first", "late"])
@pytest.mark.parametrize(
    "wrap",
    [
        tenfold,
        Counting,
        lambda game: tenfold(Counting(OrderEnforcingWrapper(game))),
        lambda game: OrderEnforcingWrapper(tenfold(game)),
        lambda game: Edited(game, reward=lambda paid: np.clip(paid, -2, 2)),
    ],
)
def test_movers_see_and_earn_what_the_plain_loop_gives(wrap, retire):
    data = play(wrap(knockout(retire=retire)))
    got = data["p", "observation"][data["p", "mask"]].tolist(), returns(data, "p")
    assert got == plain_loop(wrap(knockout(retire=retire)))


def test_last_that_changes_nothing_gives_the_same_data():
    assert_same(play(Edited(knockout())), play(knockout()))


def test_scaled_rewards_arrive_as_their_agent_is_selected():
    data = play(Edited(paying(), reward=lambda paid: paid / 4))
    assert flat(data, "next", "a", "reward") == [[0, 0], [0.25, 0], [0, 0.25], [0.25, 0.25]]


def test_a_cut_gives_waiting_agents_their_last():
    data = play(tenfold(paying()), max_episode_steps=3)
    assert returns(data, "a") == [20, 10]
    assert data["next", "a", "observation"][-1].tolist() == [[30, 30], [30, 30]]


@pytest.mark.parametrize("declared", [False, True])
def test_last_may_sum_vector_rewards(declared):
    game = paying(np.array([1.0, 2.0]))
    if declared:
        game.reward_space = lambda agent: Box(0, 9, (2,))
    assert returns(play(Edited(game, reward=lambda paid: float(np.sum(paid)))), "a") == [6, 6]


def test_a_parallel_wrapper_may_sum_rewards_and_still_forward_reward_space():
    class Summed(BaseParallelWrapper):
        def step(self, actions):
            observations, rewards, *rest = self.env.step(actions)
            return observations, {agent: paid.sum() for agent, paid in rewards.items()}, *rest

    game = Together(pay=lambda agent, t: np.array([1.0, 2.0]))
    game.reward_space = lambda agent: Box(0, 9, (2,))
    assert returns(play(Summed(game)), "a") == [12, 12]


def test_flags_come_from_last():
    end = play(Swapped(paying()))
    assert flat(end[-1], "next", "a", "terminated") == [T, T]
    assert flat(end[-1], "next", "truncated") == F


class Swapped(BaseWrapper):
    def last(self, observe=True):
        observation, reward, terminated, truncated, info = self.env.last(observe)
        return observation, reward, truncated, terminated, info


def test_last_may_end_an_episode_that_the_env_would_go_on_with():
    class Limit(BaseWrapper):
        def last(self, observe=True):
            observation, reward, terminated, truncated, info = self.env.last(observe)
            return observation, reward, terminated, truncated or self.t >= 2, info

        def step(self, action):
            self.truncations[self.agent_selection] |= action is None
            self.env.step(action)

    data = play(Limit(paying()))
    assert len(data) == 2
    assert flat(data[-1], "next", "a", "truncated") == [T, T]


def test_infos_and_their_masks_come_from_last():
    data = play(Edited(paying(), info=lambda info: {"hint": 7, "action_mask": [0, 0, 1]}))
    acting = data["a", "mask"]
    assert data["a", "info", "hint"][acting].tolist() == [7] * 4
    assert data["a", "action"][acting].tolist() == [2] * 4


def test_an_observation_that_only_last_reshapes_needs_observe_acting():
    def halved():
        game = Edited(paying(), observation=lambda seen: seen[:1])
        game.observation_space = lambda agent: Box(0, 9, (1,))
        return game

    with refused(ValueError, "last()", "observe='acting'"):
        play(halved())
    assert flat(play(halved(), observe="acting"), "a", "observation") == [[0, 0], [0, 1], [2, 0], [0, 3]]


def test_assign_reaches_the_env_beneath_converters():
    game = Together()
    wrapped = aec_to_parallel(BaseWrapper(parallel_to_aec(game)))
    assign(wrapped, "render_mode", "rgb_array")
    assign(wrapped, "length", 7)
    assert (game.render_mode, owner(wrapped, "render_mode").render_mode) == ("rgb_array", "rgb_array")
    assert (game.length, owner(wrapped, "length").length) == (7, 7)
    with refused(AttributeError, "'lenght'"):
        assign(wrapped, "lenght", 7)


def test_assign_leaves_alone_an_inner_attribute_of_the_same_name():
    game = Together(length=4)
    wrapped = BaseParallelWrapper(game)
    wrapped.length = 4
    assign(wrapped, "length", 2)
    assert (wrapped.length, game.length) == (2, 4)
