"""Generalised advantage estimation over turns."""

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey

from marlenv._errors import ArgumentError
from marlenv.learn.turns import GroupView, Turns, before_reset, sum_ahead


@torch.no_grad()
def gae(
    batch: TensorDictBase, group: str, *, gamma: float, lmbda: float, value_key: NestedKey = "state_value"
) -> TensorDictBase:
    """Write `"advantage"`, `"value_target"` and `"valid"` into a group, and return the batch.

    A turn earns the sum of its rewards and is discounted once. Only the rows that open a closed
    turn are valid; the others hold 0. Where all agents always act, this is ordinary GAE.

    Args:
        batch: Steps with time as the last dimension.
        group: The group to compute for.
        gamma: The discount for one turn.
        lmbda: The weight of longer returns, from 0 to 1.
        value_key: Where the critic's values are, in the group and in `("next", group)`.
    """
    for name, number in (("gamma", gamma), ("lmbda", lmbda)):
        if not 0 <= number <= 1:
            raise ArgumentError(f"{name} must be from 0 to 1, not {number}.")
    view = GroupView(batch, group)
    hint = "Run the critic on the batch and on batch['next'] first."
    value = view.per_agent(group, value_key, hint=hint)
    next_value = view.per_agent("next", group, value_key, hint=hint)
    reward = view.per_agent("next", group, "reward")
    reward = reward.to(torch.promote_types(reward.dtype, value.dtype))
    done, terminated = view.endings()
    is_init = view.root_flag("is_init")
    turns = Turns.find(view.acting(), view.acting("next") | done, view.root_flag("next", "failed"), is_init, reward)

    bootstrap = torch.where(terminated, 0, next_value).gather(1, turns.last_row).to(reward.dtype)
    error = torch.where(turns.closed, turns.reward + gamma * bootstrap - value, 0)
    # Within a turn the sum is handed on whole. Between turns it decays, and at an ending it stops.
    weights = torch.ones_like(error).masked_fill(turns.stops, gamma * lmbda)
    advantage = sum_ahead(error, weights.masked_fill(done | before_reset(is_init), 0))

    shape = (*batch.batch_size, view.shape[2], 1)
    batch.set((group, "advantage"), torch.where(turns.closed, advantage, 0).reshape(shape))
    batch.set((group, "value_target"), torch.where(turns.closed, advantage + value, 0).reshape(shape))
    batch.set((group, "valid"), turns.closed.reshape(shape))
    return batch
