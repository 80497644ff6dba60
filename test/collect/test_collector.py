import functools
import itertools

import pytest
import torch
from envs import Dice, InTurn, Together
from helpers import assert_same, refused
from policies import counting
from tensordict.nn import InteractionType, TensorDictModule
from tensordict.nn.probabilistic import interaction_type

from marlenv import Collector, PettingZooEnv, VectorEnv

pytestmark = pytest.mark.oldest


def test_batches_of_one_env_join_up_to_a_rollout():
    collector = Collector(PettingZooEnv(InTurn, seed=0), {"a": counting}, frames_per_batch=3, total_frames=11)
    batches = torch.cat(list(collector))
    assert len(collector) == 4
    assert batches["collector", "traj_ids"].tolist() == [0] * 4 + [1] * 4 + [2] * 4
    assert_same(
        batches.exclude("collector"),
        PettingZooEnv(InTurn, seed=0).rollout(12, {"a": counting}, break_when_any_done=False),
    )


@pytest.mark.parametrize(("num_workers", "asynchronous"), [(0, False), (0, True), (2, False), (3, True)])
def test_batches_are_the_same_however_they_are_collected(num_workers, asynchronous):
    def make(**options):
        tasks = [functools.partial(Dice, length=n, delay=0.002 * n) for n in (2, 3, 5)]
        return VectorEnv(tasks, 3, seed=0, group_map={"a": ["a_0"], "b": ["a_1"]}, **options)

    with make(num_workers=num_workers) as venv:
        data = torch.cat(
            list(Collector(venv, {"a": counting}, frames_per_batch=9, total_frames=18, asynchronous=asynchronous)), 1
        )
    assert_same(data.exclude("collector"), make().rollout(6, {"a": counting}, break_when_any_done=False))
    assert data["collector", "traj_ids"].tolist() == [[0, 0, 3, 3, 5, 5], [1, 1, 1, 4, 4, 4], [2, 2, 2, 2, 2, 6]]


@pytest.mark.slow
def test_an_asynchronous_policy_gets_the_ready_rows():
    calls = []
    with VectorEnv([functools.partial(Dice, delay=0.5), Dice], 2, num_workers=2) as venv:
        collector = Collector(
            venv,
            lambda td: calls.append(td["env_id"].tolist()) or venv.rand_action(td),
            frames_per_batch=6,
            asynchronous=True,
        )
        next(iter(collector))
    assert calls == [[0, 1], [1], [1], [0], [0]]


def test_new_weights_take_effect_at_once_and_no_graph_is_kept():
    layer = torch.nn.Linear(2, 1)
    env = PettingZooEnv(Together)
    value = TensorDictModule(layer, [("a", "observation")], [("a", "value")])
    for index, batch in enumerate(
        Collector(env, lambda td: value(env.rand_action(td)), frames_per_batch=3, total_frames=9)
    ):
        assert (torch.is_grad_enabled(), batch["a", "value"].requires_grad) == (True, False)
        assert index == 0 or batch["a", "value"].unique().tolist() == [index]
        layer.weight.data.zero_()
        layer.bias.data.fill_(index + 1)


def test_the_policy_explores_unless_told_otherwise():
    seen, env = [], PettingZooEnv(Together)

    def policy(td):
        seen.append(interaction_type())
        return env.rand_action(td)

    for options in ({}, {"exploration_type": "deterministic"}, {"exploration_type": InteractionType.MODE}):
        next(iter(Collector(env, policy, frames_per_batch=1, **options)))
    env.rollout(1, policy)
    assert seen == [InteractionType.RANDOM, InteractionType.DETERMINISTIC, InteractionType.MODE, InteractionType.RANDOM]


def test_a_module_gets_its_input_on_its_own_device():
    class Elsewhere(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1, device="meta"))

        def forward(self, group):
            assert group["observation"].device.type == "meta"
            return group.empty().clear_device_().set("action", torch.tensor([1, 2]))

    batch = next(iter(Collector(PettingZooEnv(Together), {"a": Elsewhere()}, frames_per_batch=2)))
    assert batch["a", "action"].tolist() == [[1, 2]] * 2


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_break_or_an_error_leaves_the_env_usable(asynchronous):
    calls = itertools.count()
    with VectorEnv(Dice, 4, num_workers=2, delay=0.01) as venv:
        collector = Collector(venv, frames_per_batch=8, asynchronous=asynchronous)
        for _ in collector:
            break
        assert not next(iter(collector))["is_init"].any()
        with pytest.raises(ZeroDivisionError):
            next(
                iter(
                    Collector(
                        venv,
                        lambda td: 1 / (next(calls) - 1) and venv.rand_action(td),
                        frames_per_batch=40,
                        asynchronous=asynchronous,
                    )
                )
            )
        assert venv.rollout(9).shape == (4, 5)
        assert next(iter(collector))["is_init"][:, 0].all()


def test_bad_arguments():
    venv = VectorEnv(Together, 3)
    with refused(ValueError, "Try 12"):
        Collector(venv, frames_per_batch=10)
    with refused(ValueError, "'wild'"):
        Collector(venv, frames_per_batch=3, exploration_type="wild")
    with refused(MemoryError):
        Collector(venv, frames_per_batch=3 * 10**12)
    with refused(TypeError, "total_frames"):
        len(Collector(venv, frames_per_batch=3))
