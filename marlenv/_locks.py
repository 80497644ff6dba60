"""Locks that threads get in turn, and that a fork never inherits held."""

import contextlib
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Iterator


class Lock:
    """A re-entrant lock. A thread that asks for it again and again cannot keep a waiting one out."""

    def __init__(self) -> None:
        self._renew()
        _LOCKS.add(self)

    def claim(self) -> threading.RLock:
        """Wait in line, and return what to hold in a `with`. That is Python's own, which no interrupt leaves held."""
        lock = self._lock
        if not lock._is_owned():  # type: ignore[attr-defined]
            with self._line, lock:
                pass
        return lock

    def is_held_further_up(self) -> bool:
        """Whether the caller was itself called from inside a call of marlenv's that holds it, as by a signal."""
        outer = (frame.f_globals.get("__package__") or "" for frame, _ in traceback.walk_stack(sys._getframe(2)))
        return self._lock._is_owned() and any(name.partition(".")[0] == __package__ for name in outer)  # type: ignore[attr-defined]

    @contextlib.contextmanager
    def attempt(self, seconds: float = 0) -> Iterator[bool]:
        """Hold it if it can be had within `seconds`, and say whether it could."""
        lock, answers = self._lock, list[bool]()
        try:
            answers.extend(map(lock.acquire, [True], [seconds]))  # No interrupt lands between the two.
            yield answers[0]
        finally:
            if any(answers):
                lock.release()

    def _renew(self) -> None:
        self._lock, self._line = threading.RLock(), threading.RLock()


def _renew_in_fork() -> None:
    for lock in _LOCKS:
        lock._renew()


_LOCKS: weakref.WeakSet[Lock] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_in_fork)
