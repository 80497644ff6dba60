"""The pool: one env or many, in this process or in workers, behind one interface.

Ctrl-C can land between any two lines, so the pool relies on the order of its changes and not on cleaning up. An env is
marked as not ready before a call moves it, and as broken before it is built again. A setting is recorded only after the
envs have taken it. Until then they are marked as stale, and get the record again.
"""

import contextlib
import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from marlenv._errors import ArgumentError, EnvStateError, MarlEnvError
from marlenv._limits import require_room
from marlenv._locks import Lock
from marlenv._warnings import Warner
from marlenv.data.chance.seeds import NO_SEED, SeedLike, seeds_for
from marlenv.data.frames import NO_IDS, Buffers
from marlenv.data.layout import Layout
from marlenv.data.leaves import Array
from marlenv.data.options import Options
from marlenv.data.values import name_envs
from marlenv.envs.block import Entries, own_copy
from marlenv.envs.pettingzoo.infos import OtherInfo, shifted
from marlenv.pool.bookkeeping import Bookkeeping
from marlenv.pool.dispatch import CLOSED, Dispatcher, Job, entries_at, failed_ids
from marlenv.pool.host import Failure, Host, Reply
from marlenv.pool.settings import COLUMN, Settings, objects
from marlenv.pool.supervisor import Builder, Supervisor

_CLOSING = 2.0  # Seconds that `close` waits for a call in another thread to end.
_Before = tuple[Array, Array, Array, int]  # Some envs' `ready`, `finished` and `stale`, and the pool's `moves`.


class Pending(Protocol):
    """A batch that the workers are playing, which must end before they get any other work."""

    def settle(self) -> None:
        """Wait for the batch."""

    def cancel(self) -> None:
        """End the batch at once, as the pool is being closed."""


