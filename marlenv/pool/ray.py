"""The backend of Ray actors. They share no memory, so frames travel with requests and replies."""

import os
import socket
import sys
import time
import uuid
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from marlenv._errors import ArgumentError, EnvStateError, MissingPackageError
from marlenv._warnings import Warner
from marlenv.data.frames import NO_IDS
from marlenv.data.leaves import Array, Arrays
from marlenv.pool.dispatch import Backend, Connection, File, WorkerLost, import_path
from marlenv.pool.host import Host, Request, pack, unpack
from marlenv.pool.worker import LifeWatch

try:
    import ray
    from ray.experimental import internal_kv
except ImportError as error:
    raise MissingPackageError.of("backend='ray'", error, "ray") from error

_WRITE_FRAMES = ("reset", "step_sent", "restore", "play")
_SLOW_START = 10.0  # Seconds after which an actor that has not started gets a warning.
_LEAST_PATIENCE = 60.0  # Seconds that it gets to start, however short `worker_timeout` is.
_FIXED_OPTIONS = {  # The one value that each may have, and what any other would do.
    "max_restarts": (0, "Ray would restart a worker without its envs. Pass on_failure='restart' instead"),
    "max_task_retries": (0, "Ray could run a step twice. Pass on_failure='restart' instead"),
    "max_concurrency": (1, "A worker's calls would overlap. Use more workers instead"),
    "allow_out_of_order_execution": (False, "A worker's calls would run out of order. Leave it out"),
}

Moved = tuple[Array, list[Array]]
"""Some envs, and what `Frames.take` gave for them."""


class RayHost:
    """An actor: a host with buffers of its own.

    A busy actor answers nothing, so it leaves its signs of life in Ray's key-value store, under `key`.
    """

    def __init__(self, path: list[str], key: bytes) -> None:
        sys.path.extend(entry for entry in path if entry not in sys.path)
        self._host = Host()
        self._number = 0
        LifeWatch(self._host, lambda: internal_kv._internal_kv_put(key, f"{self._number} {time.monotonic()}"))

    def locate(self) -> tuple[str, int]:
        """The machine and process that the actor runs in."""
        return socket.gethostname(), os.getpid()

    def serve(
        self, number: int, message: bytes, ids: Array, actions: Arrays, plays: bool, **parcels: bytes
    ) -> tuple[bytes, list[Moved], list[Array]]:
        """Run a request. The current frames of `ids` go back with the reply, and the final ones of those reset.

        If it `plays` a batch, its arrays lie beside the reply, where the parent reads them without a copy.
        """
        self._number, buffers, bulk = number, self._host.buffers, list[Any]()
        if buffers is None or not len(ids):
            return self._host.serve(message, parcels), [], []
        for key, action in actions.items():
            buffers.current.arrays[key][ids] = action
        reply = self._host.serve(message, bulk=bulk if plays else None)
        restarted = ids[buffers.current.arrays[("is_init",)][ids, 0]] if actions else NO_IDS
        moved = [(ids, buffers.current.take(ids)), (restarted, buffers.final.take(restarted))]
        return reply, moved, [np.frombuffer(buffer.raw(), np.uint8) for buffer in bulk]

    def close(self) -> None:
        """Close the envs."""
        self._host.close()


class RayConnection(Connection):
    """One actor."""

    def __init__(self, backend: "RayBackend", actor: Any, envs: range, key: bytes) -> None:
        self.actor, self.launched = actor, time.monotonic()
        self.pending: deque[tuple[int, Any]] = deque()
        self.location = actor.locate.remote()  # Until the actor has started.
        self._backend, self._first = backend, envs.start
        self._key, self._last_report = key, b""

    def send(self, number: int, request: Request) -> None:
        self._require_ray()
        ids, actions = request.ids if request.method in _WRITE_FRAMES else NO_IDS, {}
        if request.method == "step_sent":
            frames = self._backend.buffers.current
            actions = {key: frames.arrays[key][ids + self._first] for key in frames.layout.actions}
        message, parcels = pack(request._replace(parcels=None)), self._backend.stored(request.parcels or {})
        self.pending.append(
            (number, self.actor.serve.remote(number, message, ids, actions, request.method == "play", **parcels))
        )

    def deliver(self, file: File) -> None:
        self._require_ray()
        if self.location is not None:
            self._locate()
            return
        number, future = self.pending[0]
        message, moved, bulk = _get(future)
        if moved:
            buffers = self._backend.buffers
            for frames, (ids, taken) in zip((buffers.current, buffers.final), moved, strict=True):
                frames.put(ids + self._first, taken)
        file(number, unpack(message, bulk))
        self.pending.popleft()

    def showed_life(self) -> bool:
        before, self._last_report = self._last_report, internal_kv._internal_kv_get(self._key) or b""
        return self._last_report != before and self._last_report.startswith(b"%d " % self.pending[0][0])

    def kill(self) -> None:
        if self._backend.is_running:
            ray.kill(self.actor)
            internal_kv._internal_kv_del(self._key)

    def _require_ray(self) -> None:
        if not self._backend.is_running:
            raise WorkerLost("(a Ray actor) went when Ray was shut down")

    def _locate(self) -> None:
        if not ray.wait([self.location], timeout=0)[0]:
            raise WorkerLost(f"was never started. {self._backend.shortage()}")
        machine, pid = _get(self.location)
        self.pid, self.location = pid if machine == socket.gethostname() else None, None


