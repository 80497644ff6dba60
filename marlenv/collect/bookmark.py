"""Putting an env back as it was, after an evaluation or a refused load."""

import contextlib

import numpy as np

from marlenv._errors import MarlEnvError
from marlenv.data.leaves import Array
from marlenv.envs.block import Entries
from marlenv.pool.base import Pool


class Bookmark:
    """A pool's settings and random streams, and its `games` as `save_games` has just given them."""

    def __init__(self, pool: Pool, games: tuple[Array, Entries] | None) -> None:
        self._pool, self._games = pool, games
        self._ids, self._envs = np.arange(pool.num_envs), slice(0, pool.num_envs)
        self._rows, self._frames = pool.rows(self._envs), pool.buffers.current.take(self._ids)
        self._settings, self._moves = pool.settings.briefing(self._ids), pool.moves
        self._is_whole = games is not None or not pool.has_game(self._ids).any()

    def put_back(self) -> None:
        """Go back to it. If it lacks games, or they are refused, the envs need a reset and all else is as it was."""
        pool = self._pool
        try:
            pool.drop(self._ids)
            pool.settings.untold[:] = True
            pool.settings.follow(self._settings)
            pool.catch_up(self._ids)
            if self._games is not None:
                pool.restore(*self._games)
        finally:
            self.put_back_streams()
        if self._is_whole:
            pool.buffers.current.put(self._ids, self._frames)  # A replay may give other infos, such as the time.
            pool.set_rows(self._envs, self._rows)
            pool.moves = self._moves  # So a collector goes on.

    def put_back_streams(self) -> None:
        """Go back to its random actions and seeds alone."""
        self._pool.sampler.set_rows(self._envs, self._rows["actions"])
        self._pool.starts.set_rows(self._envs, self._rows["starts"])


def games_if_possible(pool: Pool) -> tuple[Array, Entries] | None:
    """What `save_games` gives, or None if they cannot be saved."""
    with contextlib.suppress(MarlEnvError):
        return pool.save_games()
    return None
