"""A policy's parcel: its bytes for the workers, which are made again only if it has changed."""

import enum
import functools
import hashlib
import io
import marshal
import mmap
import os
import random
import struct
import sys
import uuid
import weakref
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any, Literal, NoReturn

import gymnasium
import numpy as np
import pettingzoo
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.parameter import is_lazy

from marlenv._errors import ArgumentError, ArgumentTypeError, MarlEnvError
from marlenv._pickling import is_importable
from marlenv.collect.driver import Driver
from marlenv.collect.env.base import EnvBase
from marlenv.collect.play.copying import PolicyPickler, load, save, uncompiled
from marlenv.collect.play.reach import is_users, modules_in, named_globals
from marlenv.collect.remote import code
from marlenv.data.transfer import CPU
from marlenv.envs.batched.env import BatchedEnv
from marlenv.pool import memfd

_CHUNK = 1 << 16  # Bytes are compared in pieces that stay in the cache.
_ENVS = (EnvBase, Driver, BatchedEnv, pettingzoo.AECEnv, pettingzoo.ParallelEnv, gymnasium.Env)
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)


class HoldsEnv:
    """The base of what a policy may not refer to, as it would bring an env with it."""


class Description:
    """All that a copy of a policy would hold, without copying its tensors.

    Attributes:
        structure: The pickle of all but the tensors' values.
        storages: The memory of the tensors.
        code: The classes, Python modules and importable functions in it, which a frozen copy shares with the learner.
        with_own_code: It includes the classes and modules of the user's files, which otherwise go by name.
    """

    def __init__(self, policy: Any, with_own_code: bool) -> None:
        describer = _Describer(file := io.BytesIO(), protocol=5)
        describer.with_own_code = self.with_own_code = with_own_code
        describer.dump(policy)
        self.code = describer.code
        self.structure, self.storages = file.getvalue(), [storage for _, storage in describer.storages.values()]

    def values(self) -> list[memoryview]:
        """The bytes of each storage, as they are now."""
        return [
            torch.empty(0, dtype=torch.uint8, device=CPU).set_(storage.cpu()).numpy().data for storage in self.storages
        ]


class MemoryFile(mmap.mmap):
    """A saved policy that the parent and its workers all map.

    Attributes:
        descriptor: That of the file, in the process that wrote it.
    """

    descriptor: int

    @classmethod
    def written(cls, write: Callable[[IO[bytes]], None]) -> "MemoryFile":
        """A new one, with what `write` puts into it."""
        with open(memfd.create("marlenv-policy"), "wb") as file:
            write(file)
            file.flush()
            mapped = cls(file.fileno(), 0, access=mmap.ACCESS_READ)
            mapped.descriptor = os.dup(file.fileno())
        weakref.finalize(mapped, os.close, mapped.descriptor)
        return mapped

    @classmethod
    def posted(cls, name: str, board: int) -> "MemoryFile":
        """In a worker, the one that the parent has posted under `name`."""
        with memfd.posted(board) as descriptors:
            if name not in descriptors:
                raise FileNotFoundError("The parent has given up the batch.")
            return cls(descriptors[name], 0, access=mmap.ACCESS_READ)

    def seekable(self) -> Literal[True]:
        """`zipfile` asks."""
        return True

    def readinto(self, buffer: memoryview) -> int:
        """Lets torch read straight into a tensor."""
        found = memoryview(self)[self.tell() :][: len(buffer)]
        buffer[: len(found)] = found
        self.seek(len(found), os.SEEK_CUR)
        return len(found)


class Parcel:
    """A policy as it was at one moment.

    Args:
        description: Of the policy at that moment.
        saved: What `copying.save` wrote.

    Attributes:
        name: No other parcel has it.
        code: That of the description.
    """

    def __init__(self, description: Description, saved: bytes | MemoryFile) -> None:
        self.name, self.saved, self.with_own_code = "p" + uuid.uuid4().hex, saved, description.with_own_code
        self._structure, self.code = description.structure, description.code
        entries = zipfile.ZipFile(opened(self.saved)).infolist()  # `torch.save` writes a zip file without compression.
        headers = [entry.header_offset for entry in entries if "/data/" in entry.filename]
        self._starts = [start + 30 + sum(struct.unpack_from("<HH", saved, start + 26)) for start in headers]

    @classmethod
    def of(cls, policy: Any, last: "Parcel | None", in_file: bool) -> "Parcel":
        """That of a policy as it is now, which is the `last` if that still holds it."""
        description = describe(policy)
        if last is not None and isinstance(last.saved, MemoryFile) == in_file and last._fits(description):
            return last
        write = functools.partial(save, policy, _Whole if description.with_own_code else _Sparing)
        try:
            if in_file:
                return cls(description, MemoryFile.written(write))
            write(file := io.BytesIO())
            return cls(description, file.getvalue())
        except Exception as error:
            _refuse_pickling(error)

    def copy(self) -> Any:
        """A new copy of the policy, on the CPU."""
        return load(opened(self.saved), CPU)

    def holds(self, policy: Any) -> bool:
        """Whether the policy is still as it was. All its bytes are read, since nothing counts writes to `.data`."""
        try:
            return self._fits(Description(policy, self.with_own_code))
        except Exception:  # It has come to hold what cannot be copied.
            return False

    def _fits(self, now: Description) -> bool:
        if now.structure != self._structure or len(now.storages) > len(self._starts):
            return False
        return all(
            self.saved[start + at : start + min(at + _CHUNK, len(values))].startswith(values[at : at + _CHUNK])
            for values, start in zip(now.values(), self._starts, strict=False)
            for at in range(0, len(values), _CHUNK)
        )


