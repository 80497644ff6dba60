"""Turns: the stretch of steps from an agent's action to its next chance to act, or to its end."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Turns:
    """The turns in a batch. Every tensor starts with `[envs, time, agents]`, and is read where a turn opens.

    Attributes:
        closed: The turn closes within the batch, and is not void.
        unfinished: The turn is still open after the last step.
        last_step: The step that it closes on.
        reward: The sum of its rewards so far, with a last dimension for the parts of a reward.
        stops: On any step: whether a turn under way goes no further.
        ends: On any step: whether the agent's later turns belong to another life or episode.
    """

    closed: Tensor
    unfinished: Tensor
    last_step: Tensor
    reward: Tensor
    stops: Tensor
    ends: Tensor

    @classmethod
    def find(
        cls, opens: Tensor, acts_next: Tensor, done: Tensor, void: Tensor, is_init: Tensor, reward: Tensor
    ) -> "Turns":
        """The turns that `opens` starts. A step that is followed by a reset drops those under way."""
        length = opens.shape[1]
        closes = acts_next | done
        ends = done | torch.cat([is_init[:, 1:], torch.zeros_like(is_init[:, :1])], 1)
        stops = acts_next | ends | void
        step = torch.arange(length, device=opens.device)[:, None]
        stop_step = torch.where(stops, step, length).flip(1).cummin(1).values.flip(1)
        last_step = stop_step.clamp(max=length - 1)
        closed = opens & (closes & ~void).gather(1, last_step)
        reward = sum_ahead(reward, (~stops).to(reward.dtype)[..., None])
        return cls(closed, opens & (stop_step == length), last_step, reward, stops, ends)


def sum_ahead(values: Tensor, weights: Tensor) -> Tensor:
    """Solve `x[t] = values[t] + weights[t] * x[t + 1]` along dimension 1.

    Each pass doubles the steps that are summed, so there are log2(T) passes at most. A weight of 0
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
