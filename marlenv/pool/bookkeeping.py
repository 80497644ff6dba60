"""All that a pool knows of its envs, except their games and settings: one table, with a row for each env."""

from typing import Any

import numpy as np

from marlenv._warnings import Warner
from marlenv.data.chance.ranking import RankingSampler
from marlenv.data.chance.sampling import NumpySampler, Sampler
from marlenv.data.chance.seeds import EPISODES, NO_SEED, RESTARTS, SEED_LIMIT, as_seeds, replaced
from marlenv.data.chance.streams import SeedStreams, Table
from marlenv.data.frames import Buffers
from marlenv.data.leaves import Array
from marlenv.pool.settings import ValueByEnv

_DERIVED, _FROM_RESTART, _FROM_USER, _FROM_BUILDING = range(4)  # Where a next seed came from.

GAME_COLUMNS = ("finished", "ready")
"""The columns that say where an env's game is."""
RESTART_COLUMNS = ("rebuilt", "broken", "strikes")
"""The columns that say how far an env's restart has got."""


class Bookkeeping:
    """The table. `book[envs]` is a copy of a slice of its rows, and `book[envs] = rows` writes such a copy.

    Those rows are plain arrays, so they can go to a worker and back, or be kept during an evaluation. Each env's next
    seed is in them in advance, so that a host can reset the env without asking for one.

    Attributes:
        ready: Whether each env can step.
        finished: Whether each env is at the end of an episode.
        rebuilt: Whether each env was built again and has not been reset since, so that its episode is lost.
        broken: Whether each env is yet to be built again.
        strikes: How often each env was restarted since its last good step.
        sampler: Draws the envs' random actions, from streams that are columns too.
    """

    def __init__(self, buffers: Buffers, options: ValueByEnv, warner: Warner, *, restart: bool, single: bool) -> None:
        layout, num_envs = buffers.current.layout, len(buffers.current.rows)
        self._options, self._warner = options, warner
        self._table = table = Table()
        self.sampler = _quickest_sampler(buffers, single, table)
        self._streams: dict[str, SeedStreams] = {}
        if restart:
            self._streams["restarts"] = SeedStreams(num_envs, RESTARTS, table)
        if layout.options.reseed:
            self._streams["episodes"] = SeedStreams(num_envs, EPISODES, table)
        table["next seed"] = np.full(num_envs, NO_SEED, np.int64)
        table["seed source"] = self._sources = np.full(num_envs, _DERIVED, np.int8)
        # A seed that is given while a step is under way is not handed out.
        table["seed handed out"] = self._handed_out = np.zeros(num_envs, bool)
        table["had own options"] = self._had_own_options = np.zeros(num_envs, bool)
        table["rebuilt"] = self.rebuilt = np.zeros(num_envs, bool)
        table["broken"] = self.broken = np.zeros(num_envs, bool)
        table["strikes"] = self.strikes = np.zeros(num_envs, np.int8)
        table["finished"] = self.finished = np.zeros(num_envs, bool)
        # As bytes, since NumPy would add a twentieth to a cheap move. It is the last column, and so is written last.
        self._ready_bytes, self._all_ready, self._none_ready = bytearray(num_envs), b"\1" * num_envs, bytes(num_envs)
        table["ready"] = self.ready = np.frombuffer(self._ready_bytes, bool)
        # While one of these is False, it holds for no env, and there is less to do.
        self._any_seed, self._any_own_options, self._any_finished = layout.options.reseed, False, False
        self._all_derived = False  # Each env has a derived seed ready, as on nearly every step.

    def __getitem__(self, envs: slice) -> Table:
        for streams in (self.sampler, *self._streams.values()):
            streams.sync()
        return {name: column[envs].copy() for name, column in self._table.items()}

    def __setitem__(self, envs: slice, rows: Table) -> None:
        for streams in (self.sampler, *self._streams.values()):
            streams.expect(envs, rows)
        self._all_derived, self._any_seed, self._any_own_options, self._any_finished = False, True, True, True
        for name, values in rows.items():
            self._table[name] = replaced(self._table[name], envs, values)

    @property
    def _seeds(self) -> Array:
        return self._table["next seed"]  # A seed that is too large for the column replaces it.

    def all_ready(self) -> bool:
        """Whether every env can step."""
        return 0 not in self._ready_bytes

    def mark_moving(self, ids: Array) -> None:
        """Note that these envs have no game to go on with."""
        if len(ids) == len(self._ready_bytes):
            self._ready_bytes[:] = self._none_ready
        else:
            self.ready[ids] = False
        if self._any_finished:
            self.finished[ids] = False
            self._any_finished = bool(np.count_nonzero(self.finished))

    def mark_ready(self, ids: Array) -> None:
        """Note that these envs can step."""
        if len(ids) == len(self._ready_bytes):
            self._ready_bytes[:] = self._all_ready
        else:
            self.ready[ids] = True

    def mark(self, ids: Array, ready: Array, finished: Array) -> None:
        """Note for each of these envs whether it can step, and whether it is at the end of an episode."""
        self._any_finished = True
        self.finished[ids], self.ready[ids] = finished, ready

    def seed(self, ids: Array, seeds: Array, *, first: bool) -> None:
        """Seed these envs' random actions and next resets. The `first` seeds are those that they were built with."""
        self.sampler.seed(ids, seeds)
        if "restarts" in self._streams:
            self._streams["restarts"].seed(ids, seeds)
        self._replace(ids, seeds, _FROM_BUILDING if first else _FROM_USER)

    def restart_seeds(self, ids: Array) -> Array:
        """Seeds to build these envs again with."""
        return self._streams["restarts"].take(ids)

    def reseed_rebuilt(self, ids: Array) -> None:
        """Give a new next seed to those of these envs that were built again, unless the user has given one."""
        if len(needy := ids[self.rebuilt[ids] & (self._sources[ids] < _FROM_USER)]):
            self._replace(needy, self.restart_seeds(needy), _FROM_RESTART)

    def hand_out_seeds(self, ids: Array) -> Array | None:
        """Fix the seeds of these envs' next resets. Returns the column of all envs, or None if none has a seed."""
        if self._all_derived:
            return self._table["next seed"]
        if not self._any_seed:
            return None
        if "episodes" in self._streams and len(waiting := ids[self._seeds[ids] == NO_SEED]):
            self._replace(waiting, self._streams["episodes"].take(waiting), _DERIVED)
            self._all_derived = not self._sources.any() and self._seeds.min() != NO_SEED
        self._handed_out[ids] = True
        return self._seeds

    def started(self, ids: Array, options: Any = None, *, automatic: bool) -> None:
        """Note that these envs were reset, with the seeds that were handed out and with `options`."""
        if self._all_derived:
            self._seeds[ids] = self._streams["episodes"].take(ids)
        elif self._any_seed:
            used = ids[self._handed_out[ids] | (self._sources[ids] == _DERIVED)]
            if "episodes" in self._streams and len(given := used[self._sources[used] != _DERIVED]):
                self._streams["episodes"].seed(given, self._seeds[given])
            self._replace(used, np.array(NO_SEED), _DERIVED)
            self._any_seed = "episodes" in self._streams or bool(self._sources.any())
        if options is not None or self._any_own_options:
            dropped = automatic and (self._had_own_options[ids] & ~self._options.is_set(ids)).any()
            self._had_own_options[ids] = options is not None
            self._any_own_options = bool(self._had_own_options.any())
            if dropped:
                self._warner.warn(
                    "options",
                    "The options given to reset served that reset alone, and a later episode has now started "
                    "without them. To give options to every reset, call env.set_options(options).",
                )

    def restored(self, ids: Array) -> None:
        """Note that these envs were put into saved games, which take the place of a first episode and of its seed."""
        if self._any_seed and "episodes" not in self._streams:
            self._replace(ids[self._sources[ids] == _FROM_BUILDING], np.array(NO_SEED), _DERIVED)

    def seed_afresh(self, ids: Array, entropy: list[int]) -> None:
        """Give a new seed to those of these envs that have none to come, so that they repeat no earlier episodes.

        `entropy` must be that of no earlier call in this run.
        """
        ids = ids[~self.rebuilt[ids]]  # Their restart has a seed for them.
        if "episodes" not in self._streams and len(needy := ids[self._seeds[ids] == NO_SEED]):
            seeds = np.random.default_rng(entropy).choice(SEED_LIMIT, len(self._seeds), replace=False)
            self._replace(needy, seeds[needy], _FROM_BUILDING)  # As with those, a restored game takes its place.

    def state_dict(self) -> dict[str, Any]:
        """The streams and the seeds to come, as plain values."""
        streams = {name: streams.state_dict() for name, streams in self._streams.items()}
        starts = {"seeds": self._seeds.tolist(), "sources": self._sources.tolist(), "streams": streams}
        return {"actions": self.sampler.state_dict(), "starts": starts | {"rebuilt": self.rebuilt.tolist()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go back to what `state_dict` gave. A stream that it lacks starts from the seeds of the random actions."""
        starts, seeds = state["starts"], state["actions"]["seeds"]
        self.sampler.load_state_dict(state["actions"])
        self._any_seed, self._all_derived, self._handed_out[:] = True, False, False
        self._table["next seed"], self._sources[:] = as_seeds(starts["seeds"]), starts["sources"]
        if "episodes" not in self._streams:
            self._seeds[self._sources == _DERIVED] = NO_SEED
        for name, streams in self._streams.items():
            streams.load_state_dict(starts["streams"].get(name, {"seeds": seeds, "taken": [0] * len(seeds)}))
        # An env that had just been restarted takes a restart's seed, as in the run that went on.
        self.rebuilt[:] = "restarts" in self._streams and starts.get("rebuilt", False)

    def _replace(self, ids: Array, seeds: Array, source: int) -> None:
        self._any_seed, self._all_derived = True, False
        self._table["next seed"] = replaced(self._seeds, ids, seeds)
        self._sources[ids], self._handed_out[ids] = source, False


def without(rows: Table, *columns: str) -> Table:
    """Rows without some of their columns."""
    return {name: values for name, values in rows.items() if name not in columns}


def _quickest_sampler(buffers: Buffers, single: bool, table: Table) -> Sampler:
    """All give the same actions."""
    layout, num_envs = buffers.current.layout, len(buffers.current.rows)
    if single and RankingSampler.suits(layout):
        return RankingSampler(layout, buffers.current.arrays, table)
    if not layout.env_spec.compiled:
        return NumpySampler(layout, num_envs, table)
    from marlenv.envs.batched.compiled.sampling import CompiledSampler

    return CompiledSampler(layout, num_envs, table)
