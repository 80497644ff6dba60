"""Looking inside a policy, which may be a Module, or a function that refers to some."""

import contextlib
import functools
import gc
import sys
import weakref
from collections.abc import Iterator
from types import CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle
from torch import Tensor
from torch.nn import Module

_LIBRARIES = {"cloudpickle", "marlenv", "numpy", "tensordict", "torch", "torchrl", *sys.stdlib_module_names}
_LIBRARIES -= {"__main__"}
_SHORT = 64  # The longest list or dict in which `modules_in` looks.


def is_users(thing: object) -> bool:
    """Whether a module, class or function is the user's, and not part of Python or of a library that we know."""
    names = thing.__globals__ if isinstance(thing, FunctionType) else vars(thing)
    home = thing.__module__ if isinstance(thing, type) else names.get("__name__")
    return str(home).partition(".")[0] not in _LIBRARIES


def named_globals(function: FunctionType) -> dict[str, Any]:
    """The globals that a function's code names."""
    known = function.__globals__
    return {name: known[name] for name in _global_names(function.__code__) if name in known}


@functools.lru_cache(maxsize=4096)
def _global_names(code: CodeType) -> list[str]:
    """Those of its names that are globals: the ones that cloudpickle takes along with a function of this code."""
    marks = {name: _Mark() for name in _names(code)}
    cloudpickle.dumps(
        FunctionType(code, {**marks, "__name__": "__main__"}, closure=tuple(CellType() for _ in code.co_freevars))
    )
    return [name for name, mark in marks.items() if mark.is_taken]


def _names(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for one in code.co_consts if isinstance(one, CodeType) for name in _names(one))]


class _Mark:
    is_taken = False

    def __reduce__(self) -> tuple[Any, ...]:
        self.is_taken = True
        return int, ()


def modules_in(policy: object, depth: int = 4) -> Iterator[Module]:
    """The Modules that a policy is made of, or refers to within a few steps. It is quick, whatever else it names."""
    if isinstance(policy, Module):
        yield from policy.modules()
    elif depth and _may_hold_modules(policy):
        for part in _parts(policy):
            yield from modules_in(part, depth - 1)


def _may_hold_modules(thing: object) -> bool:
    if isinstance(thing, list | tuple | dict):
        return len(thing) <= _SHORT
    return isinstance(thing, FunctionType | MethodType | functools.partial) or is_users(type(thing))


def _parts(thing: object) -> list[Any]:
    kind = type(thing)
    if isinstance(thing, FunctionType):
        parts = [*(thing.__defaults__ or ()), *(thing.__kwdefaults__ or {}).values()]
        for cell in thing.__closure__ or ():
            with contextlib.suppress(ValueError):  # It has no value yet.
                parts.append(cell.cell_contents)
        return parts + [*named_globals(thing).values()] * is_users(thing)
    if isinstance(thing, weakref.ref):
        return [thing()]
    if issubclass(kind, type):
        return [*vars(thing).values(), *thing.__bases__] if is_users(thing) else []  # type: ignore[attr-defined]
    return [] if issubclass(kind, Tensor | ModuleType | FrameType) else gc.get_referents(thing)
