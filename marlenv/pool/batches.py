"""Asking the workers to play a whole batch by themselves.

The request to each worker carries its rows of the bookkeeping, and the reply brings them back. So a worker that is lost
takes only its games with it, and the same rows can be sent to a new one.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from marlenv._errors import WorkerError
from marlenv.data.chance.streams import Table
from marlenv.data.leaves import Array
from marlenv.pool.bookkeeping import GAME_COLUMNS, without
from marlenv.pool.dispatch import Job
from marlenv.pool.host import BatchPlayer, Host, Warnings
from marlenv.pool.pool import Pool
from marlenv.pool.worker import LIFE_INTERVAL

MOST_LOSSES = 3
"""How often a worker may be lost in one batch."""

_LONGEST_PULSE = 5.0  # Seconds between a playing worker's signs of life, at the most.


@dataclass
class BatchStart:
    """Where a worker's envs are as a batch starts: their rows, and their settings and frames if it needs them."""

    rows: Table
    settings: Mapping[str, Array] | None
    frames: list[Array] | None


@dataclass
class BatchEnd:
    """A worker's reply.

    Attributes:
        rows: Its envs' rows, after the batch or where an error stopped it.
        result: What its `BatchPlayer` made.
        restarts: What its supervisor logged.
    """

    rows: Table = field(default_factory=dict)
    result: Any = None
    error: WorkerError | None = None
    warnings: Warnings = field(default_factory=list)
    restarts: list[str] = field(default_factory=list)


@dataclass(eq=False)
class _Share:
    """One worker's part of a request."""

    envs: slice
    orders: dict[str, Any]
    rows: Table
    frames: list[Array] | None  # As the batch starts, if the worker may be restarted.
    jobs: tuple[Job, Job] | None = None  # To prepare, and to play.
    losses: int = 0

    @property
    def is_over(self) -> bool:
        return self.jobs is not None and self.jobs[1].is_over


class BatchRequest:
    """One batch of all workers. Every step of `settle` can be done again, so an interrupt loses nothing.

    Args:
        player: Makes what plays in a worker.
        parcels: What every worker's player needs, each under a name that changes with its contents.
        orders: What else each worker's player needs.
        on_end: Gets each worker's result, or the error. It is held weakly.
    """

    def __init__(
        self,
        pool: Pool,
        player: Callable[[Host, range], BatchPlayer],
        parcels: Sequence[tuple[str, bytes]],
        orders: Sequence[dict[str, Any]],
        on_end: Callable[[list[Any] | WorkerError], None],
    ) -> None:
        self._pool: Pool = weakref.proxy(pool)
        self._player, self._parcels, self._on_end = player, parcels, weakref.WeakMethod(on_end)
        self._error: WorkerError | None = None
        self._is_sent, self._shares = False, list[_Share]()
        pool.resend_settings(np.arange(pool.num_envs))
        pool.supervisor.mend([])
        for worker, own in zip(pool.dispatcher.workers, orders, strict=True):
            envs = slice(worker.envs.start, worker.envs.stop)
            frames = pool.buffers.current.take(np.r_[envs]) if pool.restart else None
            self._shares.append(_Share(envs, own, pool.book[envs], frames))

    def send(self) -> None:
        """Set the workers going. Until `settle`, no env is ready."""
        pool = self._pool
        pool.drop(np.arange(pool.num_envs))
        pool.pending = self
        for index, share in enumerate(self._shares):
            self._send(index, share.rows)
        self._is_sent = True
        pool.dispatcher.flush()

    def settle(self) -> None:
        """Wait for the workers, and write the rows of their replies into the bookkeeping."""
        pool = self._pool
        while self._is_sent and not self._is_over():
            pool.dispatcher.pump()
        if self._is_sent:  # If `send` was broken off, there is no batch, and the envs need a reset.
            outcome = self._read_replies()
            if (on_end := self._on_end()) is not None:
                on_end(outcome)
        pool.pending = None

    def cancel(self) -> None:
        """End the workers that are playing, since they would not hear that they are to close."""
        for worker in self._pool.dispatcher.workers:
            if worker.jobs and not self._shares[worker.index].is_over:
                worker.connection.kill()

    def _send(self, index: int, rows: Table) -> None:
        pool, share, dispatcher = self._pool, self._shares[index], self._pool.dispatcher
        worker, ids, names = dispatcher.workers[index], np.r_[share.envs], [name for name, _ in self._parcels]
        held, worker.parcels = worker.parcels, frozenset()
        settings = pool.settings.of_envs(ids) if pool.restart or rows["had own options"].any() else None
        orders = share.orders | {"start": BatchStart(rows, settings, share.frames if rows["rebuilt"].any() else None)}
        new = {name: parcel for name, parcel in self._parcels if name not in held}
        pulse = min(dispatcher.timeout / 4, _LONGEST_PULSE)
        # Loading the parcels counts as start-up. Taking them does not, so a worker that no longer reads is caught.
        dispatcher.send(worker, "keep_parcels", ids, {"names": names}, new)
        prepare = dispatcher.send(worker, "prepare", ids, {"names": names, "player": self._player, "orders": orders})
        play = dispatcher.send(worker, "play", ids, {"pulse": pulse})
        play.timeout += pulse + 2 * LIFE_INTERVAL
        share.jobs = prepare, play

    def _is_over(self) -> bool:
        """Whether nothing is left to wait for. The rows of a lost worker are played again, if they may be."""
        for index, share in enumerate(self._shares):
            assert share.jobs is not None
            while self._pool.restart and self._error is None and share.jobs[1].is_lost:
                try:
                    self._play_again(index, share.jobs[1])
                except WorkerError as error:
                    self._error = error
        return all(share.is_over for share in self._shares)

    def _play_again(self, index: int, lost: Job) -> None:
        """Send a new worker the rows that it would have had, if the last had died just before the batch."""
        pool, share = self._pool, self._shares[index]
        if share.losses + 1 >= MOST_LOSSES:
            raise pool.dispatcher.error(
                lost.failures,
                f"A worker was lost {MOST_LOSSES} times in one batch, which is played again from its start each time. "
                "If workers do not last for a whole batch, collect shorter batches. ",
            )
        pool.book[share.envs] = without(share.rows, *GAME_COLUMNS)
        pool.supervisor.mend(lost.failures)
        mended = without(pool.book[share.envs], *GAME_COLUMNS, "strikes")
        if share.rows["ready"].all():  # Otherwise a reset would have met the loss, and used a seed to rebuild.
            mended = {name: mended[name] for name in ("rebuilt", "broken")}
        self._send(index, share.rows | mended)
        share.losses += 1

    def _read_replies(self) -> list[Any] | WorkerError:
        pool, results, errors, failures = self._pool, [], [self._error], []
        for share in self._shares:
            assert share.jobs is not None
            prepare, play = share.jobs
            if prepare.failures or play.failures:
                failures += prepare.failures or play.failures
                continue
            assert play.worker is not None
            end: BatchEnd = play.result
            play.worker.parcels = frozenset(name for name, _ in self._parcels)
            pool.book[share.envs] = end.rows
            results.append(end.result)
            errors.append(end.error)
            while end.restarts:
                pool.supervisor.log(end.restarts.pop(0))
            pool.dispatcher.warn(end.warnings)
        if failures:
            errors.append(pool.dispatcher.error(failures))
        return next(filter(None, errors), None) or results
