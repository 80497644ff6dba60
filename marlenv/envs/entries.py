"""What blocks save of their games."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self, SupportsIndex

import numpy as np

from marlenv._errors import ArgumentError, EnvStateError
from marlenv._limits import require_room
from marlenv._pickling import dumps
from marlenv.data.leaves import Arrays, Key

Forms = dict[Key, tuple[np.dtype[Any], tuple[int, ...]]]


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

    def forms(self) -> Forms:
        """The dtype and shape of one game's entry in each array."""
        return {key: (array.dtype, array.shape[1:]) for key, array in self.arrays.items()}

    def require_forms(self, wanted: Forms, what: str) -> None:
        """Refuse games that have other arrays."""
        if (forms := self.forms()) != wanted:
            key, (dtype, shape) = min(forms.items() ^ wanted.items(), key=str)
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
