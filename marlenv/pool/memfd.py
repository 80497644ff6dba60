"""Linux's files in memory, which have no name and do not count against /dev/shm."""

import ctypes
import os
import sys

# conda's Python is built without `os.memfd_create`, even where the C library has it.
_LIBC = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
_CLOSE_ON_EXEC = 1

ARE_AVAILABLE = hasattr(_LIBC, "memfd_create")


def create(label: str) -> int:
    """The descriptor of a new, empty one."""
    assert _LIBC is not None
    descriptor: int = _LIBC.memfd_create(label.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
