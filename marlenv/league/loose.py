"""The values of a Module that its `state_dict` leaves out, such as a temperature or its training mode."""

import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from torch.distributions import Distribution
from torch.nn import Module
from torch.nn.parameter import is_lazy

from marlenv.play.reach import is_users, reachable

_SCALARS = (bool, int, float, str, type(None))
_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "deque": deque, "dict": dict}
_REGISTRIES = ("_parameters", "_buffers", "_modules")


def save(module: Module) -> dict[str, Any]:
    """Those values in a form for `torch.save`, by the path to what holds them and their key there."""
    return {path: {key: _stored(holder[key]) for key in keys} for path, holder, keys in _holders(module) if keys}


def load(module: Module, saved: Mapping[str, Any]) -> None:
    """Put back what `save` gave. It warns of values for which `module` has no place."""
    device, left = next((weight.device for weight in module.parameters()), torch.device("cpu")), dict(saved)
    for path, holder, _ in _holders(module):
        for key, stored in left.pop(path, {}).items():
            if isinstance(holder, dict | TensorDict) or (isinstance(holder, list) and key < len(holder)):
                holder[key] = _value(stored, device)
    # A network that has not run lacks the distribution that it keeps of its last output.
    if lost := [path for path in left if Distribution.__name__ not in path]:
        warnings.warn(
            f"A frozen opponent was saved with values in {lost}, which this league's learner does not have. "
            "It may play otherwise than it did. Create those objects in the learner's __init__.",
            stacklevel=2,
        )


def tensors(module: Module) -> Iterator[Tensor]:
    """The tensors among those values."""
    values = [holder[key] for _, holder, keys in _holders(module) for key in keys]
    return (one for one in reachable(values) if isinstance(one, Tensor))


def _holders(module: Module) -> Iterator[tuple[str, Any, list[Any]]]:
    """Each dict, list or object's attributes within `module`, with its path and the keys that hold plain data."""
    registered, seen = {id(value) for value in module.state_dict(keep_vars=True).values()}, set[int]()

    def walk(path: str, thing: Any) -> Iterator[tuple[str, Any, list[Any]]]:
        if id(thing) in seen or isinstance(thing, type | Tensor):
            return
        seen.add(id(thing))
        if isinstance(thing, Distribution):
            path += f"/{Distribution.__name__}"
        if isinstance(thing, Module | Distribution) or (is_users(type(thing)) and hasattr(thing, "__dict__")):
            thing = vars(thing)
        if isinstance(thing, dict | TensorDict | list | tuple):
            keys = range(len(thing)) if isinstance(thing, list | tuple) else list(thing.keys())
            own: list[Any] = [key for key in keys if isinstance(key, str | int) and not str(key).endswith("_hooks")]
            plain = [key for key in own if key not in _REGISTRIES and _is_plain(thing[key], registered)]
            yield path, thing, plain
            for key in sorted({*own} - {*plain}, key=str):
                yield from walk(f"{path}/{key}", thing[key])

    return walk("", module)


def _is_plain(value: Any, registered: set[int], depth: int = 8) -> bool:
    if type(value) in _CONTAINERS.values():
        parts = [*value.keys(), *value.values()] if isinstance(value, dict) else value
        return depth > 0 and all(_is_plain(part, registered, depth - 1) for part in parts)
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    if isinstance(value, Tensor):
        return id(value) not in registered and not is_lazy(value)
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
