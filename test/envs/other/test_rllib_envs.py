"""RLlib's conventions, by small stand-ins."""

import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from helpers import F, T, flat, refused
from other_apis import Relay, assert_equals_own_loop, rllib_loop

from marlenv import PettingZooEnv, VectorEnv
from marlenv.cli.main import main
from marlenv.envs.other.config import call_factory

ONE, TWO = Discrete(2), Discrete(3)


class Scripted(gymnasium.Env):
    """Each entry of `script` is who is observed, the rewards, who is flagged, and optionally the new `agents`."""

    def __init__(self, script=((["x", "y"], {}, []), (["x", "y"], {}, ["__all__"])), seen=1, **attributes):
        self.script, self.seen, self.asked = script, seen, []
        vars(self).update(attributes)

    def with_agent_groups(self):
        """RLlib's base class has this method."""

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return dict.fromkeys(self.script[0][0], self.seen), {}

    def step(self, actions):
        self.t += 1
        self.asked.append(sorted(actions))
        observed, rewards, flagged, *listed = self.script[self.t]
        if listed:
            self.agents = listed[0]
        return dict.fromkeys(observed, self.seen), rewards, dict.fromkeys(flagged, True), {}, {}


def scripted(script, **attributes):
    shared = {"possible_agents": ["x", "y"], "observation_space": ONE, "action_space": ONE}
    return PettingZooEnv(Scripted, script=script, group_map={"all": ["x", "y"]}, **shared | attributes)


@pytest.mark.parametrize("stale", [False, True])
@pytest.mark.parametrize("num_workers", [None, 0])
def test_turns_deaths_and_latecomers_equal_the_envs_own_loop(stale, num_workers):
    config = {"stale": stale}
    assert assert_equals_own_loop(Relay, lambda: Relay(config), rllib_loop, 11, num_workers, config=config) >= 2


def test_an_agent_is_alive_between_its_turns_and_common_infos_are_the_roots():
    data = PettingZooEnv(Relay()).rollout(9)
    assert data["a", "alive"].tolist() == [[T, T], [T, T], [T, T], [F, T], [F, T]]
    assert flat(data, "b", "alive") == [F, F, F, T, T]
    assert data["next", "info", "time"].tolist() == [1, 2, 3, 4, 5]
    assert data["a", "info", "lap"][0].tolist() == [1, 0]


@pytest.mark.parametrize(
    "attributes",
    [
        {"observation_spaces": {"x": ONE, "y": TWO}, "action_spaces": {"x": ONE, "y": TWO}},
        {"observation_space": Dict(x=ONE, y=TWO), "action_space": Dict(x=ONE, y=TWO)},
        {"observation_space": TWO, "action_space": Dict(x=ONE, y=TWO), "_agent_ids": {"y", "x"}},
        {"get_observation_space": lambda _: TWO, "get_action_space": {"x": ONE, "y": TWO}.get, "agents": ["x", "y"]},
        {"get_agent_ids": lambda: {"x", "y"}, "action_space": Dict(x=ONE, y=TWO)},
    ],
    ids=["dicts", "Dict", "shared", "methods", "no observation space"],
)
def test_spaces_and_agents_come_in_each_form(attributes):
    script = [(["x"], {}, []), (["y"], {}, []), ([], {}, ["__all__"])]
    env = PettingZooEnv(lambda: gymnasium.Wrapper(Scripted(script, **attributes)))
    data = env.rollout(9)
    assert list(env.group_map) == ["x", "y"]
    assert [data[group, "action_mask"].shape[-1] for group in "xy"] == [2, 3]
    assert env.unwrapped.asked == [["x"], ["y"]]


def test_a_shared_tuple_space_is_one_agents_space():
    pair = Tuple([ONE, ONE])
    env = PettingZooEnv(Scripted, seen=(0, 1), observation_space=pair, action_space=pair)
    assert (list(env.group_map), len(env.rollout(9))) == (["x", "y"], 1)


def test_ids_from_a_set_have_one_order():
    ids = {f"p_{number}" for number in range(12)}
    game = Scripted([(ids, {}, [])], _agent_ids=ids, possible_agents=list(ids), action_space=ONE)
    assert PettingZooEnv(game).group_map == {"p": [f"p_{number}" for number in range(12)]}


def test_an_agent_that_is_paid_before_it_is_observed_joins():
    data = scripted([(["x"], {}, []), (["x"], {"y": 2}, []), (["x"], {"y": 3}, ["__all__"])]).rollout(9)
    assert data["all", "alive"].tolist() == [[T, F], [T, T]]
    assert flat(data, "next", "all", "reward") == [[0, 2], [0, 3]]


def test_an_agent_comes_back_only_by_leaving_and_joining_agents():
    both = ["x", "y"]
    script = [(both, {}, []), (both, {}, ["y"]), (both, {}, ["y"]), (["x"], {}, [], ["x"]), (both, {}, [], both)]
    env = scripted([*script, (both, {}, ["__all__"])], agents=both)
    env.rollout(9)
    assert env.unwrapped.asked == [both, ["x"], ["x"], ["x"], both]


def test_a_mask_in_the_observation_is_obeyed():
    space, seen = Dict(observations=ONE, action_mask=MultiBinary(2)), {"observations": 0, "action_mask": [0, 1]}
    data = PettingZooEnv(Scripted, seen=seen, observation_space=space, action_space=ONE).rollout(
        9, break_when_any_done=False
    )
    assert data["x", "action"].all()


