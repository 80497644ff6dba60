"""Gymnasium envs with Dict spaces by agent."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from helpers import F, T, flat, refused

from marlenv import PettingZooEnv, VectorEnv
from marlenv.cli.main import main


class Pair(gymnasium.Env):
    """The first agent finishes on step 1 and the second on step 3. `changes` replace what step returns."""

    def __init__(self, names=("p_0", "p_1"), drops=False, **changes):
        self.ends, self.drops, self.changes = dict(zip(names, (1, 3), strict=True)), drops, changes
        self.observation_space = Dict(dict.fromkeys(names, Box(0, 9, (1,))))
        self.action_space = Dict(dict.fromkeys(names, Discrete(3)))

    def reset(self, *, seed=None, options=None):
        self.t, self.sent = 0, []
        if self.drops:
            self.agents = list(self.ends)
        return dict.fromkeys(self.ends, np.float32([0])), {}

    def step(self, actions):
        self.t += 1
        self.sent.append(list(actions))
        if self.drops:
            self.agents = [agent for agent, end in self.ends.items() if self.t < end]
        result = {
            "observations": dict.fromkeys(actions, np.float32([self.t])),
            "rewards": {agent: float(self.t <= self.ends[agent]) for agent in actions},
            "terminated": {agent: self.t >= self.ends[agent] for agent in actions},
            "truncated": False,
            "info": {"time": self.t} | {agent: {"left": self.ends[agent] - self.t} for agent in actions},
        }
        return tuple((result | self.changes).values())


@pytest.mark.parametrize("names", [("p_0", "p_1"), (0, 1)])
@pytest.mark.parametrize("drops", [False, True])
def test_the_keys_are_the_agents(names, drops):
    env = PettingZooEnv(Pair, names=names, drops=drops, group_map={"p": names}, probe_steps=3, return_state=True)
    after = env.rollout(9)["next"]
    assert flat(after, "p", "reward") == [[1, 1], [0, 1], [0, 1]]
    assert flat(after, "p", "terminated") == [[T, F], [T, F], [T, T]]
    assert (after["info", "time"].tolist(), after["p", "info", "left"][:, 1].tolist()) == ([1, 2, 3], [2, 1, 0])
    assert after["state"][-1].tolist() == [0 if drops else 3, 3]
    assert env.unwrapped.sent[-1] == list(names[drops:])


@pytest.mark.parametrize("truncated", [True, {"__all__": True}, {"p_1": True}])
def test_a_flag_is_for_one_agent_or_for_all(truncated):
    assert flat(PettingZooEnv(Pair, truncated=truncated).rollout(9), "next", "p", "truncated") == [[F, T]]


def test_an_agents_info_gives_its_mask_and_marks_its_time_limit():
    info = {"p_1": {"action_mask": [0, 0, 1], "TimeLimit.truncated": True}}
    data = VectorEnv(Pair, 2, info=info).rollout(9)
    assert (data["p", "action"][:, 1:, 1] == 2).all()
    assert flat(data[0], "next", "p", "truncated")[-1] == [F, T]


@pytest.mark.parametrize("rewards", [1.0, {"speed": 1.0}])
def test_one_agent_with_such_spaces_is_refused(rewards):
    with refused(TypeError, "single-agent", "GymEnv"):
        PettingZooEnv(Pair, rewards=rewards, terminated=False).rollout(1)


def test_a_key_that_is_no_agent_is_refused():
    with refused(ValueError, "p_2", "reward"):
        PettingZooEnv(Pair, rewards={"p_2": 1}).rollout(1)


def test_check_finds_no_fault(capsys):
    assert main(["check", f"{__name__}:Pair"]) == 0, capsys.readouterr().out
