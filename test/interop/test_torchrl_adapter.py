"""`to_torchrl` inside TorchRL's own machinery. The BenchMARL suite runs this on TorchRL 0.11 too."""

import copy
import functools
import pickle

import pytest
import torch
import torchrl.collectors
from envs import PAIR, Together, knockout
from gymnasium import spaces
from helpers import assert_same, flat, refused
from slow_turns import assert_gae, assert_transitions
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import (
    Compose,
    InitTracker,
    ParallelEnv,
    RewardSum,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    check_env_specs,
)
from torchrl.modules import MaskedCategorical, ProbabilisticActor
from torchrl.objectives import ClipPPOLoss

from marlenv import AgentTransitions, PettingZooEnv, VectorEnv
from marlenv.interop.torchrl import LegalRandomPolicy, to_torchrl

pytestmark = pytest.mark.benchmarl


def unusual():
    action = spaces.Dict(move=spaces.MultiDiscrete([2, 3]), aim=PAIR, keys=spaces.MultiBinary(2))
    return Together(
        observation_space=spaces.Text(3), action_space=action, see=lambda agent, t: "ab", tell=lambda agent, t: {"x": t}
    )


TASKS = {
    "tictactoe": {"task": "tictactoe_v3"},
    "pistonball": {"task": "pistonball_v6", "n_pistons": 3, "max_cycles": 3},
    "deaths": {"task": knockout},
    "unusual": {"task": unusual},
    "one_hot": {"task": unusual, "categorical_actions": False},
}
main_tasks = pytest.mark.parametrize("name", ["tictactoe", "pistonball", "deaths"])


def make(name, num_envs=0, **options):
    options |= TASKS[name]
    return to_torchrl(VectorEnv(num_envs=num_envs, seed=0, **options) if num_envs else PettingZooEnv(seed=0, **options))


def transformed(env, max_steps=None):
    return TransformedEnv(env, Compose(RewardSum(), StepCounter(max_steps), InitTracker()))


def collect(env, frames):
    collector = torchrl.collectors.Collector(env, LegalRandomPolicy(env), frames_per_batch=frames, total_frames=frames)
    batch = next(iter(collector)).clone()
    collector.shutdown()
    return batch


def is_legal(group):
    return "action_mask" not in group.keys() or group["action_mask"].gather(-1, group["action"][..., None]).all()


@pytest.mark.parametrize("num_envs", [0, 2])
@pytest.mark.parametrize("name", TASKS)
def test_specs_pass_torchrls_check(name, num_envs):
    env = make(name, num_envs)
    check_env_specs(env)
    check_env_specs(transformed(make(name, num_envs)))
    assert sorted(env.done_keys) == ["done", "terminated", "truncated"]
    assert env.full_action_spec.is_in(LegalRandomPolicy(env)(env.reset()).select(*env.action_keys))


@pytest.mark.parametrize("num_envs", [0, 3])
@pytest.mark.parametrize("name", ["tictactoe", "deaths"])
def test_torchrls_rollout_equals_our_own(name, num_envs):
    ours = make(name, num_envs)._source.rollout(25, break_when_any_done=False)
    assert_same(make(name, num_envs).rollout(25, break_when_any_done=False), ours)


@main_tasks
@pytest.mark.parametrize("num_envs", [0, 2])
def test_collector_transforms_and_replay_buffers(name, num_envs, tmp_path):
    env = transformed(make(name, num_envs, **({"num_workers": 1} if num_envs else {})))
    group = next(iter(env.group_map))
    batch = collect(env, 24)
    assert is_legal(batch[group])
    assert len(batch["collector", "traj_ids"].unique()) == batch["is_init"].sum()
    episode = batch.reshape(-1)[: int(batch["next", "done"].flatten().nonzero()[0]) + 1]
    torch.testing.assert_close(episode["next", group, "episode_reward"][-1], episode["next", group, "reward"].sum(0))
    for storage in (LazyTensorStorage(24), LazyMemmapStorage(24, scratch_dir=tmp_path)):
        buffer = TensorDictReplayBuffer(storage=storage)
        buffer.extend(batch.reshape(-1))
        assert_same(buffer[:][group], batch.reshape(-1)[group])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batched", "name"),
    [
        (SerialEnv, "tictactoe"),
        (SerialEnv, "pistonball"),
        (SerialEnv, "deaths"),
        (ParallelEnv, "tictactoe"),
        (ParallelEnv, "pistonball"),
        (ParallelEnv, "deaths"),
    ],
)
def test_torchrls_batched_envs(batched, name):
    env = batched(2, functools.partial(make, name), **({"mp_start_method": "fork"} if batched is ParallelEnv else {}))
    batch = env.rollout(12, LegalRandomPolicy(env), break_when_any_done=False)
    env.close()
    assert is_legal(batch[env.action_keys[0][0]])
    assert batch["next", "done"].any(1).all()


