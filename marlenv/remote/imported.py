"""What a policy reads from the modules and classes that a worker imports. Left alone, it would be the worker's own."""

import dis
import enum
import functools
import sys
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

from marlenv._pickling import goes_by_name
from marlenv.play.reach import is_users, modules_in, names_in

Owner = ModuleType | type
Attribute = tuple[Owner, str, Any]

_INSTALLED = {"site-packages", "dist-packages"}
_CALLED_UNNAMED = {"__call__", "__getattr__", "__getitem__"}
_METHODS = (FunctionType, property, classmethod, staticmethod, functools.cached_property)
_IMPORTS = frozenset({dis.opmap["IMPORT_NAME"]})


def is_installed(home: ModuleType | None) -> bool:
    """Whether a module is part of an installed package."""
    return not _INSTALLED.isdisjoint(PurePath(getattr(home, "__file__", None) or "").parts)


class Imported:
    """Told of the code in a policy, it gives the attributes of the user's modules and classes that this code names."""

    def __init__(self) -> None:
        self._owners: dict[Owner, set[str]] = {}  # With the names that were given already.
        self._names = set(_CALLED_UNNAMED)

    def meet_function(self, function: FunctionType) -> None:
        """Note the names in a function, and the modules that it imports as it runs."""
        self._names.update(names_in(function.__code__))
        for name in names_in(function.__code__, _IMPORTS):
            for path in (name, f"{function.__globals__.get('__package__')}.{name}".rstrip(".")):
                if path in sys.modules:
                    self.meet_module(sys.modules[path])

    def meet_name(self, name: str) -> None:
        """Note the name of a bound method."""
        self._names.add(name)

    def meet_module(self, module: ModuleType) -> None:
        """Note a module."""
        if is_users(module) and goes_by_name(module.__name__):
            self._owners.setdefault(module, set())

    def meet_class(self, kind: type) -> None:
        """Note a class and its bases. A library may call any method that overrides one of its own."""
        for base in kind.__mro__ if is_users(kind) and not issubclass(kind, enum.Enum) else ():
            if not is_users(base):
                self._names.update(name for name, value in vars(base).items() if type(value) is FunctionType)
            elif goes_by_name(base.__module__) and "<locals>" not in base.__qualname__:
                self._owners.setdefault(base, set())

    def take(self) -> list[Attribute]:
        """The attributes that were not given yet."""
        found = []
        for owner, given in self._owners.items():
            names = sorted(self._names.intersection(vars(owner)) - given)
            given.update(names)
            found += [(owner, name, vars(owner)[name]) for name in names if _may_differ(owner, name)]
        return found


def _may_differ(owner: Owner, name: str) -> bool:
    value = vars(owner)[name]
    if name.startswith("__") and name not in _CALLED_UNNAMED:
        return False
    if isinstance(owner, type) and hasattr(type(value), "__get__") and not isinstance(value, _METHODS):
        return False
    if is_installed(sys.modules[owner.__module__] if isinstance(owner, type) else owner):
        return next(modules_in(value, depth=6), None) is not None
    return True
