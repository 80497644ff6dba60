"""The memory that holds the frames and actions of a number of envs."""

import copy
import functools
import math
from typing import Any

import numpy as np

from marlenv.data.layout import Layout, aligned
from marlenv.data.leaves import Array, Arrays

NO_IDS: Array = np.zeros(0, np.intp)


class Frames:
    """A frame and the actions that follow it, for each of `num_envs` envs.

    A sim writes one env at a time, so its leaves lie side by side in a row of bytes. A batched env writes
    one leaf at a time, so its leaves lie one after the other, each with all its envs. Only the sims know which.

    Attributes:
        arrays: Every leaf, as `[num_envs, ...]`.
        rows: For sims, the bytes of each env, as `[num_envs, row_size]`.
    """

    def __init__(self, layout: Layout, num_envs: int, buffer: Array) -> None:
        self.layout, self.rows = layout, buffer.reshape(num_envs, layout.row_size)
        self.arrays: Arrays = layout.views(self.rows)
        by_leaf = layout.env_spec.batched
        start = 0
        for key, leaf in layout.leaves.items() if by_leaf else ():
            own = buffer[start : start + leaf.nbytes * num_envs]
            self.arrays[key] = layout.view(key, own.reshape(num_envs, leaf.nbytes), 0)
            start += aligned(len(own))
        whole = [array for array in self.arrays.values() if array.size] if by_leaf else [self.rows]
        self._whole = list(map(rows_as_bytes, whole))

    def part(self, envs: range) -> "Frames":
        """A run of these envs, in the same memory."""
        part, rows = copy.copy(self), slice(envs.start, envs.stop)
        part.rows, part._whole = self.rows[rows], [items[rows] for items in self._whole]
        part.arrays = {key: array[rows] for key, array in self.arrays.items()}
        return part

    def copy_from(self, other: "Frames", ids: Array) -> None:
        """Give these envs the bytes that they have in `other`."""
        index = slice(None) if len(ids) == len(self.rows) else ids
        for ours, theirs in zip(self._whole, other._whole, strict=True):
            ours[index] = theirs[index]

    def take(self, ids: Array) -> list[Array]:
        """A copy of these envs' bytes, for `put`."""
        return [items[ids] for items in self._whole]

    def put(self, ids: Array, taken: list[Array]) -> None:
        """Write what `take` gave."""
        for items, values in zip(self._whole, taken, strict=True):
            items[ids] = values


class Buffers:
    """Two frames for each env: its `current` one, and the `final` one of the episode before an autoreset.

    Args:
        envs: The ids of the envs.
        memory: Zeroed bytes to live in, `size` of them. By default they are allocated.
    """

    def __init__(self, layout: Layout, envs: range, memory: Any = None) -> None:
        shape = (2, len(envs) * layout.row_size)
        both: Array = np.zeros(shape, np.uint8) if memory is None else np.ndarray(shape, np.uint8, memory)
        self.current, self.final = (Frames(layout, len(envs), half) for half in both)
        if ("env_id",) in layout.leaves:
            for frames in self.current, self.final:
                frames.arrays[("env_id",)][...] = np.arange(envs.start, envs.stop)

    def part(self, envs: range) -> "Buffers":
        """A run of these envs, in the same memory."""
        part = copy.copy(self)
        part.current, part.final = self.current.part(envs), self.final.part(envs)
        return part

    @staticmethod
    def size(layout: Layout, num_envs: int) -> int:
        """The bytes that the buffers take."""
        return 2 * num_envs * layout.row_size


def rows_as_bytes(array: Array, dims: int = 1) -> Array:
    """A view of `array` in which all that follows its first `dims` dimensions is one item.

    NumPy copies, gathers and scatters such items several times as fast as short rows of numbers.
    """
    flat = array.reshape(*array.shape[:dims], math.prod(array.shape[dims:]))
    size = flat.shape[-1] * flat.itemsize
    return flat.view(item_type(size))[..., 0] if size else flat


@functools.cache
def item_type(size: int) -> np.dtype[Any]:
    """The dtype in which NumPy copies so many bytes fastest."""
    return np.dtype(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")


def take_rows(array: Array, ids: Array) -> Array:
    """A C-contiguous copy of some rows. `take` is the quickest, but would first copy all of an array with gaps."""
    return array.take(ids, 0) if array.flags.carray else np.ascontiguousarray(array[ids])
