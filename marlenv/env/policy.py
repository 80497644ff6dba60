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


class BoundPolicy:
    """A policy that takes and returns flat tensors. A module gets them where its weights are."""

    def __init__(self, policy: Policy, env_device: torch.device) -> None:
        if not callable(policy):
            raise ArgumentTypeError(f"A policy is a function from TensorDict to TensorDict, not {policy!r}.")
        self._policy, self._env_device = policy, env_device
        weights = itertools.chain(policy.parameters(), policy.buffers()) if isinstance(policy, torch.nn.Module) else ()
        self._device = next((tensor.device for tensor in weights), env_device)

    def __call__(self, inputs: Tensors, batch_size: Sequence[int], group_sizes: Mapping[str, int]) -> Tensors:
        """Everything in the TensorDict that the policy returns."""
        if self._device != self._env_device:
            inputs = {key: value.to(self._device) for key, value in inputs.items()}
        output = self._policy(nest(inputs, batch_size, group_sizes, self._device))
        require_tensordict(output, "What a policy returns")
        return flatten(output)


class Team:
    """The policies of one env.

    Attributes:
        action_keys: The actions that they choose. The rest are random.
    """

    def __init__(self, engine: Engine, policy: PolicyLike) -> None:
        self._engine = engine
        chosen: dict[str | None, Any]  # By group. None stands for the whole env.
        if isinstance(policy, Mapping | torch.nn.ModuleDict):
            chosen = {group: one for group, one in policy.items() if one is not None}
            if strangers := [group for group in policy if group not in engine.group_sizes]:
                raise ArgumentError(
                    f"There is a policy for {strangers}, but the groups are {list(engine.group_sizes)}."
                )
        else:
            chosen = {} if policy is None else {None: policy}
        self._policies = {group: BoundPolicy(one, engine.device) for group, one in chosen.items()}
        self.action_keys = [key for key in engine.layout.actions if None in chosen or key[0] in chosen]
        self.is_empty = not chosen

    def __call__(self, inputs: Tensors, batch_size: Sequence[int]) -> Tensors:
        """What the policies return for `inputs`, by keys from the root."""
        sizes, written = self._engine.group_sizes, {}
        for group, policy in self._policies.items():
            if group is None:
                written = policy(inputs, batch_size, sizes)
                continue
            own = {key[1:]: value for key, value in inputs.items() if key[0] == group}
            for key, value in policy(own, (*batch_size, sizes[group]), {}).items():
                written[("next", group, *key[1:]) if key[0] == "next" else (group, *key)] = value
        return written
