"""One step of one group in a league: each acting agent goes to the policy that plays it."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from marlenv.collect.driver import Driver
from marlenv.collect.play.agents import AGENTS, ENVS, STATE, AgentPolicy, Call, gather
from marlenv.collect.play.memory import Memory
from marlenv.data.leaves import Array, Arrays, Key
from marlenv.data.selection import Selection
from marlenv.data.tensors import Tensors, assign
from marlenv.data.transfer import download
from marlenv.train.league.lineups import LEARNER

POLICY, IS_LEARNER = ("league", "policy"), ("league", "learner")

_SLOTS, _ENV_ID = ("", "slots"), ("env_id",)

Shares = dict["GroupRouter", tuple[list[Call], Array]]
"""For each group's router, what `make_calls` gave."""


class GroupRouter:
    """Shares one group out among the policies. A slot is one agent of one env, numbered through the selected envs."""

    def __init__(self, driver: Driver, group: str, memory: Memory) -> None:
        self._driver, self.group, self._size, self._memory = driver, group, driver.group_sizes[group], memory
        self._unrecorded = {key[1:] for key in driver.layout.leaves if key[0] == group}
        self._unrecorded |= {("agent",), ("is_init",), POLICY, IS_LEARNER}

    def make_calls(self, ids: Array, lineups: Array, members: Mapping[int, AgentPolicy]) -> tuple[list[Call], Array]:
        """The calls to make, the learner's first, and the slots that play at random."""
        slots = np.flatnonzero(self._driver.arrays[self.group, "mask"].take(ids, 0))
        policies = lineups.take(slots)
        counts = np.bincount(policies)
        order = policies.astype(np.min_scalar_type(len(counts))).argsort(kind="stable")  # Narrow ints sort by radix.
        slots, policies = slots.take(order), policies.take(order)
        arrays = self.inputs(ids, slots) | lineup_keys(policies)

        at_random, calls, end = np.zeros(len(slots), bool), [], 0
        for index in np.flatnonzero(counts).tolist():
            own, member = slice(end, end := end + int(counts[index])), members[index]
            if (policy := member.part_for(self.group)) is None:
                at_random[own] = True
            else:
                share = {key: array[own] for key, array in arrays.items()}
                calls.append(Call(policy, member.name, self._memory, index, self.group, share))
        return calls, slots[at_random]

    def inputs(self, ids: Array | None, slots: Array, frames: Arrays | None = None) -> Arrays:
        """The arrays of a call for some slots of the envs `ids`, or of all envs. See `gather` for `frames`."""
        rows = slots // self._size
        envs = rows if ids is None else ids.take(rows)
        arrays = gather(self._driver, self.group, envs, slots - rows * self._size, frames)
        arrays[_SLOTS] = slots
        if (env_ids := self._driver.arrays.get(_ENV_ID)) is not None:
            arrays[_ENV_ID] = env_ids.take(envs)
        return arrays

    def actions(self, ids: Array, chosen: Mapping[Call, Arrays], at_random: Array) -> Arrays:
        """The group's actions, with an entry for each slot."""
        parts = [(call.arrays[_SLOTS], actions) for call, actions in chosen.items()]
        if len(at_random):
            parts.append((at_random, self._random(ids[at_random // self._size], at_random % self._size)))
        spread = {}
        for key, leaf in self._driver.group_actions[self.group].items():
            # As wide as what was written, so that the check sees a fraction or an overflow.
            dtype = np.result_type(leaf.dtype, *{actions[key].dtype for _, actions in parts})
            spread[key] = np.zeros((len(ids) * self._size, *leaf.shape[1:]), dtype)
            for slots, actions in parts:
                spread[key][slots] = actions[key]
        return spread

    def extras(self, call: Call | None, count: int) -> Tensors:
        """What else the learner's call wrote, with an entry for each slot of `count` envs."""
        extras, blanks = {} if call is None else self.outputs(call), self._memory.blanks[self.group]
        for key, value in extras.items():
            blanks[key] = value.new_empty((0, *value.shape[1:]))
        spread = {key: blank.new_zeros((count * self._size, *blank.shape[1:])) for key, blank in blanks.items()}
        for key, value in extras.items():
            assign(spread[key], call and call.given[_SLOTS].to(value.device), value)
        return spread

    def state(self, index: Any, device: torch.device) -> Tensors:
        """A copy of the learner's recurrent state in some envs, without what else it was given to hold."""
        held = self._memory.read(LEARNER, self.group, index, device)
        return {key: value for key, value in held.items() if (self.group, *key) in self._driver.state_keys}

    def outputs(self, call: Call) -> Tensors:
        """What is to be recorded of all that the learner's call wrote, beside its actions and its next state."""
        driver, group, written = self._driver, self.group, call.written

        def shown(key: Key) -> Array | None:
            if key in driver.group_inputs[group]:
                return driver.arrays[(group, *key)][call.arrays[ENVS], call.arrays[AGENTS]]
            return driver.arrays[key][call.arrays[ENVS]] if key[0] == STATE else None

        driver.state_keys.update((group, *key[1:]) for key in written if key[0] == "next" and key[1:] not in call.given)
        extras = {
            key: value
            for key, value in written.items()
            if key[0] != "next"
            and key not in self._unrecorded
            and (key in call.policy.stateful or not self._is_state(key))
        }
        call.policy.require_same_inputs(shown, [key for key in written if key not in self._unrecorded])
        call.require_flat(extras)
        return extras

    def _is_state(self, key: Key) -> bool:
        table = self._memory.states.get(LEARNER, {}).get(self.group)
        return table is not None and key in table.tensors and (self.group, *key) in self._driver.state_keys

    def _random(self, envs: Array, agents: Array) -> Arrays:
        # Only the envs that need a draw take one, so that no env's stream depends on which others step with it.
        ids, rows = np.unique(envs, return_inverse=True)
        drawn = self._driver.random_actions(Selection.of(ids), {})
        return {key: drawn[(self.group, *key)][rows, agents] for key in self._driver.group_actions[self.group]}


def lineup_keys(policies: Array) -> Arrays:
    """The keys that say who plays some agents, from their indices into a league's names."""
    return {POLICY: policies, IS_LEARNER: policies == LEARNER}


def load_actions(driver: Driver, selection: Selection, shares: Shares, drawn: Collection[Call]) -> None:
    """Put a step's actions in the buffers, once its calls have played. Those that marlenv has `drawn` are legal."""
    calls = [call for own, _ in shares.values() for call in own]
    if len(drawn) == len(calls) and not any(len(at_random) for _, at_random in shares.values()):
        arrays = driver.arrays
        for key in driver.layout.actions:
            arrays[key][selection.index] = 0
        for call in calls:
            for key in driver.group_actions[call.group]:
                arrays[(call.group, *key)][call.arrays[ENVS], call.arrays[AGENTS]] = call.written[key].numpy()
        return
    chosen: dict[Call, Arrays] = {call: {} for call in calls}
    written = {(call, key): action for call in calls for key, action in call.actions(driver).items()}
    for (call, key), action in download(written).items():
        chosen[call][key] = action
    actions = {}
    for router, (own, at_random) in shares.items():
        shape = (*selection.batch_size, driver.group_sizes[router.group])
        for key, array in router.actions(selection.ids, {call: chosen[call] for call in own}, at_random).items():
            actions[(router.group, *key)] = torch.from_numpy(array.reshape(*shape, *array.shape[1:]))
    driver.load_actions(actions, selection)
