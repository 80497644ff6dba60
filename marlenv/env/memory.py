"""Mapping the memory of a rollout ahead of its use."""

import ctypes
import mmap
import sys
import threading
import weakref

from marlenv.layout.leaves import Array

_STRETCH = 4 << 20  # Bytes to map at a time, since the process cannot map anything else meanwhile.
_MADV_POPULATE_WRITE = 23


def map_ahead(arrays: list[Array]) -> None:
    """Have Linux find the pages of large new arrays, on another core while the envs step.

    The first write to a page can cost ten times the copy itself, and for images that is up to half
    of a step. This changes no value, so nothing has to wait for it.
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
