"""One step of one group in a league: each acting agent goes to the policy that plays it."""

from collections.abc import Mapping

import numpy as np
import torch

from marlenv._errors import ActionError
from marlenv.layout.leaves import Array, Arrays, Key
from marlenv.league.bound_member import BoundMember
from marlenv.league.members import LEARNER
from marlenv.play.policy import has_values
from marlenv.pool.base import Pool
from marlenv.tensors.driver import Driver
from marlenv.tensors.flat import Tensors, assign, to_array
from marlenv.tensors.selection import Selection

POLICY, IS_LEARNER = ("league", "policy"), ("league", "learner")


class GroupRouter:
    """Shares one group out among the policies. A slot is one agent of one env, numbered through the selected envs.

    Attributes:
        blanks: An empty tensor like each key that the learner has written, so that a batch has it even if the
            learner does not act.
    """

    def __init__(self, driver: Driver[Pool], group: str) -> None:
        self._driver, self._group, self._size = driver, group, driver.group_sizes[group]
        self._inputs = [key[1:] for key in driver.layout.inputs if key[0] == group]
        self._actions = {key[1:]: leaf for key, leaf in driver.layout.actions.items() if key[0] == group}
        self._unrecorded = {key[1:] for key in driver.layout.leaves if key[0] == group}
        self._unrecorded |= {("agent",), ("is_init",), POLICY, IS_LEARNER}
        self.blanks: Tensors = {}

    def act(self, ids: Array, lineups: Array, members: Mapping[int, BoundMember]) -> tuple[Arrays, Tensors]:
        """The actions and the learner's other keys, by their keys in the group, each with an entry for each slot."""
        driver, group = self._driver, self._group
        slots = np.flatnonzero(driver.arrays[group, "mask"].take(ids, 0))
        policies = lineups.take(slots)
        counts = np.bincount(policies)
        order = policies.astype(np.min_scalar_type(len(counts))).argsort(kind="stable")  # Narrow ints sort by radix.
        slots, policies = slots.take(order), policies.take(order)
        rows = slots // self._size
        envs, agents = ids.take(rows), slots - rows * self._size
        inputs = self._gather(envs, agents) | {POLICY: policies, IS_LEARNER: policies == LEARNER}

        at_random, calls, end = np.zeros(len(slots), bool), [], 0
        for index in np.flatnonzero(counts).tolist():
            own, member = slice(end, end := end + int(counts[index])), members[index]
            if (policy := member.policy_for(group)) is None:
                at_random[own] = True
            else:
                calls.append((member, policy, own, driver.to_tensors({key: inputs[key][own] for key in inputs})))

        # A loop for each stage is faster than one for all, since its code stays in the processor's cache.
        outputs, extras = [], {}
        if calls and calls[0][0] is members[LEARNER]:
            member, policy, own, given = calls[0]
            outputs.append(member.play(policy, group, given, envs[own], agents[own]))
            extras = self._extras_in(outputs[0], member, envs[own], agents[own])
        with torch.no_grad():
            for member, policy, own, given in calls[len(outputs) :]:
                outputs.append(member.play(policy, group, given, envs[own], agents[own]))
        parts = [
            (slots[own], self._actions_in(written, member, own.stop - own.start))
            for (member, _, own, _), written in zip(calls, outputs, strict=True)
        ]
        if at_random.any():
            parts.append((slots[at_random], self._random(envs[at_random], agents[at_random])))
        learners = slots[: counts[LEARNER] if len(counts) else 0]
        return self._spread_actions(parts, lineups.size), self._spread_extras(extras, learners, lineups.size)

    def _gather(self, envs: Array, agents: Array) -> Arrays:
        """The inputs of these agents."""
        arrays, places = self._driver.arrays, envs * self._size + agents
        inputs: Arrays = {("agent",): agents.astype(np.int64), ("is_init",): arrays[("is_init",)].take(envs, 0)}
        for key in self._inputs:
            array = arrays[(self._group, *key)]
            if array.flags.c_contiguous:  # One index is several times as fast as two.
                inputs[key] = array.reshape(len(array) * self._size, *array.shape[2:]).take(places, 0)
            else:
                inputs[key] = np.ascontiguousarray(array[envs, agents])
        return inputs

    def _actions_in(self, written: Tensors, member: BoundMember, count: int) -> Arrays:
        actions = {}
        for key, leaf in self._actions.items():
            shape, action = (count, *leaf.shape[1:]), written.get(key)
            if action is None or action.shape != shape:
                raise ActionError(
                    f"{member.name!r} was given {count} acting agents of group {self._group!r}, so it must "
                    f"write {key} with shape {shape}, but "
                    + ("it wrote no such key." if action is None else f"that has shape {tuple(action.shape)}.")
                )
            actions[key] = to_array(action)
        return actions

    def _extras_in(self, written: Tensors, learner: BoundMember, envs: Array, agents: Array) -> Tensors:
        driver, group = self._driver, self._group
        for key in learner.touched:
            if key in self._inputs and not has_values(written[key], driver.arrays[(group, *key)][envs, agents]):
                driver.warner.warn(
                    "changed input",
                    f"The learner gave {(group, *key)} other values, but the env's own are what is recorded, so a "
                    "loss will not see what it saw. Write the new values under a key of your own.",
                )
        state = learner.states[group].tensors
        driver.state_keys.update((group, *key) for key in state if ("next", *key) in written)
        extras = {
            key: value.to(driver.device)
            for key, value in written.items()
            if key[0] != "next" and key not in self._unrecorded and not self.is_state(key, learner)
        }
        learner.require_flat(group, extras, extras, len(envs))
        return extras

    def is_state(self, key: Key, learner: BoundMember) -> bool:
        """Whether a key of the group is the learner's recurrent state."""
        return key in learner.states[self._group].tensors and (self._group, *key) in self._driver.state_keys

    def _random(self, envs: Array, agents: Array) -> Arrays:
        # Only the envs that need a draw take one, so that no env's stream depends on which others step with it.
        ids, rows = np.unique(envs, return_inverse=True)
        drawn = self._driver.random_actions(Selection.of(ids), {})
        return {key: drawn[(self._group, *key)][rows, agents] for key in self._actions}

    def _spread_actions(self, parts: list[tuple[Array, Arrays]], slots: int) -> Arrays:
        spread = {}
        for key, leaf in self._actions.items():
            # As wide as what was written, so that the check sees a fraction or an overflow.
            dtype = np.result_type(leaf.dtype, *{actions[key].dtype for _, actions in parts})
            spread[key] = np.zeros((slots, *leaf.shape[1:]), dtype)
            for own, actions in parts:
                spread[key][own] = actions[key]
        return spread

    def _spread_extras(self, extras: Tensors, own: Array, slots: int) -> Tensors:
        for key, value in extras.items():
            self.blanks[key] = value.new_empty((0, *value.shape[1:]))
        spread = {key: blank.new_zeros((slots, *blank.shape[1:])) for key, blank in self.blanks.items()}
        for key, value in extras.items():
            assign(spread[key], torch.from_numpy(own), value)
        return spread
