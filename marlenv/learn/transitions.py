"""`AgentTransitions`: one entry for each turn, across batches."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor

from marlenv._errors import ArgumentError, ArgumentTypeError, require_flag
from marlenv.learn.advantages import Estimator
from marlenv.learn.carry import Seam
from marlenv.learn.guard import changes, reads
from marlenv.learn.steps import GroupSteps, Steps, pick
from marlenv.learn.turns import Turns
from marlenv.saving.format import stamp, unstamp
from marlenv.tensors.flat import Tensors, assign, nest
from marlenv.tensors.table import TensorTable
from marlenv.tensors.transfer import move


class AgentTransitions:
    """Turns consecutive batches into a flat TensorDict with one entry for each closed turn.

    An entry has the agent's own keys on the step where it acted and `"agent"`, its index in the
    group. Under `"next"` are its keys after the turn closed, with the summed `"reward"`. Both have
    `"state"` where there is one. Open turns wait for the next batch, by `"env_id"`. In a league,
    only the learner's turns count.

    With `gamma` and `lmbda`, each entry also has `"advantage"` and `"value_target"`. A turn that
    waited keeps the value that it opened with, and the lambda chain stops at an agent's last closed
    turn in the batch.

    Args:
        group: The group whose turns to collect.
        gamma: The discount for one turn.
        lmbda: The weight of longer returns, from 0 to 1.
        value_key: Where the critic's values are, in the group and in `("next", group)`.
        check_order: If False, observations are not compared to check the order of the steps, so you may change them.
    """

    _check_order = True  # For pickles of version 0.2.

    def __init__(
        self,
        group: str,
        *,
        gamma: float | None = None,
        lmbda: float | None = None,
        value_key: NestedKey = "state_value",
        check_order: bool = True,
    ) -> None:
        if not isinstance(group, str):
            raise ArgumentTypeError(f"group must be the name of a group, not {type(group).__name__}.")
        if (gamma is None) != (lmbda is None):
            raise ArgumentError("Advantages need both gamma and lmbda. Give both, or neither.")
        self._group, self._check_order = group, require_flag("check_order", check_order)
        self._estimator = None if gamma is None or lmbda is None else Estimator(gamma, lmbda, value_key)
        self.reset()

    def reset(self) -> None:
        """Drop the open turns."""
        self._waiting = TensorTable((0,))  # By env: which agents' turns are open, and their rewards and values.
        self._openings = TensorTable((0,))  # By env and agent in one index: the step that opened the turn.

    @reads
    def state_dict(self) -> dict[str, Any]:
        """A copy of the open turns, for `torch.save`."""
        tables = {"waiting": self._waiting.state_dict(), "openings": self._openings.state_dict()}
        return stamp("AgentTransitions", {"group": self._group, "value_key": self._value_name(), **tables})

    @changes
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take up the open turns of a `state_dict` for the same group, in place of those held."""
        fields = unstamp(state, "AgentTransitions", ("group", "value_key", "waiting", "openings"))
        if fields["group"] != self._group:
            raise ArgumentError(f"The state is for group {fields['group']!r}, not {self._group!r}. Load it there.")
        if self._value_name() not in ("", fields["value_key"]):
            raise ArgumentError(
                f"The state's open turns have no values from {self._value_name()!r}. "
                "Load it with the gamma, lmbda and value_key that it was saved with."
            )
        self._waiting, self._openings = [TensorTable.from_state_dict(fields[name]) for name in ("waiting", "openings")]

    @changes
    def __call__(self, batch: TensorDictBase) -> TensorDict:
        """The turns that close in `batch`, ordered by env, opening step and agent. There may be none."""
        steps = Steps(batch)
        agents = GroupSteps(steps, self._group)
        seam = Seam.find(self._waiting, steps, self._group, self._check_order)
        done, terminated = agents.endings()
        turns, credit, kept = self._credit(agents, seam, done, terminated)
        now, after = _Frames(agents), _Frames(agents, "next")
        after.own |= {("done",): done[..., None], ("terminated",): terminated[..., None]}
        after.own[("truncated",)] = (done & ~terminated)[..., None]

        # `turns` has one step more than the batch, in front. The turns that waited open on it.
        _, length, size = agents.shape
        env, step, agent = turns.closed.nonzero().T.contiguous()
        place = (env * (length + 1) + step) * size + agent
        entries = now.at(env * length + (step - 1).clamp_(min=0), agent)
        closing = after.at(env * length + pick(turns.last_step(), place, 3) - 1, agent)
        entries |= {("next", *key): value for key, value in closing.items()}

        self._openings.tensors = move(self._openings.tensors, steps.device)
        self._openings.resize(0, self._waiting.shape[0] * size)
        waited = (step == 0).nonzero()[:, 0]
        if len(waited):
            slots = seam.ids[env[waited]] * size + agent[waited]
            for key in now.keys():
                stored = self._openings.tensors.get(key)
                assign(entries[key], waited, 0 if stored is None else pick(stored, slots, 1))
        entries |= {key: pick(value, place, 3) for key, value in credit.items()}
        entries[("agent",)] = agent.clone()

        unfinished = turns.unfinished()
        env, step, agent = unfinished[:, 1:].nonzero(as_tuple=True)
        self._openings.replace(seam.ids[env] * size + agent, now.at(env * length + step, agent), 1)
        seam.leave(self._waiting, _waiting(kept, unfinished))
        return nest(entries, place.shape, {}, batch.device)

    def _credit(
        self, agents: GroupSteps, seam: Seam, done: Tensor, terminated: Tensor
    ) -> tuple[Turns, Tensors, Tensors]:
        """The turns behind one more step for those that waited, what they earn, and what to keep of an open one."""

        def extended(rest: Tensor, waited: str | None = None) -> Tensor:
            first = torch.zeros_like(rest[:, 0]) if waited is None else seam.resumed((waited,), rest[:, 0])
            return torch.cat([first[:, None].to(rest.dtype), rest], 1)

        estimator = self._estimator
        reward, *values = estimator.read(agents) if estimator else (agents.rewards(),)
        turns = Turns.find(
            extended(agents.openings(), "open"),
            extended(agents.acting("next")),
            extended(done),
            extended(agents.flag("next", "failed")),
            extended(agents.flag("is_init")),
            extended(reward, "reward"),
        )
        credit: Tensors = {("next", "reward"): turns.reward}
        kept: Tensors = {("reward",): turns.reward}
        if estimator:
            value = kept[("value",)] = extended(values[0], "value")
            advantage = estimator.advantage(turns, value, extended(values[1]), extended(terminated))
            credit |= {("advantage",): advantage, ("value_target",): advantage + value}
        return turns, credit, kept

    def _value_name(self) -> str:
        return "/".join(self._estimator.value_key) if self._estimator else ""