class Pool:
    """Envs that read their actions from `buffers` and write their frames there. Each call takes an array of ids.

    An env counts as not ready from the start of a call that moves it until that call is complete. So
    whatever breaks a call off, an exception or an interrupt, leaves its envs in need of a reset.

    Attributes:
        is_single: It is the one env of a `PettingZooEnv`, whose exceptions reach the user as they are. Any other
            pool's envs fail with `WorkerError`, or are restarted.
        host: The host, if it is in this process.
        first_id: The id that users know the first env by. It is not 0 for a worker's own pool.
        book: Its bookkeeping. `ready`, `all_ready` and `sampler` are that one's.
        moves: Counts the calls that moved envs, so that a collector can tell whether others used them.
        is_closing: Whether `close` was called, perhaps by another thread.
        other_infos: Those of the latest reset, step or run. Each of these starts a new list.
        pending: The batch that the workers are playing by themselves, if any.
        may_have_pending: Whether there may ever be such a batch. Then each `claim` waits for it.
    """

    def __init__(self, builder: Builder, buffers: Buffers) -> None:
        self.dispatcher = dispatcher = builder.dispatcher
        self.layout, self.buffers, self.warner = buffers.current.layout, buffers, dispatcher.warner
        self.host, self.first_id, self.num_envs = dispatcher.host, dispatcher.envs.start, len(dispatcher.envs)
        self.is_single, self.restart = self.host is not None and self.host.is_single, dispatcher.restart
        self.settings = Settings(self.num_envs, self.layout.env_spec)
        self.book = Bookkeeping(
            buffers, self.settings.options, self.warner, restart=self.restart, single=self.is_single
        )
        self.ready, self.all_ready, self.sampler = self.book.ready, self.book.all_ready, self.book.sampler
        self.supervisor = Supervisor(builder, buffers, self.book, self.settings)
        self.moves = 0
        self.other_infos: list[OtherInfo] = []
        self.pending: Pending | None = None
        self.lock, self.is_closing, self.may_have_pending = Lock(), False, False
        self._owner = os.getpid() if self.host is None else None
        self._sent: list[Job] = []  # The steps that `recv` is yet to finish.

    @classmethod
    def build(
        cls, dispatcher: Dispatcher, tasks: Array, options: Options, seeds: Array, *, borrowed: bool = False
    ) -> "Pool":
        """Build each env from its entry of `tasks` and of `seeds`.

        If that fails, the envs are closed, unless the one env is `borrowed`: the user's own, to try again with.
        """
        num_envs, ids, host = len(tasks), np.arange(len(tasks)), dispatcher.host
        is_here, is_single = host is not None or dispatcher.backend.on_this_machine, host is not None and host.is_single
        builder = Builder(dispatcher, tasks, options, num_envs if is_here else len(dispatcher.workers[0].envs))
        try:
            layout = Layout(builder.survey(ids, seeds), options, env_id=not is_single, failed=dispatcher.restart)
            if not is_single:
                require_room(Buffers.size(layout, num_envs), f"num_envs={num_envs:,}", "Use fewer envs.")
            if host is None:
                buffers = dispatcher.backend.allocate(layout, num_envs)
            else:
                buffers = host.buffers = Buffers(layout, range(num_envs))
            pool = cls(builder, buffers)
            dispatcher.require_success(builder.attach(ids, layout))
        except BaseException:
            if not borrowed:
                dispatcher.close()
            raise
        return pool

    @classmethod
    def on_host(cls, host: Host, envs: range, warner: Warner) -> "Pool":
        """A worker's own pool, over the `envs` that its host has built."""
        assert host.buffers is not None
        layout = host.buffers.current.layout
        dispatcher = Dispatcher(host, envs, warner, restart=("failed",) in layout.leaves)
        return cls(Builder(dispatcher, host.tasks, layout.options, len(envs)), host.buffers)

    @property
    def pids(self) -> list[int]:
        """The process ids of the workers on this machine."""
        return [worker.connection.pid for worker in self.dispatcher.workers if worker.connection.pid is not None]

    @property
    def in_flight(self) -> Array:
        """The envs whose step was started by `send`, and is yet to be finished."""
        return np.concatenate([job.ids for job in self._sent]) if self._sent else NO_IDS

    def claim(self) -> AbstractContextManager[object]:
        """The lock to hold while using the envs, so that threads take turns."""
        if self._owner is not None and self._owner != os.getpid():
            raise EnvStateError(
                f"This VectorEnv and its workers belong to process {self._owner}, so a fork of that process, "
                "such as a DataLoader's worker, cannot use them. Build another VectorEnv in the fork."
            )
        return self._claim_settled() if self.may_have_pending else self.lock.claim()

    def unready(self, ids: Array) -> Array:
        """Those of these envs that need a reset before they can step."""
        unready: Array = ids[~self.ready[ids]]
        return unready

    def require_ready(self, ids: Array) -> None:
        """Refuse envs that cannot step."""
        if not self.all_ready() and len(unready := self.unready(ids)):
            raise EnvStateError(
                f"{'The env' if self.is_single else name_envs(unready)} cannot step: the episode is done, has not "
                "started or was broken off by an error. "
                "Call reset() first. To have finished episodes reset for you, use step_and_maybe_reset."
            )

    def require_idle(self, ids: Array) -> None:
        """Refuse envs that were sent and not yet received."""
        if self._sent and len(self.unready(ids)) and len(busy := np.intersect1d(self.in_flight, ids)):
            raise EnvStateError(f"{name_envs(busy)} are in flight. Call recv for them first.")

    def has_game(self, ids: Array) -> Array:
        """Whether each env is in an episode, or at the end of one."""
        has_game: Array = ((self.ready | self.book.finished) & ~self.book.rebuilt)[ids]
        for worker in self.dispatcher.workers:
            if worker.fate is not None:
                has_game &= (ids < worker.envs.start) | (ids >= worker.envs.stop)
        return has_game

    # Playing

    def seed(self, seed: SeedLike, ids: Array, *, first: bool = False) -> None:
        """Seed the random actions of these envs now, and the envs at their next reset."""
        if seed is not None:
            seeds = seeds_for(seed, ids, self.num_envs)
            given = seeds != NO_SEED
            self.book.seed(ids[given], seeds[given], first=first)

    def reset(self, ids: Array, options: Any = None, *, automatic: bool = False) -> None:
        """Start new episodes. It is `automatic` if the user did not ask for this very reset."""
        self.drop(ids)
        self.other_infos = []
        self.resend_settings(ids)
        self._reset(ids, options)
        self.other_infos = shifted(self.other_infos, steps=-1)  # No step came before it.
        self.book.started(ids, options, automatic=automatic)
        self.book.mark_ready(ids)

    def step(self, ids: Array, autoreset: bool) -> Array:
        """Step on the actions in the buffers, and return the ids that were reset.

        With `autoreset`, an env whose episode ends has its last frame moved to `buffers.final`, and starts again.
        """
        self.drop(ids)
        self.other_infos, host = [], self.host
        if host is None:
            return self._finish_jobs(ids, self._start_jobs(ids, autoreset), autoreset)
        live, failures = self.supervisor.before_step(ids) if self.restart else (ids, [])
        ended = NO_IDS
        if len(live):
            ended = host.step(live, self.book.hand_out_seeds(live) if autoreset else None, autoreset)
            if host.other_infos or host.warnings or host.failures:
                self.dispatcher.warn(host.take_warnings())
                self.other_infos, failures = host.good_infos(), failures + host.failures
        return self._finish_step(ids, ended, failures, autoreset)

    def send(self, ids: Array) -> None:
        """Start a step with autoreset."""
        self.drop(ids)
        self._sent += self._start_jobs(ids, autoreset=True)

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
        if not self.restart and (failures := [failure for job in arrived for failure in job.failures]):
            self._sent = waiting + [rest for job in arrived if len((rest := _without_failures(job)).ids)]
            raise self.dispatcher.error(failures)  # It takes the failed envs only. The others wait for the next call.
        self._sent = waiting
        ids = np.sort(np.concatenate([NO_IDS, *(job.ids for job in arrived)]))
        return ids, self._finish_jobs(ids, arrived, autoreset=True)

    def abandon(self) -> None:
        """Give up the steps in flight. Their envs need a reset."""
        self._sent = []

    def drop(self, ids: Array) -> None:
        """Leave these envs without a game, and in need of a reset. Each call that moves envs starts with this."""
        if self.is_closing:
            raise EnvStateError(CLOSED)
        self.moves += 1
        self.book.mark_moving(ids)

    # Attributes and settings

    def ask(self, method: str, ids: Array, **arguments: Any) -> list[Any]:
        """What `Block.<method>` gives for each env."""
        self.resend_settings(ids)
        results = np.full(len(ids), None)
        for job in self._call(method, ids, {}, **arguments):
            if job.result is not None:
                results[job.places] = objects(job.result)
        return results.tolist()  # type: ignore[no-any-return]

    def set_attr(self, ids: Array, name: str, value: Any) -> None:
        """Set an attribute of these envs, and record it for those that took it."""
        self.resend_settings(ids)
        kept, before = own_copy(value), self._begin_setting(ids)
        self.settings.names.add(name)
        try:
            jobs = self._attempt("set_attr", ids, {}, name=name, value=value, for_all=len(ids) == self.num_envs)
        except Exception:
            self._end_setting(ids, before)
            raise
        failures = self.dispatcher.finish(jobs, patient=True)
        # A lost worker's envs may go on from a state, so they count as having taken what all others took.
        failed = (
            NO_IDS
            if all(failure.lost for failure in failures) and any(job.reply for job in jobs)
            else failed_ids(failures)
        )
        self.settings.note(np.setdiff1d(ids, failed) if len(failed) else ids, name, kept)
        self._end_setting(ids, before)
        self.dispatcher.require_success(jobs)

    def set_options(self, ids: Array, options: Any) -> None:
        """Give these envs standing reset options: the same for all, or a list with one for each."""
        each = objects(options) if isinstance(options, list | tuple) else objects([options]).repeat(len(ids))
        if len(each) != len(ids):
            raise ArgumentError(
                f"options lists {len(each)} entries for {len(ids)} envs. Give one for each, or one dict."
            )
        each = own_copy(each)
        before = self._begin_setting(ids)
        try:
            self._call("set_options", ids, {"options": each})
        except Exception:
            self._end_setting(ids, before)
            raise
        self.settings.options.assign(ids, each)
        self._end_setting(ids, before)

    def resend_settings(self, ids: Array) -> None:
        """Send their settings to those of these envs that are stale. Other envs wait, as their worker may be lost."""
        settings = self.settings
        if np.count_nonzero(settings.stale) and len(ids := np.unique(ids[settings.stale[ids]])):
            self._call("tell", ids, settings.of_envs(ids), names=settings.names)
            settings.stale[ids] = False

    def replace_settings(self, settings: Mapping[str, Array]) -> None:
        """Give all envs the settings that `Settings.of_envs` gave. They must have no game."""
        self.settings.stale[:] = True
        self.settings.follow(settings)
        self.resend_settings(np.arange(self.num_envs))

    # Saving

    def state_dict(self) -> dict[str, Any]:
        """All that shapes the envs' later steps, except their games."""
        return self.book.state_dict() | self.settings.state_dict()

    def load_state_dict(self, state: dict[str, Any], games: tuple[Array, Entries] | None) -> None:
        """Go back to what `state_dict` gave, with no env in a game. `games` are the ids and games saved with it."""
        self.drop(ids := np.arange(self.num_envs))
        self.settings.load_state_dict(state, games)
        self.resend_settings(
            ids
        )  # A worker that turns out to be lost draws seeds, so the streams are loaded afterwards.
        self.book.load_state_dict(state)

    def snapshot(self, ids: Array, *, afresh: bool) -> Entries:
        """The games of these envs, which may be named more than once. See `Block.snapshot`."""
        if not len(ids):
            raise ArgumentError("ids is empty. A snapshot needs at least one env.")
        if not self.layout.env_spec.restorable:
            raise EnvStateError(
                "The env keeps state outside its arrays, as restorable=False says, so its games cannot be saved."
            )
        if len(lacking := ids[~self.has_game(ids)]):
            raise EnvStateError(
                f"{f'{name_envs(lacking)} have' if self.num_envs > 1 else 'The env has'} no game to save: "
                "the episode has not started, or was broken off by an error. Call reset() first."
            )
        jobs = self._call("snapshot", ids, {}, afresh=afresh)
        if self.restart and len(lost := np.unique(ids[self.book.rebuilt[ids]])):
            raise EnvStateError(
                f"A worker was lost, and with it the games of {name_envs(lost).lower()}. Step or reset those first."
            )
        games: Entries = jobs[0].result
        if len(jobs) > 1:
            order = np.argsort(np.concatenate([job.places for job in jobs]))
            games = Entries.joined([job.result for job in jobs])[order]
        return Entries(games.arrays | {COLUMN: self.settings.column(ids)})

    def save_games(self) -> tuple[Array, Entries] | None:
        """The envs that have a game, and their games. Those of a worker that turns out to be lost are left out."""
        while len(ids := np.flatnonzero(self.has_game(np.arange(self.num_envs)))):
            try:
                return ids, self.snapshot(ids, afresh=False)  # A run goes on from the frames that it has seen.
            except MarlEnvError:
                if self.has_game(ids).all():
                    raise
        return None

    def restore(self, ids: Array, entries: Entries, seed: SeedLike = None) -> None:
        """Put these envs into saved games, with their `set_attr` values, and with new chance if there is a `seed`."""
        if not self.layout.env_spec.restorable:
            raise EnvStateError(
                "The env keeps state outside its arrays, as restorable=False says, so it takes no saved game."
            )
        if seed is not None and not self.layout.env_spec.batched:
            raise ArgumentError(
                "restore(seed=) is for a batched env. A PettingZoo env's game is played again from its own seed, and "
                "takes no other. Leave seed= out, or use a twin or a BatchedEnv."
            )
        seeds = None if seed is None else seeds_for(seed, ids, self.num_envs)
        if not len(ids):
            return
        settings = self.settings.read(entries)
        shared = self.settings.shared_change(settings, for_all=len(ids) == self.num_envs)
        self.resend_settings(ids)
        games = Entries(entries.arrays.copy())
        games.arrays.pop(COLUMN, None)
        before = self._begin_setting(ids)
        try:
            self._call("restore", ids, {"entries": games, "seeds": seeds}, shared=shared)
        except ArgumentError:
            self._end_setting(ids, before)
            raise
        self.book.rebuilt[ids] = False
        self.settings.adopt(ids, settings)
        self.book.restored(ids)
        self.settings.stale[ids] = False
        self._mark_by_done(ids)

    def close(self) -> None:
        """Close every env. A call in another thread ends with an error, and gets a moment to do so."""
        self.is_closing = self.dispatcher.is_closing = True
        with self.lock.attempt(_CLOSING):
            pending, self.pending = self.pending, None
            if pending is not None and self._owner == os.getpid():
                pending.cancel()
            self.dispatcher.close()

    @contextlib.contextmanager
    def _claim_settled(self) -> Iterator[None]:
        with self.lock.claim():
            if self.pending is not None:
                self.pending.settle()
            yield

    def _reset(self, ids: Array, options: Any) -> None:
        rebuilt = self.book.rebuilt
        self.supervisor.mend([])
        while len(ids):
            if self.restart:
                self.book.reseed_rebuilt(ids)
            jobs = self.dispatcher.submit("reset", ids, {"seeds": self._next_seeds(ids)}, options=options)
            failures = self.dispatcher.finish(jobs, patient=self.restart)
            rebuilt[ids] = False
            self.supervisor.mend(failures)
            self.other_infos += [info for job in jobs for info in job.other_infos if not rebuilt[info.env_id]]
            ids = ids[rebuilt[ids]]  # A new worker's envs are all new, even those that the last had just reset.

    def _next_seeds(self, ids: Array) -> Array | None:
        return None if (seeds := self.book.hand_out_seeds(ids)) is None else seeds[ids]

    def _start_jobs(self, ids: Array, autoreset: bool) -> list[Job]:
        """Start a step that is waited for later."""
        live, failures = self.supervisor.before_step(ids) if self.restart else (ids, [])
        lost = [Job(None, failure.ids, reply=Reply(failures=[failure])) for failure in failures]
        seeds = self._next_seeds(live) if autoreset else None
        return lost + self.dispatcher.submit("step_sent", live, {"seeds": seeds}, autoreset=autoreset)

    def _finish_jobs(self, ids: Array, jobs: list[Job], autoreset: bool) -> Array:
        failures = self.dispatcher.finish(jobs, patient=self.restart)
        self.other_infos += [info for job in jobs for info in job.other_infos]
        ended = np.concatenate([NO_IDS, *(job.result + job.first for job in jobs if job.result is not None)])
        return self._finish_step(ids, ended, failures, autoreset)

    def _finish_step(self, ids: Array, ended: Array, failures: list[Failure], autoreset: bool) -> Array:
        """Book a step in which some episodes `ended`, as those of failed envs do. Returns the ids that were reset."""
        if (failures or self.restart) and len(failed := self.supervisor.after_step(ids, failures, autoreset)):
            ended = np.union1d(ended, failed)
            if autoreset:
                self._reset(failed, None)
        if len(ended):
            if not autoreset:
                self._mark_by_done(ids)
                return NO_IDS
            self.book.started(ended, automatic=True)
        self.book.mark_ready(ids)
        return ended

    def _mark_by_done(self, ids: Array) -> None:
        """Note that these envs are in a game or at its end, as their frames say."""
        done = self.buffers.current.arrays[("done",)][:, 0][ids]
        self.book.mark(ids, ready=~done, finished=done)

    def _has_arrived(self, min_envs: int) -> bool:
        """Whether `recv` has enough steps to return, or an error to raise."""
        arrived = [job for job in self._sent if job.is_over]
        if len(arrived) == len(self._sent) or sum(len(job.ids) for job in arrived) >= min_envs:
            return True
        return not self.restart and any(job.failures for job in arrived)

    def _call(self, method: str, ids: Array, each: Mapping[str, Any], **shared: Any) -> list[Job]:
        """Make a call, wait for it, and raise if it fails."""
        jobs = self._attempt(method, ids, each, **shared)
        self.dispatcher.require_success(jobs)
        return jobs

    def _attempt(self, method: str, ids: Array, each: Mapping[str, Any], **shared: Any) -> list[Job]:
        """Make a call. With `restart`, the share of a worker that is lost meanwhile is made again in a new one."""
        self.supervisor.mend([])
        jobs = self.dispatcher.submit(method, ids, each, **shared)
        while self.restart:
            failures = [failure for failure in self.dispatcher.finish(jobs, patient=True) if failure.lost]
            if not failures:
                break
            self.supervisor.mend(failures)
            for job in [job for job in jobs if job.is_lost]:
                (again,) = self.dispatcher.submit(method, job.ids, entries_at(each, job.places), **shared)
                again.places, jobs[jobs.index(job)] = job.places, again
        return jobs

    def _begin_setting(self, ids: Array) -> _Before:
        """Start to change these envs' settings. If that is broken off, they are reset and sent the record again."""
        before = self.ready[ids], self.book.finished[ids], self.settings.stale[ids], self.moves
        self.drop(ids)
        self.settings.stale[ids] = True
        return before

    def _end_setting(self, ids: Array, before: _Before) -> None:
        """Let these envs go on from where `_begin_setting` found them."""
        ready, finished, self.settings.stale[ids], moves = before
        self.book.mark(ids, ready, finished)
        self.moves = moves


def _without_failures(job: Job) -> Job:
    """What is left of a step when its failed envs are taken out."""
    ids = np.setdiff1d(job.ids, failed_ids(job.failures))
    ended = NO_IDS if job.result is None else np.intersect1d(job.result + job.first, ids)
    return Job(None, ids, reply=Reply(ended, other_infos=job.other_infos))
