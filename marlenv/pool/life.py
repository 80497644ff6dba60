"""Noticing that a worker is compiling, or playing a batch step by step, neither of which is hanging."""

import sys
import threading
import time
from collections.abc import Callable

from marlenv.pool.server import Server

INTERVAL = 0.1
"""Seconds between two looks."""
_LONGEST = 600.0  # Seconds of compiling in one call, after which the worker counts as hung all the same.


class LifeWatch:
    """A thread that calls `report` again and again while numba compiles, and while a long request takes its steps."""

    def __init__(self, server: Server, report: Callable[[], object]) -> None:
        self._server, self._report, self._seconds_left = server, report, _LONGEST
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        seen, reported, when = 0, 0, 0.0
        while True:
            time.sleep(INTERVAL)
            calls, pulse = self._server.calls, self._server.pulse
            if calls != seen:
                seen, self._seconds_left = calls, _LONGEST
            if self._seconds_left > 0 and _is_compiling():
                self._seconds_left -= INTERVAL
                self._report()
            elif pulse is not None and calls != reported and time.monotonic() >= when + pulse:
                reported, when = calls, time.monotonic()
                self._report()


def _is_compiling() -> bool:
    """Whether numba's compiler lock is held. A listener would need numba imported, which an env may do at any time."""
    compiler = getattr(sys.modules.get("numba.core.compiler_lock"), "global_compiler_lock", None)
    if compiler is None:
        return False
    if is_free := compiler._lock.acquire(blocking=False):
        compiler._lock.release()
    return not is_free
