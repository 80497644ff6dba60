"""How a policy is pickled for a worker, and what it may not hold.

The user's classes and modules arrive as new objects, which leaves the env's own as they are.
"""

import abc
import enum
import functools
import marshal
import random
import sys
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import gymnasium
import numpy as np
import pettingzoo
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.parameter import is_lazy

from marlenv._errors import ArgumentError
from marlenv._pickling import is_importable
from marlenv.collect.driver import Driver
from marlenv.collect.env.base import EnvBase
from marlenv.collect.play.copying import PolicyPickler, uncompiled
from marlenv.collect.play.introspection import is_users, modules_in, named_globals
from marlenv.data.transfer import CPU
from marlenv.envs.batched.env import BatchedEnv

_ENVS = (EnvBase, Driver, BatchedEnv, pettingzoo.AECEnv, pettingzoo.ParallelEnv, gymnasium.Env)
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
_IS_HEAP_TYPE = 1 << 9  # The flag of a class that was made as the program ran.
_GIVEN_AT_ONCE = ("__module__", "__doc__", "__slots__", "__orig_bases__")
_MADE_BY_PYTHON = {"__dict__", "__weakref__", "_abc_impl", "__slotnames__", "__annotate_func__", *_GIVEN_AT_ONCE}
_OF_A_FUNCTION = ("__module__", "__qualname__", "__doc__", "__kwdefaults__", "__dict__")


class HoldsEnv:
    """The base of what a policy may not refer to, as it would bring an env with it."""


def refusal(problem: str) -> ArgumentError:
    """The error for a policy that cannot play as a copy."""
    return ArgumentError(f"With policy_in_workers=True the policy is copied, but it {problem}.")


class WorkerPickler(PolicyPickler):
    """Pickles a policy for the CPU, with the classes and modules of the user's files."""

    device, with_own_code = "cpu", True

    def reducer_override(self, value: Any) -> Any:
        """See `Pickler.reducer_override`."""
        kind: Any = type(value)
        if kind is OrderedDict:  # A Module has a dozen for its hooks, and the usual way takes long.
            return NotImplemented if value or vars(value) else (OrderedDict, ())
        if kind is FunctionType:
            return self._reduce_function(value)
        if kind is CodeType:  # cloudpickle would leave out its file's name, and so a traceback its lines.
            return marshal.loads, (_marshalled(value, value.co_filename),)
        if issubclass(kind, type):
            return self._reduce_class(value)
        if kind is ModuleType:
            is_copy = sys.modules.get(value.__name__) is not value
            if (is_copy and is_users(value)) or (self.with_own_code and is_own(value)):
                return _module_as_new(value)
        elif kind is torch.device and value.type != "meta":
            return torch.device, ("cpu",)
        elif issubclass(kind, Tensor):
            return self._reduce_tensor(value)
        elif issubclass(kind, _GENERATORS):
            return _reduce_generator(value)
        elif _is_env(kind):
            raise refusal(
                f"refers to a {kind.__name__}, and each worker would get a new one of its own. Read what it needs of "
                "that beforehand, as in `spec = env.action_spec`, and let the policy name only those values"
            )
        return super().reducer_override(value)

    def _reduce_function(self, function: FunctionType) -> Any:
        """A user's function goes with the globals that it names. By name, it would see the worker's own."""
        is_named = is_importable(function) and uncompiled(function) is function
        return super().reducer_override(_nameless(function) if is_named and _is_users(function) else function)

    def _reduce_class(self, kind: type) -> Any:
        if not _goes_whole(kind, self.with_own_code):
            return super().reducer_override(kind)
        if issubclass(kind, enum.Enum):
            return _reduce_enum(kind, super().reducer_override(kind))
        return _class_as_new(kind)

    def _reduce_tensor(self, tensor: Tensor) -> Any:
        if is_lazy(tensor):
            raise refusal(
                "has a lazy layer that has not run, so each worker would make other weights. Run it once first"
            )
        if tensor.is_cpu or tensor.is_meta or type(tensor.detach()) is Tensor:
            return NotImplemented
        moved = tensor.detach().to(
            CPU
        )  # A device with its own class of tensors has no storage that loading could move.
        return (
            (Parameter, (moved, tensor.requires_grad)) if isinstance(tensor, Parameter) else (Tensor.detach, (moved,))
        )


class ImportingPickler(WorkerPickler):
    """Leaves a worker to import the user's classes and modules."""

    with_own_code = False


