"""Calling the user's policy, or one for each group."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase

from marlenv._errors import ArgumentError, ArgumentTypeError
from marlenv.env.engine import Engine
from marlenv.env.tensors import Tensors, flatten, nest, require_tensordict

Policy = Callable[[Any], TensorDictBase]
PolicyLike = Policy | Mapping[str, Policy | None] | None


class Team:
    """The policies of one env.

    Attributes:
        action_keys: The actions that they choose. The rest are random.
    """

    def __init__(self, engine: Engine, policy: PolicyLike) -> None:
        self._engine = engine
        self._policies: dict[str | None, Policy]  # By group. None stands for the whole env.
        if isinstance(policy, Mapping | torch.nn.ModuleDict):
            self._policies = {group: one for group, one in policy.items() if one is not None}
            if strangers := [group for group in policy if group not in engine.group_sizes]:
                raise ArgumentError(f"There is a policy for {strangers}, but the groups are {list(engine.group_sizes)}.")
        else:
            self._policies = {} if policy is None else {None: policy}
        for one in self._policies.values():
            if not callable(one):
                raise ArgumentTypeError(f"A policy is a function from TensorDict to TensorDict, not {one!r}.")
        chosen = self._policies
        self.action_keys = [key for key in engine.layout.actions if None in chosen or key[0] in chosen]
        self.is_empty = not chosen
        self._devices = {group: _device_of(one) or engine.device for group, one in chosen.items()}

    def __call__(self, inputs: Tensors, batch_size: Sequence[int]) -> Tensors:
        """What the policies return for `inputs`, by keys from the root."""
        sizes, written = self._engine.group_sizes, {}
        for group, policy in self._policies.items():
            if group is None:
                written = self._call(policy, group, inputs, batch_size)
                continue
            own = {key[1:]: value for key, value in inputs.items() if key[0] == group}
            for key, value in self._call(policy, group, own, (*batch_size, sizes[group])).items():
                written[("next", group, *key[1:]) if key[0] == "next" else (group, *key)] = value
        return written

    def _call(self, policy: Policy, group: str | None, inputs: Tensors, batch_size: Sequence[int]) -> Tensors:
        device = self._devices[group]
        if device != self._engine.device:
            inputs = {key: value.to(device) for key, value in inputs.items()}
        output = policy(nest(inputs, batch_size, self._engine.group_sizes if group is None else {}, device))
        require_tensordict(output, "What a policy returns")
        return flatten(output)


def _device_of(policy: Policy) -> torch.device | None:
    """Where a module keeps its weights."""
    if not isinstance(policy, torch.nn.Module):
        return None
    return next((tensor.device for tensor in itertools.chain(policy.parameters(), policy.buffers())), None)
