"""Copies of the learner that later training leaves alone, and how they are saved."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from marlenv.play.reach import is_users, reachable

_Place = tuple[str, Any, Any]
"""The path to a value, the dict or list that holds it, and its key there."""


def frozen_copy(policy: Any, modules_of: Callable[[Any], list[Module]]) -> Any:
    """A deep copy whose weights need no gradients. It warns if that has weights which it neither owns nor saves."""
    with _WithoutGraphs():
        frozen = copy.deepcopy(policy)
    for module in modules_of(frozen):
        for value in (*module.parameters(), *(holder[key] for _, holder, key in _loose(module))):
            if isinstance(value, Tensor):
                value.requires_grad = False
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


def saved_attributes(module: Module) -> dict[str, Any]:
    """The numbers and tensors that its `state_dict` leaves out, such as a temperature or its training mode."""
    return {path: _as_stored(holder[key]) for path, holder, key in _loose(module)}


def load(module: Module, weights: Mapping[str, Any], attributes: Mapping[str, Any]) -> None:
    """Give a copy of the learner what the two functions above saved. Raises `RuntimeError` if that does not fit."""
    lazy = {key: value for key, value in module.state_dict().items() if is_lazy(value) and key not in weights}
    complete = copy.copy(weights)
    complete.update(lazy)  # type: ignore[attr-defined]
    module.load_state_dict(complete)
    for path, holder, key in list(_loose(module)):
        old, new = holder[key], attributes.get(path)
        if isinstance(old, Tensor) and isinstance(new, Tensor):
            old.data = new.to(old.device, copy=True)
        elif isinstance(old, np.ndarray) and isinstance(new, Tensor):
            holder[key] = new.cpu().numpy().copy()
        elif new is not None and not isinstance(holder, tuple):
            holder[key] = copy.deepcopy(new)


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


def _loose(module: Module) -> Iterator[_Place]:
    seen = {id(value) for value in module.state_dict(keep_vars=True).values()}

    def walk(path: str, thing: Any) -> Iterator[_Place]:
        if id(thing) in seen or isinstance(thing, type):
            return
        seen.add(id(thing))
        if isinstance(thing, Module) or (is_users(type(thing)) and hasattr(thing, "__dict__")):
            thing = vars(thing)
        keys = thing if isinstance(thing, dict) else range(len(thing)) if isinstance(thing, list | tuple) else ()
        for key in keys:
            if _is_storable(value := thing[key]) and id(value) not in seen:
                yield f"{path}/{key}", thing, key
            elif isinstance(key, str | int) and not str(key).endswith("_hooks"):
                yield from walk(f"{path}/{key}", value)

    return walk("", module)


def _is_storable(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return type(value) in (bool, int, float, str) or (isinstance(value, Tensor) and not is_lazy(value))


def _as_stored(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy())
    return value.item() if isinstance(value, np.generic) else value
