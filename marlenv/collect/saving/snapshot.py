"""`Snapshot`: games in progress."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from marlenv._errors import ArgumentError, ArgumentTypeError, SnapshotIndexError
from marlenv.collect.driver import Driver
from marlenv.collect.saving.description import describe, require_same_env
from marlenv.collect.saving.format import stamp, unstamp
from marlenv.collect.saving.trust import own_entries
from marlenv.data.leaves import Array
from marlenv.data.tensors import to_array
from marlenv.envs.block import Entries
from marlenv.migrate import with_episode_keys
from marlenv.pool.settings import objects, with_column


class Snapshot:
    """Games in progress, with their future chance events. `env.snapshot()` makes one, and `env.restore` takes it.

    It never changes, and goes through `torch.save` and `torch.load`.
    """

    __module__ = "marlenv"  # Where pickles look for it.

    @staticmethod
    def cat(snapshots: Iterable["Snapshot"]) -> "Snapshot":
        """The games of several snapshots, one after the other. They must be of envs that were built alike."""
        given = list(snapshots) if isinstance(snapshots, Iterable) else None
        if given is None or not all(isinstance(one, Snapshot) for one in given):
            raise ArgumentTypeError("Snapshot.cat takes a list of snapshots, as in Snapshot.cat([one, other]).")
        if not given:
            raise ArgumentError("Snapshot.cat was given no snapshot. It needs at least one.")
        env, parts = given[0]._games[0], [with_column(one._games[1]) for one in given]
        for place, (one, part) in enumerate(zip(given, parts, strict=True)):
            require_same_env(env, one._games[0], f"snapshot at {place} in the list")
            part.require_types(parts[0].types(), f"The snapshot at {place} in the list")
        return _make(env, Entries.joined(parts))

    def __len__(self) -> int:
        """The number of games."""
        return len(self._games[1])

    def __getitem__(self, index: int | slice | Sequence[int] | torch.Tensor) -> "Snapshot":
        """The snapshot of one game, or of those in a list or a slice."""
        env, entries = self._games
        chosen = to_array(index) if isinstance(index, torch.Tensor) else index
        if not isinstance(chosen, slice):
            chosen = np.ravel(chosen) if np.size(chosen) else np.zeros(0, np.intp)
            entries.require_room(int(chosen.sum()) if chosen.dtype == bool else len(chosen))
        try:
            arrays = {key: array[chosen] for key, array in entries.arrays.items()}
        except IndexError as error:
            raise SnapshotIndexError(f"The snapshot has {len(self)} games, so {index} is no index of it.") from error
        return _make(
            env, Entries({key: one.copy() for key, one in arrays.items()} if isinstance(chosen, slice) else arrays)
        )

    def __repr__(self) -> str:
        return f"Snapshot({self._games[0]['task']}, {len(self)} games)"

    def __getstate__(self) -> dict[str, Any]:
        env, entries = self._games
        return {"_state": stamp("Snapshot", {"env": env, **stored_entries(entries)})}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._state = state.get("_state", {})  # A file must not set what is worked out by checking it.

    @cached_property
    def _plain_entries(self) -> Entries:
        """Its games, if reading them runs no code from a file."""
        return own_entries(self._games[1], trusted=False)

    @cached_property
    def _games(self) -> tuple[dict[str, str], Entries]:
        """The description of its env, and its games. One from a file is checked here, on its first use."""
        fields = unstamp(vars(self).get("_state", {}), "Snapshot", ("env", "entries"))
        return fields["env"], loaded_entries(fields)


torch.serialization.add_safe_globals([Snapshot])


def take_snapshot(driver: Driver, ids: Array) -> Snapshot:
    """The games of these envs."""
    if len(ids) > driver.num_envs:  # Repeats are made here, where the size of the whole can be checked.
        distinct, places = np.unique(ids, return_inverse=True)
        return take_snapshot(driver, distinct)[torch.from_numpy(places)]
    return _make(describe(driver), own_entries(driver.pool.snapshot(ids, afresh=True), trusted=True))


def entries_for(driver: Driver, snapshot: Snapshot, count: int, trusted: bool) -> Entries:
    """The games of a snapshot, if they can go into `count` of these envs."""
    if not isinstance(snapshot, Snapshot):
        raise ArgumentTypeError(f"restore takes what env.snapshot() returned, not a {type(snapshot).__name__}.")
    env, entries = snapshot._games
    require_same_env(describe(driver), env, "snapshot")
    if len(entries) not in (1, count):
        raise ArgumentError(
            f"The snapshot has {len(entries)} games, for {count} envs. Give one for each env, or one for all, "
            "as in snapshot[0]."
        )
    return own_entries(entries, trusted) if trusted else snapshot._plain_entries


def stored_entries(entries: Entries) -> dict[str, Any]:
    """Games as plain values. Wide unsigned numbers are stored as signed ones, since torch cannot unpickle them."""
    arrays = entries.arrays
    unsigned = [key for key, array in arrays.items() if array.dtype.kind == "u" and array.itemsize > 1]
    arrays = arrays | {key: arrays[key].view(f"i{arrays[key].itemsize}") for key in unsigned}
    stored = {
        key: array.tolist() if array.dtype == object else torch.from_numpy(array) for key, array in arrays.items()
    }
    return {"entries": stored, "unsigned": unsigned}


def loaded_entries(fields: Mapping[str, Any]) -> Entries:
    """The games that `stored_entries` was given."""
    arrays = {key: objects(one) if isinstance(one, list) else to_array(one) for key, one in fields["entries"].items()}
    unsigned = {key: arrays[key].view(f"u{arrays[key].itemsize}") for key in fields.get("unsigned", ())}
    return Entries(with_episode_keys(arrays | unsigned))


def _make(env: dict[str, str], entries: Entries) -> Snapshot:
    snapshot = Snapshot()
    snapshot._games = env, entries
    return snapshot
