"""Refusing data that cannot fit in memory."""

import contextlib
import math
import os
from pathlib import Path

from marlenv._errors import TooLargeError
from marlenv.sim.layout import Layout

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_SURELY_FITS = 64e6


def require_room(layout: Layout, rows: int) -> None:
    """Refuse `rows` steps of data if they need more memory than there is."""
    needed = rows * (layout.row_size + layout.frame_size)
    if needed > _SURELY_FITS and needed > (limit := _memory_limit()):
        raise TooLargeError(
            f"{rows:,} steps need {needed / 1e9:,.1f} GB, but there is {limit / 1e9:,.1f} GB of memory. "
            "Ask for fewer steps, or gather them in batches with a Collector."
        )


def _memory_limit() -> float:
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(ValueError, OSError):
            limits.append(int(Path(path).read_text()))
    return min(limits)