def test_a_step_mask_leaves_the_other_envs_alone():
    venv = VectorEnv([functools.partial(Together, length=n) for n in (2, 4)], 2)
    env = to_torchrl(venv)
    env.rollout(9, break_when_any_done=False, break_when_all_done=True)
    assert venv.get_attr("t") == [2, 4]
    td = env.step(env.rand_action(env.reset()).set("_step", torch.tensor([False, True])))
    assert (flat(td, "next", "a", "reward"), venv.get_attr("t")) == ([[0, 0], [1, 1]], [0, 1])


@pytest.mark.parametrize("name", ["tictactoe", "deaths"])
def test_turns_are_right_on_batches_cut_at_the_root(name):
    env = transformed(make(name, 2), max_steps=4)
    group = next(iter(env.group_map))
    batch = collect(env, 30)
    assert (flat(batch[0, :4], "next", "truncated")[-1], batch["next", group, "truncated"].any()) == (True, False)
    assert_gae(batch, group)
    assert torch.equal(batch[group, "valid"][:, :12, :, 0], batch[group, "mask"][:, :12])
    assert_transitions(batch, group, 3)


@pytest.mark.parametrize("name", ["tictactoe", "deaths"])
def test_torchrls_ppo_loss_learns_from_the_valid_turns(name):
    env = make(name, 2)
    group = next(iter(env.group_map))
    key = ("observation", "observation") if name == "tictactoe" else "observation"

    features = env.full_observation_spec[group][key].shape[2:]

    def network(outputs, out_key):
        layer = torch.nn.Linear(features.numel(), outputs)
        flatten = TensorDictModule(lambda seen: seen.flatten(-len(features)).float(), [key], ["features"])
        return TensorDictSequential(flatten, TensorDictModule(layer, ["features"], [out_key]))

    actor = ProbabilisticActor(
        network(env.full_action_spec[group, "action"].n, "logits"),
        in_keys={"logits": "logits", "mask": "action_mask"},
        distribution_class=MaskedCategorical,
        return_log_prob=True,
    )
    critic = network(1, "state_value")
    with torch.no_grad(), torchrl.envs.set_exploration_type(torchrl.envs.ExplorationType.RANDOM):
        batch = env.rollout(20, lambda td: td.set(group, actor(td[group])), break_when_any_done=False)
        critic(batch[group]), critic(batch["next", group])
    turns = AgentTransitions(group, gamma=0.9, lmbda=0.9)(batch)
    loss = ClipPPOLoss(actor, critic)
    optimizer, history = torch.optim.SGD(loss.parameters(), 0.005), []
    for _ in range(5):
        losses = loss(turns)
        history.append(losses["loss_objective"] + losses["loss_critic"])
        optimizer.zero_grad()
        history[-1].backward()
        optimizer.step()
    assert history[-1] < history[0]


@pytest.mark.parametrize("num_envs", [0, 2])
def test_a_copy_is_a_fresh_env(num_envs):
    env = make("tictactoe", num_envs)
    expected = env.rollout(4)
    for clone in (pickle.loads(pickle.dumps(env)), copy.deepcopy(env)):
        assert_same(clone.rollout(4), expected)


