"""How much may be asked for. Each limit lies well above real use, and makes a typo fail at once."""

import contextlib
import math
import sys
from collections.abc import Iterator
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

_SURELY_FITS = 64e6
# By controller, where its cgroups are mounted and the file with each one's limit. Version 2 names no controller.
_CGROUP_FILES = {"": ("sys/fs/cgroup", "memory.max"), "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes")}


def require_room(size: float, what: str, advice: str, *, processes: float = 1) -> None:
    """Refuse `what` if its `size` in bytes is more than the machine, its container or its job has.

    If several `processes` take equal parts of it, only one part counts against `ulimit -v`.
    """
    if size <= _SURELY_FITS:
        return
    if size > (memory := min([psutil.virtual_memory().total, *cgroup_limits()])):
        lack = f"there is {memory / 1e9:,.1f} GB of memory"
    elif size > (room := _free_address_space() * processes):
        lack = f"ulimit -v leaves {room / 1e9:,.1f} GB"
    else:
        return
    raise TooLargeError(f"{what} would need {size / 1e9:,.1f} GB, but {lack}. {advice}")


def cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """The memory limits of this process's cgroups and their ancestors. A container may see only the topmost."""
    own: dict[str, str] = {}
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own |= dict.fromkeys(controllers.split(","), path.lstrip("/"))
    for controller, (mount, file) in _CGROUP_FILES.items():
        cgroup = Path(own.get(controller, ""))
        for folder in cgroup, *cgroup.parents:
            with contextlib.suppress(OSError, ValueError):  # Without a limit, the file is missing or says "max".
                yield int((root / mount / folder / file).read_text())


def _free_address_space() -> float:
    if sys.platform == "linux":
        process = psutil.Process()
        if (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            return float(max(0, limit - process.memory_info().vms))
    return math.inf
