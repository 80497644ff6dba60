"""Noticing that a worker is compiling, which is not the same as hanging."""

import sys
import threading
import time
from collections.abc import Callable

_INTERVAL = 0.1
_LONGEST = 600.0  # Seconds of compiling in one call, after which the worker counts as hung all the same.


class CompileWatch:
    """A thread that calls `report` again and again for as long as numba compiles anything in this process."""

    def __init__(self, report: Callable[[], object]) -> None:
        self._report, self._seconds_left = report, _LONGEST
        threading.Thread(target=self._watch, daemon=True).start()

    def begin_call(self) -> None:
        """Note that the worker has got to another request."""
        self._seconds_left = _LONGEST

    def _watch(self) -> None:
        while True:
            time.sleep(_INTERVAL)
            if self._seconds_left > 0 and _is_compiling():
                self._seconds_left -= _INTERVAL
                self._report()


def _is_compiling() -> bool:
    """Whether numba's compiler lock is held. A listener would need numba imported, which an env may do at any time."""
    compiler = getattr(sys.modules.get("numba.core.compiler_lock"), "global_compiler_lock", None)
    if compiler is None:
        return False
    if is_free := compiler._lock.acquire(blocking=False):
        compiler._lock.release()
    return not is_free
