"""Getting the memory for a rollout: refusing what cannot fit, and mapping the rest ahead of its use."""

import contextlib
import ctypes
import math
import mmap
import os
import sys
import threading
import weakref
from pathlib import Path

from marlenv._errors import TooLargeError
from marlenv.layout.layout import Layout
from marlenv.layout.leaves import Array

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_SURELY_FITS = 64e6
_STRETCH = 4 << 20  # Bytes to map at a time, since the process cannot map anything else meanwhile.
_MADV_POPULATE_WRITE = 23


def require_room(layout: Layout, rows: int) -> None:
    """Refuse `rows` steps of data if they need more memory than there is."""
    needed = rows * (layout.row_size + layout.frame_size)
    if needed > _SURELY_FITS and needed > (limit := _memory_limit()):
        raise TooLargeError(
            f"{rows:,} steps need {needed / 1e9:,.1f} GB, but there is {limit / 1e9:,.1f} GB of memory. "
            "Ask for fewer steps, or gather them in batches with a Collector."
        )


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


def _memory_limit() -> float:
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(ValueError, OSError):
            limits.append(int(Path(path).read_text()))
    return min(limits)
