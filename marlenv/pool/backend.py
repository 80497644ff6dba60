"""How a pool reaches its workers, and the backend whose one worker is this process."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import Generic, TypeVar

from marlenv.layout.layout import Layout
from marlenv.pool.base import Buffers
from marlenv.pool.host import Host, Reply, Request


class LinkLost(Exception):
    """The worker behind a link is gone. The message says how."""


class Link(ABC):
    """The way to one `Host`. Requests are answered in order."""

    pid: int | None = None
    """The worker's process id, if it is another process on this machine."""

    @abstractmethod
    def send(self, request: Request) -> None:
        """Hand over a request. Raises `LinkLost`."""

    @abstractmethod
    def receive(self) -> Reply:
        """The oldest reply, once `Backend.wait` has named this link. Raises `LinkLost`."""

    @abstractmethod
    def kill(self) -> None:
        """End the worker at once, and free what it held."""


LinkType = TypeVar("LinkType", bound=Link)


class Backend(ABC, Generic[LinkType]):
    """Starts workers, and owns the buffers that their data arrives in."""

    buffers: Buffers

    def allocate(self, layout: Layout, num_envs: int) -> Buffers:
        """Make the buffers."""
        self.buffers = Buffers(layout, num_envs)
        return self.buffers

    @abstractmethod
    def launch(self) -> LinkType:
        """Start a worker, without waiting for it."""

    @abstractmethod
    def wait(self, links: Sequence[LinkType], timeout: float) -> list[LinkType]:
        """Sleep until some of `links` have a reply or are lost, and return those."""

    @abstractmethod
    def close(self, links: Sequence[LinkType], grace: float) -> None:
        """Give the workers `grace` seconds to close their envs, then end them."""


class InlineLink(Link):
    """A host in this process, which runs each request as it is sent."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._replies: deque[Reply] = deque()

    def send(self, request: Request) -> None:
        self._replies.append(self._host.handle(request))

    def receive(self) -> Reply:
        return self._replies.popleft()

    def kill(self) -> None:
        self._host.close()


class InlineBackend(Backend[InlineLink]):
    """The backend of `num_workers=0`."""

    def launch(self) -> InlineLink:
        return InlineLink(Host(lambda layout, num_envs: self.buffers))

    def wait(self, links: Sequence[InlineLink], timeout: float) -> list[InlineLink]:
        return list(links)

    def close(self, links: Sequence[InlineLink], grace: float) -> None:
        for link in links:
            link.kill()
