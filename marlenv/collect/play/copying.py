"""The one way to copy a policy: `torch.save` with cloudpickle, and reducers for what those two get wrong or refuse."""

import contextvars
import copyreg
import io
import pickle
import uuid
import weakref
from types import FunctionType, ModuleType, SimpleNamespace
from typing import IO, Any

import torch
from tensordict.nn import TensorDictModule
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import is_parametrized

from marlenv._pickling import Pickler
from marlenv.collect.play.policy import parts_of

PARALLEL = (DataParallel, DistributedDataParallel)
_MODULE_STATE = tuple(vars(Module()))
_shared = contextvars.ContextVar[list[Any]]("shared")
_seals: dict[int, uuid.UUID] = {}  # By the Module's id.


def save(policy: Any, pickler: type[Pickler], file: IO[bytes]) -> None:
    """Write a policy with a subclass of `PolicyPickler`."""
    module = SimpleNamespace(__name__="cloudpickle", Pickler=pickler)
    torch.save(policy, file, pickle_module=module, pickle_protocol=5)


def load(file: IO[bytes], device: torch.device | None = None) -> Any:
    """What `save` wrote, on `device` or else where it was."""
    return torch.load(file, device, pickle_module=pickle, weights_only=False, mmap=False)


def copy_of(policy: Any) -> Any:
    """A copy in this process, on the policy's own devices.

    It shares classes, Python modules and importable functions with the original, and so all that they name. Any other
    function is copied, with its closure and the globals that it names.
    """
    return unpacked(*packed(policy))


def packed(policy: Any) -> tuple[bytes, list[Any]]:
    """The first half of `copy_of`: the bytes, and the classes and Python modules that they leave out."""
    token = _shared.set([])
    try:
        save(policy, _LocalPickler, file := io.BytesIO())
        return file.getvalue(), _shared.get()
    finally:
        _shared.reset(token)


def unpacked(saved: bytes, shared: list[Any]) -> Any:
    """The second half of `copy_of`. Stored pickles of leagues name this function, `_original` and `Wrapper`."""
    token = _shared.set(shared)
    try:
        return load(io.BytesIO(saved))
    finally:
        _shared.reset(token)


unpacked.__module__ = "marlenv.migrate"  # Where pickles look for it.


def seal(copy: Any) -> None:
    """Note that the user has no reference to a copy made of Modules, and so cannot change it."""
    for part in parts_of(copy).values():
        if part is not None:
            _seals[id(part)] = uuid.uuid4()
            weakref.finalize(part, _seals.pop, id(part), None)


def unseal(policy: Any) -> None:
    """Note that the user is being handed a policy."""
    for part in parts_of(policy).values():
        _seals.pop(id(part), None)


def seal_of(policy: Any) -> uuid.UUID | None:
    """A value that only this policy has, for as long as it is sealed."""
    first = next((part for part in parts_of(policy).values() if part is not None), None)
    return _seals.get(id(first))


def uncompiled(function: FunctionType) -> Any:
    """What `torch.compile` made a function from, or else the function itself."""
    is_compiled = vars(function).get("_torchdynamo_wrapper_id") == id(function)
    return vars(function).get("_torchdynamo_orig_callable", function) if is_compiled else function


class Wrapper(Module):
    """Stands for a compiled or data-parallel Module. It has that one's hooks, and calls the Module within."""

    __module__ = "marlenv.migrate"  # Where pickles look for it.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What the Module within returns."""
        return next(self.children())(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or not vars(self).get("_modules"):
                raise
            return getattr(next(self.children()), name)


class PolicyPickler(Pickler):
    """Also takes scripted, parametrized, compiled and data-parallel Modules. The last two play as the one within."""

    device: str | None = None  # Where a scripted Module is loaded, if not where it was.

    def reducer_override(self, value: Any) -> Any:
        """See `Pickler.reducer_override`."""
        kind: Any = type(value)
        if kind is FunctionType and uncompiled(value) is not value:
            return _same, (uncompiled(value),)
        if not issubclass(kind, Module):
            return super().reducer_override(value)
        if issubclass(kind, torch.jit.ScriptModule):
            torch.jit.save(value, file := io.BytesIO())
            return _scripted, (file.getvalue(), self.device)
        if issubclass(kind, PARALLEL) or "_orig_mod" in value._modules:
            own = vars(value) | {"training": value.training}
            return Wrapper, (), {name: own[name] for name in _MODULE_STATE if name in own}
        if kind.__getstate__ is TensorDictModule.__getstate__:  # It would pickle its function apart, unseen by this.
            return copyreg.__newobj__, (kind,), Module.__getstate__(value), None, None, Module.__setstate__  # type: ignore[attr-defined,no-untyped-call]
        if is_parametrized(value):  # Its own __getstate__ refuses.
            return copyreg.__newobj__, (kind,), super(kind, value).__getstate__()  # type: ignore[attr-defined]
        return NotImplemented


class _LocalPickler(PolicyPickler):
    def reducer_override(self, value: Any) -> Any:
        # Loading a class that went by value would write over the original.
        is_code = isinstance(value, ModuleType) or (isinstance(value, type) and value.__module__ != "builtins")
        if is_code and super().reducer_override(value) is not NotImplemented:
            _shared.get().append(value)
            return _original, (len(_shared.get()) - 1,)
        if is_lazy(value):  # It would arrive on the CPU, as float32.
            return type(value), (value.requires_grad, value.device, value.dtype)
        return super().reducer_override(value)


def _original(place: int) -> Any:
    return _shared.get()[place]


_original.__module__ = "marlenv.migrate"  # Where pickles look for it.


def _scripted(saved: bytes, device: str | None) -> Any:
    return torch.jit.load(io.BytesIO(saved), map_location=device)  # type: ignore[no-untyped-call]


def _same(value: Any) -> Any:
    return value
