"""Routing requests to the workers that hold their envs, and noticing workers that do not answer."""

import math
import os
import time
import weakref
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from marlenv._warnings import Warner
from marlenv.pool.backend import Backend, Link, LinkLost
from marlenv.pool.host import Failure

Results = dict[int, Any]
"""By env id, what a request returned or its `Failure`."""

_GRACE = 3.0  # Seconds for workers to close their envs.
_HEARTBEAT = 0.5  # The longest sleep between looks at whether the workers are alive.
_WINDOW = 32  # Steps under way at one worker. With no limit, both ends could block on full pipes.


@dataclass(frozen=True)
class _Job:
    ids: list[int]
    results: Results
    timeout: float


@dataclass
class _Worker:
    index: int
    ids: range
    link: Link
    jobs: deque[_Job] = field(default_factory=deque)
    since: float = 0.0  # When it could start on its oldest job.
    failure: Failure | None = None


class Dispatcher:
    """Spreads envs over workers in contiguous blocks."""

    def __init__(self, backend: Backend[Any], num_envs: int, num_workers: int, timeout: float | None) -> None:
        self._backend = backend
        self._timeout = math.inf if timeout is None else timeout
        self._warner = Warner()
        self._workers: list[_Worker] = []
        self.close = weakref.finalize(self, _close, backend, self._workers, os.getpid())
        size, larger = divmod(num_envs, num_workers)
        starts = [index * size + min(index, larger) for index in range(num_workers + 1)]
        for index in range(num_workers):
            self._workers.append(_Worker(index, range(starts[index], starts[index + 1]), backend.launch()))
        self._worker_of = [worker for worker in self._workers for _ in worker.ids]

    @property
    def pids(self) -> list[int]:
        """The process ids of the workers on this machine."""
        return [worker.link.pid for worker in self._workers if worker.link.pid is not None]

    def block_of(self, env_id: int) -> range:
        """The envs that share a worker with this one."""
        return self._worker_of[env_id].ids

    def submit(self, method: str, arguments: dict[int, tuple[Any, ...]], results: Results) -> None:
        """Start `Host.<method>` for each env. `results` fills as `pump` is called."""
        shares: dict[int, dict[int, tuple[Any, ...]]] = {}
        for env_id, args in arguments.items():
            shares.setdefault(self._worker_of[env_id].index, {})[env_id] = args
        for index, share in shares.items():
            worker = self._workers[index]
            while len(worker.jobs) >= (_WINDOW if method == "step" else 1):
                self.pump()
            if worker.failure is None:
                try:
                    worker.link.send((method, share))
                except LinkLost as lost:
                    self._lose(worker, str(lost))
            if worker.failure is not None:
                results.update(dict.fromkeys(share, worker.failure))
                continue
            if not worker.jobs:
                worker.since = time.monotonic()
            worker.jobs.append(_Job(list(share), results, math.inf if method in ("build", "attach") else self._timeout))

    def run(self, method: str, arguments: dict[int, tuple[Any, ...]], *, patient: bool) -> Results:
        """Submit and wait. Unless `patient`, return as soon as a worker is lost."""
        results: Results = {}
        self.submit(method, arguments, results)
        while len(results) < len(arguments):
            if not patient and any(w.failure and not results.keys().isdisjoint(w.ids) for w in self._workers):
                break
            self.pump()
        return results

    def pump(self, timeout: float = math.inf) -> bool:
        """Wait a while for replies, and file them. Says whether there were any."""
        busy = {worker.link: worker for worker in self._workers if worker.jobs}
        if not busy:
            return False
        deadline = min(worker.since + worker.jobs[0].timeout for worker in busy.values())
        ready = self._backend.wait(list(busy), max(0, min(timeout, _HEARTBEAT, deadline - time.monotonic())))
        for link in ready:
            self._receive(busy[link])
        if not ready:
            for worker in busy.values():
                if time.monotonic() >= worker.since + worker.jobs[0].timeout:
                    self._lose(worker, f"gave no answer within worker_timeout={self._timeout:g} s, and was ended")
        return bool(ready)

    def relaunch(self, ids: Iterable[int]) -> set[int]:
        """Start new workers for those of `ids` that lost theirs. Returns all the envs they must hold."""
        orphans: set[int] = set()
        for env_id in ids:
            worker = self._worker_of[env_id]
            if worker.failure is not None:
                worker.link, worker.failure = self._backend.launch(), None
                orphans.update(worker.ids)
        return orphans

    def _receive(self, worker: _Worker) -> None:
        try:
            reply = worker.link.receive()
        except LinkLost as lost:
            self._lose(worker, str(lost))
            return
        except BaseException as error:  # Such as Ctrl-C, with the reply half read.
            self._lose(worker, f"was ended, because its reply could not be read ({error!r})")
            raise
        job = worker.jobs.popleft()
        worker.since = time.monotonic()
        job.results.update(dict.fromkeys(job.ids, reply.otherwise) | reply.results)
        for note in reply.notes:
            self._warner.warn(*note)

    @staticmethod
    def _lose(worker: _Worker, how: str) -> None:
        worker.failure = Failure(f"Worker {worker.index} {how}.", worker_lost=True)
        worker.link.kill()
        while worker.jobs:
            job = worker.jobs.popleft()
            job.results.update(dict.fromkeys(job.ids, worker.failure))


def _close(backend: Backend[Any], workers: list[_Worker], owner: int) -> None:
    if os.getpid() == owner:  # Not in a fork of the parent.
        backend.close([worker.link for worker in workers if worker.failure is None], _GRACE)
        workers.clear()
