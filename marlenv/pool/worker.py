"""A worker process: it answers requests with its host, shows that it is alive, and ends with its parent."""

import contextlib
import mmap
import os
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator

from marlenv.data.frames import Buffers
from marlenv.data.layout import Layout
from marlenv.pool.host import Host

HEADER = struct.Struct("<QQ")
"""What comes before each message: its number and its length."""
LIFE_INTERVAL = 0.1
"""Seconds between two looks of a `LifeWatch`."""
_LONGEST = 600.0  # Seconds of compiling in one call, after which the worker counts as hung all the same.
_SIGN_OF_LIFE = HEADER.pack(0, 0)  # No reply is empty.


def main(end: int, file: int) -> None:
    """Serve requests until the parent hangs up or goes away."""
    del sys.argv[1:]  # Some envs parse the command line.
    _die_with_parent()
    _yield_to_parent()
    if sys.platform == "win32":
        import msvcrt

        file = msvcrt.open_osfhandle(file, 0)
    connection = socket.socket(fileno=end)
    connection.setblocking(True)
    connection.set_inheritable(False)
    os.set_inheritable(file, False)

    def map_buffers(layout: Layout, envs: range, num_envs: int) -> Buffers:
        return Buffers(layout, range(num_envs), mmap.mmap(file, Buffers.size(layout, num_envs))).part(envs)

    host = Host(map_buffers)
    _answer(connection, host)
    host.close()


class LifeWatch:
    """A thread that calls `report` again and again while numba compiles, and while a long request takes its steps."""

    def __init__(self, host: Host, report: Callable[[], object]) -> None:
        self._host, self._report, self._seconds_left = host, report, _LONGEST
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        seen, reported, when = 0, 0, 0.0
        while True:
            time.sleep(LIFE_INTERVAL)
            calls, pulse = self._host.calls, self._host.pulse
            if calls != seen:
                seen, self._seconds_left = calls, _LONGEST
            if self._seconds_left > 0 and _is_compiling():
                self._seconds_left -= LIFE_INTERVAL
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


def _answer(end: socket.socket, host: Host) -> None:
    """Be the worker's end: reply to each message under its number, until the parent hangs up.

    During a long request, it sends signs of life. Like all that arrives, they start the parent's timeout again.
    """
    writing = threading.Lock()

    def show_life() -> None:
        with writing, contextlib.suppress(OSError):
            end.sendall(_SIGN_OF_LIFE)

    LifeWatch(host, show_life)
    with contextlib.suppress(ConnectionError):
        for number, message in _messages(end):
            reply = host.serve(message)
            with writing:
                end.sendall(HEADER.pack(number, len(reply)) + reply)


def _messages(end: socket.socket) -> Iterator[tuple[int, bytes]]:
    with end.makefile("rb") as stream:
        while len(header := stream.read(HEADER.size)) == HEADER.size:
            number, size = HEADER.unpack(header)
            if len(message := stream.read(size)) == size:
                yield number, message


def _yield_to_parent() -> None:
    """Keep a woken worker from taking the parent's core before it has woken the other workers."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _die_with_parent() -> None:
    """Exit when standard input, which only the parent can write to, closes."""
    lifeline = os.dup(0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)

    def watch() -> None:
        os.read(lifeline, 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    if sys.platform == "linux":
        import fcntl

        # The thread cannot run while an env hangs in compiled code that holds the GIL. This has
        # the kernel send the worker, and any process that it started, a fatal SIGIO instead.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)
