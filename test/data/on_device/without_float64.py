"""A device without float64 gets such keys as float32. `test_devices.py` runs this."""

import copy

import emulated
import numpy as np
import pytest
import torch
from envs import Together
from gymnasium.spaces import Box
from helpers import assert_same, through_a_file
from torchrl.envs.utils import check_env_specs as check_torchrl_specs

import marlenv
from marlenv import Collector, League, PettingZooEnv, VectorEnv
from marlenv.interop import torchrl as adapters
from marlenv.interop.gymnasium import AgentEnv

emulated.install(has_float64=False)
CPU, DEVICE = torch.device("cpu"), torch.device(emulated.NAME, 0)


def wide():
    """Its observations, actions and info are float64, with bounds that float32 cannot hold."""
    return Together(
        observation_space=Box(0.1, 1e300, (2,), np.float64),
        action_space=Box(-0.1, 0.1, (2,), np.float64),
        see=lambda agent, t: np.array([0.1, t + 0.3]),
        tell=lambda agent, t: {"score": t},
    )


class Player(torch.nn.Module):
    """Records the size of the numbers that it was given."""

    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor(1 / 64))

    def forward(self, group):
        seen = group["observation"]
        group["action"], group["size"] = seen.float() * self.scale, torch.full_like(seen, seen.itemsize).long()
        group["next", "total"] = group.get("total", 0) + seen.float()
        return group


def narrowed(data):
    return data.apply(lambda value: value.float() if value.dtype is torch.float64 else value)


def test_the_device_refuses_float64():
    with pytest.raises(TypeError, match="no float64"):
        PettingZooEnv(wide).reset().to(DEVICE)


def test_an_env_narrows_its_data_and_its_specs():
    env, plain = VectorEnv(wide, 2, seed=0, device=DEVICE), VectorEnv(wide, 2, seed=0)
    assert plain.observation_spec["a", "info", "score"].dtype is torch.float64
    assert_same(env.fake_tensordict().cpu(), narrowed(plain.fake_tensordict()))
    assert_same(env.rollout(6, break_when_any_done=False).cpu(), narrowed(plain.rollout(6, break_when_any_done=False)))
    assert_same(env.step(env.rand_action(env.reset())).cpu(), narrowed(plain.step(plain.rand_action(plain.reset()))))
    assert env.action_spec.is_in(env.action_spec.rand())
    assert env.observation_spec["a", "observation"].high.isinf().all()
    assert "float64" not in repr(env)
    marlenv.check_env_specs(env)


def test_an_input_from_the_cpu_can_be_sent():
    env, plain = VectorEnv(wide, 2, seed=0, device=DEVICE), VectorEnv(wide, 2, seed=0)
    env.reset()
    given = plain.rand_action(plain.reset())
    given["next", "a", "total"] = given["a", "observation"]
    for one in (env, plain):
        one.send(given)
    for result, expected in zip(env.recv(2), plain.recv(2), strict=True):
        assert_same(result.cpu(), narrowed(expected))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_league", [False, True], ids=["policy", "league"])
@pytest.mark.parametrize(("env_device", "policy_device"), [(CPU, DEVICE), (DEVICE, CPU), (DEVICE, DEVICE)], ids=str)
def test_a_policy_gets_float32_if_it_or_the_env_is_there(env_device, policy_device, is_league):
    def collector(env_device, policy_device):
        policy = {"a": Player().to(policy_device)}
        env = VectorEnv(wide, 2, seed=0, reseed=True, device=env_device)
        return Collector(env, League(policy, seed=0) if is_league else policy, frames_per_batch=6)

    ours, plain = collector(env_device, policy_device), collector(CPU, CPU)
    for _ in range(2):
        batch, expected = next(iter(ours)).cpu(), next(iter(plain))
        expected["a", "size"] //= 2
        assert_same(batch, expected if env_device == CPU else narrowed(expected))
        ours.load_state_dict(through_a_file(plain.state_dict()))


def test_the_credit_tools_and_evaluations_need_no_float64():
    results = []
    for device in (CPU, DEVICE):
        env = VectorEnv(wide, 2, seed=0, device=device)
        batch = env.rollout(6, break_when_any_done=False)
        batch["a", "state_value"] = batch["next", "a", "state_value"] = batch["next", "a", "reward"] / 2
        transitions = marlenv.AgentTransitions("a", gamma=0.5, lmbda=0.5)
        own = [marlenv.EpisodeStats()(batch), transitions(batch), marlenv.agent_sequences(batch, "a", 3)]
        results.append([*own, marlenv.gae(batch, "a", gamma=0.5, lmbda=0.5), marlenv.evaluate(env, episodes=3)])
    for expected, result in zip(*results, strict=True):
        assert_same(result.cpu(), narrowed(expected))


def test_an_opponent_of_an_agent_env():
    with AgentEnv(wide, "a_0", Player().to(DEVICE)) as env:
        env.reset(seed=0)
        assert env.step(np.zeros(2))[0].tolist() == [0.1, 1.3]


def adapted(device):
    return adapters.to_torchrl(VectorEnv(wide, 2, seed=0, device=device))


def drop_in(device):
    return adapters.PettingZooWrapper(wide(), seed=0, device=device)


@pytest.mark.parametrize("make", [adapted, drop_in])
@pytest.mark.parametrize(("first", "last"), [(DEVICE, DEVICE), (CPU, DEVICE), (DEVICE, CPU)], ids=str)
def test_torchrls_specs_and_data_follow_the_adapters_device(make, first, last):
    env, expected = make(first).to(last), make(CPU).rollout(3)
    assert_same(env.rollout(3).cpu(), expected if last == CPU else narrowed(expected))
    check_torchrl_specs(env)
    check_torchrl_specs(copy.deepcopy(env))