@pytest.mark.parametrize(
    ("actions", "mask", "legal"),
    [
        (Tuple([ONE, TWO]), [0, 1, 0, 0, 1], {"0": [F, T], "1": [F, F, T]}),
        (Dict(a=TWO, b=Box(0, 1), c=ONE), [0, 1, 0, 1, 0], {"a": [F, T, F], "c": [T, F]}),
        (
            Tuple([MultiDiscrete([2, 2]), Tuple([TWO])]),
            [0, 1, 1, 0, 0, 0, 1],
            {"0": [[F, T], [T, F]], ("1", "0"): [F, F, T]},
        ),
    ],
)
def test_a_flat_mask_is_split_among_the_parts_of_an_action(actions, mask, legal):
    space = Dict(observations=ONE, action_mask=Box(0, 1, (len(mask),)))
    seen = {"observations": 0, "action_mask": np.float32(mask)}
    env = PettingZooEnv(Scripted, seen=seen, observation_space=space, action_space=actions)
    shown = env.rollout(1)[0]["x", "action_mask"]
    assert {key: shown[key][0].tolist() for key in legal} == legal


def test_a_latecomer_that_nothing_names_is_refused_until_group_map_does():
    arguments = {"script": [(["x"], {}, []), (["y"], {}, []), ([], {}, ["__all__"])], "action_space": ONE}
    with refused(ValueError, "'y'", "group_map"):
        PettingZooEnv(Scripted, **arguments).rollout(9)
    assert len(PettingZooEnv(Scripted, group_map={"all": ["x", "y"]}, **arguments).rollout(9)) == 2


def test_turns_cannot_be_converted_to_aec():
    with refused(ValueError, "Leave parallel= out"):
        PettingZooEnv(Relay, parallel=False).rollout(9)


def test_check_finds_no_fault(capsys):
    assert main(["check", "other_apis:Relay"]) == 0, capsys.readouterr().out


class Popping(Scripted):
    def __init__(self, config):
        script = ((["x"], {}, []), (["x"], {"x": config.pop("pay", 1)}, ["__all__"]))
        super().__init__(script, observation_space=ONE, action_space=ONE)


def test_each_env_can_take_keys_out_of_its_config():
    config = {"pay": 7}
    assert VectorEnv(Popping, 3, config=config).rollout(1)["next", "x", "reward"].flatten().tolist() == [7, 7, 7]
    assert config == {"pay": 7}


def test_a_finished_agent_that_is_observed_without_a_flag_is_refused():
    both = ["x", "y"]
    with refused(ValueError, "'y'", "new id"):
        scripted([(both, {}, []), (both, {}, ["y"]), (both, {}, []), (both, {}, ["__all__"])]).rollout(9)
    assert len(scripted([(both, {}, []), (both, {}, ["y"]), (both, {}, ["__all__"])]).rollout(9)) == 2


@pytest.mark.parametrize("flag", ["y", "__all__"])
def test_an_agent_may_finish_as_it_appears(flag):
    script = [(["x"], {}, []), (["x", "y"], {"y": -5}, [flag]), (["x"], {}, ["__all__"])]
    after = scripted(script).rollout(9)["next", "all"][:, 1]
    assert after["terminated"].all()
    assert not after["truncated"].any()
    assert (after["observation"][0], after["reward"][0]) == (1, -5)


def test_a_reward_may_be_none():
    data = scripted([(["x"], {}, []), (["x", "y"], {"x": 2, "y": None}, ["__all__"])]).rollout(9)
    assert flat(data, "next", "all", "reward") == [[2, 0]]


def test_an_agent_that_was_never_observed_keeps_no_episode_going():
    data = scripted([(["x"], {}, []), (["x"], {}, []), (["x"], {}, ["x"])], agents=["x", "y"]).rollout(9)
    assert flat(data, "next", "terminated") == [F, T]


@pytest.mark.parametrize("spaces", [{"action_space": ONE}, {"action_space": Dict(x=ONE, y=ONE)}])
def test_group_map_adds_an_agent_to_those_that_the_env_lists(spaces):
    script = [(["x"], {}, []), (["x"], {"y": 1}, []), (["y"], {}, []), ([], {"y": 2}, ["__all__"])]
    env = PettingZooEnv(Scripted, script=script, agents=["x"], group_map={"all": ["x", "y"]}, **spaces)
    assert flat(env.rollout(9), "next", "all", "reward") == [[0, 1], [0, 0], [0, 2]]


class Named(Scripted):
    def __init__(self, env_config, extra=0):
        super().__init__(observation_space=ONE, action_space=ONE, config=env_config, extra=extra)


@pytest.mark.parametrize("name", ["config", "env_config"])
def test_a_class_gets_its_own_config_first_whatever_it_calls_it(name):
    config = {"sizes": [3]}
    env = call_factory(Named, {name: config, "extra": 4}, worker_index=2, vector_index=1, num_workers=3)
    assert (env.config, env.extra) == (config, 4)
    assert env.config["sizes"] is not config["sizes"]
    for own in (env.config, pickle.loads(pickle.dumps(env.config))):
        assert (own.worker_index, own.vector_index, own.num_workers) == (2, 1, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("num_workers", "places"), [(0, [(0, 0), (0, 1), (0, 2), (0, 3)]), (2, [(1, 0), (1, 1), (2, 0), (2, 1)])]
)
def test_a_config_tells_each_env_its_place(num_workers, places):
    with VectorEnv(Named, 4, num_workers=num_workers, config={}) as env:
        told = [(one.worker_index, one.vector_index, one.num_workers) for one in env.get_attr("config")]
    assert told == [(*place, num_workers) for place in places]


def test_a_class_that_needs_a_config_gets_an_empty_one_and_a_default_is_left_alone():
    assert call_factory(Named, {}).config == {}
    assert call_factory(Scripted, {}).script == Scripted().script