class DescribingPickler(WorkerPickler):
    """Writes a tensor as its place in a storage. It meets the storages in the order in which `torch.save` does."""

    @functools.cached_property
    def storages(self) -> dict[int, tuple[int, torch.UntypedStorage]]:
        """The storages that it met, each with its place, by id."""
        return {}

    @functools.cached_property
    def code(self) -> list[Any]:
        """See `Description.code`."""
        return []

    def reducer_override(self, value: Any) -> Any:
        """See `Pickler.reducer_override`."""
        if type(value) is type and _is_library_class(value):
            return NotImplemented
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and (
            issubclass(type(value), type | ModuleType) or (type(value) is FunctionType and is_importable(value))
        ):
            self.code.append(value)
        return reduced

    def _reduce_function(self, function: FunctionType) -> Any:
        if uncompiled(function) is not function:
            return super()._reduce_function(function)
        if is_importable(function) and not _is_users(function):
            return NotImplemented
        # Cloudpickle would search all imported modules for each function.
        held = named_globals(function), function.__closure__, function.__defaults__, function.__kwdefaults__
        return slice, (function.__code__,), (held, vars(function))

    def _reduce_tensor(self, tensor: Tensor) -> Any:
        is_plain = type(tensor) in (Tensor, Parameter) and tensor.layout is torch.strided
        if not is_plain or tensor.is_meta or tensor.is_quantized or tensor.is_nested:
            return super()._reduce_tensor(tensor)
        storage = tensor.untyped_storage()
        place, _ = self.storages.setdefault(id(storage), (len(self.storages), storage))
        view = f"{place} {tensor.dtype} {tensor.shape} {tensor.stride()} {tensor.storage_offset()}"
        return slice, (view, tensor.requires_grad, vars(tensor) or None)


@functools.lru_cache(maxsize=4096)
def _marshalled(body: CodeType, file: str) -> bytes:
    """Kept, since marshal's bytes vary with reference counts. Equal code may come from another `file`."""
    return marshal.dumps(body)


def _weakly_cached(ask: Callable[[type], bool]) -> Callable[[type], bool]:
    """A cache that keeps no class alive. Each batch brings a worker new ones, which may name whole networks."""
    known = weakref.WeakKeyDictionary[type, bool]()
    return lambda kind: known[kind] if kind in known else known.setdefault(kind, ask(kind))


@_weakly_cached
def _is_library_class(kind: type) -> bool:
    """Kept, since cloudpickle takes long to find that a class goes by name."""
    return not is_users(kind) and is_importable(kind)


@_weakly_cached
def _is_env(kind: type) -> bool:
    names = {f"{base.__module__}.{base.__name__}" for base in kind.__mro__}
    return issubclass(kind, (*_ENVS, HoldsEnv)) or "torchrl.envs.common.EnvBase" in names


def _is_users(function: FunctionType) -> bool:
    """Whether an importable function is in one of the user's files, or is installed and names a network."""
    home = sys.modules[function.__module__]
    return is_users(home) and (is_own(home) or next(modules_in(function, depth=6), None) is not None)


def _reduce_generator(generator: Any) -> Any:
    places = [place for place, shared in enumerate(_global_generators()) if shared is generator]
    if not places:
        raise refusal(
            f"holds a random generator of its own ({type(generator).__name__}), which would give the same numbers in "
            "every worker and batch. Draw from torch's global generator, as torch.rand and torch.distributions do"
        )
    return _global_generator, (places[0],)


def _global_generators() -> tuple[Any, ...]:
    return torch.default_generator, np.random.random.__self__, random.random.__self__  # type: ignore[attr-defined]


def _global_generator(place: int) -> Any:
    return _global_generators()[place]


def is_own(module: ModuleType | None) -> bool:
    """Whether a module is one of the user's source files, and no part of an installed package."""
    return module is not None and _is_source(vars(module).get("__file__")) and is_users(module)


@functools.lru_cache(maxsize=4096)
def _is_source(file: str | None) -> bool:
    path = PurePath(file or "")
    return path.suffix == ".py" and {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _nameless(function: FunctionType) -> FunctionType:
    """The same function as another object. No import finds that, so cloudpickle takes its code and globals."""
    twin = FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    for name in _OF_A_FUNCTION:
        setattr(twin, name, getattr(function, name))
    return twin


def _goes_whole(kind: type, own_too: bool) -> bool:
    """Whether a class is copied: if no import finds it or, with `own_too`, if it is a plain one of the user's."""
    if not kind.__flags__ & _IS_HEAP_TYPE:
        return False
    if not is_importable(kind):
        return True
    if not own_too or type(kind) not in (type, abc.ABCMeta) or not is_own(sys.modules[kind.__module__]):
        return False
    return not any("__init_subclass__" in vars(base) and is_users(base) for base in kind.__mro__)


def _class_as_new(kind: type) -> tuple[Any, ...]:
    """A class as a new one. Cloudpickle would write it over the one that came with the env."""
    first = {name: vars(kind)[name] for name in _GIVEN_AT_ONCE if name in vars(kind)}
    first["__qualname__"] = kind.__qualname__
    return _new_class, (type(kind), kind.__name__, kind.__bases__, first), _attributes(kind), None, None, _set


def _reduce_enum(kind: type[enum.Enum], reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """An enum as cloudpickle `reduced` it, but adding only what the worker's lacks."""
    own = {name: value for name, value in _attributes(kind).items() if type(value) is not kind}
    return *reduced[:2], {name: value for name, value in own.items() if name[-1] != "_"}, None, None, _add


def _module_as_new(module: ModuleType) -> tuple[Any, ...]:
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
