"""The tape of a `TurnCollector`: the small keys of all agents, and the rest only of those that the learner moves.

Its batch is `[num_envs, time]` like any other, so workers, a lag and states treat it as they do a `Collector`'s.

| key | shape after `[num_envs, time]` | holds |
|---|---|---|
| flags, rewards, actions, lineups and what `keep` names | as in a `Collector`'s batch | the same |
| `MOVERS, group, key` | `[places, ...]` | an acting agent's other inputs, and what the policy wrote for it |
| `FINAL_VALUES, group` | `[n, k]` | the value of an agent that the step truncated, if the batch has any |

There is one place if agents take turns, and otherwise one for each agent. What was not written is zero.
"""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marlenv._errors import ArgumentError
from marlenv.collect.driver import Driver
from marlenv.collect.play.agents import AGENTS, ENVS, STATE, Call, send
from marlenv.collect.play.logits import LOGITS
from marlenv.collect.tape import Tape
from marlenv.data.layout import Layout
from marlenv.data.leaves import Array, Arrays, Key, Leaves, Role
from marlenv.data.selection import Selection
from marlenv.data.table import TensorTable
from marlenv.data.tensors import Tensors, assign
from marlenv.data.transfer import index_on
from marlenv.train.league.actor import LeagueActor
from marlenv.train.league.lineups import LEARNER
from marlenv.train.turn_collector.actor import SelfPlayActor

MOVERS, FINAL_VALUES = "_movers", "_final_values"  # No group's name starts so.

WHILE_ACTING = {("alive",): True, ("mask",): True, ("done",): False, ("terminated",): False, ("truncated",): False}
"""The inputs that are the same for every agent that acts."""

_FAILED = ("failed",)


