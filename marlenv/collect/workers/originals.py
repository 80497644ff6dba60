"""Asking the user's own policy, and taking back what the calls write into it, such as its last output."""

import collections
import contextlib
import functools
import operator
import random
import sys
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from tensordict.nn import InteractionType
from torch import Tensor
from torch.nn import Module, Parameter

from marlenv.collect.play.answers import Answer, Question, answer_all, same_conditions
from marlenv.collect.play.copying import PARALLEL
from marlenv.collect.play.introspection import is_users, modules_in, named_globals
from marlenv.collect.workers.pickling import is_own
from marlenv.data.transfer import CPU

Undo = Callable[[], object]

_ATOMS = frozenset({str, int, float, bool, bytes, type(None), Parameter})


def answers_of_original(
    policy: Any, questions: list[Question], seed: int, exploration: InteractionType, device: torch.device
) -> list[Answer] | None:
    """What the user's own policy answers, which leaves it as it was. None if `device` keeps it from answering."""
    with _undone(policy), _unparallel(policy), same_conditions(seed, exploration, device):
        if device == CPU:
            return answer_all(policy, questions, CPU)
        generator = torch.get_device_module(device)
        before, found = generator.get_rng_state(device), answer_all(policy, questions, device)
        has_drawn = not torch.equal(before, generator.get_rng_state(device))  # No seed gives the CPU the same numbers.
        return None if has_drawn or any(isinstance(one, str) for one in found) else found


def device_of(policy: Any, env_device: torch.device) -> torch.device:
    """Where a policy computes: with its first weights, or else where the env's tensors are."""
    weights = (one for module in modules_in(policy) for one in (*module.parameters(False), *module.buffers(False)))
    return next((one.device for one in weights if not one.is_meta), env_device)


@contextlib.contextmanager
def _unparallel(policy: Any) -> Iterator[None]:
    """Wait for no other process of a `DistributedDataParallel`, as its copy does not."""
    with contextlib.ExitStack() as stack:
        for module in modules_in(policy):
            if isinstance(module, PARALLEL) and "forward" not in vars(module):
                vars(module)["forward"] = module.module.__call__
                stack.callback(vars(module).pop, "forward")
        yield


@contextlib.contextmanager
def _undone(policy: Any) -> Iterator[None]:
    """Put back the attributes, variables, containers, buffers and generators of a policy. Weights are not kept."""
    met, waiting, steps = {id(policy): policy}, [policy], list[Undo]()
    while waiting:
        for part in _note(waiting.pop(), steps):
            if type(part) not in _ATOMS and id(part) not in met:
                met[id(part)] = part
                waiting.append(part)
    try:
        yield
    finally:
        for step in steps:
            step()


def _note(thing: Any, steps: list[Undo]) -> list[Any]:
    """Add what puts one object back to `steps`, and return the objects in it."""
    kind = type(thing)
    if issubclass(kind, dict):
        if not thing:
            steps.append(lambda: thing and thing.clear())
            return []
        steps.append(functools.partial(_refill, thing, held := dict(thing)))
        return [*held.values()]
    if issubclass(kind, list | set | collections.deque):
        steps.append(functools.partial(_refill, thing, items := list(thing)))
        return items
    if kind is FunctionType:
        named = named_globals(thing) if is_users(thing) else {}
        steps.append(functools.partial(_rebind, thing.__globals__, thing.__globals__.__setitem__, named))
        return [*named.values(), *(thing.__closure__ or ()), *(thing.__defaults__ or ()), vars(thing)]
    if kind is CellType:
        with contextlib.suppress(ValueError):  # It has no value yet.
            steps.append(functools.partial(setattr, thing, "cell_contents", thing.cell_contents))
            return [thing.cell_contents]
    elif issubclass(kind, type | ModuleType):
        if _is_own_class(thing) if issubclass(kind, type) else is_own(thing):
            own = {name: one for name, one in vars(thing).items() if name[:2] != "__" or type(one) is FunctionType}
            steps.append(functools.partial(_rebind, vars(thing), functools.partial(setattr, thing), own))
            return [*own.values(), *_bases(thing)]
    elif issubclass(kind, tuple):
        return [*thing]
    elif kind in (MethodType, classmethod, staticmethod):
        return [thing.__func__, getattr(thing, "__self__", None)]
    elif kind is functools.partial:
        return [thing.func, thing.args, thing.keywords]
    elif (step := _undo_of_values(thing)) is not None:
        steps.append(step)
    elif issubclass(kind, Module | SimpleNamespace) or _is_own_class(kind):
        return [kind, getattr(thing, "__dict__", None)]
    return []


def _is_own_class(kind: type) -> bool:
    """An installed package's objects, such as a log writer, may be in use by a thread of their own."""
    home = sys.modules.get(kind.__module__)
    return home is None or kind.__module__ == "__main__" or is_own(home)


def _bases(thing: Any) -> tuple[type, ...]:
    return thing.__bases__ if isinstance(thing, type) else ()


def _undo_of_values(thing: Any) -> Undo | None:
    kind = type(thing)
    if kind is Tensor and thing.layout is torch.strided and not (thing.requires_grad or thing.is_meta):
        tensor = thing.clone()
        return lambda: tensor.shape != thing.shape or _is_same(tensor, thing) or thing.data.copy_(tensor)
    if kind is np.ndarray and thing.flags.writeable:
        array = thing.copy()
        return lambda: array.shape != thing.shape or array.tobytes() == thing.tobytes() or thing.__setitem__(..., array)
    if kind is torch.Generator:
        return functools.partial(thing.set_state, thing.get_state())
    if kind is np.random.Generator:
        return functools.partial(setattr, thing.bit_generator, "state", thing.bit_generator.state)
    if kind is np.random.RandomState:
        return functools.partial(thing.set_state, thing.get_state(legacy=False))
    return functools.partial(thing.setstate, thing.getstate()) if kind is random.Random else None


def _is_same(old: Tensor, new: Tensor) -> bool:
    return bool(((old == new) | (old != old)).all())


def _refill(container: Any, held: Any) -> None:
    old, new = (held.values(), container.values()) if isinstance(held, dict) else (held, container)
    if len(held) != len(container) or not all(map(operator.is_, old, new)):
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(held)


def _rebind(now: Any, bind: Callable[[str, Any], None], held: dict[str, Any]) -> None:
    for name, value in held.items():
        if now.get(name) is not value:
            bind(name, value)
