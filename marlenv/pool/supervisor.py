"""Building a pool's envs, and building them again when they fail."""

import logging
from collections.abc import Callable

import numpy as np

from marlenv.data.frames import NO_IDS, Buffers, Frames
from marlenv.data.layout import EPISODE_STEP, Layout
from marlenv.data.leaves import Array, Role
from marlenv.data.options import Options
from marlenv.data.survey import Survey
from marlenv.pool.bookkeeping import Bookkeeping
from marlenv.pool.dispatch import Dispatcher, Job, failed_ids
from marlenv.pool.host import Failure
from marlenv.pool.settings import Settings, objects, places_by_identity

MAX_RESTARTS = 3
"""How often an env may be restarted without completing a step in between."""

_CLEARED = (Role.IS_INIT, Role.ACTS, Role.INFO, Role.INFO_MASK, Role.REWARD)


class Builder:
    """Has the hosts build envs from their `tasks`.

    Args:
        neighbours: How many envs share one machine's memory.
    """

    def __init__(self, dispatcher: Dispatcher, tasks: Array, options: Options, neighbours: int) -> None:
        self.dispatcher, self._tasks, self._options, self._neighbours = dispatcher, tasks, options, neighbours
        self._workers = [worker.envs for worker in dispatcher.workers]
        self._spares = np.full(len(tasks), None)

    def survey(self, ids: Array, seeds: Array) -> Survey:
        """Build envs for the first time, and say what they are like."""
        self._study_spares()
        first, *others = jobs = self.build(ids, seeds)
        self.dispatcher.require_success(jobs)
        survey: Survey = first.result
        for job in others:
            survey.merge(job.result, int(job.ids[0]))
        return survey

    def build(self, ids: Array, seeds: Array) -> list[Job]:
        """Start building these envs."""
        each = {"tasks": self._tasks[ids], "seeds": seeds, "spares": self._spares[ids]}
        return self.dispatcher.submit(
            "build", ids, each, workers=self._workers, neighbours=self._neighbours, options=self._options
        )

    def attach(self, ids: Array, layout: Layout) -> list[Job]:
        """Start giving built envs their place in the buffers."""
        return self.dispatcher.submit("attach", ids, {}, layout=layout, num_envs=len(self._tasks))

    def _study_spares(self) -> None:
        """Have a spare of each task tried where its first env will run, and wait until all are closed."""
        shared = {int(ids[0]): ids for ids in places_by_identity(self._tasks)}
        firsts = np.array(sorted(one for one in shared if self._tasks[one].may_need_spare(self._options)), np.intp)
        if not len(firsts):
            return
        arguments = {"workers": self._workers, "options": self._options, "timeout": self.dispatcher.timeout}
        jobs = self.dispatcher.submit("study", firsts, {"tasks": self._tasks[firsts]}, **arguments)
        if self.dispatcher.restart:
            self.dispatcher.finish(jobs, patient=True)
            for job in [job for job in jobs if job.is_lost]:
                assert job.worker is not None
                log_restart(f"Restarting without a spare env. {self.dispatcher.error(job.failures)}")
                self.dispatcher.relaunch(job.worker)
                jobs.remove(job)
        self.dispatcher.require_success(jobs)
        for job in jobs:
            for first, spare in zip(job.ids.tolist(), job.result, strict=True):
                self._spares[shared[first]] = objects([spare])


