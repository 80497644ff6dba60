"""The memory of rollouts. The first write to a fresh page can cost ten times the copy itself."""

import ctypes
import math
import mmap
import sys
import threading
import weakref
from typing import Any

import numpy as np

from marlenv.layout.leaves import Array, Key

_STRETCH = 4 << 20  # Bytes to map at a time, since the process cannot map anything else meanwhile.
_MADV_POPULATE_WRITE = 23


class Lender:
    """Lends arrays, and lends their memory again once no array or tensor refers to it.

    It remembers two loans for each key, since a loop still holds its last batch while the next is collected.
    """

    # The sizes of a rollout that it suits. The allocator reuses less by itself, and more is too much to sit on.
    SIZES = range(4 << 20, 512 << 20)

    def __init__(self) -> None:
        self._loans: dict[Key, list[tuple[Array, weakref.ref[Array]]]] = {}

    def empty(self, key: Key, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """As `np.empty`."""
        size, loans = math.prod(shape) * dtype.itemsize, self._loans.get(key, [])
        free = [memory for memory, loan in loans if loan() is None and len(memory) == size]
        memory = free[0] if free else np.empty(size, np.uint8)
        # Through the buffer, NumPy makes this array the base of all its views. So it lives as long as any of them.
        lent = np.frombuffer(memory.data, np.uint8)
        in_use = [(other, loan) for other, loan in loans if loan() is not None]
        self._loans[key] = [*in_use[-1:], (memory, weakref.ref(lent))]
        return lent.view(dtype).reshape(shape)


def map_ahead(arrays: list[Array]) -> None:
    """Have Linux find the pages of large new arrays, on another core while the envs step.

    For images, that is up to half of a step. It changes no value, so nothing has to wait for it.
    """
    large = [weakref.ref(array) for array in arrays if array.nbytes > _STRETCH]
    if large and sys.platform == "linux":
        threading.Thread(target=_map, args=(large,), daemon=True).start()


def _map(references: list[weakref.ref[Array]]) -> None:
    madvise = ctypes.CDLL(None).madvise
    for reference in references:
        offset = 0
        while (array := reference()) is not None and offset < array.nbytes:
            start, size = array.ctypes.data + offset, min(_STRETCH, array.nbytes - offset)
            madvise(ctypes.c_void_p(start - start % mmap.PAGESIZE), ctypes.c_size_t(size), _MADV_POPULATE_WRITE)
            offset += size
            del array  # So that a rollout that was given up frees it.
