"""The stored format: how a state is marked when it is saved, and checked before it is loaded."""

import functools
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from marlenv._errors import ArgumentError, ArgumentTypeError
from marlenv.data.tensors import as_bytes
from marlenv.migrate import outline

FORMAT_VERSION = 3

_SEALS = {1: "outline", 2: "checksum", 3: "checksum"}  # The key of each version's checksum.
_PLAIN = {bool, int, float, str, type(None)}


def stamp(kind: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    """`fields`, which are not copied, beside their kind, the format's version and a checksum of their contents."""
    return {"kind": kind, "format_version": FORMAT_VERSION, "checksum": _checksum(fields), **fields}


def unstamp(state: object, kind: str, names: Iterable[str]) -> dict[str, Any]:
    """The fields of what `stamp` made, `names` among them. Refuses another kind, a later format, and any damage."""
    fix = f"Pass what {kind} saved, unchanged."
    if not isinstance(state, Mapping):
        raise ArgumentTypeError(f"The state must be a dict, not {type(state).__name__}. {fix}")
    if state.get("kind", kind) != kind:
        raise ArgumentError(f"The state was saved by {state['kind']}, not by {kind}. {fix}")
    version = state.get("format_version", FORMAT_VERSION)
    if not isinstance(version, int) or version not in _SEALS:
        raise ArgumentError(
            f"The state has format version {version!r}, and this marlenv reads up to version {FORMAT_VERSION}. "
            "Upgrade marlenv to load it."
        )
    marks = ("kind", "format_version", _SEALS[version])
    if missing := [name for name in (*marks, *names) if name not in state]:
        raise ArgumentError(f"The state is cut short: it lacks {missing}. {fix}")
    fields = {name: value for name, value in state.items() if name not in marks}
    if state[marks[2]] != (_checksum(fields) if version > 1 else zlib.crc32(outline(fields).encode())):
        raise ArgumentError(f"The state is damaged: it was cut short or changed. {fix} Or load an earlier one.")
    return fields


def _checksum(fields: Mapping[str, Any]) -> int:
    """A CRC of all keys and values, at any depth. Part of the format."""
    of_bytes = functools.cache(zlib.crc32)  # Many games share one pickle.

    def summary(value: Any) -> str:
        if isinstance(value, torch.Tensor):
            values = value.int_repr() if value.is_quantized else value.detach().to_dense()
            return f"{value.dtype}{list(value.shape)}{zlib.crc32(as_bytes(values.cpu()).numpy().data)}"
        if isinstance(value, Mapping):
            return "{" + ",".join(sorted(f"{key!r}:{summary(item)}" for key, item in value.items())) + "}"
        if isinstance(value, list | tuple):
            return "[" + ",".join(map(repr if {*map(type, value)} <= _PLAIN else summary, value)) + "]"
        if isinstance(value, bytes):
            return f"b{of_bytes(value)}"
        return repr(value) if type(value) in _PLAIN else ""

    return zlib.crc32(summary(fields).encode(errors="backslashreplace"))
