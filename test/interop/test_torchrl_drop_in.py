"""The drop-ins against TorchRL's own wrapper."""

import copy
import pickle

import pettingzoo
import pytest
import torch
import torchrl.collectors
import torchrl.envs
from envs import PAIR, Stage, Together, knockout
from gymnasium import spaces
from helpers import refused
from mpe2.simple_tag import simple_tag
from pettingzoo.butterfly.pistonball import pistonball
from pettingzoo.classic.rps import rps
from pettingzoo.classic.tictactoe import tictactoe
from torchrl.envs import MarlGroupMapType, RewardSum, TransformedEnv, check_env_specs

from marlenv.interop.torchrl import LegalRandomPolicy, PettingZooEnv, PettingZooWrapper

pytestmark = [pytest.mark.benchmarl, pytest.mark.filterwarnings("ignore:PettingZoo in TorchRL")]


def dying():
    return Together(events={2: {"a_0": "terminate"}}, tell=lambda agent, t: {"x": t / 3, "action_mask": [1, 0, 1]})


def counting():
    return Together(observation_space=spaces.MultiDiscrete([5, 2]), see=lambda agent, t: torch.tensor([t, 1]).numpy())


CASES = [
    (tictactoe.env, {"use_mask": True}),
    (tictactoe.env, {"use_mask": True, "categorical_actions": False, "group_map": MarlGroupMapType.ALL_IN_ONE_GROUP}),
    (rps.parallel_env, {}),
    (simple_tag.parallel_env, {"return_state": True}),
    (simple_tag.env, {"use_mask": True}),
    (lambda: simple_tag.parallel_env(continuous_actions=True), {"group_map": MarlGroupMapType.ONE_GROUP_PER_AGENT}),
    (lambda: pistonball.parallel_env(n_pistons=3, max_cycles=3, render_mode="rgb_array"), {}),
    (dying, {"use_mask": True}),
    (counting, {}),
]


@pytest.mark.parametrize(("make", "options"), CASES)
def test_keys_specs_and_values_are_torchrls(make, options):
    theirs, ours = (kind(make(), seed=3, **options) for kind in (torchrl.envs.PettingZooWrapper, PettingZooWrapper))
    for name in ("group_map", "possible_agents", "has_action_mask", "parallel", "done_on_any"):
        assert getattr(ours, name) == getattr(theirs, name)
    for name in ("full_observation_spec", "full_action_spec", "full_reward_spec", "full_done_spec"):
        their_specs, our_specs = (dict(getattr(env, name).items(True, True)) for env in (theirs, ours))
        assert {k: (s.shape, s.dtype) for k, s in our_specs.items()} == {
            k: (s.shape, s.dtype) for k, s in their_specs.items()
        }

    expected = theirs.rollout(200)
    steps = iter(expected)
    data = ours.rollout(200, lambda td: td.update(next(steps).select(*ours.action_keys)))
    assert set(data.keys(True, True)) == set(expected.keys(True, True))
    for key, value in expected.items(True, True):
        # After the last move of an AEC game, TorchRL has a finished agent act, with the env's mask.
        end = -1 if key[0] == "next" and key[-1] in ("mask", "action_mask") and not ours.parallel else None
        assert torch.equal(data[key][:end], value[:end]), key
    check_env_specs(ours)


def test_a_seed_gives_torchrls_later_episodes_too():
    kinds = torchrl.envs.PettingZooWrapper, PettingZooWrapper
    envs = [kind(simple_tag.parallel_env(), seed=3) for kind in kinds]
    for _ in range(3):
        assert torch.equal(*(env.reset()["agent", "observation"] for env in envs))


def test_a_script_by_name_runs_after_changing_the_import():
    assert "classic/tictactoe_v3" in PettingZooEnv.available_envs
    env = PettingZooEnv(task="simple_spread_v4", parallel=True, N=2, device="cpu", continuous_actions=True)
    assert (env.reset(seed=1) == env.reset(seed=1)).all()
    assert (env.num_agents, env.action_keys) == (2, [("agent", "action")])
    env = TransformedEnv(env, RewardSum(in_keys=[env.reward_key], out_keys=[("agent", "episode_reward")]))
    data = env.rollout(25)["next", "agent"]
    torch.testing.assert_close(data["episode_reward"], data["reward"].cumsum(0))


