"""What blocks save of their games, and the `set_attr` values that go with them."""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np

from marlenv._errors import EnvStateError
from marlenv.layout.block import own_copy
from marlenv.layout.leaves import Arrays


@dataclass(frozen=True)
class Entries:
    """Arrays with an entry for each game. Each holds numbers, or pickles as `bytes`."""

    arrays: Arrays

    @classmethod
    def joined(cls, parts: Sequence["Entries"]) -> "Entries":
        """Several blocks' entries, one after the other."""
        return cls({key: np.concatenate([part.arrays[key] for part in parts]) for key in parts[0].arrays})

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def __getitem__(self, places: Any) -> "Entries":
        """Those for some envs. A single entry is for all."""
        return self if len(self) == 1 else Entries({key: array[places] for key, array in self.arrays.items()})


class Settings:
    """The attributes that `set_attr` gave one env object.

    Attributes:
        values: What each was set to. The dict is replaced and never changed, so holding on to it is a copy.
    """

    def __init__(self, read: Callable[[str], Any], write: Callable[[str, Any], None]) -> None:
        self.values: Mapping[str, Any] = {}
        self._read, self._write = read, write
        self._originals: dict[str, Any] = {}

    def assign(self, name: str, value: Any) -> None:
        """Set an attribute."""
        self.adopt(name, own_copy(value))

    def adopt(self, name: str, value: Any) -> None:
        """`assign` a value that nobody will change, so that the record of many envs can share it."""
        if name not in self._originals:
            with contextlib.suppress(Exception):  # A property may have no value until it is set.
                self._originals[name] = _copy_unless_method(self._read(name))
        self._write(name, own_copy(value))
        self.values = {**self.values, name: value}

    def become(self, values: Mapping[str, Any]) -> None:
        """Have these set, and any other as it was at first."""
        for name in (self.values.keys() - values.keys()) & self._originals.keys():
            self._write(name, _copy_unless_method(self._originals[name]))
        self.values = {}
        for name, value in values.items():
            self.assign(name, value)


def _copy_unless_method(value: Any) -> Any:
    return value if inspect.ismethod(value) else own_copy(value)  # A copy would be bound to a copy of the env.


def pickled(value: Any) -> bytes:
    """Reset options or `set_attr` values, as they are stored."""
    try:
        return cloudpickle.dumps(value, protocol=5)  # type: ignore[no-any-return]
    except Exception as error:
        raise EnvStateError(
            f"Reset options and set_attr values are saved as pickles, but: {error}. Give values that can be pickled."
        ) from error