class TurnTape(Tape):
    """Records a run in which all envs step together.

    Args:
        value_key: Where the policy writes its values.
        keep: The keys that `EpisodeStats` is to keep.
    """

    _actor: LeagueActor | SelfPlayActor

    def __init__(self, driver: Driver, length: int, *, value_key: Key, keep: Sequence[Key], **options: Any) -> None:
        self._value_key, self._keep = value_key, keep
        super().__init__(driver, length, **options)
        self._movers = {group: self._movers_of(group) for group in driver.group_sizes}
        self._final_values = TensorTable((driver.num_envs, length))

    def play(self, actor: Any, selection: Selection, step: int) -> None:
        """See `Tape.play`. The actor is a `LeagueActor` or a `SelfPlayActor`."""
        self._actor = actor
        if step:
            self._value_truncated(step - 1, self._driver.arrays)
        shares = actor.make_calls(selection)
        learners = {router: calls[0] for router, (calls, _) in shares.items() if calls and calls[0].number == LEARNER}
        states = {call: call.inputs()[1] for call in learners.values()} if actor.memory.states else {}
        drawn, extras = actor.play(selection, shares), actor.lineups(selection)
        for router, call in learners.items():
            outputs = router.outputs(call)
            if actor.memory.states:
                outputs = _state_given(call, states.get(call, {})) | outputs
            if call in drawn:
                outputs = {key: value for key, value in outputs.items() if key[0] != LOGITS}
            self._value_in(outputs, call)
            self._movers[call.group].put(step, call, outputs)
            if self._keep:
                extras |= self._kept_outputs(call, outputs, selection)
        self._record(selection, step, extras)

    def record_finals(self, selection: Selection, step: int, restarted: Array) -> None:
        """See `Tape.record_finals`. The actor must still remember the episodes that have ended."""
        super().record_finals(selection, step, restarted)
        self._value_truncated(step, self._driver.pool.buffers.final.arrays, restarted)

    def _recorded(self) -> tuple[Leaves, list[Key]]:
        return _for_all_agents(self._driver.layout, self._keep)

    def _tensors(self, length: int) -> Tensors:
        driver, env = self._driver, self._driver.everyone.index
        self._value_truncated(length - 1, driver.arrays)
        tensors = super()._tensors(length) | self._final_values.get(env)
        for group, movers in self._movers.items():
            tensors |= {(MOVERS, group, *key): value[env] for key, value in movers.finish(driver).items()}
        return tensors

    def _movers_of(self, group: str) -> "_Movers":
        shape = (self._driver.num_envs, self._length, _places(self._driver.layout, group))
        leaves = _for_movers(self._driver.layout, group, self._leaves).items()
        return _Movers(
            shape, {key: self._room((MOVERS, group, *key), shape + leaf.shape[1:], leaf.dtype) for key, leaf in leaves}
        )

    def _value_truncated(self, step: int, frames: Arrays, envs: Array | None = None) -> None:
        """Ask the learner for the values of its agents that `step` truncated in `envs`, or in those that go on."""
        for group, size in self._driver.group_sizes.items():
            if not np.count_nonzero(truncated := frames[group, "truncated"]):
                continue
            counts = ~frames[("is_init",)]
            if envs is not None:  # The other envs' final frames are from earlier steps.
                counts = np.zeros_like(counts)
                counts[envs] = True
            if _FAILED in frames:
                counts &= ~frames[_FAILED]
            slots = np.flatnonzero(truncated[..., 0] & self._pieces[0][group, "alive"][:, step] & counts)
            if len(slots) and (call := self._actor.learner_call(group, slots, frames)) is not None:
                send([call])
                value = self._value_in(call.ask(), call).reshape(len(call.arrays[ENVS]), -1)
                self._final_values.make_room({(FINAL_VALUES, group): value.new_empty(size, value.shape[1])}, 0)
                place = index_on((call.arrays[ENVS], call.arrays[AGENTS]), value.device)
                self._final_values.tensors[FINAL_VALUES, group][:, step][place] = value

    def _value_in(self, written: Tensors, call: Call) -> Tensor:
        count, parts = len(call.arrays[ENVS]), self._leaves[call.group, "reward"].shape[1]
        value = written.get(self._value_key)
        if value is None or (value.shape != (count, parts) and (value.shape, parts) != ((count,), 1)):
            found = "it wrote no such key" if value is None else f"that has shape {tuple(value.shape)}"
            raise ArgumentError(
                f"A TurnCollector takes the critic's values from the policy. Given {count} agents of group "
                f"{call.group!r}, that must write {self._value_key} with shape {(count, parts)}, one number for each "
                f"part of the reward, but {found}. Name another key with value_key=. To learn without values, use a "
                "Collector and AgentTransitions."
            )
        return value

    def _kept_outputs(self, call: Call, outputs: Tensors, selection: Selection) -> Tensors:
        """The outputs that `keep` names, with an entry for every agent."""
        kept, shape = {}, (self._driver.num_envs, self._driver.group_sizes[call.group])
        for key, value in outputs.items():
            if _is_kept((call.group, *key), self._keep):
                spread = value.new_zeros((*shape, *value.shape[1:]))
                assign(spread, index_on((call.arrays[ENVS], call.arrays[AGENTS]), value.device), value)
                kept[(call.group, *key)] = spread[selection.index]
        return kept


