"""Copying a policy for the workers. What would silently play otherwise as a copy is refused."""

import copyreg
import functools
import hashlib
import inspect
import io
import marshal
import pickle
import random
import sys
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import gymnasium
import numpy as np
import pettingzoo
import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import is_parametrized

from marlenv._errors import ArgumentError, ArgumentTypeError, MarlEnvError
from marlenv._pickling import CachedFunction
from marlenv.batched.env import BatchedEnv
from marlenv.env.base import EnvBase
from marlenv.play.reach import is_users, modules_in, named_globals, reachable
from marlenv.remote.imported import Imported, is_installed
from marlenv.remote.tensors import TensorPickler
from marlenv.tensors.driver import Driver

_ENVS = (EnvBase, Driver, BatchedEnv, pettingzoo.AECEnv, pettingzoo.ParallelEnv, gymnasium.Env)
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)


class HoldsEnv:
    """The base of what a policy may not refer to, as it would bring an env with it."""


def parcel_of(policy: Any) -> tuple[str, bytes]:
    """A policy as it is now: a name that changes with it, and its pickle."""
    try:
        pickled = _PolicyPickler().parcel(policy)
    except MarlEnvError:
        raise
    except Exception as error:
        raise ArgumentTypeError(
            f"With policy_in_workers=True the policy is pickled, with its closures and the globals that it names, but: "
            f"{error}. Keep what cannot be pickled, such as a lock, a file or a logger's writer, out of the policy."
        ) from error
    return "p" + hashlib.sha256(pickled).hexdigest(), pickled


def unpack(parcel: bytes) -> Any:
    """The policy in a parcel. What it reads of this process's modules and classes becomes the parent's."""
    unpickler = pickle.Unpickler(io.BytesIO(parcel))
    policy = unpickler.load()
    while attributes := unpickler.load():
        for attribute in attributes:
            setattr(*attribute)
    return policy


def require_copyable(policies: list[Any]) -> None:
    """Refuse at once what `parcel_of` would. A lazy layer may yet be run before the first batch."""
    for policy in policies:
        if not any(is_lazy(weight) for module in modules_in(policy) for weight in module.parameters(recurse=False)):
            parcel_of(policy)


class _PolicyPickler(TensorPickler):
    def __init__(self) -> None:
        self._file, self._imported = io.BytesIO(), Imported()
        super().__init__(self._file, protocol=5)

    def parcel(self, policy: Any) -> bytes:
        """The policy, then lists of attributes, and an empty one. Each may bring code that names more."""
        self.dump(policy)
        while attributes := self._imported.take():
            self.dump(attributes)
        self.dump([])
        return self._file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind is FunctionType:
            return self._reduce_function(value)
        if kind is CodeType:  # cloudpickle would leave out its file's name, and so a traceback its lines.
            return marshal.loads, (marshal.dumps(value, 2),)
        if isinstance(value, type):
            self._imported.meet_class(value)
        elif issubclass(kind, ModuleType):
            self._imported.meet_module(value)
        elif kind is MethodType:
            self._imported.meet_name(value.__name__)
        elif issubclass(kind, _GENERATORS):
            return _reduce_generator(value)
        elif _is_env(kind):
            _refuse(
                f"refers to a {kind.__name__}, and each worker would get a new one of its own. Read what it needs of "
                "that beforehand, as in `spec = env.action_spec`, and let the policy name only those values"
            )
        elif is_lazy(value):
            _refuse("has a lazy layer that has not run, so each worker would make other weights. Run it once first")
        elif issubclass(kind, torch.jit.ScriptModule):
            return _scripted, (value.save_to_buffer(),)
        elif issubclass(kind, Module) and is_parametrized(value):  # Its own __getstate__ refuses.
            return copyreg.__newobj__, (kind,), super(kind, value).__getstate__()  # type: ignore[attr-defined]
        elif issubclass(kind, Module) and "_orig_mod" in value._modules:  # It is compiled.
            return _same, (value._orig_mod,)
        elif kind is CachedFunction and any(isinstance(one, Module) for one in reachable(value)):
            _refuse(
                f"gets a network from the cached function {value.__name__}, so each worker would build its own. "
                "Call that beforehand, and let the policy name the network"
            )
        return super().reducer_override(value)

    def _reduce_function(self, function: FunctionType) -> Any:
        """A user's function goes by value, with the globals that it names. By name, it would see the worker's own."""
        if vars(function).get("_torchdynamo_wrapper_id") == id(function):  # It is compiled.
            return _same, (vars(function)["_torchdynamo_orig_callable"],)
        home = sys.modules.get(function.__module__)
        if is_users(function):
            self._imported.meet_function(function)
        if home and is_users(home) and (not is_installed(home) or _has_state(function)):
            return self._dynamic_function_reduce(function)
        return super().reducer_override(function)


@functools.lru_cache(maxsize=1024)
def _is_env(kind: type) -> bool:
    names = {f"{base.__module__}.{base.__name__}" for base in kind.__mro__}
    return issubclass(kind, (*_ENVS, HoldsEnv)) or "torchrl.envs.common.EnvBase" in names


def _has_state(function: FunctionType) -> bool:
    """Whether a function of an installed package names a network, or something else that training may change."""
    inner = inspect.unwrap(function)
    named = named_globals(inner).values() if type(inner) is FunctionType else ()
    has_network = next(modules_in(function, depth=6), None) is not None
    return has_network or any(isinstance(one, (torch.Tensor, np.ndarray, float, *_GENERATORS)) for one in named)


def _reduce_generator(generator: Any) -> Any:
    places = [place for place, shared in enumerate(_global_generators()) if shared is generator]
    if not places:
        _refuse(
            f"holds a random generator of its own ({type(generator).__name__}), which would give the same numbers in "
            "every worker and batch. Draw from torch's global generator, as torch.rand and torch.distributions do"
        )
    return _global_generator, (places[0],)


def _global_generators() -> tuple[Any, ...]:
    return torch.default_generator, np.random.random.__self__, random.random.__self__  # type: ignore[attr-defined]


def _global_generator(place: int) -> Any:
    return _global_generators()[place]


def _scripted(saved: bytes) -> Any:
    return torch.jit.load(io.BytesIO(saved), map_location="cpu")  # type: ignore[no-untyped-call]


def _same(value: Any) -> Any:
    return value


def _refuse(problem: str) -> NoReturn:
    raise ArgumentError(f"With policy_in_workers=True the policy is copied, but it {problem}.")
