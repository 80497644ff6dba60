"""Telling whether envs are where a policy left them, for memory that is not in the data."""

import weakref

import numpy as np

from marlenv.data.frames import rows_as_bytes
from marlenv.data.layout import EPISODE_SEED, EPISODE_STEP
from marlenv.data.leaves import Array, Role
from marlenv.pool.pool import Pool


class Place:
    """The step of the episode that each env of a pool is at now."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self._moves = weakref.ref(pool), pool.moves
        keys = EPISODE_SEED, EPISODE_STEP, *pool.layout.with_role(Role.OBSERVATION)
        self._shown = {key: pool.buffers.current.arrays[key].copy() for key in keys}

    def holds(self, pool: Pool) -> Array:
        """Whether each env of `pool` is at this place: nothing has moved it, or it was restored to it."""
        if self._pool() is not pool:
            return np.zeros(pool.num_envs, bool)
        same: Array = (self._shown[EPISODE_SEED] != -1) | (pool.moves == self._moves)  # Many episodes have seed -1.
        for key, shown in self._shown.items():  # Only observations tell apart two ways to play from one seed.
            if shown.size:
                same &= rows_as_bytes(shown) == rows_as_bytes(pool.buffers.current.arrays[key])
        return same


def in_mid_episode(pool: Pool) -> Array:
    """Whether each env has taken a step of an episode that goes on."""
    under_way: Array = pool.ready & ~pool.buffers.current.arrays[("is_init",)][:, 0]
    return under_way
