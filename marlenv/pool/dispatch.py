"""Routing a call to the hosts that hold its envs, and noticing workers that do not answer.

A request is sent first and noted second, and its reply carries its number. An interrupt between the two
leaves a reply that nobody waits for, which is dropped. No later reply can be mistaken for another.
"""

import contextlib
import functools
import itertools
import math
import os
import sys
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import psutil

from marlenv._errors import EnvStateError, WorkerError
from marlenv._warnings import Warner
from marlenv.data.frames import NO_IDS, Buffers
from marlenv.data.layout import Layout
from marlenv.data.leaves import Array
from marlenv.data.values import name_envs
from marlenv.envs.pettingzoo.infos import OtherInfo, shifted
from marlenv.pool.host import Failure, Host, Reply, Request
from marlenv.pool.memfd import Board
from marlenv.pool.settings import places_by_label

CLOSED = "The env is closed. Make a new one."

_GRACE = 3.0  # Seconds for workers to close their envs.
_HEARTBEAT = 0.5  # The longest sleep between looks at whether the workers are alive.
# The requests that start a worker up, and the seconds of silence that each is forgiven while the process can run.
_START_UP = {"study": math.inf, "build": math.inf, "attach": math.inf, "prepare": 600.0}

File = Callable[[int, Reply], None]
"""Takes a reply, with the number of the request that it answers."""


class WorkerLost(Exception):
    """The worker behind a connection is gone. The message says how."""


class Connection(ABC):
    """The way to one worker's `Host`. Requests are answered in order, and an interrupt never tears one."""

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


@dataclass(eq=False)
class Worker:
    """One connection, and the jobs that wait for it by the number of their request."""

    index: int
    envs: range
    connection: Connection
    jobs: dict[int, "Job"] = field(default_factory=dict)
    since: float = 0.0  # When it could start on its oldest job, or last showed life.
    fate: str | None = None  # How it was lost.
    parcels: frozenset[str] = frozenset()  # The names of those that it is known to hold.


@dataclass(eq=False)
class Job:
    """One host's share of a call: the envs `ids`, which lie at `places` among those of the call.

    Without a `worker`, it was done in this process, and has its reply from the start.
    """

    worker: Worker | None
    ids: Array
    places: Any = None
    reply: Reply | None = None
    timeout: float = math.inf
    patience: float = 0.0  # What is left of its time for starting up.

    @property
    def first(self) -> int:
        """The env that the ids in its reply count from."""
        return 0 if self.worker is None else self.worker.envs.start

    @property
    def is_lost(self) -> bool:
        """Whether its worker went without a reply."""
        return self.reply is None and self.worker is not None and self.worker.fate is not None

    @property
    def is_over(self) -> bool:
        """Whether it has its reply, or will never get one."""
        return self.reply is not None or self.is_lost

    @property
    def result(self) -> Any:
        """What the call returned, if it did."""
        return self.reply and self.reply.result

    @property
    def other_infos(self) -> list[OtherInfo]:
        """The other infos of the envs that did not fail, by their ids in the pool."""
        return shifted(self.reply.other_infos, envs=self.first) if self.reply and self.reply.other_infos else []

    @property
    def failures(self) -> list[Failure]:
        """What went wrong so far, by the envs' ids in the pool."""
        if self.reply is not None:
            return [
                replace(failure, ids=self.ids if failure.ids is None else failure.ids + self.first)
                for failure in self.reply.failures
            ]
        if (worker := self.worker) is not None and worker.fate is not None:
            return [Failure(self.ids, f"Worker {worker.index} {worker.fate}.", lost=worker.envs)]
        return []


