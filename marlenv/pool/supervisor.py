"""Building the envs of a `VectorEnv`, and turning their failures into errors or restarts."""

import logging
from collections.abc import Callable

import numpy as np

from marlenv._errors import WorkerError
from marlenv.data.frames import NO_IDS
from marlenv.data.layout import Layout
from marlenv.data.leaves import Array
from marlenv.data.options import Options
from marlenv.data.survey import Survey
from marlenv.data.values import name_envs
from marlenv.pool.dispatch import Dispatcher, Job
from marlenv.pool.server import Failure
from marlenv.pool.settings import Settings
from marlenv.pool.starts import Starts
from marlenv.pool.values import objects, places_by_identity

MAX_RESTARTS = 3
"""How often an env may be restarted without completing a step in between."""


def log_restart(message: str) -> None:
    """Tell of a restart on the logger `marlenv`."""
    logging.getLogger("marlenv").warning("%s", message)


class Supervisor:
    """Keeps the envs built. What needs mending is marked first and unmarked last, so interrupted work is done again.

    Attributes:
        restart: Failed envs are built again. Otherwise a failure is an error.
        first: The id that errors and the log give the first env.
        log: Hears of each restart.
        rebuilt: Whether each env was built again and has not been reset since, so that its episode is lost.
    """

    def __init__(self, dispatcher: Dispatcher, tasks: Array, options: Options, neighbours: int, restart: bool) -> None:
        self.restart, self.rebuilt = restart, np.zeros(len(tasks), bool)
        self.first = 0
        self.log: Callable[[str], None] = log_restart
        self.dispatcher, self._tasks = dispatcher, tasks
        self._options, self._neighbours = options, neighbours
        self._workers = [] if dispatcher.backend.in_process else [worker.envs for worker in dispatcher.workers]
        self._spares = np.full(len(tasks), None)
        self._broken = np.zeros(len(tasks), bool)
        self._strikes = np.zeros(len(tasks), np.int8)

    def survey(self, ids: Array, seeds: Array) -> Survey:
        """Build envs for the first time, and say what they are like."""
        self._study_spares()
        first, *others = jobs = self._build(ids, seeds)
        self.require_success(jobs)
        survey: Survey = first.result
        for job in others:
            survey.merge(job.result, int(job.ids[0]))
        return survey

    def attach(self, ids: Array, layout: Layout) -> list[Job]:
        """Start giving built envs their place in the buffers."""
        return self.dispatcher.submit("attach", ids, {}, layout=layout, num_envs=len(self._tasks))

    def require_success(self, jobs: list[Job]) -> None:
        """Wait for `jobs`, and raise if one fails."""
        if failures := self.dispatcher.finish(jobs, patient=False):
            raise _first(failures).refusal or self.error(failures)

    def succeeded(self, ids: Array) -> None:
        """Note that these envs completed a step."""
        self._strikes[ids] = 0

    def rows(self, envs: slice) -> list[Array]:
        """A copy of all that it holds for a run of envs."""
        return [one[envs].copy() for one in (self.rebuilt, self._broken, self._strikes)]

    def set_rows(self, envs: slice, rows: list[Array]) -> None:
        """Take up what `rows` gave."""
        self.rebuilt[envs], self._broken[envs], self._strikes[envs] = rows

    def mend(self, failures: list[Failure], layout: Layout, starts: Starts, settings: Settings) -> None:
        """Build failed envs again, with any that an interrupt left broken. Without `restart`, raise."""
        if not self.restart:
            if failures:
                raise self.error(failures)
            return
        while True:
            if failures:
                self._strike(failures)
            for worker in self.dispatcher.workers:
                if worker.fate is not None:
                    self._broken[worker.envs.start : worker.envs.stop] = True
                    self.dispatcher.relaunch(worker)
            if not self._broken.any():
                return
            failures = self._rebuild(np.flatnonzero(self._broken), layout, starts, settings)

    def error(self, failures: list[Failure], preface: str = "") -> WorkerError:
        """The error that names all the failed envs, and tells of the first."""
        ids = (
            np.union1d(failed_ids(failures), [i for failure in failures for i in failure.lost]).astype(int) + self.first
        )
        first = _first(failures)
        advice = " Pass on_failure='restart' to survive this." if first.lost and not self.restart else ""
        who = f"Env {ids[0]}" if len(ids) == 1 else name_envs(ids)
        error = WorkerError(f"{preface}{who} failed. {first.message}{advice}", ids)
        error.__cause__ = first.cause
        return error

    def _strike(self, failures: list[Failure]) -> None:
        ids = failed_ids(failures)
        self._broken[ids] = True
        self._strikes[ids] += 1
        if hopeless := [failure for failure in failures if (self._strikes[failure.ids] > MAX_RESTARTS).any()]:
            self._strikes[ids] = MAX_RESTARTS
            raise self.error(hopeless, f"Gave up after {MAX_RESTARTS} restarts without one good step. ")
        self.log(f"Restarting. {self.error(failures)}")

    def _study_spares(self) -> None:
        """Have a spare of each task tried where its first env will run, and wait until all are closed."""
        shared = {int(ids[0]): ids for ids in places_by_identity(self._tasks)}
        firsts = np.array(sorted(one for one in shared if self._tasks[one].may_need_spare(self._options)), np.intp)
        if not len(firsts):
            return
        arguments = {"workers": self._workers, "options": self._options, "timeout": self.dispatcher.timeout}
        jobs = self.dispatcher.submit("study", firsts, {"tasks": self._tasks[firsts]}, **arguments)
        if self.restart:
            self.dispatcher.finish(jobs, patient=True)
            for job in [job for job in jobs if job.reply is None]:
                self.log(f"Restarting without a spare env. {self.error(job.failures)}")
                self.dispatcher.relaunch(job.worker)
                jobs.remove(job)
        self.require_success(jobs)
        for job in jobs:
            for first, spare in zip(job.ids.tolist(), job.result, strict=True):
                self._spares[shared[first]] = objects([spare])

    def _build(self, ids: Array, seeds: Array) -> list[Job]:
        each = {"tasks": self._tasks[ids], "seeds": seeds, "spares": self._spares[ids]}
        return self.dispatcher.submit(
            "build", ids, each, workers=self._workers, neighbours=self._neighbours, options=self._options
        )

    def _rebuild(self, ids: Array, layout: Layout, starts: Starts, settings: Settings) -> list[Failure]:
        """One attempt. The envs of a worker that fails at any stage stay broken."""
        failures: list[Failure] = []

        def survivors(jobs: list[Job]) -> Array:
            failures.extend(self.dispatcher.finish(jobs, patient=True))
            return np.setdiff1d(ids, np.concatenate([NO_IDS, *(job.ids for job in jobs if job.failures)]))

        self.rebuilt[ids] = True
        ids = survivors(self._build(ids, starts.restart_seeds(ids)))
        ids = survivors(self.attach(ids, layout))
        ids = survivors(self.dispatcher.submit("tell", ids, settings.briefing(ids), names=settings.names))
        self._broken[ids] = False
        return failures


def failed_ids(failures: list[Failure]) -> Array:
    """The envs of all these failures, in order."""
    return np.unique(np.concatenate([NO_IDS, *(failure.ids for failure in failures)]))


def _first(failures: list[Failure]) -> Failure:
    return min(failures, key=lambda failure: failure.ids.min())
