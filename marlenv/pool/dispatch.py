"""Routing requests to the workers that hold their envs, and noticing workers that do not answer.

A request is sent first and noted second, and its reply carries its number. An interrupt between the two
leaves a reply that nobody waits for, which is dropped. No later reply can be mistaken for another.
"""

import functools
import itertools
import math
import os
import time
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from marlenv._errors import EnvStateError
from marlenv._warnings import Warner
from marlenv.data.leaves import Array
from marlenv.envs.pettingzoo.infos import OtherInfo, shifted
from marlenv.pool.backend import Backend, Connection, InlineConnection, WorkerLost
from marlenv.pool.base import CLOSED
from marlenv.pool.server import Failure, Reply, Request
from marlenv.pool.values import places_by_label

_GRACE = 3.0  # Seconds for workers to close their envs.
_HEARTBEAT = 0.5  # The longest sleep between looks at whether the workers are alive.
# The requests that start a worker up, and the seconds of silence that each is forgiven while the process can run.
_START_UP = {"study": math.inf, "build": math.inf, "attach": math.inf, "equip": 600.0}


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
    """One worker's share of a call: the envs `ids`, which lie at `places` among those of the call."""

    worker: Worker
    ids: Array
    places: Any
    timeout: float = math.inf
    reply: Reply | None = None
    patience: float = 0.0  # What is left of its time for starting up.

    @property
    def is_over(self) -> bool:
        """Whether it has its reply, or will never get one."""
        return self.reply is not None or self.worker.fate is not None

    @property
    def result(self) -> Any:
        """What the request returned, if it did."""
        return self.reply and self.reply.result

    @property
    def other_infos(self) -> list[OtherInfo]:
        """The other infos of the envs that did not fail, by their ids outside the block."""
        if self.reply is None or not self.reply.other_infos:
            return []
        failed = {env_id for failure in self.failures for env_id in failure.ids.tolist()}
        return [
            info for info in shifted(self.reply.other_infos, envs=self.worker.envs.start) if info.env_id not in failed
        ]

    @property
    def failures(self) -> list[Failure]:
        """What went wrong so far, by the envs' ids outside the block."""
        worker = self.worker
        if self.reply is None:
            return [Failure(self.ids, f"Worker {worker.index} {worker.fate}.", lost=worker.envs)] if worker.fate else []
        return [
            replace(failure, ids=self.ids if failure.ids is None else failure.ids + worker.envs.start)
            for failure in self.reply.failures
        ]


class Dispatcher:
    """Spreads envs over workers, a block each.

    Attributes:
        is_closing: Set this to end, with an error, a call that another thread is making.
    """

    is_closing = False

    def __init__(
        self, backend: Backend[Any], num_envs: int, num_workers: int, timeout: float | None, warner: Warner
    ) -> None:
        backend.prepare(num_workers)
        self.workers: list[Worker] = []
        self.backend, self._warner = backend, warner
        self.timeout = math.inf if timeout is None else timeout
        self._numbers = itertools.count()
        self.close = weakref.finalize(self, _close, backend, self.workers, os.getpid())
        size, larger = divmod(num_envs, num_workers)
        starts = [index * size + min(index, larger) for index in range(num_workers + 1)]
        self._worker_of = np.repeat(np.arange(num_workers, dtype=np.int16), np.diff(starts))
        for index, envs in enumerate(itertools.starmap(range, itertools.pairwise(starts))):
            self.workers.append(Worker(index, envs, backend.launch(envs)))

    def shares(self, ids: Array) -> list[Job]:
        """A job for each worker that holds some of `ids`, yet to be sent."""
        if len(self.workers) == 1:
            return [Job(self.workers[0], ids, slice(None))] if len(ids) else []
        owners = self._worker_of[ids]
        return [Job(self.workers[owners[places[0]]], ids[places], places) for places in places_by_label(owners)]

    def submit(self, method: str, ids: Array, each: Mapping[str, Any], **shared: Any) -> list[Job]:
        """Start a call. The arguments in `each` have an entry for every id, or are None."""
        jobs = self.shares(ids)
        for job in jobs:
            arguments = {name: None if entries is None else entries[job.places] for name, entries in each.items()}
            self.send(job, method, arguments | shared)
        return jobs

    def send(self, job: Job, method: str, arguments: dict[str, Any], parcels: Mapping[str, bytes] | None = None) -> Job:
        """Start one worker's share of a call."""
        self._require_open()
        worker, number = job.worker, next(self._numbers)
        if worker.fate is not None:
            return job
        if method in _START_UP:
            arguments["envs"] = worker.envs
        job.timeout, job.patience = self.timeout, _START_UP.get(method, 0.0)
        try:
            own = np.subtract(job.ids, worker.envs.start, dtype=np.intp)  # One dtype, so kernels compile once.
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

    def run_here(self, method: str, ids: Array, **arguments: Any) -> Job:
        """Make a whole call at once, where the one worker is this process. Nothing needs a number or a clock then."""
        (worker,) = self.workers
        assert isinstance(worker.connection, InlineConnection)
        reply = worker.connection.server.handle(Request(method, ids, arguments))
        for warning in reply.warnings:
            self._warner.warn(*warning)
        return Job(worker, ids, slice(None), reply=reply)

    def finish(self, jobs: list[Job], *, patient: bool) -> list[Failure]:
        """Wait for `jobs`, and return their failures. Unless `patient`, stop as soon as a worker is lost."""
        while not all(job.is_over for job in jobs):
            if not patient and any(job.reply is None and job.is_over for job in jobs):
                break
            self.pump()
        return [failure for job in jobs for failure in job.failures]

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
        for warning in reply.warnings:
            self._warner.warn(*warning)

    @staticmethod
    def _lose(worker: Worker, how: str) -> None:
        worker.fate = how
        worker.jobs.clear()
        worker.connection.kill()


def _close(backend: Backend[Any], workers: list[Worker], owner: int) -> None:
    if os.getpid() == owner:  # Not in a fork of the parent.
        for worker in workers:
            worker.fate = worker.fate or "was closed"
        backend.close([worker.connection for worker in workers], _GRACE)
        workers.clear()