@pytest.mark.parametrize("categorical", [True, False])
@pytest.mark.parametrize("num_envs", [0, 2])
@pytest.mark.parametrize(
    "sizes", [(spaces.Discrete(2), spaces.Discrete(5)), (spaces.MultiDiscrete([2, 4]), spaces.MultiDiscrete([3, 2]))]
)
def test_draws_from_the_spec_stay_off_the_padding(sizes, num_envs, categorical):
    options = {"action_space": dict(zip(("a_0", "a_1"), sizes, strict=True)), "categorical_actions": categorical}
    env = to_torchrl(VectorEnv(Together, num_envs, **options) if num_envs else PettingZooEnv(Together, **options))
    check_env_specs(env)
    (batch,) = torchrl.collectors.Collector(env, None, frames_per_batch=40, total_frames=40)
    assert batch["next", "a", "reward"].sum() == 80


@pytest.mark.parametrize("num_envs", [0, 2])
def test_to_moves_the_data_with_the_specs(num_envs):
    free = spaces.Box(-torch.inf, torch.inf, (2,))  # TorchRL's bounded specs cannot go to the meta device.
    game = functools.partial(Together, observation_space=free)
    env = to_torchrl(VectorEnv(game, num_envs) if num_envs else PettingZooEnv(game))
    action = env.rand_action(env.reset())
    assert env.to("meta") is env
    # TorchRL's own `reset` and `step` read the done flags, and meta tensors have no values.
    for frame in (env._step(action), env._reset()):
        assert {value.device.type for value in frame.values(True, True)} == {frame.device.type} == {"meta"}
    assert env.full_action_spec.device.type == copy.deepcopy(env).device.type == "meta"
    assert env._source.device.type == "cpu"


def test_keys_that_torchrls_collector_drops_are_refused():
    game = Together(
        observation_space=spaces.Dict(_own=PAIR, seen=PAIR),
        see=lambda agent, t: {"_own": [t, t], "seen": [t, t]},
        tell=lambda agent, t: {"_hint": t},
    )
    with refused(ValueError, "'observation', '_own'", "'info', '_hint'", "Rename"):
        to_torchrl(PettingZooEnv(game))


@pytest.mark.parametrize("num_envs", [0, 3])
def test_torchrls_collector_keeps_each_steps_place_in_its_episode(num_envs):
    batch = collect(transformed(make("tictactoe", num_envs)), 60)
    for side in batch, batch["next"]:
        assert torch.equal(side["episode_step"], side["step_count"][..., 0])
    episodes = torch.stack([batch["collector", "traj_ids"], batch["next", "episode_seed"]], -1).reshape(-1, 2)
    assert len(episodes.unique(dim=0)) == len(batch["episode_seed"].unique()) == batch["is_init"].sum() > 3


def test_vector_rewards_keep_their_shape():
    game = Together(pay=lambda agent, t: [1, -t])
    game.reward_space = lambda agent: PAIR
    env = transformed(to_torchrl(PettingZooEnv(game)))
    check_env_specs(env)
    assert env.rollout(9)["next", "a", "episode_reward"][-1].tolist() == [[4, -10]] * 2


def test_envs_in_flight_are_not_reset_through_the_adapter():
    venv = VectorEnv(Together, 2)
    adapter = to_torchrl(venv)
    venv.send(venv.rand_action(venv.reset()))
    with refused(RuntimeError, "in flight"):
        adapter.reset()
    assert venv.recv(2)[0]["next", "a", "observation"].eq(1).all()


def test_torchrls_collector_refuses_to_go_on_after_other_play_in_its_env():
    env = VectorEnv("tictactoe_v3", 2, seed=0)
    batches = iter(
        torchrl.collectors.Collector(adapter := to_torchrl(env), LegalRandomPolicy(adapter), frames_per_batch=4)
    )
    next(batches), next(batches)
    env.rollout(2, tensordict=env.reset(seed=5))
    with refused(RuntimeError, "Something else has played"):
        next(batches)


def test_batches_that_torchrl_marks_as_truncated_give_every_turn():
    adapter, turns = to_torchrl(VectorEnv("tictactoe_v3", 2, seed=0)), AgentTransitions("player")
    batches = torchrl.collectors.Collector(
        adapter, LegalRandomPolicy(adapter), frames_per_batch=6, total_frames=24, set_truncated=True
    )
    assert [len(turns(batch)) for batch in batches] == [6] * 4
