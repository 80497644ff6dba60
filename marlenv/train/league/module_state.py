"""Saving and loading a frozen Module: its weights, and its attributes.

The attributes are the values that its `state_dict` leaves out, such as a temperature or its training mode.
"""

import contextlib
import copy
import enum
import functools
import logging
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from torch.distributions import Distribution
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy

from marlenv.collect.play.introspection import is_users

_SCALARS = (bool, int, float, str, type(None))
_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "deque": deque, "dict": dict}
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_NOT_ENTERED = (ModuleType, enum.Enum, logging.Logger, torch.optim.Optimizer)  # Shared by all, or of no use in play.
_LIBRARY = "/(library)"  # In a path, it marks another library's object, whose caches may come and go.


def saved_attributes(module: Module) -> dict[str, Any]:
    """Its attributes in a form for `torch.save`, by the path to what holds them and their key there."""
    return {path: {key: _stored(holder[key]) for key in keys} for path, holder, keys in _holders(module) if keys}


def saved_weights(module: Module) -> dict[str, Any]:
    """A copy of its `state_dict` on the CPU, without the weights that have no values."""
    weights = module.state_dict()  # Changed in place, since it carries the versions of its layers.
    for key, value in list(weights.items()):
        if is_blank(value):
            del weights[key]
        else:
            weights[key] = value.to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
    return weights


def load(module: Module, weights: Mapping[str, Any], attributes: Mapping[str, Any]) -> None:
    """Give a copy of the learner what `saved_weights` and `saved_attributes` gave, or raise `RuntimeError`."""
    blank = {key: value for key, value in module.state_dict().items() if is_blank(value) and key not in weights}
    complete = copy.copy(weights)
    complete.update(blank)  # type: ignore[attr-defined]
    _fill_tensors(module, attributes)  # First, since a tensor may be a view of a weight now that was none then.
    module.load_state_dict(complete)
    _load_attributes(module, attributes)


def _fill_tensors(module: Module, saved: Mapping[str, Any]) -> None:
    """Copy the tensors that `saved_attributes` gave into those of `module` that fit, so that views stay views."""
    for path, holder, keys in _holders(module):
        for key, stored in saved.get(path, {}).items():
            if key in keys and _fits(holder[key], stored):
                with contextlib.suppress(RuntimeError):  # An expanded tensor takes no writes, and is replaced.
                    holder[key].detach().copy_(stored[1])


def _load_attributes(module: Module, saved: Mapping[str, Any]) -> None:
    """Put back the saved attributes. It raises `RuntimeError` if some has no place, or if a weight was not saved."""
    devices = (weight.device for weight in module.parameters() if not weight.is_meta)
    device, left = next(devices, torch.device("cpu")), dict(saved)
    for path, holder, keys in _holders(module):
        values = left.pop(path, {})
        if unsaved := [key for key in keys if key not in values and isinstance(holder[key], Parameter)]:
            raise RuntimeError(f"The state lacks {path}/{unsaved[0]}, so the copy would have the learner's latest.")
        for key, stored in values.items():
            if key in keys and _is_already(holder[key], stored):
                continue
            if isinstance(holder, dict | TensorDict | _Cells) or (isinstance(holder, list) and key < len(holder)):
                holder[key] = _value(stored, device)
    # A network that has not run lacks the distribution that it keeps of its last output.
    if lost := [path for path in left if Distribution.__name__ not in path and _LIBRARY not in path]:
        raise RuntimeError(
            f"It was saved with values in {lost}, which the learner does not have. If the learner makes those as it "
            "plays, run it once before loading."
        )


def saved_values(module: Module) -> list[Any]:
    """The attributes and weights that would be saved, as the Module holds them."""
    attributes = [holder[key] for _, holder, keys in _holders(module) for key in keys]
    return [*attributes, *module.parameters(), *module.state_dict(keep_vars=True).values()]


def is_blank(value: Any) -> bool:
    """Whether it is a tensor without values: on the meta device, or of a lazy layer that has not run."""
    return isinstance(value, Tensor) and (is_lazy(value) or value.is_meta)


def is_copied(function: FunctionType) -> bool:
    """Whether a function is a copy with globals of its own, and not the original, which has its module's."""
    home = sys.modules.get(function.__globals__.get("__name__", ""))
    return getattr(home, "__dict__", None) is not function.__globals__


class _Cells:
    """The variables of a closure that have a value, by their names."""

    def __init__(self, function: FunctionType) -> None:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        self._cells = {name: cell for name, cell in cells if CellType() != cell}

    def keys(self) -> Iterable[str]:
        return self._cells.keys()

    def __getitem__(self, name: str) -> Any:
        return self._cells[name].cell_contents

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._cells:
            self._cells[name].cell_contents = value


