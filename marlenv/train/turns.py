"""Turns: the stretch of steps from an agent's action to its next chance to act, or to its end.

`after_death` says what becomes of a reward that an agent is paid after it has finished.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from marlenv._errors import ArgumentError
from marlenv.data.leaves import Array, Key
from marlenv.data.tensors import Tensors
from marlenv.train.flags import any_of, as_numbers, as_weights, zero_unless
from marlenv.train.steps import GroupSteps

AfterDeath = Literal["ignore", "credit"] | None
_PAID = ("paid when finished",)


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
        return _at_stop(zero_unless(values, as_weights(self.stops & counts, values)), self.stops)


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
        rows[:, :-reach].add_(zero_unless(ahead, near) if ahead.is_floating_point() else ahead)
        near, reach = near[:, :-reach] * near[:, reach:], 2 * reach
        if _seen_to_be_zero(near):
            break
    return total


def _seen_to_be_zero(weights: Tensor) -> bool:
    """Only the CPU is asked, since another device would have to be waited for."""
    return weights.is_cpu and not (weights.numel() and weights.max())


def require_after_death(after_death: AfterDeath) -> AfterDeath:
    """Refuse a value that is none of the choices."""
    if after_death is not None and not (isinstance(after_death, str) and after_death in ("ignore", "credit")):
        raise ArgumentError(f"after_death must be None, 'ignore' or 'credit', not {after_death!r}.")
    return after_death


def turn_endings(agents: GroupSteps, after_death: AfterDeath) -> tuple[Tensor, Tensor]:
    """The steps after which an agent's turn is done, and those after which it is terminated.

    A reward between such a step and the agent's next turn belongs to no turn. So to credit the dead, a termination is
    put off until the episode ends or the agent comes back. A truncation is not, since a value stands for what follows.
    """
    done, terminated = agents.endings()
    if after_death == "credit":
        comes_back = agents.already("terminated") & ~terminated
        return (done & ~terminated) | agents.flag("next", "done") | comes_back, terminated | comes_back
    return done, terminated


def find_late_rewards(agents: GroupSteps, after_death: AfterDeath) -> Tensors:
    """What `refuse_late_rewards` needs on the CPU. It can travel with the order, so a device is waited for once."""
    if after_death is not None:
        return {}
    finished = agents.already("done")
    if finished.is_cpu and not any_of(finished):
        return {}
    return {_PAID: any_of(agents.of_learner(finished & any_of(agents.rewards() != 0, 3)), 0)}


def refuse_late_rewards(agents: GroupSteps, answers: dict[Key, Array]) -> None:
    """Refuse a reward for a finished agent, if no choice was made about those."""
    if _PAID in answers and answers[_PAID].any():
        step, agent = np.argwhere(answers[_PAID])[0]
        raise ArgumentError(
            f"Agent {agent} of group {agents.name!r} is paid on step {step} of the batch, after it has finished. Pass "
            "after_death='credit' to add such rewards to a terminated agent's last turn, or after_death='ignore' to "
            "leave them out. For a reward that a team shares, there is also gae(..., team=True)."
        )
