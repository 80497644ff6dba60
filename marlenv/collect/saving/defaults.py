"""The default of each argument of a task, where that is known."""

import functools
import inspect
from typing import Any

from marlenv.envs.tasks.mends import receiver_of, registry_spec
from marlenv.envs.tasks.recipes import Task


def defaults_of(task: Task) -> dict[Any, Any]:
    """By name, and by position too. Where a user's own `**kwargs` go is not known, so those have none."""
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
