"""The backend of Ray actors. They share no memory, so rows travel with requests and replies."""

import os
import pickle
import socket
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from marlenv._errors import ArgumentError, MissingPackageError
from marlenv.layout.layout import Layout
from marlenv.layout.leaves import Array
from marlenv.pool.backend import Backend, Link, LinkLost
from marlenv.pool.base import Buffers
from marlenv.pool.host import Host, Reply, Request, pack

try:
    import ray
except ImportError as error:
    raise MissingPackageError.of("backend='ray'", error, "ray") from error


class Actor:
    """A host with buffers of its own."""

    def __init__(self, path: list[str]) -> None:
        sys.path.extend(entry for entry in path if entry not in sys.path)
        self._host = Host(Buffers)

    def locate(self) -> tuple[str, int]:
        """The machine and process that the actor runs in."""
        return socket.gethostname(), os.getpid()

    def serve(self, message: bytes, ids: list[int], actions: Array | None) -> tuple[bytes, Any, Any]:
        """Run a request. The rows of `ids` go back with the reply, and the final rows of those reset."""
        buffers = self._host.buffers
        if buffers is None or not ids:
            return self._host.serve(message), None, None
        if actions is not None:
            buffers.rows[ids, buffers.rows.shape[1] - actions.shape[1] :] = actions
        reply = self._host.serve(message)
        restarted = [i for i in ids if actions is not None and buffers.views[("is_init",)][i, 0]]
        return reply, buffers.rows[ids], (restarted, buffers.final_rows[restarted])

    def close(self) -> None:
        """Close the envs."""
        self._host.close()


class RayLink(Link):
    """One actor."""

    def __init__(self, backend: "RayBackend", actor: Any) -> None:
        self.actor = actor
        self.pending: deque[tuple[Any, list[int]]] = deque()
        self._backend = backend
        self._location = actor.locate.remote()

    def send(self, request: Request) -> None:
        method, arguments = request
        ids = list(arguments) if method in ("reset", "step") else []
        actions = self._backend.buffers.rows[ids, self._backend.frame_size :] if method == "step" else None
        self.pending.append((self.actor.serve.remote(pack(request), ids, actions), ids))

    def receive(self) -> Reply:
        future, ids = self.pending.popleft()
        try:
            message, rows, finals = ray.get(future)
            if self._location is not None:
                (machine, pid), self._location = ray.get(self._location), None
                self.pid = pid if machine == socket.gethostname() else None
        except ray.exceptions.RayError as error:
            raise LinkLost(f"(a Ray actor) died: {error}") from None
        if rows is not None:
            self._backend.buffers.rows[ids] = rows
            self._backend.buffers.final_rows[finals[0]] = finals[1]
        return pickle.loads(message)  # type: ignore[no-any-return]

    def kill(self) -> None:
        if ray.is_initialized():
            ray.kill(self.actor)


class RayBackend(Backend[RayLink]):
    """Uses the Ray that is running in this process, or else whatever `ray.init()` finds or starts."""

    frame_size: int

    def __init__(self, actor_options: Mapping[str, Any]) -> None:
        try:
            self._actor_class: Any = ray.remote(Actor).options(**actor_options)
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"Ray refused actor_options: {error}") from error
        if not ray.is_initialized():
            ray.init()

    def allocate(self, layout: Layout, num_envs: int) -> Buffers:
        self.frame_size = layout.frame_size
        return super().allocate(layout, num_envs)

    def launch(self) -> RayLink:
        return RayLink(self, self._actor_class.remote(list(map(str, sys.path))))

    def wait(self, links: Sequence[RayLink], timeout: float) -> list[RayLink]:
        oldest = {link.pending[0][0]: link for link in links}
        ready, _ = ray.wait(list(oldest), timeout=timeout)
        return [oldest[future] for future in ready]

    def close(self, links: Sequence[RayLink], grace: float) -> None:
        if links and ray.is_initialized():
            ray.wait([link.actor.close.remote() for link in links], num_returns=len(links), timeout=grace)
        for link in links:
            link.kill()