def _waiting(kept: Tensors, unfinished: Tensor) -> Tensors:
    """For each env and agent: whether a turn is open, and `kept` on the step that opened it."""
    is_open, opened = unfinished.max(1, keepdim=True)
    waiting = {key: value.take_along_dim(opened[..., None], 1) for key, value in kept.items()}
    return {key: value.where(is_open[..., None], 0)[:, 0] for key, value in waiting.items()} | {
        ("open",): is_open[:, 0]
    }


class _Frames:
    """What a group's agents have before each step, or under `"next"`: their own keys and the global state."""

    def __init__(self, agents: GroupSteps, *prefix: str) -> None:
        self._size = agents.shape[2]
        self._state = {("state", *key): value for key, value in agents.steps.leaves(*prefix, "state").items()}
        self.own = agents.own_keys(*prefix, reserved={"agent", "state"} if self._state else {"agent"})

    def keys(self) -> list[tuple[str, ...]]:
        return [*self.own, *self._state]

    def at(self, step: Tensor, agent: Tensor) -> Tensors:
        """Copies for each `agent` at its `step`, which counts through the envs."""
        place = step * self._size + agent
        own = {key: pick(value, place, 3) for key, value in self.own.items()}
        return own | {key: pick(value, step, 2) for key, value in self._state.items()}
