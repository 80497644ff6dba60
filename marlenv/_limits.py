"""How much may be asked for. Each limit lies well above real use, and makes a typo fail at once."""

import contextlib
from pathlib import Path

import psutil

from marlenv._errors import TooLargeError

MAX_ENVS = 2**20
MAX_WORKERS = 4096
MAX_LENGTH = 2**24
"""The greatest `max_length`."""
MAX_CHOICES = 2**24
"""The most values of a discrete action."""
MAX_NESTING = 32
"""The most levels of spaces within spaces."""

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_SURELY_FITS = 64e6


def require_room(size: float, what: str, advice: str) -> None:
    """Refuse `what` if its `size` in bytes is more than the machine, or its container, has."""
    if size > _SURELY_FITS and size > (limit := _memory()):
        raise TooLargeError(
            f"{what} would need {size / 1e9:,.1f} GB, but there is {limit / 1e9:,.1f} GB of memory. {advice}"
        )


def _memory() -> int:
    limits: list[int] = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(ValueError, OSError):
            limits.append(int(Path(path).read_text()))
    return min(limits)
