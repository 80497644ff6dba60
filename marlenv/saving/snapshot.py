"""`Snapshot`: games in progress, and the check that an env is one that they can go into."""

import functools
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from marlenv._errors import ArgumentError, ArgumentTypeError, SnapshotIndexError
from marlenv.block.entries import Entries
from marlenv.layout.leaves import Array, Role
from marlenv.pool.base import Pool
from marlenv.pool.values import objects
from marlenv.saving.format import stamp, unstamp
from marlenv.tensors.driver import Driver

_RULES = ("categorical_actions", "use_mask", "use_action_mask", "done_on_any", "observe", "max_episode_steps")
_INFO_KEY = re.compile(r"(^|\.)info(_mask)?\.")


class Snapshot:
    """Games in progress, with their future chance events. `env.snapshot()` makes one, and `env.restore` takes it.

    It never changes, and goes through `torch.save` and `torch.load`. Restore only files that you trust.
    """

    __module__ = "marlenv"  # Files name the class, so they get the name that will stay.

    _state: dict[str, Any]

    def __len__(self) -> int:
        """The number of games."""
        return len(next(iter(_fields(self)["entries"].values())))

    def __getitem__(self, index: int | slice | Sequence[int] | torch.Tensor) -> "Snapshot":
        """The snapshot of one game, or of those in a list or a slice."""
        fields = _fields(self)
        try:
            places = np.arange(len(self))[index.cpu().numpy() if isinstance(index, torch.Tensor) else index]
        except IndexError as error:
            raise SnapshotIndexError(f"The snapshot has {len(self)} games, so {index} is no index of it.") from error
        arrays = _entries(fields).arrays
        return _make(fields["env"], Entries({key: array[np.ravel(places)] for key, array in arrays.items()}))

    def __repr__(self) -> str:
        return f"Snapshot({_fields(self)['env']['task']}, {len(self)} games)"


torch.serialization.add_safe_globals([Snapshot])


def take_snapshot(driver: Driver[Pool], ids: Array) -> Snapshot:
    """The games of these envs."""
    return _make(describe(driver), driver.pool.snapshot(ids))


def entries_for(driver: Driver[Pool], snapshot: Snapshot, count: int) -> Entries:
    """The games of a snapshot, if they can go into `count` of these envs."""
    if not isinstance(snapshot, Snapshot):
        raise ArgumentTypeError(f"restore takes what env.snapshot() returned, not a {type(snapshot).__name__}.")
    fields = _fields(snapshot)
    require_same_env(_without_infos(describe(driver)), _without_infos(fields["env"]), "snapshot")
    entries = _entries(fields)
    if len(entries) not in (1, count):
        raise ArgumentError(
            f"The snapshot has {len(entries)} games, for {count} envs. Give one for each env, or one for all, "
            "as in snapshot[0]."
        )
    return entries


def as_state(snapshot: Snapshot) -> dict[str, Any]:
    """A snapshot as plain values, for inside a `state_dict`."""
    return snapshot._state


def from_state(state: dict[str, Any]) -> Snapshot:
    """The snapshot that `as_state` was given."""
    snapshot = Snapshot()
    snapshot._state = state
    return snapshot


def describe(driver: Driver[Pool]) -> dict[str, str]:
    """All that two envs must share for a game of one to go on in the other. Part of the stored format."""
    layout, task = driver.layout, driver.task
    factory, arguments = task.factory, {name: value for name, value in task.kwargs.items() if name != "render_mode"}
    name = task.name
    if isinstance(factory, functools.partial):
        name, arguments = _spelled(factory.func), dict(enumerate(factory.args)) | factory.keywords | arguments  # type: ignore[assignment]
    own = {key: leaf for key, leaf in layout.leaves.items() if leaf.role not in (Role.ENV_ID, Role.FAILED)}
    return {
        "task": name,
        "task arguments": _spelled(arguments),
        "API": "Parallel" if layout.roster.parallel else "AEC",
        "groups": _spelled(layout.groups),
        **{rule: _spelled(getattr(layout.options, rule)) for rule in _RULES},
        "keys": _spelled({".".join(key): f"{leaf.dtype}{list(leaf.shape)}" for key, leaf in own.items()}),
    }


def require_same_env(ours: Mapping[str, Any], theirs: Mapping[str, Any], what: str) -> None:
    """Refuse something saved in an env that is described otherwise."""
    for name, value in ours.items():
        if theirs.get(name) != value:
            raise ArgumentError(
                f"The {what} is for another env. They differ in {name}: it has {theirs.get(name)}, and this env has "
                f"{value}. Build the env as it was built then."
            )


def _without_infos(env: Mapping[str, str]) -> dict[str, str]:
    """A description without the info keys. Which of those an env saw as it was built depends on its seed and size."""
    keys = (key for key in env["keys"].split("', ") if not _INFO_KEY.search(key))
    return {**env, "keys": "', ".join(keys)}


def _make(env: dict[str, str], entries: Entries) -> Snapshot:
    stored = {
        key: array.tolist() if array.dtype == object else torch.from_numpy(array)
        for key, array in entries.arrays.items()
    }
    return from_state(stamp("Snapshot", {"env": env, "entries": stored}))


def _fields(snapshot: Snapshot) -> dict[str, Any]:
    return unstamp(vars(snapshot).get("_state", {}), "Snapshot", ("env", "entries"))


def _entries(fields: Mapping[str, Any]) -> Entries:
    stored = fields["entries"].items()
    return Entries({key: objects(one) if isinstance(one, list) else one.cpu().numpy() for key, one in stored})


def _spelled(value: Any) -> str:
    """A value in words that are the same in every process."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{key}: {_spelled(item)}" for key, item in value.items())) + "}"
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(_spelled, value))) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_spelled, value)) + "]"
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        words = _spelled(value.tolist())
        return words if len(words) < 100 else f"an array with checksum {zlib.crc32(words.encode())}"
    return getattr(value, "__name__", None) or re.sub(r" at 0x\w+", "", repr(value))
