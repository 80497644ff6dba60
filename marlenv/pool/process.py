"""The backend of worker processes on this machine.

Workers are plain subprocesses, not `multiprocessing` ones, so they never run the user's main
module again. They share one file that has no name, so it cannot outlive the processes that use it.
"""

import contextlib
import mmap
import os
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Sequence
from typing import IO, Any

from marlenv._errors import TooLargeError
from marlenv._limits import require_room
from marlenv.data.frames import Buffers
from marlenv.data.layout import Layout
from marlenv.pool import memfd
from marlenv.pool.dispatch import Backend, Connection, File, WorkerLost, import_path
from marlenv.pool.host import Request, pack, unpack
from marlenv.pool.worker import HEADER

_CHUNK = 1 << 16
_WORKER_BYTES = 25e6  # The least that a worker takes for itself: Python, NumPy and Gymnasium.
_START = "import sys; sys.path[:] = sys.argv[3:]; from marlenv.pool.worker import main; main(*map(int, sys.argv[1:3]))"
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class Channel:
    """The parent's end of a worker's socket. It never blocks, and keeps every byte wherever an interrupt lands.

    Python handles a signal only between its own instructions. In `list.extend(map(call, ...))` there is none
    between the system call and the keeping of its result, and all other changes here are single assignments.
    """

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(False)
        self.socket = end
        self._outbox: tuple[memoryview, list[int]] = memoryview(b""), []  # The bytes, and the sizes sent of them.
        self._inbox: tuple[list[bytes], int, int] = [], 0, 0  # The chunks, how many are measured, and their size.

    @property
    def has_unsent(self) -> bool:
        """Whether `flush` has work left."""
        return len(self._unsent()) > 0

    @property
    def has_message(self) -> bool:
        """Whether a whole message has been read."""
        chunks, measured, size = self._inbox
        size += sum(map(len, chunks[measured:]))
        self._inbox = chunks, len(chunks), size
        if size < HEADER.size:
            return False
        start = chunks[0] if len(chunks[0]) >= HEADER.size else b"".join(chunks[: HEADER.size])
        length: int = HEADER.unpack_from(start)[1]
        return size >= HEADER.size + length

    def send(self, number: int, message: bytes) -> None:
        """Queue a message, and write as much as the socket takes."""
        self._outbox = memoryview(b"".join([self._unsent(), HEADER.pack(number, len(message)), message])), []
        self.flush()

    def flush(self) -> None:
        """Write as much as the socket takes."""
        with contextlib.suppress(BlockingIOError):
            while unsent := self._unsent():
                self._outbox = unsent, []
                self._outbox[1].extend(map(self.socket.send, [unsent]))
            self._outbox = memoryview(b""), []

    def deliver(self, take: Callable[[int, bytes], None]) -> None:
        """Read what has come, and pass on each whole message. Raises `EOFError` after the last."""
        with contextlib.suppress(BlockingIOError):
            while not self.has_message:
                chunks = self._inbox[0]
                chunks.extend(map(self.socket.recv, [_CHUNK]))
                if not chunks[-1]:
                    raise EOFError
        while self.has_message:
            data = b"".join(self._inbox[0])
            number, size = HEADER.unpack_from(data)
            if size:
                take(number, data[HEADER.size : HEADER.size + size])
            rest = data[HEADER.size + size :]
            self._inbox = [rest] if rest else [], 0, 0

    def _unsent(self) -> memoryview:
        data, sent = self._outbox
        return data[sum(sent) :]


class ProcessConnection(Connection):
    """One worker process. Its standard input is a lifeline: it exits when that closes."""

    def __init__(self, memory: IO[bytes], board: memfd.Board | None, folder: str) -> None:
        ours, theirs = socket.socketpair()
        self.channel, self._killed = Channel(ours), False
        with theirs:
            handles, settings = _inherit(theirs.fileno(), memory.fileno())
            if board is not None:
                settings["pass_fds"] += (board.number,)
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, handles), *import_path(folder)],
                stdin=subprocess.PIPE,
                cwd=folder if os.path.isdir(folder) else None,
                **settings,
            )
        self.pid = self.process.pid
        _CONNECTIONS.add(self)

    def send(self, number: int, request: Request) -> None:
        message = pack(request)
        try:
            self.channel.send(number, message)
        except OSError:
            raise self._lost() from None

    @property
    def has_unsent(self) -> bool:
        return self.channel.has_unsent

    def deliver(self, file: File) -> None:
        exited = self.process.returncode is not None and not self.channel.has_message
        try:
            self.channel.deliver(lambda number, message: file(number, unpack(message)))
            self.channel.flush()
        except (EOFError, OSError):
            exited = True
        if exited:
            raise self._lost()

    def kill(self) -> None:
        if sys.platform != "win32" and not self._killed:
            with contextlib.suppress(OSError):  # The worker leads a group, with the processes that its envs started.
                os.killpg(self.process.pid, signal.SIGKILL)
        self._killed = True
        self.process.kill()
        self.let_go()
        self.process.wait()

    def let_go(self) -> None:
        """Close this process's ends of the socket and the lifeline."""
        self.channel.socket.close()
        if self.process.stdin is not None:
            self.process.stdin.close()

    def _lost(self) -> WorkerLost:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(0.5)
        code = self.process.returncode
        if code is None:
            return WorkerLost(f"(pid {self.pid}) closed its socket")
        cause = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
        return WorkerLost(f"(pid {self.pid}) died with {cause}")


