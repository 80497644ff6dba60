"""Which info keys get a place in the layout: those that were seen, and those that were declared."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from marlenv._errors import ArgumentTypeError
from marlenv.data.leaves import MASK, Key, Space, as_dicts
from marlenv.data.values import Misfit, as_array, cast, dtype_range

_FLOAT = np.dtype(np.float64)
_SCALARS: dict[Any, np.dtype[Any]] = {bool: np.dtype(bool), int: np.dtype(np.int64), float: _FLOAT}

InfoType = tuple[tuple[int, ...], np.dtype[Any]]
"""The shape and dtype that a value needs."""

InfoTypes = dict[Key, InfoType | None]
"""The keys that were seen. Those that never held a number have None."""


@dataclass(frozen=True)
class Slot:
    """The place of one info key. An `exact` one does not round floats."""

    __module__ = "marlenv.migrate"  # Where pickles look for it.

    space: Space
    exact: bool


Slots = dict[Key, Slot]


def is_empty(value: Any) -> bool:
    """Whether an info value means "no data"."""
    if isinstance(value, str | bytes | list | tuple | set | frozenset | Mapping):
        return not value
    return value is None or 0 in (getattr(value, "shape", None) or ())


def walk(info: Any, path: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Every value of a nested info dict that is data, with its key."""
    if isinstance(info, Mapping):
        for name, value in info.items():
            yield from walk(value, (*path, str(name)))
    elif path and not is_empty(info):
        yield path, info


def shape_and_dtype(value: Any) -> InfoType | None:
    """How to store a value that was not declared. None if it is not numeric."""
    try:
        array = as_array(value)
    except Misfit:
        return None
    if array.dtype.itemsize > _FLOAT.itemsize:  # Torch has no such dtype.
        return array.shape, _FLOAT
    if array.dtype == bool or (array.ndim and hasattr(value, "dtype")):
        return array.shape, array.dtype
    try:
        cast(array, array.shape, _FLOAT, exact=True)
    except Misfit:  # An integer beyond 2**53.
        return array.shape, array.dtype
    return array.shape, _FLOAT


def type_of(value: Any) -> type:
    """The type to give a stored value back in: one of Python's or NumPy's own, which any process can unpickle."""
    if isinstance(value, np.generic):
        return value.dtype.type
    return next((kind for kind in (bool, int, float, list, tuple) if isinstance(value, kind)), np.ndarray)


def learn(seen_types: InfoTypes, info: Any) -> None:
    """Add the keys of one info dict to `seen_types`."""
    merge(seen_types, ((key, shape_and_dtype(value)) for key, value in walk(info)))


def merge(seen_types: InfoTypes, more: Iterable[tuple[Key, InfoType | None]]) -> None:
    """Add to `seen_types`. Where they disagree, the dtype widens and the first shape stays."""
    for key, form in more:
        if known := seen_types.get(key):
            if form and form[0] == known[0]:
                seen_types[key] = form[0], np.promote_types(form[1], known[1])
        elif not _overlaps(key, (other for other, numeric in seen_types.items() if numeric)):
            seen_types[key] = form


def declared_slots(info_spaces: Mapping[Any, Any], path: Key = ()) -> Slots:
    """The slots that `info_spaces=` asks for."""
    slots: Slots = {}
    for name, kind in info_spaces.items():
        key = (*path, *map(str, name if isinstance(name, tuple) else (name,)))
        if isinstance(kind, Mapping):  # A spaces.Dict is one too.
            slots |= declared_slots(kind, key)
        elif isinstance(kind, spaces.Space):
            slots[key] = Slot(kind, exact=False)
        elif isinstance(kind, type) and issubclass(kind, bool | int | float | np.number | np.bool_):
            dtype = _SCALARS.get(kind) or np.dtype(kind)
            slots[key] = Slot(unbounded((), dtype), exact=dtype == _FLOAT)
        else:
            raise ArgumentTypeError(
                f"info_spaces gives {kind!r} for {'.'.join(key)!r}. "
                "Use bool, int, float, a dict of those, or a Gymnasium space such as Text(16)."
            )
    return slots


def assign_slots(
    seen: Mapping[str, InfoTypes], seen_at_root: InfoTypes, info_spaces: Mapping[Any, Any], masked: set[str]
) -> tuple[dict[str, Slots], Slots]:
    """The slots of each group and of the root. The infos of `masked` groups lose their mask.

    A declared key goes to the root if it was declared under `None` or seen there, and to every
    group unless it was seen at the root alone.
    """
    declared = declared_slots({name: kind for name, kind in info_spaces.items() if name is not None})
    root_names = {key[0] for key in seen_at_root}
    agent_names = {key[0] for seen_types in seen.values() for key in seen_types}
    for_agents = {key: slot for key, slot in declared.items() if key[0] not in root_names - agent_names}
    for_root = {key: slot for key, slot in declared.items() if key[0] in root_names}
    groups = {
        group: {
            key: slot for key, slot in _slots(seen_types, for_agents).items() if key[0] != MASK or group not in masked
        }
        for group, seen_types in seen.items()
    }
    return groups, _slots(seen_at_root, for_root | declared_slots(info_spaces.get(None, {})))


def unbounded(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Space:
    """The space of all arrays with this shape and dtype."""
    low, high = dtype_range(dtype)
    return spaces.Box(low, high, shape, dtype.type)


def declaration(values: Mapping[Key, list[Any]]) -> str | None:
    """The source of an `info_spaces` dict that keeps these values. None if none can be kept."""
    sources: dict[Key, _Source] = {}
    for key, samples in values.items():
        if (source := _source(samples)) and not _overlaps(key, sources):
            sources[key] = _Source(source)
    return repr(as_dicts(sources)) if sources else None


class _Source(str):
    __repr__ = str.__str__


def _source(samples: list[Any]) -> str | None:
    if all(isinstance(sample, str) for sample in samples):
        return f"Text({max(16, 2 * max(map(len, samples)))})"
    seen_types = [form for sample in samples if (form := shape_and_dtype(sample))]
    if len(seen_types) < len(samples) or len({shape for shape, _ in seen_types}) > 1:
        return None
    shape, dtype = seen_types[0][0], np.result_type(*{dtype for _, dtype in seen_types})
    if shape == () and dtype != np.uint64:
        return {"b": "bool", "f": "float"}.get(dtype.kind, "int")
    low, high = ("float('-inf')", "float('inf')") if dtype.kind == "f" else dtype_range(dtype)
    return f"Box({low}, {high}, {shape}, {dtype.name!r})"


def _slots(seen: InfoTypes, declared: Slots) -> Slots:
    found = {
        key: Slot(unbounded(*form), exact=True) for key, form in seen.items() if form and not _overlaps(key, declared)
    }
    return found | declared


def _overlaps(key: Key, others: Iterable[Key]) -> bool:
    """Whether `key` equals, holds or lies inside one of `others`."""
    return any(key[: len(other)] == other[: len(key)] for other in others)
