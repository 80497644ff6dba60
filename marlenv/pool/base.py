"""What every pool does, wherever its envs run: it knows which envs can step, and how their episodes start."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from marlenv._errors import ArgumentError, EnvStateError, MarlEnvError
from marlenv._locks import Lock
from marlenv._warnings import Warner
from marlenv.data.chance.ranking import RankingSampler
from marlenv.data.chance.sampling import NumpySampler, Sampler
from marlenv.data.chance.seeds import NO_SEED, SeedLike, seeds_for
from marlenv.data.frames import NO_IDS, Buffers
from marlenv.data.layout import Layout
from marlenv.data.leaves import Array
from marlenv.data.values import name_envs
from marlenv.envs.block import Entries, own_copy
from marlenv.envs.pettingzoo.infos import OtherInfo, shifted
from marlenv.pool.settings import COLUMN, Settings
from marlenv.pool.starts import Starts
from marlenv.pool.values import objects

CLOSED = "The env is closed. Make a new one."

_CLOSING = 2.0  # Seconds that `close` waits for a call in another thread to end.
_Standing = tuple[Array, Array, Array, int]


class Pool(ABC):
    """Envs that read their actions from `buffers` and write their frames there. Each call takes an array of ids.

    An env counts as not ready from the start of a call that moves it until that call is complete. So
    whatever breaks a call off, an exception or an interrupt, leaves its envs in need of a reset.

    Attributes:
        ready: Whether each env can step.
        moves: Counts the calls that moved envs, so that a collector can tell whether others used them.
        is_closing: Whether `close` was called, perhaps by another thread.
        other_infos: Those of the latest reset, step or run. Each of these starts a new list.
        sampler: Draws their random actions.
    """

    is_single = False
    """It is the one env of a `PettingZooEnv`."""

    first_id = 0
    """The id that users know the first env by. It is another for a worker's own pool."""

    def __init__(self, layout: Layout, buffers: Buffers, warner: Warner, *, restart: bool = False) -> None:
        self.layout, self.buffers, self.warner = layout, buffers, warner
        self.num_envs = len(buffers.current.rows)
        self.settings = Settings(self.num_envs, layout.env_spec)
        self.starts = Starts(
            self.num_envs, self.settings.options, warner, reseed=layout.options.reseed, restart=restart
        )
        self._ready_bytes = bytearray(self.num_envs)
        self._all_bytes = {ready: bytes([ready]) * self.num_envs for ready in (False, True)}
        self.ready = np.frombuffer(self._ready_bytes, bool)
        self.moves = 0
        self.other_infos: list[OtherInfo] = []
        self.sampler = self._quickest_sampler()
        self.lock, self.is_closing = Lock(), False
        self._finished, self._any_finished = np.zeros(self.num_envs, bool), False  # At the end of an episode.

    @property
    def in_flight(self) -> Array:
        """The envs whose step was started by an earlier call, and is yet to be finished."""
        return NO_IDS

    def all_ready(self) -> bool:
        """Whether every env can step."""
        return 0 not in self._ready_bytes

    def claim(self) -> AbstractContextManager[object]:
        """The lock to hold while using the envs, so that threads take turns."""
        return self.lock.claim()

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
        if len(sent := self.in_flight) and len(self.unready(ids)) and len(busy := np.intersect1d(sent, ids)):
            raise EnvStateError(f"{name_envs(busy)} are in flight. Call recv for them first.")

    def seed(self, seed: SeedLike, ids: Array, *, first: bool = False) -> None:
        """Seed the random actions of these envs now, and the envs at their next reset."""
        if seed is not None:
            seeds = seeds_for(seed, ids, self.num_envs)
            given = seeds != NO_SEED
            self.sampler.seed(ids[given], seeds[given])
            self.starts.give(ids[given], seeds[given], first=first)

    def reset(self, ids: Array, options: Any = None, *, automatic: bool = False) -> None:
        """Start new episodes. It is `automatic` if the user did not ask for this very reset."""
        self._begin(ids)
        self.other_infos = []
        self.catch_up(ids)
        self._reset(ids, options)
        self.other_infos = shifted(self.other_infos, steps=-1)  # No step came before it.
        self.starts.started(ids, options, automatic=automatic)
        self._set_ready(ids, True)

    def step(self, ids: Array, autoreset: bool) -> Array:
        """Step on the actions in the buffers, and return the ids that were reset.

        With `autoreset`, an env whose episode ends has its last frame moved to `buffers.final`, and starts again.
        """
        self._begin(ids)
        self.other_infos = []
        return self._conclude(ids, self._step(ids, autoreset), autoreset)

    def set_options(self, ids: Array, options: Any) -> None:
        """Give these envs standing reset options: the same for all, or a list with one for each."""
        each = objects(options) if isinstance(options, list | tuple) else objects([options]).repeat(len(ids))
        if len(each) != len(ids):
            raise ArgumentError(
                f"options lists {len(each)} entries for {len(ids)} envs. Give one for each, or one dict."
            )
        each = own_copy(each)
        before = self._unsettle(ids)
        try:
            self._call("set_options", ids, {"options": each})
        except Exception:
            self._settle(ids, before)
            raise
        self.settings.options.assign(ids, each)
        self._settle(ids, before)

    def state_dict(self) -> dict[str, Any]:
        """All that shapes the envs' later steps, except their games."""
        return {"actions": self.sampler.state_dict(), "starts": self.starts.state_dict(), **self.settings.state_dict()}

    def load_state_dict(self, state: dict[str, Any], games: tuple[Array, Entries] | None) -> None:
        """Go back to what `state_dict` gave, with no env in a game. `games` are the ids and games saved with it."""
        self.drop(ids := np.arange(self.num_envs))
        self.settings.load_state_dict(state, games)
        self.catch_up(ids)  # A worker that turns out to be lost draws seeds, so the streams are loaded afterwards.
        self.sampler.load_state_dict(state["actions"])
        self.starts.load_state_dict(state["starts"], state["actions"]["seeds"])

    def has_game(self, ids: Array) -> Array:
        """Whether each env is in an episode, or at the end of one."""
        return self.ready[ids] | self._finished[ids]  # type: ignore[no-any-return]

    def rows(self, envs: slice) -> dict[str, Any]:
        """A copy of all that shapes the later steps of a run of envs, except their games and settings."""
        standing = self.ready[envs].copy(), self._finished[envs].copy()
        return {"standing": standing, "actions": self.sampler.rows(envs), "starts": self.starts.rows(envs)}

    def set_rows(self, envs: slice, rows: dict[str, Any]) -> None:
        """Take up what `rows` gave in another process, which has moved these envs since."""
        self.sampler.set_rows(envs, rows["actions"])
        self.starts.set_rows(envs, rows["starts"])
        self._any_finished = True
        self.ready[envs], self._finished[envs] = rows["standing"]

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
        return Entries(self._snapshot(ids, afresh).arrays | {COLUMN: self.settings.column(ids)})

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
        self.catch_up(ids)
        games = Entries(entries.arrays.copy())
        games.arrays.pop(COLUMN, None)
        before = self._unsettle(ids)
        try:
            self._restore(ids, games, seeds, shared)
        except ArgumentError:
            self._settle(ids, before)
            raise
        self.settings.adopt(ids, settings)
        self.starts.restored(ids)
        self.settings.untold[ids] = False
        self._pause(ids)

    def drop(self, ids: Array) -> None:
        """Leave these envs without a game, and in need of a reset."""
        self._begin(ids)

    def catch_up(self, ids: Array) -> None:
        """Tell those of these envs whose settings are in doubt. Other envs wait, as their worker may be lost."""
        settings = self.settings
        if np.count_nonzero(settings.untold) and len(ids := np.unique(ids[settings.untold[ids]])):
            self._call("tell", ids, settings.briefing(ids), names=settings.names)
            settings.untold[ids] = False

    def close(self) -> None:
        """Close every env. A call in another thread ends with an error, and gets a moment to do so."""
        self.is_closing = True
        with self.lock.attempt(_CLOSING):
            self._close()

    @abstractmethod
    def ask(self, method: str, ids: Array, **arguments: Any) -> list[Any]:
        """What `Block.<method>` gives for each env."""

    @abstractmethod
    def _close(self) -> None:
        """Close every env."""

    @abstractmethod
    def _reset(self, ids: Array, options: Any) -> None:
        """Have the hosts reset these envs, with the seeds of `starts`, and add to `other_infos`."""

    @abstractmethod
    def _step(self, ids: Array, autoreset: bool) -> Array:
        """Have the hosts step these envs, and add to `other_infos`. Returns the ids whose episode ended."""

    @abstractmethod
    def _call(self, method: str, ids: Array, each: Mapping[str, Array], **shared: Any) -> object:
        """Call `Host.<method>`. The arguments in `each` have an entry for every id."""

    @abstractmethod
    def _snapshot(self, ids: Array, afresh: bool) -> Entries:
        """Have the blocks save these envs' games."""

    @abstractmethod
    def _restore(self, ids: Array, entries: Entries, seeds: Array | None, shared: Mapping[str, Any] | None) -> None:
        """Have the blocks restore these games."""

    def _quickest_sampler(self) -> Sampler:
        """All give the same actions."""
        if self.is_single and RankingSampler.suits(self.layout):
            return RankingSampler(self.layout, self.buffers.current.arrays)
        if not self.layout.env_spec.compiled:
            return NumpySampler(self.layout, self.num_envs)
        from marlenv.envs.batched.compiled.sampling import CompiledSampler

        return CompiledSampler(self.layout, self.num_envs)

    def _begin(self, ids: Array) -> None:
        if self.is_closing:
            raise EnvStateError(CLOSED)
        self.moves += 1
        self._set_ready(ids, False)
        if self._any_finished:
            self._finished[ids] = False
            self._any_finished = bool(self._finished.any())

    def _pause(self, ids: Array) -> None:
        """Note that these envs are in a game, or at its end."""
        done = self.buffers.current.arrays[("done",)][ids, 0]
        self._any_finished = True
        self._finished[ids], self.ready[ids] = done, ~done

    def _unsettle(self, ids: Array) -> _Standing:
        """Start to change these envs' settings. If that is broken off, they are reset and told the record again."""
        before = self.ready[ids], self._finished[ids], self.settings.untold[ids], self.moves
        self._begin(ids)
        self.settings.untold[ids] = True
        return before

    def _settle(self, ids: Array, before: _Standing) -> None:
        """Let these envs go on from where `_unsettle` found them."""
        self._any_finished = True
        self.settings.untold[ids] = before[2]
        self.ready[ids], self._finished[ids], _, self.moves = before

    def _set_ready(self, ids: Array, ready: bool) -> None:
        if len(ids) == self.num_envs:
            self._ready_bytes[:] = self._all_bytes[ready]  # NumPy would add a twentieth to a cheap move.
        else:
            self.ready[ids] = ready

    def _conclude(self, ids: Array, ended: Array, autoreset: bool) -> Array:
        if len(ended) and not autoreset:
            self._pause(ids)
            return NO_IDS
        if len(ended):
            self.starts.started(ended, automatic=True)
        self._set_ready(ids, True)
        return ended