def test_random_play_is_legal_from_the_spec_and_in_a_collector():
    env = PettingZooEnv("tictactoe_v3", parallel=False, use_mask=True)
    from_spec = env.rollout(50, lambda td: td.update(env.full_action_spec.rand()), break_when_any_done=False)
    collector = torchrl.collectors.Collector(env, LegalRandomPolicy(env), frames_per_batch=50, total_frames=50)
    for batch in (from_spec, *collector):
        assert not (batch["next", "player_1", "reward"] + batch["next", "player_2", "reward"]).any()


def test_deaths_do_not_end_an_aec_episode():
    data = PettingZooWrapper(knockout(), use_mask=True).rollout(10, break_when_any_done=False)
    assert data["next", "done"].flatten().tolist() == [False] * 4 + [True] + [False] * 4 + [True]
    assert data["next", "p_2", "reward"].sum() == -10


def test_a_dead_agents_one_hot_observation_is_zeros():
    game = Together(observation_space=spaces.Discrete(5), see=lambda agent, t: t, events={1: {"a_0": "terminate"}})
    data = PettingZooWrapper(game, done_on_any=False).rollout(2, break_when_any_done=False)
    assert data["next", "a", "observation"][:, 0].tolist() == [[0, 1, 0, 0, 0], [0] * 5]


def test_they_can_be_copied_and_used_after_closing():
    for env in (PettingZooEnv("rps_v2", True, seed=0, max_cycles=3), PettingZooWrapper(rps.parallel_env(max_cycles=3))):
        env.close()
        for one in (env, pickle.loads(pickle.dumps(env)), copy.deepcopy(env)):
            assert (type(one), len(one.rollout(9))) == (type(env), 3)


def test_torchrls_other_arguments_and_attributes():
    for env in (PettingZooEnv("rps_v2", True, frame_skip=1), PettingZooWrapper(Together(), frame_skip=1)):
        assert (env.lib, env.frame_skip, len(env.rollout(2))) == (pettingzoo, 1, 2)
    with refused(ValueError, "frame_skip", "FrameSkipTransform"):
        PettingZooWrapper(Together(), frame_skip=2)
    assert PettingZooEnv(lambda frame_skip=3: Together(length=frame_skip), True, frame_skip=1).length == 1


def test_device_0_is_the_first_accelerator():
    if torch.accelerator.is_available():
        assert PettingZooWrapper(Together(), device=0).device.index == 0
    else:
        with refused(ValueError, "device=0"):
            PettingZooWrapper(Together(), device=0)


@pytest.mark.parametrize("name", ["parallel", "return_state", "use_mask", "categorical_actions", "done_on_any"])
def test_a_string_is_no_flag(name):
    with refused(TypeError, name, "'False'"):
        PettingZooEnv("rps_v2", **{"parallel": True, name: "False"})


def test_an_env_without_a_base_class_and_with_vector_rewards():
    duck = type("Duck", (Stage,), {name: vars(Together)[name] for name in ("__init__", "reset", "step")})
    duck.unwrapped, duck.reward_space = property(lambda self: self), lambda self, agent: PAIR
    env = PettingZooWrapper(duck(pay=lambda agent, t: [1, -t]))
    check_env_specs(env)
    assert (env.parallel, env.group_map) == (True, {"a": ["a_0", "a_1"]})
    assert env.rollout(9)["next", "a", "reward"].sum(0).tolist() == [[4, -10]] * 2


def test_an_agent_that_sits_out_has_no_one_hot_observation():
    class Busy(Together):
        def step(self, actions):
            seen, *rest = super().step(dict.fromkeys(self.agents) | actions)
            return {agent: value for agent, value in seen.items() if (agent, self.t) != ("a_1", 2)}, *rest

    game = Busy(observation_space=spaces.Discrete(5), see=lambda agent, t: t)
    data = PettingZooWrapper(game, use_mask=True).rollout(9)
    assert data["a", "mask"][:, 1].tolist() == [True, True, False, True]
    assert data["next", "a", "observation"].sum(-1).tolist() == [[1, 1], [1, 0], [1, 1], [1, 1]]