class ProcessBackend(Backend[ProcessConnection]):
    """Workers write into shared memory, and only ids and results travel through their sockets."""

    def __init__(self, num_workers: int) -> None:
        advice = "Use about one for each core."
        require_room(num_workers * _WORKER_BYTES, f"num_workers={num_workers:,}", advice, processes=num_workers)
        _fill_standard_streams()
        self._memory = _nameless_file()
        self.board = memfd.Board() if memfd.ARE_AVAILABLE else None
        self._folder = os.getcwd()  # Where a restarted worker finds what the first ones found.

    def allocate(self, layout: Layout, num_envs: int) -> Buffers:
        size = Buffers.size(layout, num_envs)
        try:
            # Claim every page now. One found missing later would be a bus error, not an exception.
            zeros = bytes(1 << 20)
            for start in range(0, size, len(zeros)):
                self._memory.write(zeros[: size - start])
            self._memory.flush()
            self.buffers = Buffers(layout, range(num_envs), mmap.mmap(self._memory.fileno(), size))
        except OSError as error:
            raise TooLargeError(
                f"There is no room for {size / 1e6:.0f} MB of shared memory ({error}). "
                "Use fewer envs, free some memory, or pass num_workers=0."
            ) from error
        return self.buffers

    def launch(self, envs: range) -> ProcessConnection:
        return ProcessConnection(self._memory, self.board, self._folder)

    def wait(self, connections: Sequence[ProcessConnection], timeout: float) -> list[ProcessConnection]:
        if ready := [connection for connection in connections if connection.channel.has_message]:
            return ready
        with _Selector() as selector:
            for connection in connections:
                writing = selectors.EVENT_WRITE if connection.channel.has_unsent else 0
                selector.register(connection.channel.socket, selectors.EVENT_READ | writing, connection)
            if ready := [key.data for key, _ in selector.select(timeout)]:
                return ready
        # A child of the env may hold a dead worker's socket open.
        return [connection for connection in connections if connection.process.poll() is not None]

    def close(self, connections: Sequence[ProcessConnection], grace: float) -> None:
        deadline = time.monotonic() + grace
        try:
            for connection in connections:
                with contextlib.suppress(OSError):
                    connection.channel.socket.shutdown(socket.SHUT_RDWR)
            for connection in connections:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    connection.process.wait(max(0, deadline - time.monotonic()))
        finally:
            for connection in connections:
                connection.kill()
            with contextlib.suppress(OSError):
                self._memory.close()
            if self.board is not None:
                self.board.close()
            vars(self).pop("buffers", None)


def _fill_standard_streams() -> None:
    """Open any standard stream that is closed, so that no socket or memory of ours takes its number."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _nameless_file() -> IO[bytes]:
    """A file in memory where the system has those, whatever the size of /dev/shm, else on disk."""
    if memfd.ARE_AVAILABLE:
        with contextlib.suppress(OSError):
            return open(memfd.create("marlenv"), "r+b")
    return tempfile.TemporaryFile()


def _inherit(connection: int, file: int) -> tuple[list[int], dict[str, Any]]:
    """The numbers by which a child knows a socket and a file, and the `Popen` settings that pass them.

    The settings also keep Ctrl-C from reaching the child: the parent decides when it ends.
    """
    if sys.platform == "win32":
        import msvcrt

        handles = [connection, msvcrt.get_osfhandle(file)]
        for handle in handles:
            os.set_handle_inheritable(handle, True)
        info = subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles})
        return handles, {"startupinfo": info, "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return [connection, file], {"pass_fds": (connection, file), "start_new_session": True}


def _let_go_in_fork() -> None:
    """Keep a fork of the parent, such as a data loader's, from holding the lifelines open."""
    for connection in _CONNECTIONS:
        connection.let_go()


_CONNECTIONS: weakref.WeakSet[ProcessConnection] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_fork)
