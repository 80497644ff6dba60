"""Actors: what chooses the actions in a rollout or a `Collector`, and remembers what it needs to between steps."""

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch

from marlenv._errors import ArgumentError
from marlenv.collect.driver import Driver
from marlenv.collect.play.logits import Chooser
from marlenv.collect.play.memory import Memory, advance, state_key
from marlenv.collect.play.policy import BoundPolicy, Policy, bind, parts_of
from marlenv.data.leaves import Array, Key, under
from marlenv.data.selection import Selection
from marlenv.data.tensors import Tensors
from marlenv.data.transfer import upload

_IDS, _RESTARTED, _IS_INIT = ("", "ids"), ("", "restarted"), ("is_init",)
_POLICY = 0  # The number that a `PolicyActor` keeps its state under.

Builder = Callable[[Driver, list[Any]], "Actor"]
"""Makes an actor in an env from a list of policies."""


class Actor(ABC):
    """Chooses the actions in one env, for one rollout or `Collector`.

    Attributes:
        memory: All that it remembers of each env. A worker that plays some of the envs is sent their rows.
    """

    memory: Memory

    @abstractmethod
    def begin(self, given: Tensors | None) -> None:
        """Take up all envs: just reset if `given` is None, or else under way, with these keys beside the env's own."""

    @abstractmethod
    def refresh(self) -> None:
        """Look at the policies again before a run. They may have been replaced, or moved to another device."""

    @abstractmethod
    def act(self, selection: Selection) -> Tensors:
        """Put these envs' actions in the buffers. Returns the other keys to record, those under `"next"` too."""

    @abstractmethod
    def restart(self, ids: Array) -> None:
        """Note that these envs have started new episodes."""

    def pause(self) -> None:  # noqa: B027 - most actors need not know
        """Note that a run has ended. If workers played it, their rows are back in `memory`."""

    def seed(self, seed: int) -> None:  # noqa: B027 - most actors draw nothing
        """Seed what the actor itself draws, from the next `begin` on."""

    def set_aside(self) -> contextlib.AbstractContextManager[None]:
        """Be as new until the block ends, and then take up the games in progress again.

        Only an actor that the users of an env share has anything to do.
        """
        return contextlib.nullcontext()

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """A copy of all that shapes later actions, except the weights that the user trains."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go back to what `state_dict` gave, or refuse before anything changes."""

    @abstractmethod
    def for_workers(self) -> tuple[list[Any], Builder]:
        """The user's policies, and what builds the same actor from copies of them."""


class ActorMaker(ABC):
    """What goes wherever a policy does, but needs an actor of its own kind."""

    @abstractmethod
    def _make_actor(self, driver: Driver) -> Actor:
        """An actor for one rollout or `Collector` in this env."""

    @abstractmethod
    def _policies(self) -> list[Any]:
        """The user's policies that it holds."""


PolicyLike = Policy | Mapping[str, Policy | None] | ActorMaker | None


def make_actor(driver: Driver, policy: PolicyLike) -> Actor:
    """The actor for whatever a user gave as a policy."""
    return policy._make_actor(driver) if isinstance(policy, ActorMaker) else PolicyActor(driver, policy)


def policies_in(policy: PolicyLike) -> list[Any]:
    """The single policies in whatever a user gave as a policy."""
    held = policy._policies() if isinstance(policy, ActorMaker) else [policy]
    return [part for one in held for part in parts_of(one).values()]


