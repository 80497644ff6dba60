"""Saving and restoring a batched env's games, which are rows of its arrays and of its frames."""

import numpy as np

from marlenv.data.chance.seeds import NO_SEED
from marlenv.data.frames import Frames, take_rows
from marlenv.data.layout import EPISODE_SEED, EPISODE_STEP
from marlenv.data.leaves import Array, Role
from marlenv.envs.batched.rows import Rows
from marlenv.envs.batched.sim import BatchedSim
from marlenv.envs.entries import Entries

_UNSAVED = (Role.ENV_ID, Role.FAILED, Role.ACTION)


class Games:
    """The rows that make up each game. A call costs in proportion to its ids.

    Attributes:
        forms: Those of the entries that fit.
    """

    def __init__(self, sim: BatchedSim, frames: Frames) -> None:
        self._framer, self._frames, leaves = sim.framer, frames, frames.layout.leaves
        self._arrays = {("frame", *key): one for key, one in frames.arrays.items() if leaves[key].role not in _UNSAVED}
        self._arrays |= {("game", *key): array for key, array in sim.arrays.game.items()}
        self._rows = {key: Rows(array) for key, array in self._arrays.items()}
        self._all = Entries(self._arrays)
        self.forms = self._all.forms()

    def take(self, ids: Array) -> Entries:
        """These games, with the frames that their last step wrote."""
        self._all.require_room(len(ids))
        return Entries({key: take_rows(array, ids) for key, array in self._arrays.items()})

    def take_afresh(self, ids: Array) -> Entries:
        """These games, with frames that show what the env's arrays hold now. The env's own frames stay as they are."""
        last, frames = self.take(ids), self._frames.take(ids)
        try:
            self._framer.show_again(ids)
            fresh = self.take(ids)
        finally:
            self._frames.put(ids, frames)
        for key, array in fresh.arrays.items():
            if key[0] == "frame" and key[1] in self._frames.layout.groups:  # A finished agent keeps its last sight.
                out = np.nonzero(~last.arrays["frame", key[1], "alive"])
                array[out] = last.arrays[key][out]
        return fresh

    def put(self, ids: Array, entries: Entries) -> None:
        """Write games that fit: one for each id, or one for all."""
        for key, array in entries.arrays.items():
            self._rows[key].put(ids, array)


def with_episode_keys(entries: Entries) -> Entries:
    """Saved games of any env and format, with the keys that formats 1 and 2 lack. Those did not keep the seed."""
    steps = entries.arrays.get(("game", "lives", "steps"))
    if steps is None or ("frame", *EPISODE_STEP) in entries.arrays:
        return entries
    added = {("frame", *EPISODE_STEP): steps.copy(), ("frame", *EPISODE_SEED): np.full_like(steps, NO_SEED)}
    return Entries(entries.arrays | added)
