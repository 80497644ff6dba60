"""What an env is, in words, so that what was saved in one is not loaded into another."""

import functools
import inspect
import re
import weakref
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from marlenv._errors import ArgumentError
from marlenv.collect.driver import Driver
from marlenv.data.leaves import Role
from marlenv.envs.tasks.mends import receiver_of, registry_spec
from marlenv.envs.tasks.recipes import Task

_RULES = ("categorical_actions", "use_mask", "use_action_mask", "done_on_any", "observe", "max_episode_steps")
_INFO_KEY = re.compile(r"(^|\.)info(_mask)?\.")
_ARGUMENTS, _DEFAULTS = "task arguments", "task defaults"
_TOKENS = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|, |.""", re.DOTALL)
_DESCRIBED: weakref.WeakKeyDictionary[Driver, dict[str, str]] = weakref.WeakKeyDictionary()


def describe(driver: Driver) -> dict[str, str]:
    """All that two envs must share for a game of one to go on in the other. Part of the stored format."""
    if driver not in _DESCRIBED:
        layout = driver.layout
        ours = Role.ENV_ID, Role.FAILED, Role.EPISODE
        own = {key: leaf for key, leaf in layout.leaves.items() if leaf.role not in ours}
        _DESCRIBED[driver] = {
            **_task(driver.tasks[0]),
            _DEFAULTS: _joined(_default_items(driver.tasks[0])),
            "API": "Parallel" if layout.env_spec.parallel else "AEC",
            "groups": _spelled(layout.groups),
            **{rule: _spelled(getattr(layout.options, rule)) for rule in _RULES},
            "keys": _spelled({".".join(key): f"{leaf.dtype}{list(leaf.shape)}" for key, leaf in own.items()}),
        }
    return _DESCRIBED[driver]


def other_tasks(driver: Driver, *, with_defaults: bool = False) -> str:
    """The envs whose task is not that of the first, each with its own. Arguments at their default are left out."""

    def described(task: Task) -> dict[str, str]:
        own = _task(task)
        return own if with_defaults else own | {_ARGUMENTS: _joined(_items(own[_ARGUMENTS]) - _default_items(task))}

    first = described(driver.tasks[0])
    tasks = {place: described(task) for place, task in enumerate(driver.tasks) if task is not driver.tasks[0]}
    return _shortened(_spelled({place: task for place, task in tasks.items() if task != first}), "a list of tasks", 300)


def require_same_env(ours: Mapping[str, Any], theirs: Mapping[str, Any], what: str) -> None:
    """Refuse something saved in an env that is described otherwise.

    Info keys do not count: which of those an env saw as it was built depends on its seed and size. An argument that
    only one of the two spells out must have the other's default. Formats 1 and 2 do not say which that was.
    """
    for name, value in ours.items():
        if name == _DEFAULTS or (other := theirs.get(name)) == value:
            continue
        if name == "keys" and _without_infos(other) == _without_infos(value):
            continue
        if name == _ARGUMENTS and _are_implied(ours, theirs) and _are_implied(theirs, ours):
            continue
        raise ArgumentError(
            f"The {what} is for another env. They differ in {name}: it has {other}, and this env has "
            f"{value}. Build the env as it was built then."
        )


def require_same_infos(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> None:
    """Refuse a state whose batches had other info keys than this env's will have."""
    if odd := _items(ours["keys"]) ^ _items(theirs["keys"]):
        raise ArgumentError(
            f"The state is from an env that found other info keys as it was built: only one of the two has "
            f"{sorted(odd)}. Declare those that this env lacks with info_spaces=, or build it with the same seed."
        )


def _are_implied(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Whether each argument of one description is also the other's, spelled out or by default."""
    defaults = _items(other.get(_DEFAULTS, one.get(_DEFAULTS, "{}")))
    return _items(one.get(_ARGUMENTS)) <= _items(other.get(_ARGUMENTS)) | defaults


def _default_items(task: Task) -> set[str]:
    items = set()
    for name, value in defaults_of(task).items():
        is_whole = type(value) in (int, float) and abs(value) < 2**53 and value == int(value)
        items |= {f"{name}: {_spelled(one)}" for one in ((int(value), float(value)) if is_whole else (value,))}
    return {item for item in items if _items(_joined({item, "a"})) == {item, "a"}}  # An odd repr must hide no other.


def _items(mapping: Any) -> set[str]:
    """The `key: value` texts of a mapping that `_spelled` gave."""
    items, depth = [""], 0
    for token in _TOKENS.findall(str(mapping)[1:-1]):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if token == ", " and not depth:
            items.append("")
        else:
            items[-1] += token
    return set(items) - {""}


def _joined(items: set[str]) -> str:
    return "{" + ", ".join(sorted(items)) + "}"


def _task(task: Task) -> dict[str, str]:
    factory, arguments = task.factory, {name: value for name, value in task.kwargs.items() if name != "render_mode"}
    name = task.name
    if isinstance(factory, functools.partial):
        name, arguments = _spelled(factory.func), dict(enumerate(factory.args)) | factory.keywords | arguments  # type: ignore[assignment]
    return {"task": name, _ARGUMENTS: _spelled(arguments)}


def _without_infos(keys: Any) -> set[str]:
    return {key for key in _items(keys) if not _INFO_KEY.search(key.partition(": '")[0])}


def _shortened(words: str, what: str, most: int) -> str:
    return words if len(words) < most else f"{what} with checksum {zlib.crc32(words.encode())}"


def _spelled(value: Any) -> str:
    """A value in words that are the same in every process."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{key}: {_spelled(item)}" for key, item in value.items())) + "}"
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(_spelled, value))) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_spelled, value)) + "]"
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return _shortened(_spelled(value.tolist()), "an array", 100)
    return getattr(value, "__name__", None) or re.sub(r" at 0x\w+", "", repr(value))


def defaults_of(task: Task) -> dict[Any, Any]:
    """The default of each argument of a task, by name and by position. What a user's `**kwargs` take has none."""
    factory = task.factory.func if isinstance(task.factory, functools.partial) else task.factory
    try:
        parameters = inspect.signature(receiver_of(factory)).parameters.values()
    except (TypeError, ValueError):  # A compiled class may have no signature.
        return {}
    known = [(place, one) for place, one in enumerate(parameters) if one.default is not one.empty]
    by_place = {place: one.default for place, one in known if one.kind is not one.KEYWORD_ONLY}
    return {**{one.name: one.default for _, one in known}, **by_place, **_preset(factory)}


def _preset(factory: Any) -> dict[str, Any]:
    """The arguments that PettingZoo's registry gives a task unless the user does."""
    if (spec := registry_spec(factory)) is None:
        return {}
    return {**spec.kwargs, **({} if spec.max_cycles is None else {"max_cycles": spec.max_cycles})}
