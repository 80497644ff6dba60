"""Numbered messages over a socket."""

import contextlib
import socket
import struct
import threading
from collections.abc import Callable, Iterator

from marlenv.pool.life import LifeWatch
from marlenv.pool.server import Server

_HEADER = struct.Struct("<QQ")  # The number of the message, and its length.
_CHUNK = 1 << 16
_SIGN_OF_LIFE = _HEADER.pack(0, 0)  # No reply is empty.


class Channel:
    """The parent's end. It never blocks, and keeps every byte wherever an interrupt lands.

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
        if size < _HEADER.size:
            return False
        start = chunks[0] if len(chunks[0]) >= _HEADER.size else b"".join(chunks[: _HEADER.size])
        length: int = _HEADER.unpack_from(start)[1]
        return size >= _HEADER.size + length

    def send(self, number: int, message: bytes) -> None:
        """Queue a message, and write as much as the socket takes."""
        self._outbox = memoryview(b"".join([self._unsent(), _HEADER.pack(number, len(message)), message])), []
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
            number, size = _HEADER.unpack_from(data)
            if size:
                take(number, data[_HEADER.size : _HEADER.size + size])
            rest = data[_HEADER.size + size :]
            self._inbox = [rest] if rest else [], 0, 0

    def _unsent(self) -> memoryview:
        data, sent = self._outbox
        return data[sum(sent) :]


def answer(end: socket.socket, server: Server) -> None:
    """Be the worker's end: reply to each message under its number, until the parent hangs up.

    During a long request, it sends signs of life. Like all that arrives, they start the parent's timeout again.
    """
    writing = threading.Lock()

    def show_life() -> None:
        with writing, contextlib.suppress(OSError):
            end.sendall(_SIGN_OF_LIFE)

    LifeWatch(server, show_life)
    with contextlib.suppress(ConnectionError):
        for number, message in _messages(end):
            reply = server.serve(message)
            with writing:
                end.sendall(_HEADER.pack(number, len(reply)) + reply)


def _messages(end: socket.socket) -> Iterator[tuple[int, bytes]]:
    with end.makefile("rb") as stream:
        while len(header := stream.read(_HEADER.size)) == _HEADER.size:
            number, size = _HEADER.unpack(header)
            if len(message := stream.read(size)) == size:
                yield number, message
