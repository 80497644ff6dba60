"""The adapters keep to a mask over the combinations of an action's parts, or refuse."""

import numpy as np
import pytest
from envs import PAIR, Together
from gymnasium import spaces
from helpers import refused

from marlenv import VectorEnv
from marlenv.interop.gymnasium import AgentEnv
from marlenv.interop.torchrl import LegalRandomPolicy, to_torchrl

EQUAL_PARTS, ACTIONS = np.eye(3, 4, dtype=np.int8), spaces.MultiDiscrete([3, 4])


def observed():
    return Together(
        observation_space=spaces.Dict(observation=PAIR, action_mask=spaces.MultiBinary((3, 4))),
        action_space=ACTIONS,
        see=lambda agent, t: {"observation": [t, t], "action_mask": EQUAL_PARTS},
    )


def told():
    return Together(action_space=ACTIONS, tell=lambda agent, t: {"action_mask": EQUAL_PARTS})


@pytest.mark.parametrize("game", [observed, told])
def test_torchrls_random_actions_are_legal(game):
    env = to_torchrl(VectorEnv(game, 10, seed=0))
    for action in env.rand_action(env.reset())["a", "action"], env.full_action_spec.rand()["a", "action"]:
        assert (action[..., 0] == action[..., 1]).all()
        assert action.unique().tolist() == [0, 1, 2]
    with refused(ValueError, "joint mask"):
        LegalRandomPolicy(env)


@pytest.mark.parametrize(("game", "place"), [(observed, "observation"), (told, "info")])
def test_an_agent_env_gives_it_where_the_game_does(game, place):
    env = AgentEnv(game, "a_0")
    assert env.reset()[place == "info"]["action_mask"].tolist() == EQUAL_PARTS.tolist()
    with refused(ValueError, "joint mask", place):
        env.action_masks()
