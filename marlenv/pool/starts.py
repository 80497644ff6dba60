"""The seed that each env's next episode starts from."""

from typing import Any

import numpy as np

from marlenv._warnings import Warner
from marlenv.data.chance.seeds import EPISODES, NO_SEED, RESTARTS, SEED_LIMIT, as_seeds, replaced
from marlenv.data.chance.streams import SeedStreams
from marlenv.data.leaves import Array
from marlenv.pool.values import ValueByEnv

_DERIVED, _FROM_RESTART, _FROM_USER, _FROM_BUILDING = range(4)


class Starts:
    """Knows each env's next seed in advance, so that a worker can reset an env without asking for one."""

    def __init__(self, num_envs: int, options: ValueByEnv, warner: Warner, *, reseed: bool, restart: bool) -> None:
        self._options, self._warner = options, warner
        self._seeds: Array = np.full(num_envs, NO_SEED, np.int64)
        self._sources = np.full(num_envs, _DERIVED, np.int8)
        self._handed_out = np.zeros(num_envs, bool)  # A seed that is given while a step is under way is not.
        self._had_own_options = np.zeros(num_envs, bool)
        self._any_seed, self._any_own_options = reseed, False
        self._all_derived = False  # Each env has a derived seed ready, as on nearly every step. Then little is to do.
        self._streams: dict[str, SeedStreams] = {}
        if restart:
            self._streams["restarts"] = SeedStreams(num_envs, RESTARTS)
        if reseed:
            self._streams["episodes"] = SeedStreams(num_envs, EPISODES)

    def give(self, ids: Array, seeds: Array, *, first: bool) -> None:
        """Seed these envs' next resets. The `first` seeds are those that the envs were built with."""
        if "restarts" in self._streams:
            self._streams["restarts"].seed(ids, seeds)
        self._replace(ids, seeds, _FROM_BUILDING if first else _FROM_USER)

    def restart_seeds(self, ids: Array) -> Array:
        """Seeds to build these envs again with."""
        return self._streams["restarts"].take(ids)

    def seeds(self, ids: Array, rebuilt: Array | None = None) -> Array | None:
        """The seeds for these envs' next resets, or None if none has one. Those `rebuilt` get a new one."""
        if rebuilt is not None and len(needy := rebuilt[self._sources[rebuilt] < _FROM_USER]):
            self._replace(needy, self.restart_seeds(needy), _FROM_RESTART)
        if self._all_derived:
            return self._seeds.take(ids)
        if not self._any_seed:
            return None
        if "episodes" in self._streams and len(waiting := ids[self._seeds[ids] == NO_SEED]):
            self._replace(waiting, self._streams["episodes"].take(waiting), _DERIVED)
            self._all_derived = not self._sources.any() and self._seeds.min() != NO_SEED
        self._handed_out[ids] = True
        return self._seeds[ids]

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
        if "episodes" not in self._streams and len(needy := ids[self._seeds[ids] == NO_SEED]):
            seeds = np.random.default_rng(entropy).choice(SEED_LIMIT, len(self._seeds), replace=False)
            self._replace(needy, seeds[needy], _FROM_BUILDING)  # As with those, a restored game takes its place.

    def state_dict(self) -> dict[str, Any]:
        """The seeds to come, as plain values."""
        streams = {name: streams.state_dict() for name, streams in self._streams.items()}
        return {"seeds": self._seeds.tolist(), "sources": self._sources.tolist(), "streams": streams}

    def load_state_dict(self, state: dict[str, Any], seeds: list[int]) -> None:
        """Go back to what `state_dict` gave, with whichever options. A stream that it lacks starts from `seeds`."""
        self._any_seed, self._all_derived, self._handed_out[:] = True, False, False
        self._seeds, self._sources[:] = as_seeds(state["seeds"]), state["sources"]
        if "episodes" not in self._streams:
            self._seeds[self._sources == _DERIVED] = NO_SEED
        for name, streams in self._streams.items():
            streams.load_state_dict(state["streams"].get(name, {"seeds": seeds, "taken": [0] * len(seeds)}))

    def rows(self, envs: slice) -> dict[str, Any]:
        """A copy of all that it holds for a run of envs."""
        own = [one[envs].copy() for one in (self._seeds, self._sources, self._handed_out, self._had_own_options)]
        return {"own": own} | {name: streams.rows(envs) for name, streams in self._streams.items()}

    def set_rows(self, envs: slice, rows: dict[str, Any]) -> None:
        """Take up what `rows` gave."""
        self._all_derived = False
        seeds, self._sources[envs], self._handed_out[envs], self._had_own_options[envs] = rows["own"]
        self._seeds = replaced(self._seeds, np.arange(envs.start, envs.stop), seeds)
        self._any_seed = "episodes" in self._streams or bool(self._sources.any() or (self._seeds != NO_SEED).any())
        self._any_own_options = bool(self._had_own_options.any())
        for name, streams in self._streams.items():
            streams.set_rows(envs, rows[name])

    def _replace(self, ids: Array, seeds: Array, source: int) -> None:
        self._any_seed, self._all_derived = True, False
        self._seeds = replaced(self._seeds, ids, seeds)
        self._sources[ids], self._handed_out[ids] = source, False
