"""How a pool reaches its workers, and the backend whose one worker is this process."""

import contextlib
import os
import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

import psutil

from marlenv.data.frames import Buffers
from marlenv.data.layout import Layout
from marlenv.pool.memfd import Board
from marlenv.pool.server import Reply, Request, Server

File = Callable[[int, Reply], None]
"""Takes a reply, with the number of the request that it answers."""


class WorkerLost(Exception):
    """The worker behind a connection is gone. The message says how."""


class Connection(ABC):
    """The way to one `Server`. Requests are answered in order, and an interrupt never tears one."""

    pid: int | None = None
    """The worker's process id, if it is another process on this machine."""

    @abstractmethod
    def send(self, number: int, request: Request) -> None:
        """Hand over a request, without waiting for the worker to take it. Raises `WorkerLost`."""

    @abstractmethod
    def deliver(self, file: File) -> None:
        """Pass on what has arrived, once `Backend.wait` has named this connection. Raises `WorkerLost`.

        A reply is forgotten only after `file` returns, so an interrupt can repeat it but not lose it.
        """

    @property
    def has_unsent(self) -> bool:
        """Whether a request is still on its way, and needs `deliver` to go on."""
        return False

    def showed_life(self) -> bool:
        """Whether a silent worker has got on with its oldest request since this was last asked. See `LifeWatch`.

        A worker that can say so unasked is never silent while it gets on.
        """
        return False

    def is_stopped(self) -> bool:
        """Whether the worker's process is known to be suspended."""
        with contextlib.suppress(psutil.Error):
            return self.pid is not None and psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        return False

    @abstractmethod
    def kill(self) -> None:
        """End the worker at once, and free what it held. Doing so again is harmless."""


ConnectionType = TypeVar("ConnectionType", bound=Connection)


class Backend(ABC, Generic[ConnectionType]):
    """Starts workers, and owns the buffers that their data arrives in."""

    buffers: Buffers
    in_process = False
    on_this_machine = True
    board: Board | None = None
    """Where to post memory for the workers, if they can share more than the buffers."""

    def prepare(self, num_workers: int) -> None:
        """Get ready to launch that many workers."""

    def allocate(self, layout: Layout, num_envs: int) -> Buffers:
        """Make the buffers."""
        self.buffers = Buffers(layout, range(num_envs))
        return self.buffers

    @abstractmethod
    def launch(self, envs: range) -> ConnectionType:
        """Start a worker for these envs, without waiting for it."""

    @abstractmethod
    def wait(self, connections: Sequence[ConnectionType], timeout: float) -> list[ConnectionType]:
        """Sleep until some of `connections` have news or are lost, and return those."""

    @abstractmethod
    def close(self, connections: Sequence[ConnectionType], grace: float) -> None:
        """Give the workers `grace` seconds to close their envs, then end them."""


def import_path(folder: str) -> list[str]:
    """`sys.path` for a worker. Entries that lead into `folder` become absolute, and those for path hooks stay."""
    return [
        os.path.join(folder, entry) if os.path.exists(Path(folder, *Path(entry).parts[:1])) else entry
        for entry in map(str, sys.path)
    ]


class InlineConnection(Connection):
    """A server in this process, which runs each request as it is sent."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.replies: deque[tuple[int, Reply]] = deque()

    def send(self, number: int, request: Request) -> None:
        self.replies.append((number, self.server.handle(request)))

    def deliver(self, file: File) -> None:
        while self.replies:
            file(*self.replies[0])
            self.replies.popleft()

    def kill(self) -> None:
        self.server.close()


class InlineBackend(Backend[InlineConnection]):
    """The backend of `num_workers=0`, and of a worker's own pool, whose `server` has its envs already."""

    in_process = True

    def __init__(self, server: Server | None = None) -> None:
        self._server = server

    def launch(self, envs: range) -> InlineConnection:
        return InlineConnection(self._server or Server(lambda layout, envs, num_envs: self.buffers))

    def wait(self, connections: Sequence[InlineConnection], timeout: float) -> list[InlineConnection]:
        return [connection for connection in connections if connection.replies]

    def close(self, connections: Sequence[InlineConnection], grace: float) -> None:
        for connection in connections:
            connection.kill()
