"""Copies of the learner that later training leaves alone."""

import contextlib
import io
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, Parameter

from marlenv._errors import ArgumentError, ArgumentTypeError, MarlEnvError
from marlenv.collect.play.copying import PolicyPickler, copy_of
from marlenv.collect.play.introspection import is_users
from marlenv.train.league import module_state

MAKE_IT_A_PART = "Make the network a submodule of the learner, as in `self.network = network`, and use it through self."


class Contents:
    """What an object holds, with what its closures hold. Classes and what is pickled by name are not entered."""

    def __init__(self, thing: object) -> None:
        finder = _Finder(io.BytesIO(), protocol=5)
        finder.found, finder.waiting = {}, [thing]
        while finder.waiting:
            finder.dump(finder.waiting.pop())
        self.modules = [one for one in finder.found.values() if isinstance(one, Module)]
        self.tensors = [one for one in finder.found.values() if isinstance(one, Tensor)]
        self.functions = [one for one in finder.found.values() if isinstance(one, FunctionType)]


class _Finder(PolicyPickler):
    found: dict[int, Any]
    waiting: list[object]

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, FunctionType):
            self.found[id(value)] = value
        if not isinstance(value, Module | Tensor | type | ModuleType | np.ndarray | torch.Generator):
            return None
        if id(value) not in self.found:
            self.found[id(value)] = value
            if isinstance(value, torch.jit.ScriptModule):
                self.waiting.append([*value.children(), *value.parameters(), *value.buffers()])
            elif isinstance(value, Module):
                reduced = self.reducer_override(value)
                self.waiting.append((value.__reduce_ex__(5) if reduced is NotImplemented else reduced)[1:3])
        return 0


def frozen_copy(policy: Any, modules_of: Callable[[Any], list[Module]]) -> Any:
    """A copy in eval mode, whose weights need no gradients. It is refused if it cannot own and save all of them."""
    try:
        frozen = copy_of(policy)
        theirs, own = Contents(policy), Contents(frozen)
    except MarlEnvError:
        raise
    except Exception as error:
        raise ArgumentTypeError(
            f"freeze copies the learner, with its closures and the globals that they name, but: {error}. Keep what "
            "cannot be pickled, such as a lock, a file or a logger's writer, out of the learner."
        ) from error
    learners = {*map(id, theirs.tensors)}
    if any(id(tensor) in learners for tensor in own.tensors):
        raise ArgumentError(f"A frozen copy would share a tensor with the learner, and follow it. {MAKE_IT_A_PART}")
    saved = {
        id(tensor) for module in modules_of(frozen) for tensor in Contents(module_state.saved_values(module)).tensors
    }
    if any(_is_weight(tensor) and id(tensor) not in saved for tensor in own.tensors):
        raise ArgumentError(
            "The learner has weights in a place that a league cannot save, such as a set or an object with __slots__. "
            f"Once it is loaded, a frozen copy would have the learner's latest. {MAKE_IT_A_PART}"
        )
    stop_training(frozen, keep_modes=False)
    for name, parts in _shared_code(own):
        with contextlib.suppress(Exception):  # What names a thing that cannot be pickled is left to the trial.
            parts[:] = Contents(parts).tensors
        if any(isinstance(one, Tensor) and (one.requires_grad or id(one) in learners) for one in parts):
            raise ArgumentError(
                f"{name} has weights outside the learner, in a global, a closure or a class attribute. A frozen copy "
                f"would share them, and follow the training. {MAKE_IT_A_PART}"
            )
    return frozen


def stop_training(frozen: Any, *, keep_modes: bool) -> None:
    """Have a copy need no gradients, and be in eval mode unless it is to `keep_modes`."""
    contents = Contents(frozen)
    for tensor in contents.tensors:
        tensor.requires_grad = False
    for module in () if keep_modes else contents.modules:
        with contextlib.suppress(NotImplementedError):  # An exported program has one mode.
            module.eval()


def _is_weight(tensor: Tensor) -> bool:
    return not module_state.is_blank(tensor) and (isinstance(tensor, Parameter) or tensor.requires_grad)


def _shared_code(contents: Contents) -> Iterator[tuple[str, list[Any]]]:
    """The user's functions and classes that a copy shares with the learner, by name, and what they would play with.

    Of a class's methods only `forward` is sure to play. What the others use shows in the copy's trial.
    """
    for function in contents.functions:
        if is_users(function) and not module_state.is_copied(function):
            yield f"The function {function.__name__}", [_nameless(function)]
    for kind in {base for module in contents.modules for base in type(module).__mro__ if is_users(base)}:
        parts: list[Any] = [value for value in vars(kind).values() if isinstance(value, Module | Tensor)]
        if isinstance(forward := vars(kind).get("forward"), FunctionType):
            parts.append(_nameless(forward))
        yield f"The class {kind.__name__}", parts


def _nameless(function: FunctionType) -> FunctionType:
    """The same function as one that cannot be imported, and so is pickled with all that it names."""
    return FunctionType(function.__code__, function.__globals__, "", function.__defaults__, function.__closure__)
