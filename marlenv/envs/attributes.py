"""Setting attributes of one env object, in a way that can be undone."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any


class Attributes:
    """The attributes that `set_attr` gave one env object.

    Attributes:
        values: What each was set to. The dict is replaced and never changed, so holding on to it is a copy.
    """

    def __init__(self, read: Callable[[str], Any], write: Callable[[str, Any], None]) -> None:
        self.values: Mapping[str, Any] = {}
        self._read, self._write = read, write
        self._originals: dict[str, Any] = {}
        self._written: set[str] = set()  # Noted before the write, so that an interrupt hides none.

    def assign(self, name: str, value: Any) -> None:
        """Set an attribute."""
        self.adopt(name, own_copy(value))

    def adopt(self, name: str, value: Any) -> None:
        """`assign` a value that nobody will change, so that the record of many envs can share it."""
        if name not in self._originals:
            with contextlib.suppress(Exception):  # A property may have no value until it is set.
                self._originals[name] = _copy_unless_method(self._read(name))
        self._written.add(name)
        self._write(name, own_copy(value))
        self.values = {other: kept for other, kept in self.values.items() if other != name} | {name: value}

    def become(self, values: Mapping[str, Any]) -> None:
        """Have these set, and any other as it was at first."""
        for name in (self._written - values.keys()) & self._originals.keys():
            self._write(name, _copy_unless_method(self._originals[name]))
        self.values, self._written = {}, set()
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
