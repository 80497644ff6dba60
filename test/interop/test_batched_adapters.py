"""Each adapter gives for a batched env what it gives for the same game in PettingZoo."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from batched_envs import PlainRace, Race, Sticks
from helpers import ROOT, assert_same, refused
from torchrl.envs import check_env_specs

from marlenv import PettingZooEnv, VectorEnv
from marlenv.interop import torchrl
from marlenv.interop.gymnasium import AgentEnv, agent_envs

PAIRS = pytest.mark.parametrize(
    ("tasks", "options", "agent"),
    [
        ((Race, PlainRace), {"info_spaces": {"sprinted_home": bool}}, "runner_1"),
        ((Sticks, f"{ROOT}/examples/custom_env.py:Nim"), {}, "player_1"),
    ],
    ids=["race", "nim"],
)


def assert_same_rollouts(ours, plain):
    rollouts = []
    for env in (ours, plain):
        torch.manual_seed(0)
        env.set_seed(1)
        rollouts.append(env.rollout(15, break_when_any_done=False))
    assert_same(*rollouts)
    assert rollouts[0]["next", "done"].any()


@PAIRS
@pytest.mark.parametrize("num_envs", [None, 3])
def test_to_torchrl(tasks, options, agent, num_envs):
    envs = [VectorEnv(task, num_envs, **options) if num_envs else PettingZooEnv(task, **options) for task in tasks]
    ours, plain = map(torchrl.to_torchrl, envs)
    assert_same_rollouts(ours, plain)
    check_env_specs(ours)


@PAIRS
def test_the_drop_in(tasks, options, agent):
    parallel = tasks[0] is Race
    assert_same_rollouts(*(torchrl.PettingZooEnv(task, parallel, use_mask=True, seed=0, **options) for task in tasks))
    with refused(ValueError, "cannot be converted"):
        torchrl.PettingZooEnv(tasks[0], not parallel)


def play(env):
    outcomes = [env.reset(seed=4)]
    while len(outcomes) == 1 or not any(outcomes[-1][2:4]):
        outcomes.append(env.step(env.action_space.start + np.flatnonzero(env.action_masks())[-1]))
    # A plain env may give its mask as an info too.
    return [(*rest, {key: info[key] for key in info.keys() - {"action_mask"}}) for *rest, info in outcomes]


@PAIRS
def test_agent_env(tasks, options, agent):
    np.testing.assert_equal(*(play(AgentEnv(task, agent, **options)) for task in tasks))


@PAIRS
def test_agent_envs(tasks, options, agent):
    def play_all(task):
        envs = agent_envs(task, seed=4, **options)
        with ThreadPoolExecutor(len(envs)) as threads:
            return list(threads.map(play, envs.values()))

    np.testing.assert_equal(*map(play_all, tasks))
