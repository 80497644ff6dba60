"""`AgentTransitions`: one entry for each turn, across batches."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from tensordict.utils import NestedKey
from torch import Tensor

from marlenv._errors import ArgumentError, ArgumentTypeError
from marlenv.data.table import TensorTable
from marlenv.data.tensors import Tensors, assign, nest
from marlenv.train.advantages import Estimator
from marlenv.train.boundary import BatchBoundary, load_boundary_table
from marlenv.train.flags import any_of
from marlenv.train.order import ENV, SEED, STEP
from marlenv.train.steps import GroupSteps, Steps, pick
from marlenv.train.tool import BatchTool, Writes
from marlenv.train.turns import (
    AfterDeath,
    Turns,
    find_late_rewards,
    refuse_late_rewards,
    require_after_death,
    turn_endings,
)


class _OpenTurns(NamedTuple):
    """The state of `AgentTransitions`.

    Attributes:
        waiting: By env: which agents' turns are open, and their rewards and values.
        openings: By env and agent in one index: the step that opened the turn.
        margin: The longest that a turn has been open at the end of the batch in which it opened.
    """

    waiting: TensorTable
    openings: TensorTable
    margin: Tensor | int


class AgentTransitions(BatchTool[_OpenTurns]):
    """Turns consecutive batches into a flat TensorDict with one entry for each closed turn.

    The entries are ordered by env, opening step and agent.

    An entry has the agent's own keys on the step where it acted, that step's `"episode_seed"`, `"episode_step"` and
    `"env_id"`, and `"agent"`, its index in the group. Under `"next"` are its keys after the turn closed, with the
    summed `"reward"`. Both have `"state"` where there is one. Open turns wait for the next batch, by `"env_id"`, and a
    batch that does not go on from the last one is refused. In a league, only the learner's turns count.

    With `gamma` and `lmbda`, each entry also has `"advantage"` and `"value_target"`. A turn that waited keeps the value
    that it opened with. An estimate looks ahead along the agent's later turns, but not to one that opens so late in
    the batch that it might not have closed.

    Args:
        group: The group whose turns to collect.
        gamma: The discount for one turn.
        lmbda: The weight of longer returns, from 0 to 1.
        value_key: Where the critic's values are, in the group and in `("next", group)`.
        after_death: What to do with a reward for an agent that has finished. None refuses it, and `"ignore"` leaves it
            out. `"credit"` keeps a terminated agent's last turn open until the episode ends or the agent comes back.
    """

    _KIND, _FIELDS = "AgentTransitions", ("group", "value_key", "waiting", "openings")

    def __init__(
        self,
        group: str,
        *,
        gamma: float | None = None,
        lmbda: float | None = None,
        value_key: NestedKey = "state_value",
        after_death: AfterDeath = None,
    ) -> None:
        if not isinstance(group, str):
            raise ArgumentTypeError(f"group must be the name of a group, not {type(group).__name__}.")
        if (gamma is None) != (lmbda is None):
            raise ArgumentError("Advantages need both gamma and lmbda. Give both, or neither.")
        self._group, self._after_death = group, require_after_death(after_death)
        self._estimator = None if gamma is None or lmbda is None else Estimator(gamma, lmbda, value_key)
        super().__init__()

    def _empty_state(self) -> _OpenTurns:
        return _OpenTurns(TensorTable((0,)), TensorTable((0,)), 0)

    def _to_fields(self, state: _OpenTurns) -> dict[str, Any]:
        tables = {"waiting": state.waiting.state_dict(), "openings": state.openings.state_dict()}
        settings = {"group": self._group, "value_key": self._value_name(), "after_death": self._after_death or ""}
        return {**settings, **tables, "margin": int(state.margin)}

    def _from_fields(self, fields: Mapping[str, Any]) -> _OpenTurns:
        openings = TensorTable.from_state_dict(fields["openings"])
        return _OpenTurns(load_boundary_table(fields["waiting"]), openings, fields.get("margin", 0))

    def _require_settings(self, fields: Mapping[str, Any]) -> None:
        if fields["group"] != self._group:
            raise ArgumentError(f"The state is for group {fields['group']!r}, not {self._group!r}. Load it there.")
        if self._value_name() not in ("", fields["value_key"]):
            raise ArgumentError(
                f"The state's open turns have no values from {self._value_name()!r}. "
                "Load it with the gamma, lmbda and value_key that it was saved with."
            )
        if fields.get("after_death") == "credit" and self._after_death != "credit":
            raise ArgumentError("The state may hold open turns of dead agents. Load it with after_death='credit'.")

    def _process(self, state: _OpenTurns, steps: Steps) -> tuple[TensorDict, _OpenTurns, Writes]:
        agents = GroupSteps(steps, self._group)
        boundary = BatchBoundary.find(state.waiting, steps, find_late_rewards(agents, self._after_death))
        refuse_late_rewards(agents, boundary.also)
        done, terminated = turn_endings(agents, self._after_death)
        now = self._inputs(agents, state.openings)
        turns, unfinished, credit, kept, margin = self._credit(agents, boundary, done, terminated, state.margin)

        # `turns` has one step more than the batch, in front. The turns that waited open on it.
        _, length, size = agents.shape
        env, step, agent = turns.closed.nonzero().T.contiguous()
        place = (env * (length + 1) + step) * size + agent
        entries = now.at(env * length + (step - 1).clamp_(min=0), agent)
        closing = self._outcomes(agents, done, terminated, env, pick(turns.last_step(), place, 3) - 1, agent)
        entries |= {("next", *key): value for key, value in closing.items()}

        openings = state.openings.sharing_tensors()
        openings.move_to(steps.device)
        openings.resize(0, boundary.table.shape[0] * size)
        for unknown in {STEP, SEED} & {*now.keys()} - openings.tensors.keys():  # As for an older state's turns.
            openings.tensors[unknown] = torch.full(openings.shape, -1, device=steps.device)
        waited = (step == 0).nonzero()[:, 0]
        if len(waited):
            slots = boundary.ids[env[waited]] * size + agent[waited]
            for key in {*now.keys()} - {ENV}:
                stored = openings.tensors.get(key)
                assign(entries[key], waited, 0 if stored is None else pick(stored, slots, 1))
        entries |= {key: pick(value, place, 3) for key, value in credit.items()}
        entries[("agent",)] = agent.clone()

        result = nest(entries, place.shape, {}, steps.batch.device)
        if boundary.rows is None:
            return result, state, ()
        env, step, agent = unfinished[:, 1:].nonzero(as_tuple=True)
        opened = now.at(env * length + step, agent)
        openings.make_room(opened, 1)
        write = functools.partial(openings.replace, boundary.ids[env] * size + agent, opened, 1)
        return result, _OpenTurns(boundary.next_table(_waiting(kept, unfinished)), openings, margin), [write]

    def _inputs(self, agents: GroupSteps, openings: TensorTable) -> "AgentFrames":
        """What a turn has of the step that opens it. `openings` has that for the turns that waited."""
        return AgentFrames(agents)

    def _outcomes(
        self, agents: GroupSteps, done: Tensor, terminated: Tensor, env: Tensor, step: Tensor, agent: Tensor
    ) -> Tensors:
        """What the turns that close on these steps have under `"next"`, apart from their rewards."""
        after = AgentFrames(agents, "next")
        after.own |= ending_flags(done, terminated)
        return after.at(env * agents.shape[1] + step, agent)

    def _read(self, agents: GroupSteps, done: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
        """The rewards, who acts next, and with an estimator the values and the next values.

        What comes next has one step more, in front, on which the turns that waited open.
        """
        acts_next = _after_zeros(agents.acting("next"))
        if self._estimator is None:
            return agents.rewards(), acts_next, ()
        reward, value, next_value = self._estimator.read(agents)
        return reward, acts_next, (value, _after_zeros(next_value))

    def _credit(
        self, agents: GroupSteps, boundary: BatchBoundary, done: Tensor, terminated: Tensor, margin: Tensor | int
    ) -> tuple[Turns, Tensor, Tensors, Tensors, Tensor | int]:
        """The turns, behind a step for those that waited.

        Also returns which stay open, what they earn, what to keep, and the new margin.
        """

        def extended(rest: Tensor, waited: str) -> Tensor:
            return torch.cat([boundary.carried_or_zero((waited,), rest[:, 0])[:, None].to(rest.dtype), rest], 1)

        estimator = self._estimator
        reward, acts_next, values = self._read(agents, done)
        turns = Turns.find(
            extended(agents.openings(), "open"),
            acts_next,
            _after_zeros(done),
            _after_zeros(agents.flag("next", "failed")),
            _after_zeros(agents.is_init()),
            extended(reward, "reward"),
        )
        unfinished = turns.unfinished()
        credit: Tensors = {("next", "reward"): turns.reward}
        kept: Tensors = {("reward",): turns.reward}
        if estimator:
            value = kept[("value",)] = extended(values[0], "value")
            margin = self._widen_margin(margin, boundary, turns, unfinished)
            advantage = estimator.advantage(turns, value, values[1], _after_zeros(terminated), margin)
            credit |= {("advantage",): advantage, ("value_target",): advantage + value}
        return turns, unfinished, credit, kept, margin

    @staticmethod
    def _widen_margin(margin: Tensor | int, boundary: BatchBoundary, turns: Turns, unfinished: Tensor) -> Tensor | int:
        """The `margin` of `Estimator.advantage` for this batch."""
        if boundary.rows is None:
            return 0  # Whole episodes do not stop where a batch happens to.
        if boundary.order and boundary.order.has_cuts() and any_of(turns.left_open() & ~unfinished):
            raise ArgumentError(
                "An env is reset within the batch while a turn is open, which would bias the advantages before it. "
                "Pass the batches or rollouts one at a time, before joining them."
            )
        wait, before = Turns.longest_wait(unfinished[:, 1:]), 0 if boundary.starts_over else margin
        return wait.maximum(before.to(wait.device)) if isinstance(before, Tensor) else wait.clamp(min=before)

    def _value_name(self) -> str:
        return "/".join(self._estimator.value_key) if self._estimator else ""


def ending_flags(done: Tensor, terminated: Tensor) -> Tensors:
    """An agent's three flags, each with a last dimension of 1."""
    done, terminated = done[..., None], terminated[..., None]
    return {("done",): done, ("terminated",): terminated, ("truncated",): done & ~terminated}


