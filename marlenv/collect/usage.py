"""What the collectors and evaluations of one env share: a record of its use, and a bookmark to put it back by."""

import contextlib
import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from marlenv._errors import MarlEnvError
from marlenv.collect.driver import Driver
from marlenv.data.leaves import Array
from marlenv.envs.block import Entries
from marlenv.pool.bookkeeping import GAME_COLUMNS, RESTART_COLUMNS, without
from marlenv.pool.pool import Pool


@dataclass
class Usage:
    """How an env has been used.

    Attributes:
        collectors: Those that exist.
        episodes: The next of the `"traj_ids"`.
        evaluations: How many have put the env's streams back.
        replays: Its games were seen to come back from a snapshot.
        streams: While an evaluation has the env, the `Pool.state_dict` that it will put back.
    """

    collectors: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    episodes: int = 0
    evaluations: int = 0
    replays: bool = False
    streams: dict[str, Any] | None = None


_USAGES: weakref.WeakKeyDictionary[Driver, Usage] = weakref.WeakKeyDictionary()


def usage_of(driver: Driver) -> Usage:
    """The env's one `Usage`."""
    return _USAGES.setdefault(driver, Usage())


class Bookmark:
    """A copy of a pool's bookkeeping, frames and settings, and its `games` as `save_games` has just given them."""

    def __init__(self, pool: Pool, games: tuple[Array, Entries] | None) -> None:
        self._pool, self._games, self._ids = pool, games, np.arange(pool.num_envs)
        self._rows, self._frames = pool.book[:], pool.buffers.current.take(self._ids)
        self._settings, self._moves = pool.settings.of_envs(self._ids), pool.moves
        self._is_whole = games is not None or not pool.has_game(self._ids).any()

    def put_back(self) -> None:
        """Go back to it. If it lacks games, or they are refused, the envs need a reset and all else is as it was."""
        pool = self._pool
        try:
            pool.drop(self._ids)
            pool.replace_settings(self._settings)
            if self._games is not None:
                pool.restore(*self._games)
        finally:
            self.put_back_streams()
        if self._is_whole:
            pool.buffers.current.put(self._ids, self._frames)  # A replay may give other infos, such as the time.
            pool.book[:] = self._rows
            pool.moves = self._moves  # So a collector goes on.

    def put_back_streams(self) -> None:
        """Go back to its random actions and seeds alone."""
        self._pool.book[:] = without(self._rows, *GAME_COLUMNS, *RESTART_COLUMNS)


def games_if_possible(pool: Pool) -> tuple[Array, Entries] | None:
    """What `save_games` gives, or None if they cannot be saved."""
    with contextlib.suppress(MarlEnvError):
        return pool.save_games()
    return None
