"""Turns: the stretch of steps from an agent's action to its next chance to act, or to its end."""

from dataclasses import dataclass

import torch
from torch import Tensor

from marlenv.train.flags import any_of, as_numbers, as_weights, only


@dataclass(frozen=True)
class Turns:
    """The turns in a batch. Every tensor starts with `[envs, time, agents]`, and is read where a turn opens.

    Attributes:
        opens: A turn opens here.
        closed: The turn closes within the batch, and is not void.
        reward: The sum of its rewards so far, with a last dimension for the parts of a reward.
        stops: On any step: whether a turn under way goes no further.
        ends: On any step: whether the agent's later turns belong to another life or episode.
        void: On any step: whether the env failed, so that a turn under way counts for nothing.
    """

    opens: Tensor
    closed: Tensor
    reward: Tensor
    stops: Tensor
    ends: Tensor
    void: Tensor

    @classmethod
    def find(
        cls, opens: Tensor, acts_next: Tensor, done: Tensor, void: Tensor, is_init: Tensor, reward: Tensor
    ) -> "Turns":
        """The turns that `opens` starts. A step that is followed by a reset drops those under way."""
        ends = done | torch.cat([is_init[:, 1:], torch.zeros_like(is_init[:, :1])], 1)
        stops = acts_next | ends | void
        closed = opens & _at_stop(as_numbers((acts_next | done) & ~void), stops).bool()
        return cls(opens, closed, sum_ahead(reward.clone(), as_weights(~stops, reward)), stops, ends, void)

    def unfinished(self) -> Tensor:
        """Whether the turn is still open after the last step."""
        return self.opens & ~_at_stop(as_numbers(self.stops).clone(), self.stops).bool()

    def left_open(self) -> Tensor:
        """Whether the turn is still open after the last step, or was open when its env was reset."""
        not_closed = self.opens & ~self.closed
        if _seen_to_be_zero(as_numbers(not_closed)):
            return not_closed
        return not_closed & ~_at_stop(as_numbers(self.void).clone(), self.stops).bool()

    @staticmethod
    def longest_wait(unfinished: Tensor) -> Tensor:
        """How many steps the oldest of the `unfinished` turns has lasted, or 0 if there is none."""
        return (any_of(unfinished, 0, 2).cumsum(0) > 0).sum()

    def last_step(self) -> Tensor:
        """The step that a closed turn closes on."""
        step = torch.arange(self.stops.shape[1], dtype=torch.int32, device=self.stops.device)
        return _at_stop(as_numbers(self.stops, step.dtype) * step[:, None], self.stops)

    def outcome(self, values: Tensor, counts: Tensor) -> Tensor:
        """`values`, which are shaped like rewards, on a turn's last step if that step `counts`, or else 0."""
        return _at_stop(only(values, as_weights(self.stops & counts, values)), self.stops)


def _at_stop(values: Tensor, stops: Tensor) -> Tensor:
    """For each step, `values` at the first stop from there on. They must be 0 on the other steps, and are used up."""
    goes_on = as_numbers(~stops)
    if _seen_to_be_zero(goes_on):
        return values
    return sum_ahead(values, goes_on.to(values.dtype) if values.ndim == stops.ndim else as_weights(~stops, values))


def sum_ahead(values: Tensor, weights: Tensor) -> Tensor:
    """Solve `x[t] = values[t] + weights[t] * x[t + 1]` along dimension 1, using up `values`.

    Each pass doubles the steps that are summed, so there are log2(T) passes at most. The weights have as many
    numbers as `values`, and its dtype. None may be negative, and one of 0 stops even NaN.
    """
    total = values.contiguous()
    rows, reach = total.flatten(1), total.shape[2:].numel()
    near = weights.flatten(1)[:, :-reach]
    while near.numel():
        ahead = near * rows[:, reach:]
        rows[:, :-reach].add_(only(ahead, near) if ahead.is_floating_point() else ahead)
        near, reach = near[:, :-reach] * near[:, reach:], 2 * reach
        if _seen_to_be_zero(near):
            break
    return total


def _seen_to_be_zero(weights: Tensor) -> bool:
    """Only the CPU is asked, since another device would have to be waited for."""
    return weights.is_cpu and not (weights.numel() and weights.max())
