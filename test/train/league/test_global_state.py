"""A policy that is called with the acting agents alone gets the env's global state."""

import pytest
import torch
from helpers import refused

from marlenv import League, PettingZooEnv, VectorEnv
from marlenv.interop.gymnasium import AgentEnv

TASK = "simple_spread_v4"


def standing(agents):
    return agents.set("action", torch.zeros(agents.shape, dtype=torch.int64))


def test_a_learner_gets_the_state_of_each_agents_env_and_it_is_recorded_once():
    league = League(lambda agents: standing(agents).set("seen", agents["state"]))
    data = VectorEnv(TASK, 3, seed=0, return_state=True).rollout(4, league)
    assert data["state"].std(0).any()
    assert torch.equal(data["agent", "seen"], data["state"][:, :, None].expand_as(data["agent", "seen"]))
    assert "state" not in data["agent"].keys()


@pytest.mark.parametrize("return_state", [False, True])
def test_an_opponent_of_an_agent_env_gets_it_if_the_env_returns_it(return_state):
    seen = []
    env = AgentEnv(TASK, "agent_0", lambda own: seen.append(own) or standing(own), return_state=return_state)
    env.reset(seed=0)
    env.step(0)
    assert ["state" in own.keys() for own in seen] == [return_state] * 2
    if return_state:
        assert torch.equal(seen[0]["state"][0], PettingZooEnv(TASK, return_state=True).reset(seed=0)["state"])


def test_recurrent_state_of_that_name_is_refused():
    league = League(lambda agents: standing(agents).set(("next", "state"), torch.ones(agents.shape)))
    assert PettingZooEnv(TASK).rollout(2, league)["agent", "state"][1].all()
    with refused(ValueError, "global state", "another name"):
        PettingZooEnv(TASK, return_state=True).rollout(2, league)
