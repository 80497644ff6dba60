"""The stored format: how a state is marked when it is saved, and checked before it is loaded."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from marlenv._errors import ArgumentError, ArgumentTypeError

FORMAT_VERSION = 1

_MARKS = ("kind", "format_version", "outline")


def stamp(kind: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    """`fields`, which are not copied, beside their kind, the format's version and a checksum of their outline."""
    return {"kind": kind, "format_version": FORMAT_VERSION, "outline": _checksum(fields), **fields}


def unstamp(state: object, kind: str, names: Iterable[str]) -> dict[str, Any]:
    """The fields `names` of what `stamp` made. Refuses another kind, a later format, and a state that is not whole."""
    fix = f"Pass what {kind} saved, unchanged."
    if not isinstance(state, Mapping):
        raise ArgumentTypeError(f"The state must be a dict, not {type(state).__name__}. {fix}")
    if state.get("kind", kind) != kind:
        raise ArgumentError(f"The state was saved by {state['kind']}, not by {kind}. {fix}")
    version = state.get("format_version", FORMAT_VERSION)
    if not isinstance(version, int) or not 1 <= version <= FORMAT_VERSION:
        raise ArgumentError(
            f"The state has format version {version!r}, and this marlenv reads up to version {FORMAT_VERSION}. "
            "Upgrade marlenv to load it."
        )
    names = list(names)
    if missing := [name for name in (*_MARKS, *names) if name not in state]:
        raise ArgumentError(f"The state is cut short: it lacks {missing}. {fix}")
    if state["outline"] != _checksum({name: value for name, value in state.items() if name not in _MARKS}):
        raise ArgumentError(f"The state is cut short, or its keys, shapes or dtypes were changed. {fix}")
    return {name: state[name] for name in names}


def _checksum(fields: Mapping[str, Any]) -> int:
    return zlib.crc32(_outline(fields).encode())


def _outline(value: object) -> str:
    """The keys, lengths, shapes and dtypes in `value`, at any depth. Part of the format."""
    if isinstance(value, torch.Tensor):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, Mapping):
        return "{" + ",".join(sorted(f"{key}:{_outline(item)}" for key, item in value.items())) + "}"
    if isinstance(value, list | tuple):
        return "[" + "".join(f"{_outline(item)}," for item in value) + "]"
    return str(len(value)) if isinstance(value, bytes) else ""
