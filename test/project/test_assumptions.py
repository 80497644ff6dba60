"""What marlenv takes for granted of other libraries, beyond their public API."""

import enum
import inspect
import io
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import pytest
import torch
from envs import PAIR, InTurn
from helpers import assert_same
from pettingzoo.utils import wrappers
from tensordict import TensorDict

from marlenv import PettingZooEnv, VectorEnv
from marlenv.collect.saving.trust import _BUILDERS
from marlenv.envs.pettingzoo.wrappers import _TURN_STATE, turn_state
from marlenv.pool.worker import _is_compiling

pytestmark = pytest.mark.oldest


def rebuilt(data):
    """The same data, through TensorDict's public constructor and all its checks."""
    source = {key: rebuilt(value) if isinstance(value, TensorDict) else value for key, value in data.items()}
    return TensorDict(source, data.batch_size, data.device, data.names)


@pytest.mark.parametrize(
    "use",
    [
        lambda data: data,
        lambda data: data[1, 2:],
        lambda data: data.reshape(-1),
        lambda data: data.transpose(0, 1),
        lambda data: data["player"][data["player", "mask"]],
        lambda data: torch.stack([data, data.clone()]),
        lambda data: data.lock_().unlock_().set(("player", "more"), data["player", "mask"]),
        lambda data: data.consolidate(),
    ],
)
def test_unchecked_tensordicts_behave_like_checked_ones(use):
    data = VectorEnv("tictactoe_v3", 2).rollout(4)
    checked = rebuilt(data)
    assert vars(checked).keys() <= set(dir(data))
    ours, theirs = use(data), use(checked)
    assert_same(ours, theirs)
    assert (ours.names, ours.device) == (theirs.names, theirs.device)


def test_unchecked_tensordicts_check_what_is_set_later():
    with pytest.raises(RuntimeError, match="batch"):
        PettingZooEnv("tictactoe_v3").reset()["player"].set("more", torch.zeros(3))


def masked():
    return InTurn(tell=lambda agent, t: {"action_mask": [1, 1, 0]})


@pytest.mark.parametrize(
    ("wrap", "actions"),
    [
        (lambda: wrappers.OrderEnforcingWrapper(wrappers.AssertOutOfBoundsWrapper(InTurn())), [0] * 8),
        (lambda: wrappers.ClipOutOfBoundsWrapper(InTurn(action_space=PAIR)), [PAIR.high + 1] * 8),
        (lambda: wrappers.TerminateIllegalWrapper(masked(), -1), [0, 1, 2]),
    ],
)
def test_the_wrappers_that_are_read_beneath_hide_nothing(wrap, actions):
    env = wrap()
    env.reset()
    beneath = turn_state(env)
    for action in actions:
        if not any(env.terminations.values()) and not any(env.truncations.values()):
            env.step(action)
        for name in _TURN_STATE:
            assert getattr(beneath, name) == getattr(env, name), name
        assert beneath.last(observe=False) == env.last(observe=False)


def test_a_users_wrapper_is_never_read_beneath():
    class Mine(wrappers.OrderEnforcingWrapper):
        pass

    mine = Mine(InTurn())
    assert turn_state(mine) is mine


@pytest.mark.parametrize(
    ("wrap", "methods", "memory"),
    [
        (wrappers.AssertOutOfBoundsWrapper, {"step"}, [{}] * 3),
        (
            wrappers.OrderEnforcingWrapper,
            {"step", "observe", "reset", "render", "state", "agent_iter"},
            [{"_has_reset": True, "_has_updated": updated} for updated in (False, True, True)],
        ),
        (
            lambda env: wrappers.TerminateIllegalWrapper(env, -1),
            {"step", "observe", "reset"},
            [
                {"_illegal_value": -1, "_prev_obs": seen, "_prev_info": info, "_terminated": ended}
                for seen, info, ended in [
                    (7, {"action_mask": [1, 1, 0]}, False),
                    (None, None, False),
                    (None, None, True),
                ]
            ],
        ),
    ],
)
def test_the_wrappers_that_are_skipped_do_and_remember_no_more_than_this(wrap, methods, memory):
    seen = []
    game = InTurn(see=lambda agent, t: seen.append(agent) or 7, tell=lambda agent, t: {"action_mask": [1, 1, 0]})
    env = wrap(game)
    assert {name for name in vars(type(env)) if not name.startswith("_")} == methods
    env.reset()
    mover = next(iter(env.agent_iter()))
    assert [env.observe(agent) for agent in game.agents] == [7, 7]
    assert vars(env) == {"env": game} | memory[0]
    env.step(1)
    assert vars(env) == {"env": game} | memory[1]
    assert (seen, game.t) == (game.agents, 1)
    assert game.agent_selection != mover
    env.step(2)
    assert vars(env) == {"env": game} | memory[2]


