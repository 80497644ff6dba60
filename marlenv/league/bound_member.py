"""A league's member at play in one env: its policies, and the recurrent state of the agents that it controls."""

from collections.abc import Collection

import torch

from marlenv._errors import ArgumentError
from marlenv.layout.leaves import Array, Key
from marlenv.league.members import Member, by_group
from marlenv.play.policy import BoundPolicy
from marlenv.pool.base import Pool
from marlenv.tensors.driver import Driver
from marlenv.tensors.flat import Tensors, assign
from marlenv.tensors.table import TensorTable


class BoundMember:
    """Calls a member's policy on flat batches of agents.

    Attributes:
        states: For each group, what the policy remembers, as `[num_envs, n, ...]` on the env's device.
        touched: As for `BoundPolicy`.
    """

    def __init__(self, member: Member, driver: Driver[Pool]) -> None:
        self.member, self.name, self._driver = member, member.name, driver
        self.touched: list[Key] = []
        self._policies: dict[str | None, BoundPolicy] | None = None
        self.states = {group: TensorTable((driver.num_envs, size)) for group, size in driver.group_sizes.items()}

    def bind(self) -> dict[str | None, BoundPolicy]:
        """Look at the member's policies again."""
        parts, groups = by_group(self.member.policy), self._driver.group_sizes
        if strangers := [group for group in parts if group is not None and group not in groups]:
            raise ArgumentError(f"{self.name!r} has a policy for {strangers}, but the groups are {[*groups]}.")
        self._policies = {group: BoundPolicy(part, self._driver.device) for group, part in parts.items()}
        return self._policies

    def policy_for(self, group: str) -> BoundPolicy | None:
        """None if it plays this group at random."""
        policies = self.bind() if self._policies is None else self._policies
        return policies.get(group) or policies.get(None)

    def play(self, policy: BoundPolicy, group: str, inputs: Tensors, envs: Array, agents: Array) -> Tensors:
        """What the policy writes for these agents. What it writes under `"next"` becomes their state."""
        table = self.states[group]
        try:
            written = policy(inputs | table.get((envs, agents)), (len(envs),), {})
        except Exception as error:
            error.add_note(f"Raised by {self.name!r}, given the {len(envs)} acting agents of group {group!r}.")
            raise
        self.touched = policy.touched
        if state := {key[1:]: value for key, value in written.items() if key[0] == "next" and key[1:] not in inputs}:
            self.require_flat(group, written, [("next", *key) for key in state], len(envs))
            table.put((envs, agents), {key: value.to(self._driver.device) for key, value in state.items()}, 1)
        return written

    def require_flat(self, group: str, written: Tensors, keys: Collection[Key], count: int) -> None:
        """Refuse keys that lack an entry for each agent that the policy was given."""
        for key in keys:
            if written[key].shape[:1] != (count,):
                raise ArgumentError(
                    f"{self.name!r} wrote {key} with shape {tuple(written[key].shape)} for the {count} acting "
                    f"agents of group {group!r}. It must start with {count}."
                )

    def forget(self, ids: Array) -> None:
        """Zero the state of these envs."""
        for table in self.states.values():
            for tensor in table.tensors.values():
                assign(tensor, ids, 0)

    def detach(self) -> None:
        """Cut the state off from whatever graph or autograd mode it was made in."""
        for table in self.states.values():
            table.tensors = {key: torch.clone(tensor.detach()) for key, tensor in table.tensors.items()}
