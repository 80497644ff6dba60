"""Generalised advantage estimation over turns."""

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor

from marlenv._errors import ArgumentError, ArgumentTypeError, require_flag
from marlenv.learn.flags import as_weights, only
from marlenv.learn.order import find_witnesses, require_order
from marlenv.learn.steps import GroupSteps, Steps, as_key
from marlenv.learn.turns import Turns, sum_ahead


@torch.no_grad()
def gae(
    batch: TensorDictBase,
    group: str,
    *,
    gamma: float,
    lmbda: float,
    value_key: NestedKey = "state_value",
    check_order: bool = True,
) -> TensorDictBase:
    """Write `"advantage"`, `"value_target"` and `"valid"` into a group, and return the batch.

    A turn earns the sum of its rewards and is discounted once. Only the steps that open a closed
    turn are valid, and in a league only the learner's; the others hold 0. Where all agents always
    act, this is ordinary GAE. For turn-based games, `AgentTransitions` also keeps the turns that
    are open at the end of a batch.

    Args:
        batch: Steps in order, with time as the last dimension.
        group: The group to compute for.
        gamma: The discount for one turn.
        lmbda: The weight of longer returns, from 0 to 1.
        value_key: Where the critic's values are, in the group and in `("next", group)`. They have
            the shape of the rewards.
        check_order: If False, observations are not compared to check the order of the steps, so you may change them.
    """
    estimator = Estimator(gamma, lmbda, value_key)
    steps = Steps(batch)
    agents = GroupSteps(steps, group)
    require_order(steps, find_witnesses(steps, group, require_flag("check_order", check_order)))
    reward, value, next_value = estimator.read(agents)
    done, terminated = agents.endings()
    failed, is_init = agents.flag("next", "failed"), agents.flag("is_init")
    turns = Turns.find(agents.openings(), agents.acting("next"), done, failed, is_init, reward)

    advantage = estimator.advantage(turns, value, next_value, terminated)
    valid = as_weights(turns.closed, advantage)
    results = {"advantage": only(advantage, valid), "value_target": only(advantage + value, valid)}
    for name, result in (results | {"valid": turns.closed[..., None]}).items():
        batch.set((group, name), result.reshape(*batch.batch_size, *result.shape[2:]))
    return batch


class Estimator:
    """The settings of generalised advantage estimation, and its arithmetic."""

    def __init__(self, gamma: float, lmbda: float, value_key: NestedKey) -> None:
        for name, number in (("gamma", gamma), ("lmbda", lmbda)):
            if not hasattr(number, "__float__"):
                raise ArgumentTypeError(f"{name} must be a number from 0 to 1, not {number!r}.")
            if not 0 <= number <= 1:
                raise ArgumentError(f"{name} must be from 0 to 1, not {number}.")
        self.gamma, self.lmbda, self.value_key = gamma, lmbda, as_key("value_key", value_key)

    def read(self, agents: GroupSteps) -> tuple[Tensor, Tensor, Tensor]:
        """The rewards, the values and the next values, each `[envs, time, agents, k]`."""
        reward, hint = agents.rewards(), "Run the critic on the batch and on batch['next'] first."
        value = agents.vectors(agents.name, *self.value_key, size=reward.shape[3], hint=hint)
        next_value = agents.vectors("next", agents.name, *self.value_key, size=reward.shape[3], hint=hint)
        return reward.to(torch.promote_types(reward.dtype, value.dtype)), value, next_value

    def advantage(self, turns: Turns, value: Tensor, next_value: Tensor, terminated: Tensor) -> Tensor:
        """The advantage of each closed turn, where it opens."""
        bootstrap = turns.outcome(next_value.to(turns.reward.dtype), ~terminated)
        error = (self.gamma * bootstrap).add_(turns.reward).sub_(value)
        # Within a turn the sum is handed on whole. Between turns it decays, and at an ending it stops.
        weights = as_weights(turns.stops & ~turns.ends, error) * (self.gamma * self.lmbda)
        weights += as_weights(~turns.stops, error)
        return sum_ahead(only(error, as_weights(turns.closed, error)), weights.to(error.dtype))
