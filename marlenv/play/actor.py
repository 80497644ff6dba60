"""Actors: what chooses the actions in a rollout or a `Collector`, and remembers what it needs to between steps."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch

from marlenv._errors import ArgumentError
from marlenv.layout.leaves import Array, Key
from marlenv.play import recurrent
from marlenv.play.policy import BoundPolicy, Policy, has_values
from marlenv.pool.base import Pool
from marlenv.tensors.driver import Driver
from marlenv.tensors.flat import Tensors, assign
from marlenv.tensors.selection import Selection

_CHANGED = "changed input"


class Actor(ABC):
    """Plays in one env, for one rollout or `Collector`."""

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

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """A copy of all that shapes later actions, except the weights that the user trains."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go back to what `state_dict` gave, or refuse before anything changes."""


class ActorMaker(ABC):
    """What goes wherever a policy does, but needs an actor of its own kind."""

    @abstractmethod
    def _make_actor(self, driver: Driver[Pool]) -> Actor:
        """An actor for one rollout or `Collector` in this env."""


PolicyLike = Policy | Mapping[str, Policy | None] | ActorMaker | None


def make_actor(driver: Driver[Pool], policy: PolicyLike) -> Actor:
    """The actor for whatever a user gave as a policy."""
    return policy._make_actor(driver) if isinstance(policy, ActorMaker) else PolicyActor(driver, policy)


class PolicyActor(Actor):
    """Plays one policy for the whole env, or one for each group. Groups without one play at random."""

    def __init__(self, driver: Driver[Pool], policy: Any) -> None:
        self._driver, self._policy = driver, policy
        self._state: Tensors = {}  # For all envs.
        self.refresh()

    def begin(self, given: Tensors | None) -> None:
        self._state = given or {}

    def refresh(self) -> None:
        driver, policy = self._driver, self._policy
        chosen: dict[str | None, Any]  # By group. None stands for the whole env.
        if isinstance(policy, Mapping | torch.nn.ModuleDict):
            chosen = {group: one for group, one in policy.items() if one is not None}
            if strangers := [group for group in policy if group not in driver.group_sizes]:
                raise ArgumentError(
                    f"There is a policy for {strangers}, but the groups are {list(driver.group_sizes)}."
                )
        else:
            chosen = {} if policy is None else {None: policy}
        self._policies = {group: BoundPolicy(one, driver.device) for group, one in chosen.items()}
        self._action_keys = [key for key in driver.layout.actions if None in chosen or key[0] in chosen]
        self._some_random = len(self._action_keys) < len(driver.layout.actions)

    def act(self, selection: Selection) -> Tensors:
        driver = self._driver
        if self._some_random:
            driver.load_random_actions(selection)
        if not self._policies:
            return {}
        everyone = selection is driver.everyone
        state = self._state if everyone else {key: value[selection.ids] for key, value in self._state.items()}
        written = self._call(driver.inputs(selection) | {key: value.clone() for key, value in state.items()}, selection)
        driver.load_actions(written, selection, self._action_keys)

        known = driver.layout.leaves
        extras = {
            key: value
            for key, value in written.items()
            if key not in known and key[0] != "next" and recurrent.state_key(driver, key) is None
        }
        following = recurrent.advance(driver, selection, written, state)
        for key, value in following.items():
            # Record the state that the policy was given, even if it wrote over it.
            extras[key] = state[key] if key in state else torch.zeros_like(value)
            extras[("next", *key)] = value
        self._require_rows(extras, selection)
        if everyone:
            self._state = self._state | following
            return extras
        for key, value in following.items():
            if key not in self._state:
                self._state[key] = value.new_zeros((driver.num_envs, *value.shape[1:]))
            assign(self._state[key], selection.ids, value)
        return extras

    def restart(self, ids: Array) -> None:
        if self._state:
            self._state = recurrent.forget(self._state, self._driver.everyone, ids)

    def state_dict(self) -> dict[str, Any]:
        return {"recurrent": {key: value.detach().to("cpu", copy=True) for key, value in self._state.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.keys() != {"recurrent"}:
            raise ArgumentError("The state is that of a Collector with a League. Give this one the league too.")
        self._state = {key: value.to(self._driver.device, copy=True) for key, value in state["recurrent"].items()}
        self._driver.state_keys.update(self._state)

    def _call(self, inputs: Tensors, selection: Selection) -> Tensors:
        """What the policies return for `inputs`, by keys from the root."""
        sizes, written = self._driver.group_sizes, {}
        if whole := self._policies.get(None):
            written = whole(inputs, selection.batch_size, sizes)
            self._note_changes(whole.touched, written, selection)
            return written
        for group, own in self._driver.layout.by_group(inputs).items():
            if policy := self._policies.get(group):
                batch_size = (*selection.batch_size, sizes[group])
                own[("is_init",)] = inputs[("is_init",)].unsqueeze(-2).expand(*batch_size, 1).clone()
                returned = policy(own, batch_size, {})
                written |= {(group, *key): value for key, value in returned.items() if key != ("is_init",)}
                self._note_changes([(group, *key) for key in policy.touched], written, selection)
        return written

    def _note_changes(self, touched: list[Key], written: Tensors, selection: Selection) -> None:
        driver = self._driver
        if not touched or _CHANGED in driver.warner:
            return
        inputs = (key for key in touched if key in driver.layout.inputs)
        if changed := [key for key in inputs if not has_values(written[key], driver.arrays[key][selection.index])]:
            driver.warner.warn(
                _CHANGED,
                f"The policy gave {', '.join(map(str, changed))} other values, but the env's own are what is recorded, "
                "so a loss will not see what the policy saw. Write the new values under a key of your own.",
            )

    def _require_rows(self, extras: Tensors, selection: Selection) -> None:
        for key, value in extras.items():
            group_size = self._driver.group_sizes.get(key[0])
            start = selection.batch_size if group_size is None else (*selection.batch_size, group_size)
            if value.shape[: len(start)] != start:
                raise ArgumentError(
                    f"The policy wrote {key} with shape {tuple(value.shape)}. It must start with {start}."
                )