def _holders(module: Module) -> Iterator[tuple[str, Any, list[Any]]]:
    """Each dict, list, closure or object's attributes within `module`, with its path and its keys of plain data.

    Stored states name these paths. So what they did not enter at first comes `later`, and takes none from the others.
    """
    registered = {id(value) for value in module.state_dict(keep_vars=True).values()}
    seen: dict[int, Any] = {}
    later: deque[tuple[str, Any]] = deque([("", module)])

    def walk(path: str, thing: Any) -> Iterator[tuple[str, Any, list[Any]]]:
        if id(thing) in seen or isinstance(thing, type | Tensor):
            return
        seen[id(thing)] = thing
        if isinstance(thing, Distribution):
            path += f"/{Distribution.__name__}"
        if isinstance(thing, Module | Distribution) or (is_users(type(thing)) and hasattr(thing, "__dict__")):
            thing = vars(thing)
        if not isinstance(thing, dict | TensorDict | list | tuple | _Cells):
            later.extend((path + name, part) for name, part in _parts_of(thing).items())
            return
        keys = range(len(thing)) if isinstance(thing, list | tuple) else list(thing.keys())
        own: list[Any] = [key for key in keys if isinstance(key, str | int) and not _is_machinery(str(key))]
        plain = [key for key in own if key not in _REGISTRIES and _is_plain(thing[key], registered)]
        yield path, thing, plain
        for key in sorted({*own} - {*plain}, key=str):
            yield from walk(f"{path}/{key}", thing[key])
        for key in ("_forward_pre_hooks", "_forward_hooks"):  # Their own keys differ from process to process.
            if isinstance(thing, dict) and thing.get(key):
                later.append((f"{path}/{key}", tuple(thing[key].values())))

    while later:
        yield from walk(*later.popleft())


def _parts_of(thing: Any) -> dict[str, Any]:
    """What a function or another library's object holds, by the end of its path."""
    if isinstance(thing, FunctionType):
        parts: dict[str, Any] = {"/closure": _Cells(thing), "/globals": thing.__globals__}
        parts |= {"/defaults": thing.__defaults__, "/keywords": thing.__kwdefaults__}
        mark = "" if is_users(thing) else _LIBRARY
        return {mark + name: part for name, part in parts.items()} if is_copied(thing) else {}
    if isinstance(thing, MethodType):
        return {"/self": thing.__self__, "/function": thing.__func__}
    if isinstance(thing, functools.partial):
        return {"/function": thing.func, "/arguments": thing.args, "/keywords": thing.keywords}
    if isinstance(thing, _NOT_ENTERED) or not hasattr(thing, "__dict__"):
        return {}
    return {_LIBRARY: vars(thing)}


def _is_machinery(key: str) -> bool:
    return key.endswith("_hooks") or key in ("__builtins__", "__file__", "__name__", "__package__", "__path__")


def _fits(value: Any, stored: Any) -> bool:
    if not isinstance(value, Tensor) or type(stored) is not tuple or stored[0] != "tensor":
        return False
    return (value.shape, value.dtype, value.layout) == (stored[1].shape, stored[1].dtype, torch.strided)


def _is_already(value: Any, stored: Any) -> bool:
    return _fits(value, stored) and torch.equal(value.cpu(), stored[1].cpu())


def _is_plain(value: Any, registered: set[int], depth: int = 8) -> bool:
    if type(value) in _CONTAINERS.values():
        parts = [*value.keys(), *value.values()] if isinstance(value, dict) else value
        return depth > 0 and all(_is_plain(part, registered, depth - 1) for part in parts)
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    if isinstance(value, Tensor):
        return id(value) not in registered and not is_blank(value)
    return type(value) in (*_SCALARS, torch.Generator)


def _stored(value: Any) -> Any:
    """A number or text as it is, and anything else as a tuple that starts with its kind."""
    if isinstance(value, Tensor):
        return "tensor", value.detach().to("cpu", copy=True), value.is_cpu
    if isinstance(value, np.ndarray | np.generic):
        return "array", torch.from_numpy(np.array(value)), isinstance(value, np.generic)
    if isinstance(value, torch.Generator):
        return "generator", value.get_state(), value.device.type == "cpu"
    if type(value) in _SCALARS:
        return value
    parts = value.items() if isinstance(value, dict) else value
    return type(value).__name__, list(map(_stored, parts)), getattr(value, "maxlen", None)


def _value(stored: Any, device: torch.device) -> Any:
    if type(stored) in _SCALARS:
        return stored
    kind, content, detail = stored
    if kind == "tensor":
        return content.to("cpu" if detail else device, copy=True)
    if kind == "array":
        return content.cpu().numpy().copy()[() if detail else ...]
    if kind == "generator":
        return torch.Generator("cpu" if detail else device).set_state(content.cpu())
    parts = [_value(part, device) for part in content]
    return deque(parts, detail) if kind == "deque" else _CONTAINERS[kind](parts)