class _Movers:
    """What one group's acting agents were given and wrote, as `shape`, which is `[num_envs, time, places]`."""

    def __init__(self, shape: tuple[int, int, int], inputs: Arrays) -> None:
        self._shape, self._inputs = shape, inputs
        self._by_step = [(key, array.swapaxes(0, 1)) for key, array in inputs.items()]
        self._movers: dict[int, tuple[Array, Array]] = {}  # The envs and agents of each step that has any.
        self._outputs: dict[Key, dict[int, Tensor]] = collections.defaultdict(dict)  # They are joined at the end.

    def put(self, step: int, call: Call, outputs: Tensors) -> None:
        (num_envs, _, places), arrays = self._shape, call.arrays
        envs, agents = self._movers[step] = arrays[ENVS], arrays[AGENTS]
        for key, target in self._by_step:
            if len(envs) == num_envs * places:
                target[step] = arrays[key].reshape(target.shape[1:])
            else:
                target[step] = 0
                target[step, envs, agents % places] = arrays[key]
        for key, value in outputs.items():
            self._outputs[key][step] = value.clone()  # A policy may write into the same tensor again.

    def finish(self, driver: Driver) -> Tensors:
        for step in set(range(self._shape[1])) - self._movers.keys():
            for _, target in self._by_step:
                target[step] = 0
        return driver.to_tensors(self._inputs) | {key: self._joined(key, one) for key, one in self._outputs.items()}

    def _joined(self, key: Key, values: dict[int, Tensor]) -> Tensor:
        num_envs, length, places = self._shape
        parts, table = list(values.values()), TensorTable(self._shape)
        kinds = {(part.shape[1:], part.dtype): part for part in parts}
        if len(kinds) == 1 and sum(part.shape[0] for part in parts) == num_envs * length * places:
            return torch.cat(parts).view(length, num_envs, places, *parts[0].shape[1:]).transpose(0, 1).contiguous()
        for part in kinds.values():  # It refuses a second kind.
            table.make_room({key: part}, 1)
        envs, agents = map(np.concatenate, zip(*map(self._movers.get, values), strict=True))
        steps = np.repeat(list(values), [part.shape[0] for part in parts])
        table.put(index_on((envs, steps, agents % places), parts[0].device), {key: torch.cat(parts)}, 1)
        return table.tensors[key]


def step_size(layout: Layout, keep: Sequence[Key]) -> int:
    """The bytes that a `TurnTape` takes for a step of one env, without what the policy writes."""
    leaves, outcomes = _for_all_agents(layout, keep)
    size = sum(leaves[key].nbytes for key in [*leaves, *outcomes])
    for group, members in layout.groups.items():
        own = sum(leaf.nbytes for leaf in _for_movers(layout, group, leaves).values())
        size += own // len(members) * _places(layout, group)
    return size


def _places(layout: Layout, group: str) -> int:
    return len(layout.groups[group]) if layout.env_spec.parallel else 1


def _for_all_agents(layout: Layout, keep: Sequence[Key]) -> tuple[Leaves, list[Key]]:
    """The leaves that credit and statistics read, and those of them that they read under `"next"`."""
    after = [("done",), ("truncated",), *layout.with_role(Role.FAILED), *layout.rewards]
    after += [(group, flag) for group in layout.groups for flag in ("done", "terminated")]
    kept = [key for key in layout.inputs if _is_kept(key, keep)]
    if any(layout.leaves[key].role is Role.INFO for key in kept):
        kept += layout.with_role(Role.INFO_MASK)
    before = layout.with_role(Role.IS_INIT, Role.EPISODE, Role.ENV_ID, Role.ALIVE, Role.ACTS, Role.ACTION)
    before |= {key: leaf for key, leaf in layout.inputs.items() if key[0] == STATE}
    after = list(dict.fromkeys(after + kept))
    return before | {key: layout.leaves[key] for key in after}, after


def _for_movers(layout: Layout, group: str, for_all: Leaves) -> Leaves:
    """A group's other inputs, by their keys within it."""
    inputs = {key[1:]: leaf for key, leaf in layout.inputs.items() if key[0] == group and key not in for_all}
    return {key: leaf for key, leaf in inputs.items() if key not in WHILE_ACTING}


def _is_kept(key: Key, keep: Sequence[Key]) -> bool:
    return any(whole[: len(kept)] == kept for kept in keep for whole in (key, ("next", *key)))


def _state_given(call: Call, held: Tensors) -> Tensors:
    """The recurrent state that a call began with. What was not yet `held` is zero."""
    written = {key[1:]: value for key, value in call.written.items() if key[0] == "next" and key[1:] not in call.given}
    return held | {key: torch.zeros_like(value) for key, value in written.items() if key not in held}
