"""Copies of the learner that later training leaves alone, and how they are saved."""

import copy
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from marlenv.league import loose
from marlenv.play.reach import reachable


def frozen_copy(policy: Any, modules_of: Callable[[Any], list[Module]]) -> Any:
    """A deep copy whose weights need no gradients. It warns if that has weights which it neither owns nor saves."""
    with _WithoutGraphs(), torch.no_grad():
        frozen = copy.deepcopy(policy)
    for module in modules_of(frozen):
        for tensor in (*module.parameters(), *loose.tensors(module)):
            tensor.requires_grad = False
    trained = {_memory(tensor) for module in modules_of(policy) for tensor in (*module.parameters(), *module.buffers())}
    if any(isinstance(one, Tensor) and (one.requires_grad or _memory(one) in trained) for one in reachable(frozen)):
        warnings.warn(
            "The learner holds a function that refers to a Module with weights, such as a lambda, a hook or a compiled "
            "forward. A frozen copy shares that Module, now or once it is saved and loaded, and so follows the "
            "training. Use it as a submodule, as in TensorDictModule(network, ...) or torch.compile(network).",
            stacklevel=4,
        )
    return frozen


def saved_weights(module: Module) -> dict[str, Any]:
    """A copy of its `state_dict` on the CPU, without the weights of lazy layers that have not run."""
    weights = module.state_dict()  # Changed in place, since it carries the versions of its layers.
    for key, value in list(weights.items()):
        if is_lazy(value):
            del weights[key]
        else:
            weights[key] = value.to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
    return weights


def load(module: Module, weights: Mapping[str, Any], attributes: Mapping[str, Any]) -> None:
    """Give a copy of the learner what `saved_weights` and `loose.save` gave, or raise `RuntimeError`."""
    lazy = {key: value for key, value in module.state_dict().items() if is_lazy(value) and key not in weights}
    complete = copy.copy(weights)
    complete.update(lazy)  # type: ignore[attr-defined]
    module.load_state_dict(complete)
    loose.load(module, attributes)


class _WithoutGraphs(TorchFunctionMode):
    """Lets `deepcopy` take a tensor that was computed from weights, as a network's last output is."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _memory(tensor: Tensor) -> int:
    """What tensors that share their values have in common."""
    has_values = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return (has_values and tensor.untyped_storage().data_ptr()) or id(tensor)
