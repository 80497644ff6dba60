"""`by_agent` reads nested keys, and gives infos back as the env gave them."""

import numpy as np
import pytest
from envs import PAIR, THREE, Together
from gymnasium import spaces
from helpers import refused

from marlenv import PettingZooEnv, VectorEnv

START = {
    "lives": 3,
    "won": False,
    "fuel": 0.1,
    "heat": np.float32(2),
    "at": np.int8([7]),
    "path": [0.5, 1.0],
    "deep": {"n": 1},
}
END = {"place": 2, "why": "time", "suit": 5}
DECLARED = {"place": int, "why": spaces.Text(8), "suit": spaces.Discrete(4, start=3)}


def game():
    return Together(length=2, tell=lambda agent, t: [START, {"lives": 0.5}, END if agent == "a_1" else {}][t])


def test_infos_come_back_in_their_own_types():
    env = PettingZooEnv(game(), info_spaces=DECLARED)
    data = env.rollout(2)
    infos = [env.by_agent(data[0], "info"), *env.by_agent(data["next"], "info")]
    assert infos[1:] == [{"a_0": {"lives": 0.5}, "a_1": {"lives": 0.5}}, {"a_0": {}, "a_1": END}]
    for got, given in (infos[0]["a_0"], START), (infos[2]["a_1"], END):
        assert {key: repr(value) for key, value in got.items()} == {key: repr(value) for key, value in given.items()}


def test_a_nested_info_is_given_for_the_agents_that_got_it():
    env = VectorEnv(game, 2, info_spaces=DECLARED)
    data = env.rollout(2)
    assert env.by_agent(data["next"], ("info", "why")) == [[{}, {"a_1": "time"}]] * 2
    assert env.by_agent(data[0, 1], ("next", "info", "why", "length")) == {"a_1": 4}
    assert env.by_agent(data[0, 0], ("info", "deep")) == {"a_0": {"n": 1}, "a_1": {"n": 1}}
    assert env.by_agent(data[0, 0], ("info_mask", "why")) == {"a_0": False, "a_1": False}


def test_an_env_without_infos_gives_empty_ones():
    env = PettingZooEnv(Together)
    assert env.by_agent(env.reset(), "info") == {"a_0": {}, "a_1": {}}


def test_parts_of_observations_and_actions_are_values_of_their_own_spaces():
    seen = spaces.Dict(at=PAIR, more=spaces.Tuple([spaces.Discrete(3, start=5), spaces.Text(4)]))
    moves = spaces.Dict(move=spaces.Discrete(1, start=9), say=THREE)
    bare = Together(observation_space=seen, action_space=moves, see=lambda agent, t: {"at": [t, t], "more": (6, agent)})
    env = PettingZooEnv(bare, categorical_actions=False)
    step = env.rollout(1)[0]
    assert env.by_agent(step, ("observation", "more")) == {"a_0": (6, "a_0"), "a_1": (6, "a_1")}
    assert env.by_agent(step, ("observation", "more", "0")) == {"a_0": 6, "a_1": 6}
    assert env.by_agent(step, ("action", "move")) == {"a_0": 9, "a_1": 9}


@pytest.mark.parametrize("key", [("info", "typo"), ("a", "observation"), "reward"])
def test_an_unknown_key_is_refused(key):
    env = PettingZooEnv(game)
    with refused(ValueError, repr(key)):
        env.by_agent(env.reset(), key)
