"""A random stream for each env, so that what an env draws does not depend on which others draw with it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from marlenv.data.chance import pcg
from marlenv.data.chance.seeds import as_seeds, fresh_seeds, replaced, stream
from marlenv.data.leaves import Array

_AHEAD_DRAWS = 64
_AHEAD_BYTES = 32 << 20  # For all envs together, unless a single draw of each takes more.

Table = dict[str, Array]
"""Columns by name, each with a row for each env."""


class Streams:
    """A stream for each env. Its seed and its number of draws taken say all, and what is drawn ahead is a cache.

    Args:
        table: Where to keep those two columns. Call `sync` before reading them, and `expect` before writing them.
    """

    def __init__(self, num_envs: int, purpose: int, table: Table | None = None) -> None:
        self._purpose, self._table = purpose, {} if table is None else table
        self._seeds_name, self._taken_name = f"stream {purpose} seed", f"stream {purpose} taken"
        self._table |= {self._seeds_name: fresh_seeds(num_envs), self._taken_name: np.zeros(num_envs, np.int64)}
        self._taken = self._table[self._taken_name]

    @property
    def _seeds(self) -> Array:
        return self._table[self._seeds_name]  # A seed that is too large for the column replaces it.

    def seed(self, ids: Array, seeds: Array) -> None:
        """Start these envs' streams again."""
        self.sync()
        self._moved(ids)
        self._table[self._seeds_name], self._taken[ids] = replaced(self._seeds, ids, seeds), 0

    def state_dict(self) -> dict[str, Any]:
        """The seeds and positions, as lists."""
        self.sync()
        return {"seeds": self._seeds.tolist(), "taken": self._taken.tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go back to what `state_dict` gave."""
        self.sync()
        self._moved(np.arange(len(self._taken)))
        self._table[self._seeds_name], self._taken[:] = as_seeds(state["seeds"]), state["taken"]

    def sync(self) -> None:
        """Make the table's positions exact."""

    def expect(self, envs: slice, rows: Table) -> None:
        """Drop what was drawn ahead for those of `envs` that `rows` are about to put elsewhere in their streams."""
        self.sync()
        moves = (self._seeds[envs] != rows[self._seeds_name]) | (self._taken[envs] != rows[self._taken_name])
        self._moved(np.arange(len(self._taken))[envs][moves])

    def _moved(self, ids: Array) -> None:
        """Drop whatever was worked out from these envs' positions."""
        raise NotImplementedError


class UniformStreams(Streams):
    """Gives `width` numbers from [0, 1) at a draw. NumPy makes many draws ahead, with one call for each env."""

    def __init__(self, num_envs: int, purpose: int, width: int, table: Table | None = None) -> None:
        super().__init__(num_envs, purpose, table)
        self._width = width
        self._depth = int(np.clip(_AHEAD_BYTES // max(1, num_envs * width * 8), 1, _AHEAD_DRAWS))
        self._ahead = np.empty((num_envs * self._depth, width))
        self._ends = np.arange(1, num_envs + 1) * self._depth  # Where each env's share of `_ahead` ends.
        self._drawn = np.zeros(num_envs, np.int64)
        self._generators = np.full(num_envs, None)
        # While all envs draw together, their next draws lie ready here, the last first. They count as taken.
        self._together: tuple[Array | None, list[Array]] = None, []

    def take(self, ids: Array) -> Array:
        """The next draw of each of these envs, as `[len(ids), width]`. It holds until the next call."""
        same_ids, ready = self._together
        if ids is same_ids and ready:
            return ready.pop()
        self.sync()
        taken = self._taken[ids]
        left = self._drawn[ids] - taken
        if np.count_nonzero(used_up := left <= 0):
            self._refill(ids[used_up])
            left[used_up] = self._depth
        if len(ids) == len(self._ends) and (left == left[0]).all() and (ids[1:] > ids[:-1]).all():
            ready = list(self._shares()[:, ::-1][:, : left[0]].swapaxes(0, 1))
            self._taken[:], self._together = taken + left, (ids, ready)
            return ready.pop()
        self._taken[ids] = taken + 1
        return self._ahead.take(self._ends[ids] - left, 0)

    def sync(self) -> None:
        """See `Streams.sync`."""
        if ready := self._together[1]:
            self._taken[:], self._together = self._taken - len(ready), (None, [])

    def _shares(self) -> Array:
        return self._ahead.reshape(len(self._ends), self._depth, self._width)

    def _refill(self, ids: Array) -> None:
        # A generator is put back only once its draws are counted, so an interrupt cannot make it skip any.
        generators, self._generators[ids] = self._generators[ids], None
        shares = self._shares()
        for place, env_id in enumerate(ids.tolist()):
            if generators[place] is None:
                generators[place] = stream(int(self._seeds[env_id]), self._purpose)
                generators[place].bit_generator.advance(int(self._taken[env_id]) * self._width)
            self._fill(generators[place], shares[env_id])
        self._drawn[ids] = self._taken[ids] + self._depth
        self._generators[ids] = generators

    def _moved(self, ids: Array) -> None:
        self._generators[ids], self._drawn[ids] = None, 0

    def _fill(self, generator: np.random.Generator, share: Array) -> None:
        generator.random(out=share)


class SeedStreams(Streams):
    """Gives one seed at a draw: what `integers(SEED_LIMIT)` gives, which is the top 31 bits of half a 64-bit draw."""

    def __init__(self, num_envs: int, purpose: int, table: Table | None = None) -> None:
        super().__init__(num_envs, purpose, table)
        self._depth = 2 * int(np.clip(_AHEAD_BYTES // (16 * num_envs), 1, _AHEAD_DRAWS // 2))
        self._ahead = np.zeros((num_envs, self._depth), np.int64)  # Each env's seeds, up to the draw `_drawn`.
        self._drawn = np.zeros(num_envs, np.int64)
        self._sure = 0  # Every env has so many seeds ahead, at the least.

    def take(self, ids: Array) -> Array:
        """The next seed of each of these envs."""
        self._sure = (self._sure or self._top_up()) - 1
        taken = self._taken[ids]
        self._taken[ids] = taken + 1
        return self._ahead[ids, taken - self._drawn[ids]]

    def _top_up(self) -> int:
        """Draw ahead if some env has few seeds left, for all that soon will. Returns the fewest that any has."""
        left = self._drawn - self._taken
        if left.min() > self._depth // 8:
            return int(left.min())
        ids, words = np.flatnonzero(left <= self._depth // 2), self._depth // 2
        skips = self._taken[ids] // 2
        if len(ids) > pcg.FEW:
            generators = pcg.skipped(pcg.seeded(self._seeds[ids], (self._purpose,)), skips)
            bits = pcg.raw(generators, np.arange(len(ids)), words)
        else:
            own: Iterator[Any] = (stream(int(seed), self._purpose).bit_generator for seed in self._seeds[ids])
            bits = np.array([one.advance(int(skip)).random_raw(words) for one, skip in zip(own, skips, strict=True)])
        self._moved(ids)  # In case of an interrupt.
        self._ahead[ids] = bits.astype("<u8").view("<u4") >> 1
        self._drawn[ids] = 2 * skips + self._depth
        return int((self._drawn - self._taken).min())

    def sync(self) -> None:
        """See `Streams.sync`."""
        self._sure = 0

    def _moved(self, ids: Array) -> None:
        self._drawn[ids] = 0
