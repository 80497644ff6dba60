"""Reading and writing some rows of an array, as fast as NumPy can."""

import functools
from typing import Any

import numpy as np

from marlenv.data.frames import as_items
from marlenv.data.leaves import Array

ALL = slice(None)
"""The index of a call that is for every env. Any other index is an array of ids."""
Index = Array | slice

_FEW = 256  # So few flags are not worth more than one call.
_SHORT = 12  # Along a dimension this short, a call for each place beats NumPy's own reduction.


class Rows:
    """An array with a row for each env."""

    def __init__(self, array: Array) -> None:
        self.array = array
        self._items = as_items(array) if array.size and array[:1].flags.c_contiguous else None

    def get(self, index: Any) -> Array:
        """These rows. They are a copy, unless `index` is `ALL`."""
        if index is ALL or self._items is None:
            return self.array[index]  # type: ignore[no-any-return]
        return self._items[index].view(self.array.dtype).reshape(len(index), *self.array.shape[1:])  # type: ignore[no-any-return]

    def put(self, index: Any, values: Array) -> None:
        """Write these rows."""
        if index is ALL or self._items is None:
            self.array[index] = values
        else:
            self._items[index] = np.frombuffer(np.ascontiguousarray(values, self.array.dtype), self._items.dtype)

    def filler(self, value: Any) -> "functools.partial[None]":
        """A function of an index that sets those rows to `value`."""
        if self._items is None:
            return functools.partial(_fill, self.array, value)
        return functools.partial(_fill, self._items, as_items(np.full_like(self.array[:1], value, order="C")))


def any_last(flags: Array) -> Array:
    """`flags.any(-1)`."""
    size = flags.shape[-1]
    if flags.size < _FEW:
        return np.logical_or.reduce(flags, -1)  # type: ignore[no-any-return]
    if size in (2, 4, 8) and flags.strides[-1] == 1:
        return flags.view(f"u{size}")[..., 0] != 0  # type: ignore[no-any-return]
    if not 1 < size <= _SHORT:
        return flags.any(-1)  # type: ignore[return-value]
    columns = flags.reshape(-1, size).T
    found: Array = columns[0] | columns[1]
    for column in columns[2:]:
        found |= column
    return found.reshape(flags.shape[:-1])


def _fill(array: Array, value: Any, index: Any) -> None:
    array[index] = value
