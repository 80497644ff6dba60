"""The user's code on its way to a worker. It arrives as new objects, which leaves the env's own as they are."""

import abc
import enum
import functools
import sys
import types
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

from marlenv._pickling import is_importable
from marlenv.collect.play.reach import is_users

_IS_HEAP_TYPE = 1 << 9  # The flag of a class that was made as the program ran.
_GIVEN_AT_ONCE = ("__module__", "__doc__", "__slots__", "__orig_bases__")
_MADE_BY_PYTHON = {"__dict__", "__weakref__", "_abc_impl", "__slotnames__", "__annotate_func__", *_GIVEN_AT_ONCE}
_OF_A_FUNCTION = ("__module__", "__qualname__", "__doc__", "__kwdefaults__", "__dict__")


def is_own(module: ModuleType | None) -> bool:
    """Whether a module is one of the user's source files, and no part of an installed package."""
    return module is not None and _is_source(vars(module).get("__file__")) and is_users(module)


@functools.lru_cache(maxsize=4096)
def _is_source(file: str | None) -> bool:
    path = PurePath(file or "")
    return path.suffix == ".py" and {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def nameless(function: FunctionType) -> FunctionType:
    """The same function as another object. No import finds that, so cloudpickle takes its code and globals."""
    twin = FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    for name in _OF_A_FUNCTION:
        setattr(twin, name, getattr(function, name))
    return twin


def goes_whole(kind: type, own_too: bool) -> bool:
    """Whether a class is copied: if no import finds it or, with `own_too`, if it is a plain one of the user's."""
    if not kind.__flags__ & _IS_HEAP_TYPE:
        return False
    if not is_importable(kind):
        return True
    if not own_too or type(kind) not in (type, abc.ABCMeta) or not is_own(sys.modules[kind.__module__]):
        return False
    return not any("__init_subclass__" in vars(base) and is_users(base) for base in kind.__mro__)


def reduce_class(kind: type) -> tuple[Any, ...]:
    """A class as a new one. Cloudpickle would write it over the one that came with the env."""
    first = {name: vars(kind)[name] for name in _GIVEN_AT_ONCE if name in vars(kind)}
    first["__qualname__"] = kind.__qualname__
    return _new_class, (type(kind), kind.__name__, kind.__bases__, first), _attributes(kind), None, None, _set


def reduce_enum(kind: type[enum.Enum], reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """An enum as cloudpickle `reduced` it, but adding only what the worker's lacks."""
    own = {name: value for name, value in _attributes(kind).items() if type(value) is not kind}
    return *reduced[:2], {name: value for name, value in own.items() if name[-1] != "_"}, None, None, _add


def reduce_module(module: ModuleType) -> tuple[Any, ...]:
    """A module as a new one, which no import finds."""
    own = {name: value for name, value in vars(module).items() if name[:2] != "__" or name == "__getattr__"}
    return ModuleType, (module.__name__,), own, None, None, _set


def _attributes(kind: type) -> dict[str, Any]:
    own = vars(kind).items()
    return {
        name: one for name, one in own if name not in _MADE_BY_PYTHON and type(one) is not types.MemberDescriptorType
    }


def _new_class(metaclass: type, name: str, bases: tuple[type, ...], first: dict[str, Any]) -> type:
    return types.new_class(name, bases, {"metaclass": metaclass}, lambda names: names.update(first))


def _set(owner: object, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def _add(owner: object, attributes: dict[str, Any]) -> None:
    _set(owner, {name: value for name, value in attributes.items() if name not in vars(owner)})