def opened(saved: bytes | MemoryFile) -> Any:
    """A saved policy as a file to read."""
    if isinstance(saved, bytes):
        return io.BytesIO(saved)
    saved.seek(0)
    return saved


def digest(thing: Any, with_own_code: bool) -> bytes | None:
    """A digest of all that a copy would hold, or None if it has come to hold what cannot be copied."""
    try:
        description = Description(thing, with_own_code)
    except Exception:
        return None
    found = hashlib.sha256(description.structure)
    for values in description.values():
        found.update(values)
    return found.digest()


def describe(policy: Any) -> Description:
    """A policy with the user's classes and modules or, if those hold what cannot be copied, without."""
    try:
        return Description(policy, with_own_code=True)
    except Exception:
        try:
            return Description(policy, with_own_code=False)
        except MarlEnvError:
            raise
        except Exception as error:
            _refuse_pickling(error)


def require_copyable(policies: list[Any]) -> None:
    """Refuse at once what `Parcel.of` would. A lazy layer may yet be run before the first batch."""
    for policy in policies:
        if not any(is_lazy(weight) for module in modules_in(policy) for weight in module.parameters(recurse=False)):
            describe(policy)


def refusal(problem: str) -> ArgumentError:
    """The error for a policy that cannot play as a copy."""
    return ArgumentError(f"With policy_in_workers=True the policy is copied, but it {problem}.")


class _Whole(PolicyPickler):
    device, with_own_code = "cpu", True

    def reducer_override(self, value: Any) -> Any:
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
            if (is_copy and is_users(value)) or (self.with_own_code and code.is_own(value)):
                return code.reduce_module(value)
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
        return super().reducer_override(code.nameless(function) if is_named and _is_users(function) else function)

    def _reduce_class(self, kind: type) -> Any:
        if not code.goes_whole(kind, self.with_own_code):
            return super().reducer_override(kind)
        if issubclass(kind, enum.Enum):
            return code.reduce_enum(kind, super().reducer_override(kind))
        return code.reduce_class(kind)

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


class _Sparing(_Whole):
    with_own_code = False


class _Describer(_Whole):
    """Writes a tensor as its place in a storage. It meets the storages in the order in which `torch.save` does."""

    @functools.cached_property
    def storages(self) -> dict[int, tuple[int, torch.UntypedStorage]]:
        return {}

    @functools.cached_property
    def code(self) -> list[Any]:
        return []

    def reducer_override(self, value: Any) -> Any:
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


@functools.lru_cache(maxsize=1024)
def _is_library_class(kind: type) -> bool:
    """Kept, since cloudpickle takes long to find that a class goes by name."""
    return not is_users(kind) and is_importable(kind)


@functools.lru_cache(maxsize=1024)
def _is_env(kind: type) -> bool:
    names = {f"{base.__module__}.{base.__name__}" for base in kind.__mro__}
    return issubclass(kind, (*_ENVS, HoldsEnv)) or "torchrl.envs.common.EnvBase" in names


def _is_users(function: FunctionType) -> bool:
    """Whether an importable function is in one of the user's files, or is installed and names a network."""
    home = sys.modules[function.__module__]
    return is_users(home) and (code.is_own(home) or next(modules_in(function, depth=6), None) is not None)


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


def _refuse_pickling(error: Exception) -> NoReturn:
    raise ArgumentTypeError(
        f"With policy_in_workers=True the policy is pickled, with its closures and the globals that it names, but: "
        f"{error}. Keep what cannot be pickled, such as a lock, a file or a logger's writer, out of the policy."
    ) from error
