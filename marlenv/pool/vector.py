"""The pool of a `VectorEnv`: blocks on any backend, stepped together or apart."""

import contextlib
import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from marlenv._errors import EnvStateError
from marlenv._limits import require_room
from marlenv._warnings import Warner
from marlenv.data.frames import NO_IDS, Buffers
from marlenv.data.layout import Layout
from marlenv.data.leaves import Array
from marlenv.data.options import Options
from marlenv.data.values import name_envs
from marlenv.envs.block import Entries, own_copy
from marlenv.envs.pettingzoo.infos import shifted
from marlenv.pool.backend import Backend
from marlenv.pool.base import Pool
from marlenv.pool.dispatch import Dispatcher, Job
from marlenv.pool.lost import mark_failed
from marlenv.pool.server import Failure, Reply
from marlenv.pool.supervisor import Supervisor, failed_ids
from marlenv.pool.values import objects

_EPISODE_LOST = Failure(None, "The episode was lost when its worker was restarted.")


class Settleable(Protocol):
    """Work that the workers have, and that must end before they get any other."""

    def settle(self) -> None:
        """Wait for it."""

    def cancel(self) -> None:
        """End it at once, as the pool is being closed."""


class VectorPool(Pool):
    """A `Pool` whose envs fail with `WorkerError`, or with `restart` are built again.

    Attributes:
        loan: The batch that the workers are playing by themselves, if any.
        lends: Whether there may ever be one. Then each `claim` waits for it.
    """

    def __init__(self, layout: Layout, buffers: Buffers, supervisor: Supervisor, warner: Warner) -> None:
        super().__init__(layout, buffers, warner, restart=supervisor.restart)
        self.supervisor, self.dispatcher = supervisor, supervisor.dispatcher
        self.loan: Settleable | None = None
        self.lends = False
        self._owner = None if self.dispatcher.backend.in_process else os.getpid()
        self._sent: list[Job] = []  # The steps that `recv` is yet to finish.
        # A dying worker may leave its frames half written.
        self._last_good = Buffers(layout, range(self.num_envs)).current if supervisor.restart else None

    @classmethod
    def build(
        cls,
        tasks: Array,
        options: Options,
        seeds: Array,
        backend: Backend[Any],
        *,
        num_workers: int,
        timeout: float | None,
        restart: bool,
    ) -> "VectorPool":
        """Start workers, and build each env from its entry of `tasks` and of `seeds`."""
        num_envs, ids, warner = len(tasks), np.arange(len(tasks)), Warner()
        dispatcher = Dispatcher(backend, num_envs, num_workers, timeout, warner)
        neighbours = num_envs if backend.on_this_machine else -(-num_envs // num_workers)
        supervisor = Supervisor(dispatcher, tasks, options, neighbours, restart)
        try:
            layout = Layout(supervisor.survey(ids, seeds), options, env_id=True, failed=restart)
            require_room(Buffers.size(layout, num_envs), f"num_envs={num_envs:,}", "Use fewer envs.")
            pool = cls(layout, backend.allocate(layout, num_envs), supervisor, warner)
            supervisor.require_success(supervisor.attach(ids, layout))
        except BaseException:
            dispatcher.close()
            raise
        return pool

    @property
    def pids(self) -> list[int]:
        """The process ids of the workers on this machine."""
        return [worker.connection.pid for worker in self.dispatcher.workers if worker.connection.pid is not None]

    @property
    def in_flight(self) -> Array:
        return np.concatenate([job.ids for job in self._sent]) if self._sent else NO_IDS

    def send(self, ids: Array) -> None:
        """Start a step with autoreset."""
        self._begin(ids)
        self._sent += self._start_step(ids, autoreset=True)

    def recv(self, min_envs: int, timeout: float | None) -> tuple[Array, Array]:
        """Wait for `min_envs` steps. Returns all the envs that are ready, in order, and those that were reset."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not self._has_arrived(min_envs) and (left := deadline - time.monotonic()) > 0:
            self.dispatcher.pump(left)
        while self.dispatcher.pump(0):
            pass
        self.other_infos = []
        arrived = [job for job in self._sent if job.is_over]
        waiting = [job for job in self._sent if not job.is_over]
        if not self.supervisor.restart and (failures := [failure for job in arrived for failure in job.failures]):
            self._sent = waiting + [rest for job in arrived if len((rest := _without_failures(job)).ids)]
            raise self.supervisor.error(failures)  # It takes the failed envs only. The others wait for the next call.
        self._sent = waiting
        ids = np.sort(np.concatenate([NO_IDS, *(job.ids for job in arrived)]))
        return ids, self._conclude(ids, self._finish_step(ids, arrived, autoreset=True), autoreset=True)

    def abandon(self) -> None:
        """Give up the steps in flight. Their envs need a reset."""
        self._sent = []

    def ask(self, method: str, ids: Array, **arguments: Any) -> list[Any]:
        self.catch_up(ids)
        results = np.full(len(ids), None)
        for job in self._call(method, ids, {}, **arguments):
            if job.result is not None:
                results[job.places] = objects(job.result)
        return results.tolist()  # type: ignore[no-any-return]

    def set_attr(self, ids: Array, name: str, value: Any) -> None:
        """Set an attribute of these envs, and record it for those that took it."""
        self.catch_up(ids)
        kept, before = own_copy(value), self._unsettle(ids)
        self.settings.names.add(name)
        try:
            jobs = self._attempt("set_attr", ids, {}, name=name, value=value, for_all=len(ids) == self.num_envs)
        except Exception:
            self._settle(ids, before)
            raise
        failures = self.dispatcher.finish(jobs, patient=True)
        # A lost worker's envs may go on from a state, so they count as having taken what all others took.
        failed = (
            NO_IDS
            if all(failure.lost for failure in failures) and any(job.reply for job in jobs)
            else failed_ids(failures)
        )
        self.settings.note(np.setdiff1d(ids, failed) if len(failed) else ids, name, kept)
        self._settle(ids, before)
        self.supervisor.require_success(jobs)

    def mend(self, failures: list[Failure]) -> None:
        """See `Supervisor.mend`."""
        self.supervisor.mend(failures, self.layout, self.starts, self.settings)

    def load_state_dict(self, state: dict[str, Any], games: tuple[Array, Entries] | None) -> None:
        super().load_state_dict(state, games)
        self.supervisor.rebuilt[:] = False  # Their next seeds are the state's, and not those of a restart.

    def has_game(self, ids: Array) -> Array:
        has_game = super().has_game(ids) & ~self.supervisor.rebuilt[ids]
        for worker in self.dispatcher.workers:
            if worker.fate is not None:
                has_game &= (ids < worker.envs.start) | (ids >= worker.envs.stop)
        return has_game

    def rows(self, envs: slice) -> dict[str, Any]:
        return super().rows(envs) | {"health": self.supervisor.rows(envs)}

    def set_rows(self, envs: slice, rows: dict[str, Any]) -> None:
        self.supervisor.set_rows(envs, rows["health"])
        super().set_rows(envs, rows)

    def claim(self) -> AbstractContextManager[object]:
        if self._owner is not None and self._owner != os.getpid():
            raise EnvStateError(
                f"This VectorEnv and its workers belong to process {self._owner}, so a fork of that process, "
                "such as a DataLoader's worker, cannot use them. Build another VectorEnv in the fork."
            )
        return self._claim_settled() if self.lends else self.lock.claim()

    def close(self) -> None:
        self.dispatcher.is_closing = True
        super().close()

    def _close(self) -> None:
        loan, self.loan = self.loan, None
        if loan is not None and self._owner == os.getpid():
            loan.cancel()
        self.dispatcher.close()

    @contextlib.contextmanager
    def _claim_settled(self) -> Iterator[None]:
        with self.lock.claim():
            if self.loan is not None:
                self.loan.settle()
            yield

    def _reset(self, ids: Array, options: Any) -> None:
        rebuilt = self.supervisor.rebuilt
        self.mend([])
        while len(ids):
            seeds = self.starts.seeds(ids, rebuilt=ids[rebuilt[ids]])
            jobs = self.dispatcher.submit("reset", ids, {"seeds": seeds}, options=options)
            failures = self.dispatcher.finish(jobs, patient=self.supervisor.restart)
            rebuilt[ids] = False
            self.mend(failures)
            self.other_infos += [info for job in jobs for info in job.other_infos if not rebuilt[info.env_id]]
            ids = ids[rebuilt[ids]]  # A new worker's envs are all new, even those that the last had just reset.

    def _step(self, ids: Array, autoreset: bool) -> Array:
        if self._owner is not None or self.supervisor.restart or not len(ids):
            return self._finish_step(ids, self._start_step(ids, autoreset), autoreset)
        job = self.dispatcher.run_here(
            "step", ids, seeds=self.starts.seeds(ids) if autoreset else None, autoreset=autoreset
        )
        if job.failures:
            self.mend(job.failures)
        self.other_infos += job.other_infos
        return job.result  # type: ignore[no-any-return]

    def _snapshot(self, ids: Array, afresh: bool) -> Entries:
        jobs = self._call("snapshot", ids, {}, afresh=afresh)
        if len(lost := np.unique(ids[self.supervisor.rebuilt[ids]])):
            raise EnvStateError(
                f"A worker was lost, and with it the games of {name_envs(lost).lower()}. Step or reset those first."
            )
        if len(jobs) == 1:
            return jobs[0].result  # type: ignore[no-any-return]
        return Entries.joined([job.result for job in jobs])[np.argsort(np.concatenate([job.places for job in jobs]))]

    def _restore(self, ids: Array, entries: Entries, seeds: Array | None, shared: Mapping[str, Any] | None) -> None:
        self._call("restore", ids, {"entries": entries, "seeds": seeds}, shared=shared)
        self.supervisor.rebuilt[ids] = False

    def _start_step(self, ids: Array, autoreset: bool) -> list[Job]:
        lost: list[Job] = []
        if self._last_good is not None:
            self._last_good.copy_from(self.buffers.current, ids)
            self.mend([])
            if (rebuilt := self.supervisor.rebuilt[ids]).any():
                ids, lost = ids[~rebuilt], self.dispatcher.shares(ids[rebuilt])
                for job in lost:
                    job.reply = Reply(failures=[_EPISODE_LOST])
        seeds = self.starts.seeds(ids) if autoreset else None
        return lost + self.dispatcher.submit("step", ids, {"seeds": seeds}, autoreset=autoreset)

    def _finish_step(self, ids: Array, jobs: list[Job], autoreset: bool) -> Array:
        """Wait for a step, and return the envs whose episode ended. That of a failed env has."""
        failures = self.dispatcher.finish(jobs, patient=self.supervisor.restart)
        self.other_infos += [info for job in jobs for info in job.other_infos]
        ended = np.concatenate(
            [NO_IDS, *(job.result + job.worker.envs.start for job in jobs if job.result is not None)]
        )
        if self._last_good is None or not failures:
            self.mend(failures)
            self.supervisor.succeeded(ids)
            return ended
        failed = failed_ids(failures)
        self.supervisor.succeeded(np.setdiff1d(ids, failed))
        self.mend(failures)
        frames = self.buffers.final if autoreset else self.buffers.current
        frames.copy_from(self._last_good, failed)
        mark_failed(frames, failed)
        if autoreset:
            self._reset(failed, None)
        return np.union1d(ended, failed)

    def _has_arrived(self, min_envs: int) -> bool:
        """Whether `recv` has enough steps to return, or an error to raise."""
        arrived = [job for job in self._sent if job.is_over]
        if len(arrived) == len(self._sent) or sum(len(job.ids) for job in arrived) >= min_envs:
            return True
        return not self.supervisor.restart and any(job.failures for job in arrived)

    def _call(self, method: str, ids: Array, each: Mapping[str, Any], **shared: Any) -> list[Job]:
        jobs = self._attempt(method, ids, each, **shared)
        self.supervisor.require_success(jobs)
        return jobs

    def _attempt(self, method: str, ids: Array, each: Mapping[str, Any], **shared: Any) -> list[Job]:
        """Make a call. With `restart`, the share of a worker that is lost meanwhile is made again in a new one."""
        self.mend([])
        jobs = self.dispatcher.submit(method, ids, each, **shared)
        while self.supervisor.restart:
            failures = [failure for failure in self.dispatcher.finish(jobs, patient=True) if failure.lost]
            if not failures:
                break
            self.mend(failures)
            for job in [job for job in jobs if job.reply is None]:
                own = {name: None if entries is None else entries[job.places] for name, entries in each.items()}
                (again,) = self.dispatcher.submit(method, job.ids, own, **shared)
                again.places, jobs[jobs.index(job)] = job.places, again
        return jobs


def _without_failures(job: Job) -> Job:
    """What is left of a step when its failed envs are taken out."""
    ids = np.setdiff1d(job.ids, failed_ids(job.failures))
    ended = NO_IDS if job.result is None else np.intersect1d(job.result, ids - job.worker.envs.start)
    other_infos = shifted(job.other_infos, envs=-job.worker.envs.start)
    return Job(job.worker, ids, None, reply=Reply(ended, other_infos=other_infos))
