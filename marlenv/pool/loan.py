"""Lending the workers their rows of the pool's bookkeeping, so that each plays a whole batch with no message.

The parent stays the owner of all but the games. A worker that is lost takes nothing with it that cannot be lent again.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from marlenv._errors import WorkerError
from marlenv.data.leaves import Array
from marlenv.pool import life
from marlenv.pool.borrower import Lent, Returned
from marlenv.pool.dispatch import Job
from marlenv.pool.server import Guest, Server
from marlenv.pool.vector import VectorPool

MOST_LOSSES = 3
"""How often a worker may be lost in one batch."""

_LONGEST_PULSE = 5.0  # Seconds between a playing worker's signs of life, at the most.


@dataclass(eq=False)
class _Share:
    """One worker's part of a loan."""

    envs: slice
    orders: dict[str, Any]
    rows: dict[str, Any]
    frames: list[Array] | None  # As the batch starts, if the worker may be restarted.
    jobs: tuple[Job, Job] | None = None  # To equip it, and to play.
    losses: int = 0


class Loan:
    """The parent's side of one batch. Every step of `settle` can be done again, so an interrupt loses nothing.

    Args:
        guest: Makes what plays in a worker.
        parcels: What every worker's guest needs, each under a name that changes with its contents.
        orders: What else each worker's guest needs.
        on_end: Gets each worker's result, or the error. It is held weakly.
    """

    def __init__(
        self,
        pool: VectorPool,
        guest: Callable[[Server, range], Guest],
        parcels: Sequence[tuple[str, bytes]],
        orders: Sequence[dict[str, Any]],
        on_end: Callable[[list[Any] | WorkerError], None],
    ) -> None:
        self._pool: VectorPool = weakref.proxy(pool)
        self._guest, self._parcels, self._on_end = guest, parcels, weakref.WeakMethod(on_end)
        self._error: WorkerError | None = None
        self._is_sent, self._shares = False, list[_Share]()
        pool.catch_up(np.arange(pool.num_envs))
        pool.mend([])
        for worker, own in zip(pool.dispatcher.workers, orders, strict=True):
            envs = slice(worker.envs.start, worker.envs.stop)
            frames = pool.buffers.current.take(np.r_[envs]) if pool.supervisor.restart else None
            self._shares.append(_Share(envs, own, pool.rows(envs), frames))

    def start(self, pool: VectorPool) -> None:
        """Set the workers going. Until `settle`, no env is ready."""
        pool.drop(np.arange(pool.num_envs))
        pool.loan = self
        for index, share in enumerate(self._shares):
            self._send(index, share.rows)
        self._is_sent = True
        pool.dispatcher.flush()

    def settle(self) -> None:
        """Wait for the workers, and take back their rows."""
        pool = self._pool
        while self._is_sent and not self._is_over():
            pool.dispatcher.pump()
        if self._is_sent:  # If `start` was broken off, there is no batch, and the envs need a reset.
            outcome = self._take_back()
            if (on_end := self._on_end()) is not None:
                on_end(outcome)
        pool.loan = None

    def cancel(self) -> None:
        """End the workers that are playing, since they would not hear that they are to close."""
        for worker in self._pool.dispatcher.workers:
            if worker.jobs and not self._is_done(worker.index):
                worker.connection.kill()

    def _is_done(self, index: int) -> bool:
        jobs = self._shares[index].jobs
        return jobs is not None and jobs[1].is_over

    def _send(self, index: int, rows: dict[str, Any]) -> None:
        pool, share = self._pool, self._shares[index]
        dispatcher, ids = pool.dispatcher, np.r_[share.envs]
        worker, (rebuilt, _, _) = dispatcher.workers[index], rows["health"]
        held, worker.parcels = worker.parcels, frozenset()
        needs_settings = pool.supervisor.restart or rows["starts"]["own"][-1].any()
        lent = Lent(
            rows, pool.settings.briefing(ids) if needs_settings else None, share.frames if rebuilt.any() else None
        )
        arguments = {
            "names": [name for name, _ in self._parcels],
            "guest": self._guest,
            "orders": share.orders | {"lent": lent},
        }
        new = {name: parcel for name, parcel in self._parcels if name not in held}
        pulse = min(dispatcher.timeout / 4, _LONGEST_PULSE)
        # Loading the parcels counts as start-up. Taking them does not, so a worker that no longer reads is caught.
        dispatcher.send(Job(worker, ids, None), "store", {"names": arguments["names"]}, new)
        equip = dispatcher.send(Job(worker, ids, None), "equip", arguments)
        play = dispatcher.send(Job(worker, ids, None), "play", {"pulse": pulse})
        play.timeout += pulse + 2 * life.INTERVAL
        share.jobs = equip, play

    def _is_over(self) -> bool:
        """Whether nothing is left to wait for. The rows of a lost worker are played again, if they may be."""
        for index, share in enumerate(self._shares):
            assert share.jobs is not None
            while self._pool.supervisor.restart and self._error is None and _is_lost(share.jobs[1]):
                try:
                    self._play_again(index, share.jobs[1])
                except WorkerError as error:
                    self._error = error
        return all(map(self._is_done, range(len(self._shares))))

    def _play_again(self, index: int, lost: Job) -> None:
        """Lend a new worker the rows that it would have had, if the last had died just before the batch."""
        pool, share = self._pool, self._shares[index]
        if share.losses + 1 >= MOST_LOSSES:
            raise pool.supervisor.error(
                lost.failures,
                f"A worker was lost {MOST_LOSSES} times in one batch, which is played again from its start each time. "
                "If workers do not last for a whole batch, collect shorter batches. ",
            )
        pool.starts.set_rows(share.envs, share.rows["starts"])
        pool.supervisor.set_rows(share.envs, share.rows["health"])
        pool.mend(lost.failures)
        rebuilt, broken, _ = pool.supervisor.rows(share.envs)
        rows = share.rows | {"health": [rebuilt, broken, share.rows["health"][2]]}
        if not share.rows["standing"][0].all():  # Then a reset would have met the loss, and used a seed to rebuild.
            rows["starts"] = pool.starts.rows(share.envs)
        self._send(index, rows)
        share.losses += 1

    def _take_back(self) -> list[Any] | WorkerError:
        pool, results, errors, failures = self._pool, [], [self._error], []
        for share in self._shares:
            assert share.jobs is not None
            equip, play = share.jobs
            if equip.failures or play.failures:
                failures += equip.failures or play.failures
                continue
            returned: Returned = play.result
            play.worker.parcels = frozenset(name for name, _ in self._parcels)
            pool.set_rows(share.envs, returned.rows)
            results.append(returned.result)
            errors.append(returned.error)
            while returned.restarts:
                pool.supervisor.log(returned.restarts.pop(0))
            for warning in returned.warnings:
                pool.warner.warn(*warning)
        if failures:
            errors.append(pool.supervisor.error(failures))
        return next(filter(None, errors), None) or results


def _is_lost(job: Job) -> bool:
    return job.is_over and job.reply is None