class RayBackend(Backend[RayConnection]):
    """Uses the Ray that is running in this process, or else whatever `ray.init()` finds or starts."""

    on_this_machine = False

    def __init__(self, actor_options: Mapping[str, Any], timeout: float | None) -> None:
        for name, (only, harm) in _FIXED_OPTIONS.items():
            if actor_options.get(name) not in (None, only):
                raise ArgumentError(f"actor_options cannot have {name}={actor_options[name]!r}. {harm}.")
        try:
            self._actor_class: Any = ray.remote(RayHost).options(
                **{**actor_options, "get_if_exists": False}  # An actor that exists holds other envs.
            )
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"Ray refused actor_options: {error}") from error
        self._options, self._warner = dict(actor_options), Warner()
        self._patience = float("inf") if timeout is None else max(timeout, _LEAST_PATIENCE)
        self._path = import_path(os.getcwd())
        self._stored: dict[str, Any] = {}

    def prepare(self, num_workers: int) -> None:
        name, is_shared = self._options.get("name"), self._options.get("get_if_exists")
        if (name and num_workers > 1) or (is_shared and not name):
            raise ArgumentError(
                f"Each of the num_workers={num_workers} workers needs a new actor of its own, so they cannot share "
                "a name or use one that exists. Leave name and get_if_exists out of actor_options."
            )
        if not ray.is_initialized():
            ray.init()
        self._session = _session()

    @property
    def is_running(self) -> bool:
        """Whether the Ray that the actors were started on is still there."""
        return bool(ray.is_initialized()) and _session() == self._session

    def shortage(self) -> str:
        """What to tell a user whose actors do not start."""
        return (
            f"Each actor asks for actor_options={self._options}, and Ray has {ray.available_resources()} free. "
            "Ask for less, use fewer workers, or add nodes."
        )

    def stored(self, parcels: Mapping[str, bytes]) -> dict[str, Any]:
        """References to these parcels in the object store. Those that the last worker got are there already."""
        if parcels:
            self._stored = {name: self._stored.get(name) or ray.put(parcel) for name, parcel in parcels.items()}
        return self._stored if parcels else {}

    def launch(self, envs: range) -> RayConnection:
        if not self.is_running:
            raise EnvStateError("Ray was shut down, and took the envs with it. Make a new VectorEnv.")
        key = f"marlenv-life-{uuid.uuid4()}".encode()
        try:
            return RayConnection(self, self._actor_class.remote(self._path, key), envs, key)
        except ValueError as error:
            raise ArgumentError(
                f"Ray refused actor_options={self._options}: {error} "
                "A worker needs a new actor, so even with get_if_exists, a name must be one that is free."
            ) from error

    def wait(self, connections: Sequence[RayConnection], timeout: float) -> list[RayConnection]:
        if not self.is_running:
            return list(connections)
        oldest = {connection.location or connection.pending[0][1]: connection for connection in connections}
        if ready := ray.wait(list(oldest), timeout=timeout)[0]:
            return [oldest[future] for future in ready]
        waited = {
            connection: time.monotonic() - connection.launched
            for connection in connections
            if connection.location is not None
        }
        if max(waited.values(), default=0) > _SLOW_START:
            self._warner.warn("placing", f"Ray has not yet placed {len(waited)} of the workers. {self.shortage()}")
        return [connection for connection, seconds in waited.items() if seconds > self._patience]

    def close(self, connections: Sequence[RayConnection], grace: float) -> None:
        if (started := [connection for connection in connections if connection.location is None]) and self.is_running:
            ray.wait(
                [connection.actor.close.remote() for connection in started], num_returns=len(started), timeout=grace
            )
        for connection in connections:
            connection.kill()


def _session() -> tuple[str, str]:
    context = ray.get_runtime_context()
    return context.get_job_id(), context.get_node_id()


def _get(future: Any) -> Any:
    try:
        return ray.get(future)
    except ray.exceptions.RayError as error:
        raise WorkerLost(f"(a Ray actor) died: {error}") from None
