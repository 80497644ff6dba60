"""Copying some rows of many arrays in one call."""

from collections.abc import Iterable, Iterator
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from marlenv.data.leaves import Array
from marlenv.jit import kernel

Copy = tuple[Array, Array, Array | None]
"""A target and a source of one dtype, with a row for each env, and a flag for each row that says whether to copy it."""

ARE_COMPILED = not numba.config.DISABLE_JIT  # type: ignore[attr-defined]
"""These copies go by address, so they work only if kernels are compiled."""


class RowCopies:
    """A list of copies, as a table of addresses.

    Attributes:
        table: What `copy_rows` takes. It is valid for as long as this object lives.
    """

    def __init__(self, copies: Iterable[Copy]) -> None:
        self._arrays = [(target, np.broadcast_to(source, target.shape), when) for target, source, when in copies]
        rows = [
            (*_place(target), *_place(source), *((0, 0) if when is None else _place(when)), target[:1].nbytes)
            for whole_target, whole_source, when in self._arrays
            for target, source in _pieces(whole_target, whole_source)
        ]
        self.table = np.array(rows, np.int64).reshape(-1, 7)


@kernel
def copy_rows(table: Array, ids: Array, is_all: bool) -> None:
    """Make each copy for these envs. With `is_all`, `ids` has every env."""
    for row in range(len(table)):
        target, target_step, source, source_step = table[row, 0], table[row, 1], table[row, 2], table[row, 3]
        when, when_step, size = table[row, 4], table[row, 5], table[row, 6]
        if is_all and not when and target_step == source_step == size:
            _move(target, source, size * len(ids))
            continue
        for env in ids:
            if not when or _byte(when + env * when_step):
                _move_few(target + env * target_step, source + env * source_step, size)


@kernel
def _move_few(target: Any, source: Any, size: int) -> None:
    """A copy of a constant size is one instruction, and two that overlap cover any size up to twice that."""
    if size > 32:
        _move(target, source, size)
    elif size >= 16:
        _move(target, source, 16)
        _move(target + size - 16, source + size - 16, 16)
    elif size >= 8:
        _move(target, source, 8)
        _move(target + size - 8, source + size - 8, 8)
    elif size >= 4:
        _move(target, source, 4)
        _move(target + size - 4, source + size - 4, 4)
    else:
        _move(target, source, 1)
        _move(target + size // 2, source + size // 2, 1)
        _move(target + size - 1, source + size - 1, 1)


def _pieces(target: Array, source: Array) -> Iterator[tuple[Array, Array]]:
    """Two arrays in parts whose rows each lie in one piece."""
    if not target.size:
        return
    if target[:1].flags.c_contiguous and source[:1].flags.c_contiguous:
        yield target, source
        return
    for place in range(target.shape[1]):
        yield from _pieces(target[:, place], source[:, place])


def _place(array: Array) -> tuple[int, int]:
    return array.ctypes.data, array.strides[0]


_BYTES = ir.IntType(8).as_pointer()


def _move_instruction(_context: Any, _target: Any, _source: Any, _size: Any) -> Any:
    def emit(_machine: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        target, source = (builder.inttoptr(address, _BYTES) for address in arguments[:2])
        cgutils.raw_memcpy(builder, target, source, arguments[2], 1)  # type: ignore[no-untyped-call]

    return numba.void(numba.int64, numba.int64, numba.int64), emit


def _byte_instruction(_context: Any, _address: Any) -> Any:
    def emit(_machine: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], _BYTES))

    return numba.uint8(numba.int64), emit


_move: Any = intrinsic(_move_instruction)
_byte: Any = intrinsic(_byte_instruction)
