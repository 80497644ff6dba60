"""Linux's files in memory, which have no name and do not count against /dev/shm."""

import array
import contextlib
import ctypes
import os
import socket
import sys
from collections.abc import Iterator, Sequence

# conda's Python is built without `os.memfd_create`, even where the C library has it.
_LIBC = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
_CLOSE_ON_EXEC = 1
_MESSAGE_BYTES = 4096

ARE_AVAILABLE = hasattr(_LIBC, "memfd_create")


def create(label: str) -> int:
    """The descriptor of a new, empty one."""
    assert _LIBC is not None
    descriptor: int = _LIBC.memfd_create(label.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class Board:
    """Where the parent posts files for its workers, which may not be allowed to open them under /proc.

    It is a socket that holds one message. Workers only peek at that, so it serves them all, and restarted ones too.

    Attributes:
        number: The descriptor that workers inherit.
    """

    def __init__(self) -> None:
        self._writing, self._reading = socket.socketpair(type=socket.SOCK_DGRAM)
        self._reading.setblocking(False)
        self.number = self._reading.fileno()

    def post(self, names: Sequence[str], descriptors: Sequence[int], topic: str = "batch") -> None:
        """Put up these files, under names without spaces, in place of the last of their `topic`."""
        with _peek(self.number) as old:
            files = {label: one for label, one in old.items() if not label.startswith(f"{topic}:")}
            files |= {f"{topic}:{name}": one for name, one in zip(names, descriptors, strict=True)}
            self._clear()
            socket.send_fds(self._writing, [" ".join(files).encode()], list(files.values()))

    def close(self) -> None:
        """Let go of the files, even if a fork still has the socket."""
        with self._writing, self._reading, contextlib.suppress(OSError):
            self._clear()

    def _clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._reading.recv(1, socket.MSG_DONTWAIT)


@contextlib.contextmanager
def posted(board: int) -> Iterator[dict[str, int]]:
    """In a worker, the descriptors of the files on a `Board`, by name."""
    with _peek(board) as files:
        yield {label.partition(":")[2]: descriptor for label, descriptor in files.items()}


@contextlib.contextmanager
def _peek(board: int) -> Iterator[dict[str, int]]:
    names, rights = b"", list[tuple[int, int, bytes]]()
    with socket.socket(fileno=os.dup(board)) as reading, contextlib.suppress(BlockingIOError):
        reading.setblocking(False)  # Under `socket.setdefaulttimeout` it would wait for a message.
        names, rights, _, _ = reading.recvmsg(_MESSAGE_BYTES, _MESSAGE_BYTES, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    descriptors = [descriptor for _, _, data in rights for descriptor in array.array("i", data)]
    try:
        yield dict(zip(names.decode().split(), descriptors, strict=False))  # Fewer come if this process has no room.
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
