"""What an env is, in words, so that what was saved in one is not loaded into another."""

import functools
import re
import weakref
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from marlenv._errors import ArgumentError
from marlenv.layout.leaves import Role
from marlenv.pool.base import Pool
from marlenv.tasks.recipes import Task
from marlenv.tensors.driver import Driver

_RULES = ("categorical_actions", "use_mask", "use_action_mask", "done_on_any", "observe", "max_episode_steps")
_INFO_KEY = re.compile(r"(^|\.)info(_mask)?\.")
_DESCRIBED: weakref.WeakKeyDictionary[Driver[Pool], dict[str, str]] = weakref.WeakKeyDictionary()


def describe(driver: Driver[Pool]) -> dict[str, str]:
    """All that two envs must share for a game of one to go on in the other. Part of the stored format."""
    if driver not in _DESCRIBED:
        layout = driver.layout
        ours = Role.ENV_ID, Role.FAILED, Role.EPISODE
        own = {key: leaf for key, leaf in layout.leaves.items() if leaf.role not in ours}
        _DESCRIBED[driver] = {
            **_task(driver.tasks[0]),
            "API": "Parallel" if layout.roster.parallel else "AEC",
            "groups": _spelled(layout.groups),
            **{rule: _spelled(getattr(layout.options, rule)) for rule in _RULES},
            "keys": _spelled({".".join(key): f"{leaf.dtype}{list(leaf.shape)}" for key, leaf in own.items()}),
        }
    return _DESCRIBED[driver]


def other_tasks(driver: Driver[Pool]) -> str:
    """The envs whose task is not that of the first, each with its own."""
    first = describe(driver)
    tasks = {place: _task(task) for place, task in enumerate(driver.tasks) if task is not driver.tasks[0]}
    others = {place: task for place, task in tasks.items() if not task.items() <= first.items()}
    return _shortened(_spelled(others), "a list of tasks", 300)


def require_same_env(ours: Mapping[str, Any], theirs: Mapping[str, Any], what: str) -> None:
    """Refuse something saved in an env that is described otherwise.

    Info keys do not count: which of those an env saw as it was built depends on its seed and size.
    """
    for name, value in ours.items():
        if (other := theirs.get(name)) != value and not (
            name == "keys" and _without_infos(other) == _without_infos(value)
        ):
            raise ArgumentError(
                f"The {what} is for another env. They differ in {name}: it has {other}, and this env has "
                f"{value}. Build the env as it was built then."
            )


def _task(task: Task) -> dict[str, str]:
    factory, arguments = task.factory, {name: value for name, value in task.kwargs.items() if name != "render_mode"}
    name = task.name
    if isinstance(factory, functools.partial):
        name, arguments = _spelled(factory.func), dict(enumerate(factory.args)) | factory.keywords | arguments  # type: ignore[assignment]
    return {"task": name, "task arguments": _spelled(arguments)}


def _without_infos(keys: Any) -> list[str]:
    return [key for key in str(keys).strip("{'}").split("', ") if not _INFO_KEY.search(key)]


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
