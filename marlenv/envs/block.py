"""Blocks: runs of envs that one call resets or steps. Ids count from the block's first env.

Here are their interface, the games that they save, and the way in which they set an env's attributes.
"""

import codecs
import contextlib
import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self, SupportsIndex

import numpy as np

from marlenv._errors import ArgumentError, EnvStateError
from marlenv._limits import require_room
from marlenv._pickling import dumps
from marlenv.data.frames import Buffers
from marlenv.data.leaves import Array, Arrays, Key
from marlenv.data.survey import Survey

EntryTypes = dict[Key, tuple[np.dtype[Any], tuple[int, ...]]]


@dataclass(frozen=True)
class Entries:
    """Arrays with an entry for each game. Each holds numbers, or pickles as `bytes`."""

    arrays: Arrays

    @classmethod
    def joined(cls, parts: Sequence["Entries"]) -> "Entries":
        """Several blocks' entries, one after the other."""
        parts[0].require_room(sum(map(len, parts)))
        return cls({key: np.concatenate([part.arrays[key] for part in parts]) for key in parts[0].arrays})

    def require_room(self, count: int) -> None:
        """Refuse `count` games like these if they cannot fit in memory."""
        size = sum(array.nbytes for array in self.arrays.values()) / max(1, len(self))
        require_room(count * size, f"A snapshot of {count:,} games", "Take fewer games at once.")

    def types(self) -> EntryTypes:
        """The dtype and shape of one game's entry in each array."""
        return {key: (array.dtype, array.shape[1:]) for key, array in self.arrays.items()}

    def require_types(self, wanted: EntryTypes, what: str) -> None:
        """Refuse games that have other arrays."""
        if (types := self.types()) != wanted:
            key, (dtype, shape) = min(types.items() ^ wanted.items(), key=str)
            raise ArgumentError(f"{what} is of another env: only one of the two has {key, dtype.name, shape}.")

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def __getitem__(self, places: Any) -> "Entries":
        """Those for some envs. A single entry is for all."""
        return self if len(self) == 1 else Entries({key: array[places] for key, array in self.arrays.items()})


class OwnPickle(bytes):
    """A pickle that is safe to read, since this process made or checked it. It is written to a file as plain bytes."""

    __slots__ = ()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        if int(protocol) < 3:  # As pickle itself writes bytes then, and as `torch.load` takes them.
            return codecs.encode, (self.decode("latin1"), "latin1")
        return bytes, (bytes(self),)


def pickled(value: Any) -> OwnPickle:
    """Reset options or `set_attr` values, as they are stored."""
    try:
        return OwnPickle(dumps(value))
    except Exception as error:
        raise EnvStateError(
            f"Reset options and set_attr values are saved as pickles, but: {error}. Give values that can be pickled."
        ) from error


OnError = Callable[[Array, Exception], None]
"""Hears of the envs that an exception came from. Unless it raises, the block goes on with the others."""

Maker = Callable[[], Any]


class Block(Protocol):
    """Envs that read their actions from `Buffers`, and write there what follows.

    An exception that leaves a method counts against all the ids of that call.
    """

    def build(self, ids: Array, makers: Sequence[Maker], seeds: Array) -> Survey | None:
        """Make these envs, or make them again, and say what they are like. None if one failed."""

    def attach(self, ids: Array, buffers: Buffers) -> None:
        """Give built envs their place. It stays as it is until their first reset."""

    def reset(self, ids: Array, seeds: Array | None, options: Callable[[], Any]) -> None:
        """Start new episodes. `options` gives the options for one reset."""

    def step(self, ids: Array) -> Array:
        """Take one step, and return the ids whose episode ended."""

    def keep_final(self, ids: Array) -> None:
        """Keep these envs' current frames as the final ones of their episodes."""

    def get_attr(self, ids: Array, name: str) -> list[Any]:
        """An attribute of each env."""

    def set_attr(self, ids: Array, name: str, value: Any, for_all: bool) -> None:
        """Set an attribute of each env. `for_all` says that all envs of all blocks are getting it."""

    def tell(self, ids: Array, values: Mapping[str, Any], names: set[str]) -> None:
        """Give envs that are about to be reset these `set_attr` values. The other `names` become as at first."""

    def call(self, ids: Array, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """What a method returns for each env."""

    def snapshot(self, ids: Array, afresh: bool) -> Entries:
        """The games of these envs. With `afresh`, a batched env's show what its arrays hold, not its last frames."""

    def restore(self, ids: Array, entries: Entries, seeds: Array | None, shared: Mapping[str, Any] | None) -> None:
        """Put these envs into saved games. A batched env gets the `seeds` and `shared` attributes that are not None.

        It raises `ArgumentError` only before anything changes.
        """

    def unwrapped(self) -> Any:
        """The first env, beneath all its wrappers."""

    def close(self) -> None:
        """Close the envs."""


class Attributes:
    """Sets the attributes of one env object, and keeps their first values so that it can undo that."""

    def __init__(self, read: Callable[[str], Any], write: Callable[[str, Any], None]) -> None:
        self._read, self._write = read, write
        self._originals: dict[str, Any] = {}
        self._written: set[str] = set()  # Noted before the write, so that an interrupt hides none.

    def assign(self, name: str, value: Any) -> None:
        """Set an attribute to a copy of `value`."""
        if name not in self._originals:
            with contextlib.suppress(Exception):  # A property may have no value until it is set.
                self._originals[name] = _copy_unless_method(self._read(name))
        self._written.add(name)
        self._write(name, own_copy(value))

    def assign_only(self, values: Mapping[str, Any]) -> None:
        """Set these attributes, and give any other that was set its first value."""
        for name in (self._written - values.keys()) & self._originals.keys():
            self._write(name, _copy_unless_method(self._originals[name]))
        self._written = set()
        for name, value in values.items():
            self.assign(name, value)


def _copy_unless_method(value: Any) -> Any:
    return value if inspect.ismethod(value) else own_copy(value)  # A copy would be bound to a copy of the env.


def own_copy(value: Any) -> Any:
    """A copy where one can be made, so that envs share nothing here that they would not in workers."""
    try:
        return copy.deepcopy(value)
    except Exception:
        return value