def test_a_tensor_counts_the_writes_into_it_and_its_views():
    tensor = torch.zeros(3)
    tensor.sum()
    assert tensor._version == 0
    tensor[1:].add_(1)
    assert tensor._version == 1


def test_torch_pickles_tensors_with_the_functions_that_a_snapshot_may_call():
    asked = set()

    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            asked.add(f"{module}.{name}")
            return super().find_class(module, name)

    tensors = [torch.ones(2), torch.nn.Parameter(torch.ones(2))]
    Recording(io.BytesIO(pickle.dumps(tensors))).load()
    assert "torch._utils._rebuild_tensor_v2" in asked
    assert asked <= _BUILDERS.keys()


def test_a_module_keeps_its_parts_in_three_dicts_and_its_hooks_under_names_that_say_so():
    module = torch.nn.Sequential(norm := torch.nn.BatchNorm1d(1))
    assert dict(module._modules) == {"0": norm}
    assert list(norm._parameters) == ["weight", "bias"]
    assert list(norm._buffers) == ["running_mean", "running_var", "num_batches_tracked"]
    module.register_forward_hook(print)
    module.register_forward_pre_hook(repr)
    assert [*module._forward_hooks.values(), *module._forward_pre_hooks.values()] == [print, repr]


def test_a_lock_knows_whether_this_thread_holds_it():
    lock = threading.RLock()
    assert not lock._is_owned()
    with lock, ThreadPoolExecutor(1) as other:
        assert (lock._is_owned(), other.submit(lock._is_owned).result()) == (True, False)


def test_another_thread_can_tell_that_numba_is_compiling():
    numba, seen = pytest.importorskip("numba"), []

    def one():
        raise NotImplementedError

    @numba.extending.overload(one)
    def _():
        seen.append(other.submit(_is_compiling).result())
        return lambda: 1

    with ThreadPoolExecutor(1) as other:
        assert numba.njit(lambda: one())() == 1
        assert (set(seen), other.submit(_is_compiling).result()) == ({True}, False)


def test_numba_copies_bytes_between_addresses():
    pytest.importorskip("numba")
    from numba.core import cgutils

    assert list(inspect.signature(cgutils.raw_memcpy).parameters)[:5] == ["builder", "dst", "src", "count", "itemsize"]


def test_ray_has_a_key_value_store_that_overwrites():
    """`test/pool/test_ray.py` uses it on a real cluster."""
    pytest.importorskip("ray")
    from ray.experimental import internal_kv

    put = inspect.signature(internal_kv._internal_kv_put).bind(b"key", "value")
    put.apply_defaults()
    assert put.arguments["overwrite"] is True
    for function in internal_kv._internal_kv_get, internal_kv._internal_kv_del:
        assert inspect.signature(function).bind(b"key").arguments == {"key": b"key"}


def test_what_torch_compiles_names_its_original():
    module = torch.nn.Linear(1, 1)
    assert dict(torch.compile(module, backend="eager")._modules) == {"_orig_mod": module}
    assert "torch._dynamo" in sys.modules
    compiled = torch.compile(rebuilt, backend="eager")
    assert vars(compiled)["_torchdynamo_wrapper_id"] == id(compiled)
    assert vars(compiled)["_torchdynamo_orig_callable"] is rebuilt


def test_cloudpickle_leaves_what_can_be_imported_to_pickle_and_takes_the_rest():
    class Local:
        pass

    reduce = cloudpickle.Pickler(io.BytesIO()).reducer_override
    assert [reduce(value) is NotImplemented for value in (InTurn, assert_same, Local, lambda: 0)] == [
        True,
        True,
        False,
        False,
    ]


def test_cloudpickle_makes_an_enum_with_its_members_before_it_sets_any_state():
    side = enum.Enum("Side", {"LEFT": 1, "RIGHT": 2})
    make, arguments, *_ = cloudpickle.Pickler(io.BytesIO()).reducer_override(side)
    assert {"LEFT": 1, "RIGHT": 2} in arguments
    assert make(*arguments) is side
