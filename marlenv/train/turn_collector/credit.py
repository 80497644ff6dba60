"""`AgentTransitions` for the batches of a `TurnTape`, in which an agent has a value only where it acts."""

import torch
from torch import Tensor

from marlenv._errors import ArgumentError
from marlenv.data.leaves import Key
from marlenv.data.table import TensorTable
from marlenv.data.tensors import Tensors
from marlenv.train.steps import GroupSteps, pick
from marlenv.train.transitions import AgentFrames, AgentTransitions, ending_flags
from marlenv.train.turn_collector.tape import FINAL_VALUES, MOVERS, WHILE_ACTING


class MoverTransitions(AgentTransitions):
    """A turn closes once its agent is done or has acted again, since only then is its next value known."""

    def has_begun(self) -> bool:
        """Whether it has taken a batch."""
        return bool(self._state().openings.tensors)

    @property
    def _value_key(self) -> Key:
        assert self._estimator is not None
        return self._estimator.value_key

    def _inputs(self, agents: GroupSteps, openings: TensorTable) -> AgentFrames:
        return _MoverFrames(agents, openings)

    def _outcomes(
        self, agents: GroupSteps, done: Tensor, terminated: Tensor, env: Tensor, step: Tensor, agent: Tensor
    ) -> Tensors:
        # A turn that waited only for its agent's next value closes before the batch's first step.
        _, length, size = agents.shape
        place, is_within = (env * length + step.clamp(min=0)) * size + agent, step >= 0
        return ending_flags(pick(done, place, 3) & is_within, pick(terminated, place, 3) & is_within)

    def _read(self, agents: GroupSteps, done: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
        steps, reward = agents.steps, agents.rewards()
        value = steps.leaves(MOVERS, self._group, *self._value_key).get(())
        if value is None:  # The learner did not act in this batch.
            known = self._state().openings.tensors.get(self._value_key, reward)
            value = torch.zeros_like(reward, dtype=known.dtype)
        # One place stands for all agents, since a value is read only for the one that acts.
        value = value.reshape(*value.shape[:3], reward.shape[3]).expand(reward.shape).contiguous()
        next_value = _before_zeros(value)
        if (final := steps.leaves(FINAL_VALUES, self._group).get(())) is not None:
            next_value[:, 1:] = torch.where(done[..., None], final, next_value[:, 1:])
        reward = reward.to(torch.promote_types(reward.dtype, value.dtype))
        return reward, _before_zeros(agents.acting()), (value, next_value)


class _MoverFrames(AgentFrames):
    """What the acting agents have before each step. It has every key of `openings`, if need be as zeros."""

    def __init__(self, agents: GroupSteps, openings: TensorTable) -> None:
        super().__init__(agents)
        self.own = {key: value for key, value in self.own.items() if key not in WHILE_ACTING}
        self._movers = agents.steps.leaves(MOVERS, agents.name)
        if taken := {key[0] for key in self._movers} & {key[0] for key in self._root}:
            raise ArgumentError(f"A turn has {sorted(taken)} of its own. Let the policy write another key.")
        known = {*super().keys(), *self._movers}
        self._unwritten = {key: stored for key, stored in openings.tensors.items() if key not in known}
        self._device = agents.steps.device

    def keys(self) -> list[Key]:
        return [*super().keys(), *self._movers, *self._unwritten]

    def at(self, step: Tensor, agent: Tensor) -> Tensors:
        entries = super().at(step, agent)
        for key, value in self._movers.items():
            entries[key] = pick(value, step if value.shape[2] == 1 else step * self._size + agent, 3)
        for key, stored in self._unwritten.items():
            entries[key] = stored.new_zeros((len(step), *stored.shape[1:]), device=self._device)
        return entries


def _before_zeros(steps: Tensor) -> Tensor:
    """`[envs, time, ...]` with a step of zeros at the end. So what a step begins with follows the step before it."""
    return torch.cat([steps, steps.new_zeros((len(steps), 1, *steps.shape[2:]))], 1)