def _after_zeros(steps: Tensor) -> Tensor:
    """`[envs, time, ...]` with a step of zeros in front."""
    return torch.cat([steps.new_zeros((len(steps), 1, *steps.shape[2:])), steps], 1)


def _waiting(kept: Tensors, unfinished: Tensor) -> Tensors:
    """For each env and agent: whether a turn is open, and `kept` on the step that opened it."""
    is_open, opened = unfinished.max(1, keepdim=True)
    waiting = {key: value.take_along_dim(opened[..., None], 1) for key, value in kept.items()}
    return {key: value.where(is_open[..., None], 0)[:, 0] for key, value in waiting.items()} | {
        ("open",): is_open[:, 0]
    }


class AgentFrames:
    """What a group's agents have before each step, or under `"next"`: their own keys and those of the root."""

    def __init__(self, agents: GroupSteps, *prefix: str) -> None:
        self._size = agents.shape[2]
        names = ("state",) if prefix else ("state", *STEP, *SEED, *ENV)
        self._root = {(name, *key): one for name in names for key, one in agents.steps.leaves(*prefix, name).items()}
        self.own = agents.own_keys(*prefix, reserved={"agent", *(key[0] for key in self._root)})

    def keys(self) -> list[tuple[str, ...]]:
        """The keys that `at` gives."""
        return [*self.own, *self._root]

    def at(self, step: Tensor, agent: Tensor) -> Tensors:
        """Copies for each `agent` at its `step`, which counts through the envs."""
        place = step * self._size + agent
        own = {key: pick(value, place, 3) for key, value in self.own.items()}
        return own | {key: pick(value, step, 2) for key, value in self._root.items()}
