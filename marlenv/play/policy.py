"""Calling one of the user's policies."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from marlenv._errors import ArgumentTypeError
from marlenv.layout.leaves import Array, Key
from marlenv.tensors.flat import Tensors, flatten, nest, require_tensordict, to_array

Policy = Callable[[Any], TensorDictBase]


class BoundPolicy:
    """A policy that takes and returns flat tensors. A module gets them where its weights are.

    Attributes:
        touched: The inputs that the last call replaced or wrote into. Their values may be the same.
    """

    def __init__(self, policy: Policy, env_device: torch.device) -> None:
        if not callable(policy):
            raise ArgumentTypeError(f"A policy is a function from TensorDict to TensorDict, not {policy!r}.")
        self._policy, self._env_device = policy, env_device
        weights = itertools.chain(policy.parameters(), policy.buffers()) if isinstance(policy, torch.nn.Module) else ()
        self._device = next((tensor.device for tensor in weights), env_device)
        self.touched: list[Key] = []

    def __call__(self, inputs: Tensors, batch_size: Sequence[int], group_sizes: Mapping[str, int]) -> Tensors:
        """Everything in the TensorDict that the policy returns."""
        if self._device != self._env_device:
            inputs = {key: value.to(self._device) for key, value in inputs.items()}
        output = self._policy(nest(inputs, batch_size, group_sizes, self._device))
        require_tensordict(output, "What a policy returns")
        written = flatten(output)
        untracked = torch.is_inference_mode_enabled()  # Otherwise a tensor counts the writes into it.
        self.touched = [
            key
            for key, given in inputs.items()
            if key in written and (written[key] is not given or untracked or given._version)
        ]
        return written


def has_values(tensor: torch.Tensor, array: Array) -> bool:
    """Whether `tensor` has the shape and the values of `array`, in whatever dtype."""
    if tensor.is_meta:
        return True
    values = to_array(tensor)
    if values.shape != array.shape:
        return False
    return values.tobytes() == array.tobytes() or np.array_equal(values, array.astype(values.dtype), equal_nan=True)