class Dispatcher:
    """Makes calls on a pool's hosts: the one in this process, or one in each worker of a backend.

    Args:
        envs: The ids that users know the envs by. Those of a worker's own pool need not start at 0.
        restart: Failed envs are built again. Otherwise a failure is an error.

    Attributes:
        host: The host in this process, if there are no `workers`.
        is_closing: Set this to end, with an error, a call that another thread is making.
    """

    is_closing = False

    def __init__(
        self,
        where: Host | Backend[Any],
        envs: range,
        warner: Warner,
        *,
        num_workers: int = 0,
        timeout: float | None = None,
        restart: bool = False,
    ) -> None:
        self.envs, self.warner, self.restart = envs, warner, restart
        self.timeout = math.inf if timeout is None else timeout
        self.workers: list[Worker] = []
        self.host = where if isinstance(where, Host) else None
        self.close: Callable[[], object]
        if isinstance(where, Host):  # The env of a `PettingZooEnv` may be the user's own, so only they close it.
            self.close = where.close if where.is_single else weakref.finalize(self, _close, where, [], os.getpid())
            return
        where.prepare(num_workers)
        self.backend, self._numbers = where, itertools.count()
        self.close = weakref.finalize(self, _close, where, self.workers, os.getpid())
        size, larger = divmod(len(envs), num_workers)
        starts = [index * size + min(index, larger) for index in range(num_workers + 1)]
        self._worker_of = np.repeat(np.arange(num_workers, dtype=np.int16), np.diff(starts))
        for index, own in enumerate(itertools.starmap(range, itertools.pairwise(starts))):
            self.workers.append(Worker(index, own, where.launch(own)))

    def submit(self, method: str, ids: Array, each: Mapping[str, Any], **shared: Any) -> list[Job]:
        """Start a call. The arguments in `each` have an entry for every id, or are None."""
        if not len(ids):
            return []
        if self.host is not None:
            self._require_open()
            arguments = {**each, **shared, **({"envs": range(len(self.envs))} if method in _START_UP else {})}
            reply = self.host.run(method, ids.astype(np.intp), arguments)
            self.warn(reply.warnings)
            return [Job(None, ids, slice(None), reply)]
        jobs = []
        for places in [slice(None)] if len(self.workers) == 1 else places_by_label(self._worker_of[ids]):
            own = ids[places]
            arguments = entries_at(each, places) | shared
            jobs.append(self.send(self.workers[self._worker_of[own[0]]], method, own, arguments))
            jobs[-1].places = places
        return jobs

    def send(
        self,
        worker: Worker,
        method: str,
        ids: Array,
        arguments: dict[str, Any],
        parcels: Mapping[str, bytes] | None = None,
    ) -> Job:
        """Start one worker's share of a call."""
        self._require_open()
        job, number = Job(worker, ids, timeout=self.timeout, patience=_START_UP.get(method, 0.0)), next(self._numbers)
        if worker.fate is not None:
            return job
        if method in _START_UP:
            arguments["envs"] = worker.envs
        try:
            own = np.subtract(ids, worker.envs.start, dtype=np.intp)  # One dtype, so kernels compile once.
            worker.connection.send(number, Request(method, own, arguments, parcels))
        except WorkerLost as lost:
            self._lose(worker, str(lost))
            return job
        if not worker.jobs:
            worker.since = time.monotonic()
        worker.jobs[number] = job
        return job

    def flush(self) -> None:
        """Wait until the workers have all that was sent, so that they can work while this process does not look."""
        while any(worker.jobs and worker.connection.has_unsent for worker in self.workers):
            self.pump()

    def finish(self, jobs: list[Job], *, patient: bool) -> list[Failure]:
        """Wait for `jobs`, and return their failures. Unless `patient`, stop as soon as a worker is lost."""
        while not all(job.is_over for job in jobs):
            if not patient and any(job.is_lost for job in jobs):
                break
            self.pump()
        return [failure for job in jobs for failure in job.failures]

    def require_success(self, jobs: list[Job]) -> None:
        """Wait for `jobs`, and raise if one fails."""
        if failures := self.finish(jobs, patient=False):
            raise _earliest(failures).refusal or self.error(failures)

    def error(self, failures: list[Failure], preface: str = "") -> WorkerError:
        """The error that names all the failed envs, and tells of the first."""
        ids = (
            np.union1d(failed_ids(failures), [i for failure in failures for i in failure.lost]).astype(int)
            + self.envs.start
        )
        first = _earliest(failures)
        advice = " Pass on_failure='restart' to survive this." if first.lost and not self.restart else ""
        who = f"Env {ids[0]}" if len(ids) == 1 else name_envs(ids)
        if first.seed is not None:
            advice += f"\nThe episode of env {first.ids[0] + self.envs.start} had the seed {first.seed}."
        error = WorkerError(f"{preface}{who} failed. {first.message}{advice}", ids, first.seed, first.actions)
        error.__cause__ = first.cause
        return error

    def warn(self, warnings: Iterable[tuple[Hashable, str]]) -> None:
        """Pass on a host's warnings."""
        for warning in warnings:
            self.warner.warn(*warning)

    def pump(self, timeout: float = math.inf) -> bool:
        """Wait a while for replies, and file them. Says whether there was any news."""
        self._require_open()
        busy = {worker.connection: worker for worker in self.workers if worker.jobs and worker.fate is None}
        if not busy:
            return False
        deadlines = {worker: worker.since + next(iter(worker.jobs.values())).timeout for worker in busy.values()}
        pause = min(timeout, _HEARTBEAT, min(deadlines.values()) - time.monotonic())
        ready = self.backend.wait(list(busy), max(0, pause))
        self._require_open()
        for connection in ready:
            try:
                connection.deliver(functools.partial(self._file, busy[connection]))
            except WorkerLost as lost:
                self._lose(busy[connection], str(lost))
            busy[connection].since = time.monotonic()
        if not ready:
            for worker in (worker for worker, deadline in deadlines.items() if time.monotonic() >= deadline):
                job = next(iter(worker.jobs.values()))
                if job.patience > 0 and not worker.connection.is_stopped():
                    worker.since, job.patience = time.monotonic(), job.patience - job.timeout
                elif worker.connection.showed_life():
                    worker.since = time.monotonic()
                else:
                    self._lose(worker, f"gave no answer within worker_timeout={self.timeout:g} s, and was ended")
        return bool(ready)

    def relaunch(self, worker: Worker) -> None:
        """Start a new worker, without envs, in the place of a lost one."""
        self._require_open()
        worker.connection.kill()
        self.workers[worker.index] = Worker(worker.index, worker.envs, self.backend.launch(worker.envs))

    def _require_open(self) -> None:
        if self.is_closing:
            raise EnvStateError(CLOSED)

    def _file(self, worker: Worker, number: int, reply: Reply) -> None:
        if job := worker.jobs.get(number):
            job.reply = reply
            del worker.jobs[number]
        self.warn(reply.warnings)

    @staticmethod
    def _lose(worker: Worker, how: str) -> None:
        worker.fate = how
        worker.jobs.clear()
        worker.connection.kill()


def entries_at(each: Mapping[str, Any], places: Any) -> dict[str, Any]:
    """Some envs' share of the arguments that have an entry for every env of a call."""
    return {name: None if entries is None else entries[places] for name, entries in each.items()}


def failed_ids(failures: list[Failure]) -> Array:
    """The envs of all these failures, in order."""
    return np.unique(np.concatenate([NO_IDS, *(failure.ids for failure in failures)]))


def _earliest(failures: list[Failure]) -> Failure:
    return min(failures, key=lambda failure: failure.ids.min())


def _close(where: Host | Backend[Any], workers: list[Worker], owner: int) -> None:
    if os.getpid() != owner:  # This is a fork of the parent.
        return
    if isinstance(where, Host):
        where.close()
        return
    for worker in workers:
        worker.fate = worker.fate or "was closed"
    where.close([worker.connection for worker in workers], _GRACE)
    workers.clear()
