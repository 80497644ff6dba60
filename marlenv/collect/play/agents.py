"""Playing single agents: a policy gets a flat batch of the agents that it controls and that act now."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from marlenv._errors import ActionError, ArgumentError
from marlenv.collect.driver import Driver
from marlenv.collect.play.memory import Memory
from marlenv.collect.play.policy import BoundPolicy, bind
from marlenv.data.layout import Layout
from marlenv.data.leaves import Array, Arrays, Key, under
from marlenv.data.tensors import Tensors
from marlenv.data.transfer import upload, upload_all

ENVS, AGENTS = ("", "envs"), ("", "agents")
"""Among a call's arrays, those under the empty name are not for the policy."""

STATE = "state"


class AgentPolicy:
    """A policy, in any of its forms, that plays single agents in one env.

    Args:
        name: What errors call it.
        names: What its parts may be for. By default the groups.
    """

    def __init__(self, policy: Any, name: str, driver: Driver, names: Collection[Any] | None = None) -> None:
        self.policy, self.name = policy, name
        self._driver, self._names = driver, driver.group_sizes if names is None else names
        self._parts: dict[Any, BoundPolicy | None] | None = None

    def bind(self) -> dict[Any, BoundPolicy | None]:
        """Look at the policy again."""
        parts = bind(self.policy, self._names, self._driver.device, self.name)
        for part in filter(None, parts.values()):
            part.rows_change_where = "in a league, a tournament or an AgentEnv"
        self._parts = parts
        return parts

    def part_for(self, *names: Any) -> BoundPolicy | None:
        """The part for the first of these names that has one. None plays at random."""
        parts = self.bind() if self._parts is None else self._parts
        return next((parts[name] for name in (*names, None) if name in parts), None)


@dataclass(eq=False)
class Call:
    """One call of a `policy`, for some agents of a group.

    Attributes:
        name: What errors call the policy.
        number: What the policy's state is kept under in `memory`.
        arrays: What `gather` gave for them.
        given: Those arrays on the policy's device, after `send`.
        written: What the policy returned, after `play`.
    """

    policy: BoundPolicy
    name: str
    memory: Memory
    number: int
    group: str
    arrays: Arrays
    given: Tensors = field(default_factory=dict)
    written: Tensors = field(default_factory=dict)

    def inputs(self) -> tuple[Tensors, Tensors]:
        """What the policy is given: the agents' inputs, and a copy of their state."""
        inputs = {key: value for key, value in self.given.items() if key[0]}
        if not self.memory.states:
            return inputs, {}
        return inputs, self.memory.read(self.number, self.group, self._place, self.policy.device)

    def ask(self) -> Tensors:
        """Call the policy, and return what it wrote. The agents' state stays as it is."""
        try:
            return self.policy(*self.inputs(), (len(self.arrays[ENVS]),), {})
        except Exception as error:
            error.add_note(f"Raised by {self.name}, given {self._agents}.")
            raise

    def play(self) -> None:
        """Call the policy. What it writes under `"next"` becomes the agents' state."""
        self.written = self.ask()
        if not (following := under(self.written, "next")):
            return
        inputs = self.given
        if any(key[0] == STATE for key in following) and any(key[0] == STATE for key in inputs):
            raise ArgumentError(
                f"{self.name} wrote ('next', 'state'), but 'state' is the env's global state. "
                "Give the recurrent state another name."
            )
        if state := {key: value for key, value in following.items() if key not in inputs}:
            self.require_flat(("next", *key) for key in state)
            self.memory.write(self.number, self.group, self._place, state, 1, self.policy.device)

    def actions(self, driver: Driver) -> Tensors:
        """The actions that the policy wrote."""
        actions = {}
        for key, leaf in driver.group_actions[self.group].items():
            shape, action = (len(self.arrays[ENVS]), *leaf.shape[1:]), self.written.get(key)
            if action is None or action.shape != shape:
                found = (
                    "it wrote no such key or 'logits'" if action is None else f"that has shape {tuple(action.shape)}"
                )
                raise ActionError(
                    f"{self.name} was given {self._agents}, so it must write {key} with shape {shape}, but {found}."
                )
            actions[key] = action
        return actions

    def require_flat(self, keys: Iterable[Key]) -> None:
        """Refuse written keys that lack an entry for each agent."""
        for key in keys:
            if (shape := tuple(self.written[key].shape))[:1] != self.arrays[ENVS].shape:
                raise ArgumentError(
                    f"{self.name} wrote {key} with shape {shape} for {self._agents}. "
                    f"It must start with {len(self.arrays[ENVS])}."
                )

    @property
    def _place(self) -> tuple[Any, Any]:
        return self.given[ENVS], self.given[AGENTS]

    @property
    def _agents(self) -> str:
        return f"the {len(self.arrays[ENVS])} acting agents of group {self.group!r}"


def gather(driver: Driver, group: str, envs: Array, agents: Array, frames: Arrays | None = None) -> Arrays:
    """The inputs of these agents: their own keys, their index, and the root's `"is_init"` and `"state"`.

    They come from `frames`, or else from the envs' current frames.
    """
    arrays, places = frames or driver.arrays, envs * driver.group_sizes[group] + agents
    inputs: Arrays = {("agent",): agents.astype(np.int64), ("is_init",): arrays[("is_init",)].take(envs, 0)}
    for key in _state_keys(driver.layout):
        inputs[key] = arrays[key].take(envs, 0)
    if frames is None and group in driver.agent_rows:
        for key, rows in driver.agent_rows[group].items():
            inputs[key] = rows.take(places, 0)
    else:
        for key in driver.group_inputs[group]:
            inputs[key] = take_agents(arrays[(group, *key)], envs, agents, places)
    inputs[ENVS], inputs[AGENTS] = envs, agents
    return inputs


def take_agents(array: Array, envs: Array, agents: Array, places: Array | None = None) -> Array:
    """`array[envs, agents]`. `places` counts the same entries through both dimensions, if that is at hand."""
    if not array.flags.c_contiguous:
        return np.ascontiguousarray(array[envs, agents])
    count, size, *rest = array.shape  # One index is several times as fast as two.
    return array.reshape(count * size, *rest).take(envs * size + agents if places is None else places, 0)


def _state_keys(layout: Layout) -> Iterable[Key]:
    return [key for key in layout.inputs if key[0] == STATE] if layout.options.return_state else ()


def send(calls: list[Call]) -> None:
    """Put the arrays of all these calls where their policies are, in one copy for each device."""
    if len(calls) == 1:
        calls[0].given = upload(calls[0].arrays, calls[0].policy.device)
        return
    for device in {call.policy.device for call in calls}:
        there = [call for call in calls if call.policy.device == device]
        for call, given in zip(there, upload_all([call.arrays for call in there], device), strict=True):
            call.given = given
