"""What marlenv takes for granted of other libraries, beyond their public API."""

import pytest
import torch
from envs import PAIR, InTurn
from helpers import assert_same
from pettingzoo.utils import wrappers
from tensordict import TensorDict

from marlenv import PettingZooEnv, VectorEnv
from marlenv.sim.wrappers import _TURN_STATE, turn_state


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
