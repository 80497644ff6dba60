"""The default of each argument of a task, where that is known."""

import functools
import inspect
import pkgutil
from typing import Any

from marlenv.tasks.mends import receiver_of
from marlenv.tasks.recipes import Task


def defaults_of(task: Task) -> dict[Any, Any]:
    """By name, and by position too. Where a user's own `**kwargs` go is not known, so those have none."""
    factory, preset = _unregistered(task)
    try:
        parameters = inspect.signature(receiver_of(factory)).parameters.values()
    except (TypeError, ValueError):  # A compiled class may have no signature.
        return {}
    known = [(place, one) for place, one in enumerate(parameters) if one.default is not one.empty]
    by_place = {place: one.default for place, one in known if one.kind is not one.KEYWORD_ONLY}
    return {**{one.name: one.default for _, one in known}, **by_place, **preset}


def _unregistered(task: Task) -> tuple[Any, dict[str, Any]]:
    """The task's own factory, and the arguments that PettingZoo's registry gives it unless the user does."""
    factory: Any = task.factory.func if isinstance(task.factory, functools.partial) else task.factory
    spec: Any = getattr(factory, "__self__", None)
    if task.entry is None or not hasattr(spec, "entry_point"):
        return factory, {}
    factory = pkgutil.resolve_name(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
    return factory, spec.kwargs | ({} if spec.max_cycles is None else {"max_cycles": spec.max_cycles})
