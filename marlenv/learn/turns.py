"""Turns: the stretch of rows from an agent's action to its next chance to act, or to its end."""

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlenv._errors import ArgumentError
from marlenv.env.mdp import group_sizes
from marlenv.env.tensors import require_tensordict


class GroupView:
    """One group's part of a batch, with its batch dimensions seen as `[envs, time]`."""

    def __init__(self, batch: TensorDictBase, group: str) -> None:
        require_batch(batch)
        sizes = group_sizes(batch)
        if group not in sizes:
            raise ArgumentError(f"The batch has no group {group!r}. Its groups are {list(sizes)}.")
        self.batch, self.group = batch, group
        self.shape = (batch.batch_size[:-1].numel(), batch.batch_size[-1], sizes[group])

    def rows(self, tensor: Tensor) -> Tensor:
        """A tensor of the batch as `[envs, time, ...]`."""
        return tensor.reshape((*self.shape[:2], *tensor.shape[self.batch.ndim :]))

    def per_agent(self, *key: Any, hint: str = "") -> Tensor:
        """A key with one number for each agent, as `[envs, time, agents]`."""
        tensor = self.batch.get(key, None)
        if tensor is None:
            raise ArgumentError(f"The batch has no {key}. {hint}".strip())
        if tensor.shape[self.batch.ndim :] not in (self.shape[2:], (self.shape[2], 1)):
            wanted = (*self.batch.batch_size, self.shape[2], 1)
            raise ArgumentError(f"{key} has shape {tuple(tensor.shape)}, but must have {wanted}.")
        return tensor.reshape(self.shape)  # type: ignore[no-any-return]

    def root_flag(self, *key: str) -> Tensor:
        """A flag of the episode as `[envs, time, 1]`. False if the batch lacks it."""
        flag = self.batch.get(key, None)
        if flag is None:
            flag = self.per_agent("next", self.group, "done").new_zeros(self.shape[:2])
        return flag.reshape(*self.shape[:2], 1)  # type: ignore[no-any-return]

    def acting(self, *prefix: str) -> Tensor:
        """The group's `mask`."""
        return self.per_agent(*prefix, self.group, "mask", hint="Turns are read from it: keep use_mask=True.")

    def endings(self) -> tuple[Tensor, Tensor]:
        """Each agent's next `done` and `terminated`.

        TorchRL's transforms cut an episode at the root alone. That ends it for the agents too.
        """
        done = self.per_agent("next", self.group, "done")
        terminated = self.per_agent("next", self.group, "terminated")
        cut = self.root_flag("next", "done") & ~done
        return done | cut, terminated | (cut & self.root_flag("next", "terminated"))


@dataclass(frozen=True)
class Turns:
    """The turns in a batch. Every tensor is `[envs, time, agents]`, and is read where a turn opens.

    Attributes:
        closed: The turn closes within the batch, and is not void.
        unfinished: The turn is still open after the last row.
        last_row: The row that it closes on.
        reward: The sum of its rewards, so far.
        stops: On any row: whether a turn under way goes no further.
    """

    closed: Tensor
    unfinished: Tensor
    last_row: Tensor
    reward: Tensor
    stops: Tensor

    @classmethod
    def find(cls, opens: Tensor, closes: Tensor, void: Tensor, is_init: Tensor, reward: Tensor) -> "Turns":
        """The turns that `opens` starts. A row that is followed by a reset drops those under way."""
        length = opens.shape[1]
        stops = closes | void | before_reset(is_init)
        row = torch.arange(length, device=opens.device)[:, None]
        stop_row = torch.where(stops, row, length).flip(1).cummin(1).values.flip(1)
        last_row = stop_row.clamp(max=length - 1)
        closed = opens & (closes & ~void).gather(1, last_row)
        return cls(closed, opens & (stop_row == length), last_row, sum_ahead(reward, (~stops).to(reward.dtype)), stops)


def require_batch(batch: TensorDictBase) -> None:
    """Refuse anything but steps with time as their last dimension."""
    require_tensordict(batch, "The batch")
    if not batch.ndim or not batch.batch_size[-1] or "time" in batch.names[:-1] or "next" not in batch.keys():
        raise ArgumentError(
            f"The batch must hold steps, with 'next', and time as its last dimension. It has batch size "
            f"{list(batch.batch_size)} and names {batch.names}. Pass it as a rollout or a collector gave it."
        )


def before_reset(is_init: Tensor) -> Tensor:
    """Whether the row after each one starts an episode."""
    return torch.cat([is_init[:, 1:], torch.zeros_like(is_init[:, :1])], 1)


def sum_ahead(values: Tensor, weights: Tensor) -> Tensor:
    """Solve `x[t] = values[t] + weights[t] * x[t + 1]` along dimension 1.

    Each pass doubles the rows that are summed, so there are log2(T) passes at most. A weight of 0
    stops even NaN.
    """
    total, weights, reach = values.clone(), weights.clone(), 1
    while reach < total.shape[1]:
        near = weights[:, :-reach]
        total[:, :-reach] += torch.where(near == 0, 0, near * total[:, reach:])
        weights[:, :-reach] = near * weights[:, reach:]
        reach *= 2
        if weights.device.type == "cpu" and not weights[:, :-reach].any():  # Elsewhere, asking would stall.
            break
    return total
