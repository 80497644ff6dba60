import numpy as np
import pytest
from envs import PAIR, THREE, Together, in_api
from gymnasium.spaces import Box, Discrete
from helpers import F, T, both_apis, refused

from marlenv import Collector, MarlGroupMapType, PettingZooEnv

pytestmark = pytest.mark.oldest


@both_apis
@pytest.mark.parametrize(
    ("agents", "groups"),
    [
        (
            ["red_1", "boss", "red_0", "big_cat_2"],
            {"red": ["red_1", "red_0"], "boss": ["boss"], "big_cat": ["big_cat_2"]},
        ),
        ([7, (1, 2)], {"agents": [7, (1, 2)]}),
        ([0, "0", "a_b"], {"agents": [0], "0": ["0"], "a_b": ["a_b"]}),
    ],
)
def test_default_groups(agents, groups, parallel):
    env = PettingZooEnv(in_api(parallel, agents=agents))
    assert env.group_map == groups
    data = env.rollout(3)
    assert {group: data[group].batch_size for group in groups} == {group: (3, len(groups[group])) for group in groups}


def test_one_group_per_agent_is_named_by_str():
    env = PettingZooEnv(Together([7, (1, 2)]), group_map=MarlGroupMapType.ONE_GROUP_PER_AGENT)
    assert env.group_map == {"7": [7], "(1, 2)": [(1, 2)]}


@both_apis
def test_uneven_teammates_are_padded(parallel):
    wide = Box(1, 100, (4,), np.float32)
    game = in_api(
        parallel, observation_space={"a_0": PAIR, "a_1": wide}, action_space={"a_0": Discrete(2), "a_1": THREE}
    )
    env = PettingZooEnv(game, seed=0)
    step = env.rollout(1)[0]["next", "a"]
    assert step["observation"].tolist() == [[1, 1, 0, 0], [1, 1, 1, 1]]
    assert step["action_mask"].tolist() == [[T, T, F], [T, T, T]]
    assert env.observation_spec["a", "observation"].low[1].tolist() == [0] * 4
    assert {int(env.action_spec["a", "action"].rand()[0]) for _ in range(50)} == {0, 1}


@pytest.mark.parametrize(
    "spaces",
    [
        {"action_space": {"a_0": PAIR, "a_1": Box(-1, 1, (3,))}},
        {"action_space": {"a_0": PAIR, "a_1": THREE}},
        {"observation_space": {"a_0": PAIR, "a_1": Box(-9, 9, (2, 2))}},
        {"observation_space": {"a_0": PAIR, "a_1": Box(0, 9, (2,), np.uint8)}},
    ],
)
def test_spaces_that_cannot_be_padded_split_a_default_group_only(spaces):
    assert PettingZooEnv(Together(**spaces)).group_map == {"a_0": ["a_0"], "a_1": ["a_1"]}
    with refused(ValueError, "'agents'", "'a_0'", "'a_1'"):
        PettingZooEnv(Together(**spaces), group_map=MarlGroupMapType.ALL_IN_ONE_GROUP)


@pytest.mark.parametrize(
    ("group_map", "words"),
    [
        ({"x": ["a_0"]}, ["'a_1'", "no group"]),
        ({"x": ["a_0", "a_1"], "y": ["a_1"]}, ["'a_1'", "['x', 'y']"]),
        ({"x": ["a_0", "a_1", "b"]}, ["'b'"]),
        ({"x": ["a_0", "a_1"], "y": []}, ["'y'", "empty"]),
        ({"_x": ["a_0", "a_1"]}, ["'_x'"]),
        ({"next": ["a_0", "a_1"]}, ["'next'"]),
    ],
)
def test_bad_group_maps(group_map, words):
    with refused(ValueError, *words):
        PettingZooEnv(Together, group_map=group_map)


@pytest.mark.parametrize("agents", [["a", "a_0"], ["state_0", "state_1"]])
def test_default_names_that_clash(agents):
    with refused(ValueError, "group_map="):
        PettingZooEnv(Together(agents))


def test_without_possible_agents_the_group_map_names_them():
    class Nameless(Together):
        def __init__(self):
            super().__init__()
            del self.possible_agents

        def start(self, seed, options, absent):
            self.t, self.received, self.agents = 0, [], ["a_0", "a_1"]

    with refused(ValueError, "possible_agents", "group_map"):
        PettingZooEnv(Nameless)
    assert PettingZooEnv(Nameless, group_map={"x": ["a_1", "a_9", "a_0"]}).reset()["x", "alive"].tolist() == [T, F, T]
    with refused(ValueError, "'a_1' appeared"):
        PettingZooEnv(Nameless, group_map={"x": ["a_0"]}).reset()


def test_a_group_called_collector_keeps_its_trajectory_ids():
    batch = next(iter(Collector(PettingZooEnv(Together(["collector_0", "collector_1"])), frames_per_batch=5)))
    assert batch["collector", "traj_ids"].tolist() == [[0, 0]] * 4 + [[1, 1]]