class Supervisor:
    """Restarts failed envs. What needs mending is marked first and unmarked last, so interrupted work is done again.

    Attributes:
        log: Hears of each restart.
    """

    def __init__(self, builder: Builder, buffers: Buffers, book: Bookkeeping, settings: Settings) -> None:
        self._builder, self._dispatcher, self._book, self._settings = builder, builder.dispatcher, book, settings
        self._buffers, self._layout = buffers, buffers.current.layout
        self.log: Callable[[str], None] = log_restart
        if self._dispatcher.restart:  # A dying worker may leave its frames half written.
            self._last_good = Buffers(self._layout, range(len(book.ready))).current

    def mend(self, failures: list[Failure]) -> None:
        """Build failed envs again, with any that an interrupt left broken. Without `restart`, raise."""
        dispatcher, broken = self._dispatcher, self._book.broken
        if not dispatcher.restart:
            if failures:
                raise dispatcher.error(failures)
            return
        while True:
            if failures:
                self._strike(failures)
            for worker in dispatcher.workers:
                if worker.fate is not None:
                    broken[worker.envs.start : worker.envs.stop] = True
                    dispatcher.relaunch(worker)
            if not broken.any():
                return
            failures = self._rebuild(np.flatnonzero(broken))

    def before_step(self, ids: Array) -> tuple[Array, list[Failure]]:
        """With `restart`, keep these envs' frames. Returns those that can step, and the failure of any others."""
        self._last_good.copy_from(self._buffers.current, ids)
        self.mend([])
        if (rebuilt := self._book.rebuilt[ids]).any():
            return ids[~rebuilt], [Failure(ids[rebuilt], "The episode was lost when its worker was restarted.")]
        return ids, []

    def after_step(self, ids: Array, failures: list[Failure], autoreset: bool) -> Array:
        """Mend the envs that failed in a step, end their episodes with a truncated frame, and return their ids."""
        failed = failed_ids(failures) if failures else NO_IDS
        self._book.strikes[np.setdiff1d(ids, failed) if failures else ids] = 0
        self.mend(failures)
        if failures:
            frames = self._buffers.final if autoreset else self._buffers.current
            frames.copy_from(self._last_good, failed)
            _mark_failed(frames, failed)
        return failed

    def _strike(self, failures: list[Failure]) -> None:
        ids, strikes = failed_ids(failures), self._book.strikes
        self._book.broken[ids] = True
        strikes[ids] += 1
        if hopeless := [failure for failure in failures if (strikes[failure.ids] > MAX_RESTARTS).any()]:
            strikes[ids] = MAX_RESTARTS
            raise self._dispatcher.error(hopeless, f"Gave up after {MAX_RESTARTS} restarts without one good step. ")
        self.log(f"Restarting. {self._dispatcher.error(failures)}")

    def _rebuild(self, ids: Array) -> list[Failure]:
        """One attempt. The envs of a worker that fails at any stage stay broken."""
        dispatcher, book, settings, failures = self._dispatcher, self._book, self._settings, list[Failure]()

        def survivors(jobs: list[Job]) -> Array:
            failures.extend(dispatcher.finish(jobs, patient=True))
            return np.setdiff1d(ids, np.concatenate([NO_IDS, *(job.ids for job in jobs if job.failures)]))

        book.rebuilt[ids] = True
        ids = survivors(self._builder.build(ids, book.restart_seeds(ids)))
        ids = survivors(self._builder.attach(ids, self._layout))
        ids = survivors(dispatcher.submit("tell", ids, settings.of_envs(ids), names=settings.names))
        book.broken[ids] = False
        return failures


def log_restart(message: str) -> None:
    """Tell of a restart on the logger `marlenv`."""
    logging.getLogger("marlenv").warning("%s", message)


def _mark_failed(frames: Frames, ids: Array) -> None:
    """Turn the last good frames of these envs into truncated steps that pay nothing."""
    layout, arrays = frames.layout, frames.arrays
    for key in layout.with_role(*_CLEARED):
        arrays[key][ids] = 0
    for key in layout.with_role(Role.OBSERVATION):
        places, agents = (~arrays[key[0], "alive"][ids]).nonzero()
        arrays[key][ids[places], agents] = 0
    for group in layout.groups:
        arrays[group, "truncated"][ids] |= ~arrays[group, "done"][ids]
        arrays[group, "done"][ids] = True
        arrays[group, "alive"][ids] = False
    for name in ("done", "truncated", "failed"):
        arrays[(name,)][ids] = True
    arrays[EPISODE_STEP][ids] += 1