class PolicyActor(Actor):
    """Plays one policy for the whole env, or one for each group. Groups without one play at random."""

    def __init__(self, driver: Driver, policy: Any) -> None:
        self._driver, self._policy, self.memory = driver, policy, Memory(driver)
        self._chooser = Chooser(driver)
        self.refresh()

    def begin(self, given: Tensors | None) -> None:
        has_rows = self._driver.everyone.batch_size
        self.memory.set_state(
            _POLICY, {key: value if has_rows else value[None] for key, value in (given or {}).items()}
        )

    def refresh(self) -> None:
        driver = self._driver
        parts = bind(self._policy, driver.group_sizes, driver.device, "The argument policy")
        self._policies = {group: part for group, part in parts.items() if part}  # None stands for the whole env.
        if None in parts and len(parts) > 1:
            raise ArgumentError(f"There is a policy for [None], but the groups are {list(driver.group_sizes)}.")
        for (_, one), (_, other) in itertools.combinations(
            [part for part in self._policies.items() if part[1].stateful.transformer], 2
        ):
            if one.stateful.transformer is other.stateful.transformer:
                one.rows_change_where = "if it serves several groups"
        self._input_keys = [key for key in driver.layout.inputs if None in self._policies or key[0] in self._policies]
        self._group_keys: dict[str, dict[Key, Key]] = {  # Where the inputs of each group's policy are among all.
            group: {key: (group, *key) for key in driver.group_inputs[group]} | {_IS_INIT: ("", group, *_IS_INIT)}
            for group in self._policies.keys() - {None}
        }
        self._devices = {policy.device for policy in self._policies.values()}
        self._action_keys = [key for key in driver.layout.actions if None in self._policies or key[0] in self._policies]
        self._some_random = len(self._action_keys) < len(driver.layout.actions)
        self.memory.detach()
        # The policies that keep state inside themselves are checked on a run's first step.
        self._unchecked = {group for group, part in self._policies.items() if part.stateful.transformer}

    def act(self, selection: Selection) -> Tensors:
        driver = self._driver
        if self._some_random:
            driver.load_random_actions(selection)
        if not self._policies:
            return {}
        marks = {one: self._policies[one].stateful.step_mark() for one in self._unchecked} if self._unchecked else None
        arrays = driver.copy(self._input_keys, selection)
        for group in self._group_keys:
            is_init = driver.arrays[_IS_INIT][selection.index]
            arrays["", group, *_IS_INIT] = is_init[..., None, :].repeat(driver.group_sizes[group], -2)
        if self.memory.states:  # What the state needs travels with the inputs.
            arrays |= {("", *key): mask for key, mask in driver.copy(driver.acting_keys, selection).items()}
            arrays[_IDS], arrays[_RESTARTED] = selection.ids, self.memory.restarted
        sent = {device: upload(arrays, device) for device in self._devices}
        if _IDS in arrays and len(arrays[_RESTARTED]):
            self.memory.zero_restarted({device: own[_RESTARTED] for device, own in sent.items()})
        actions: Tensors = {}
        extras: Tensors = {}
        for group, policy in self._policies.items():
            written, recorded = self._play(group, policy, sent[policy.device], selection)
            actions |= written
            extras |= recorded
        if marks:
            self._unchecked = set()
            for group, mark in marks.items():
                self._policies[group].stateful.require_episodes(driver.pool, mark)
        if extras and not all(map(actions.__contains__, self._action_keys)):
            actions |= (chosen := self._chooser.for_groups(actions, selection))
            extras |= {key: value for key, value in chosen.items() if key not in driver.layout.actions}
        driver.load_actions(actions, selection, self._action_keys)
        return extras

    def restart(self, ids: Array) -> None:
        self.memory.restart(ids)

    def pause(self) -> None:
        for policy in self._policies.values():
            policy.stateful.pause(self._driver.pool)

    def state_dict(self) -> dict[str, Any]:
        index = self._driver.everyone.index
        return {
            "recurrent": {
                key: one[index].detach().to("cpu", copy=True) for key, one in self.memory.state(_POLICY).items()
            }
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.keys() != {"recurrent"}:
            raise ArgumentError("The state is that of a Collector with a League. Give this one the league too.")
        self.begin(state["recurrent"])
        self._driver.state_keys.update(state["recurrent"])

    def for_workers(self) -> tuple[list[Any], Builder]:
        return [self._policy], _policy_actor

    def _play(
        self, group: str | None, policy: BoundPolicy, sent: Tensors, selection: Selection
    ) -> tuple[Tensors, Tensors]:
        """All that a policy wrote, and what to record of it, by keys from the root."""
        driver, memory, root = self._driver, self.memory, () if group is None else (group,)
        index = selection.index
        if selection is not driver.everyone:
            policy.rows_change_where = "with asynchronous=True"
            index = sent.get(_IDS, index)
        before: Tensors = {}
        for scope in memory.states.get(_POLICY, ()) if group is None else root:
            held = memory.read(_POLICY, scope, index, policy.device)
            before |= held if scope is None else {(scope, *key): value for key, value in held.items()}
        state = before and {key[len(root) :]: value.clone() for key, value in before.items()}
        if group is None:
            inputs = {key: sent[key] for key in driver.layout.inputs} if _IDS in sent else sent
            written = policy(inputs, state, selection.batch_size, driver.group_sizes)
        else:
            inputs = {key: sent[full_key] for key, full_key in self._group_keys[group].items()}
            written = policy(inputs, state, (*selection.batch_size, driver.group_sizes[group]), {})
            written = {(group, *key): value for key, value in written.items()}

        def shown(key: Key) -> Array | None:
            return driver.arrays[(*root, *key)][selection.index] if (*root, *key) in driver.layout.inputs else None

        others = {key: value for key, value in written.items() if key not in driver.layout.leaves}
        policy.require_same_inputs(shown, others)
        if not others and not before:
            return written, others
        extras = {key: value for key, value in others.items() if key[0] != "next" and not state_key(driver, key)}
        if not before and len(extras) == len(others):
            self._require_rows(extras, selection)
            return written, extras

        masks = under(sent, "") if _IDS in sent else upload(driver.copy(driver.acting_keys, selection), policy.device)
        following = advance(driver, others, before, masks, policy.stateful if group is None else ())
        for key, value in following.items():
            if key not in extras or key[len(root) :] not in policy.stateful:
                # Record the state that the policy was given, even if it wrote over it.
                extras[key] = before[key] if key in before else torch.zeros_like(value)
            extras[("next", *key)] = value
        self._require_rows(extras, selection)
        for key, value in following.items():
            scope, rest = memory.split(key)
            memory.write(
                _POLICY, scope, index, {rest: value}, len(selection.batch_size) + (scope is not None), policy.device
            )
        return written, extras

    def _require_rows(self, extras: Tensors, selection: Selection) -> None:
        for key, value in extras.items():
            group_size = self._driver.group_sizes.get(key[0])
            start = selection.batch_size if group_size is None else (*selection.batch_size, group_size)
            if value.shape[: len(start)] != start:
                raise ArgumentError(
                    f"The policy wrote {key} with shape {tuple(value.shape)}. It must start with {start}."
                )


def _policy_actor(driver: Driver, policies: list[Any]) -> Actor:
    actor = PolicyActor(driver, policies[0])
    for policy in actor._policies.values():
        policy.rows_change_where = "with policy_in_workers=True, where each batch has a new copy,"
    return actor
