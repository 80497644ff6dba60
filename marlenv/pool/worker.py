"""The main function of a worker process."""

import contextlib
import mmap
import os
import socket
import sys
import threading

from marlenv.data.frames import Buffers
from marlenv.data.layout import Layout
from marlenv.pool.channel import answer
from marlenv.pool.server import Server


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

    server = Server(map_buffers)
    answer(connection, server)
    server.close()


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
