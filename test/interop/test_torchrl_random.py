"""Random play through TorchRL's `rand_action` and specs, bare and under transforms."""

import copy
import hashlib
import pickle

import pytest
import torch
import torchrl.collectors
from envs import Together
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.data import Composite
from torchrl.envs import (
    ActionDiscretizer,
    ActionMask,
    Compose,
    DiscreteActionProjection,
    RenameTransform,
    StepCounter,
    TransformedEnv,
)
from torchrl.modules import EGreedyModule

from marlenv import MarlGroupMapType, PettingZooEnv, VectorEnv
from marlenv.interop import torchrl as interop

pytestmark = pytest.mark.benchmarl

ACTION, MASK = ("agents", "action"), ("agents", "action_mask")
every_adapter = pytest.mark.parametrize("kind", ["single", "vector", "drop_in"])


def make(kind, task="tictactoe_v3", parallel=False, **options):
    options |= {"parallel": parallel, "seed": 0, "group_map": MarlGroupMapType.ALL_IN_ONE_GROUP, "use_mask": True}
    if kind == "drop_in":
        return interop.PettingZooEnv(task, **options)
    return interop.to_torchrl(VectorEnv(task, 2, **options) if kind == "vector" else PettingZooEnv(task, **options))


def play(env):
    return env.rollout(20, break_when_any_done=False)


def digest(actions):
    return hashlib.sha256(actions.contiguous().numpy().tobytes()).hexdigest()[:12]


def is_legal(data):
    return data[MASK].gather(-1, data[ACTION][..., None]).all()


def collect(env):
    torch.manual_seed(0)
    (batch,) = torchrl.collectors.Collector(env, None, frames_per_batch=30, total_frames=30)
    return batch


def released(kind):
    """Digests of seeded actions, from the ways to draw them that the first release had."""
    smooth = make(kind, "simple_spread_v4", True, continuous_actions=True)
    return [
        digest(play(make(kind))[ACTION]),
        digest(play(TransformedEnv(smooth, StepCounter()))[ACTION]),
        digest(collect(make(kind, "simple_spread_v4", True))[ACTION]),
    ]


RELEASED = {
    "single": ["f6797cef23d6", "e98a33f7d023", "63d0b4310145"],
    "vector": ["666739db5116", "4cef68ba7bb9", "9f483564005a"],
    "drop_in": ["f6797cef23d6", "e98a33f7d023", "63d0b4310145"],
}


@every_adapter
def test_seeded_actions_are_the_released_ones(kind):
    assert released(kind) == RELEASED[kind]


@every_adapter
@pytest.mark.parametrize("transform", [StepCounter, lambda: Compose(StepCounter(), ActionMask(ACTION, MASK))])
def test_transforms_play_the_same_legal_moves_and_leave_torchs_generator_alone(kind, transform):
    env = TransformedEnv(make(kind), transform())
    before = torch.get_rng_state()
    data = play(env)
    assert is_legal(data)
    assert digest(data[ACTION]) == RELEASED[kind][0]
    assert torch.equal(torch.get_rng_state(), before)


@every_adapter
def test_a_renamed_or_widened_action_is_the_same_move(kind):
    renamed = TransformedEnv(make(kind), RenameTransform([], [], [ACTION], [("agents", "move")]))
    assert digest(play(renamed)["agents", "move"]) == RELEASED[kind][0]
    widen = DiscreteActionProjection(9, 12, ACTION, include_forward=False)
    moves = play(TransformedEnv(make(kind, categorical_actions=False), widen))[ACTION]
    assert (moves.shape[-1], digest(moves.argmax(-1))) == (12, RELEASED[kind][0])


@every_adapter
def test_a_discretised_action_is_drawn_from_the_transforms_spec(kind):
    env = make(kind, "simple_spread_v4", True, continuous_actions=True)
    data = play(TransformedEnv(env, ActionDiscretizer(3, ACTION, ("agents", "level"))))
    assert data["agents", "level"].unique().tolist() == [0, 1, 2]


@every_adapter
def test_a_users_mask_narrows_the_envs(kind):
    def game():
        return Together(tell=lambda agent, t: {"action_mask": [1, 1, 0], "allowed": [False, True, True]})

    env = TransformedEnv(make(kind, game, True), ActionMask(ACTION, ("agents", "info", "allowed")))
    assert play(env)[ACTION].unique().tolist() == [1]


@every_adapter
def test_a_collector_without_a_policy_plays_legal_moves(kind):
    assert is_legal(collect(TransformedEnv(make(kind), StepCounter())))


def test_rand_action_fills_in_a_tensordict_or_makes_one():
    env, twin = make("single"), make("single")
    td, _ = env.reset(), twin.reset()
    assert env.rand_action(td) is td
    assert torch.equal(td[ACTION], twin.rand_action()[ACTION])


def test_the_spec_is_a_composite_that_outlives_its_env():
    env = make("single")
    spec = env.full_action_spec
    assert Composite(dict(spec.items()), device="cpu") == spec
    assert spec.rand((5,)).shape == (5,)
    copies = [spec.clone(), copy.deepcopy(spec), pickle.loads(pickle.dumps(spec))]
    env.close()
    for one in copies:
        assert one == spec
        assert one.is_in(one.rand())


def explorer(env):
    first_legal = TensorDictModule(lambda legal: legal.int().argmax(-1), [MASK], [ACTION])
    spec = env.full_action_spec[ACTION]
    return TensorDictSequential(first_legal, EGreedyModule(spec, action_key=ACTION, action_mask_key=MASK))


@every_adapter
@pytest.mark.parametrize(
    "wrap", [lambda env: env, lambda env: TransformedEnv(env, StepCounter())], ids=["bare", "under"]
)
def test_the_mask_that_an_explorer_leaves_on_the_spec_does_not_narrow_later_play(kind, wrap):
    used, fresh = wrap(make(kind)), wrap(make(kind))
    assert is_legal(used.rollout(4, explorer(used)))
    for env in (used, fresh):
        env.set_seed(1)
    assert torch.equal(play(used)[ACTION], play(fresh)[ACTION])


@every_adapter
def test_a_mask_that_is_set_before_play_lasts(kind):
    env = TransformedEnv(make(kind, "rps_v2"), StepCounter())
    env.full_action_spec[ACTION].update_mask(torch.arange(3) > 0)
    assert play(env)[ACTION].unique().tolist() == [1, 2]


@every_adapter
def test_a_random_warm_up_plays_legal_moves(kind):
    env = make(kind)
    collector = torchrl.collectors.Collector(
        env, explorer(env), frames_per_batch=20, total_frames=60, init_random_frames=40
    )
    assert all(is_legal(batch) for batch in collector)
