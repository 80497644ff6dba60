"""The default of each argument of a task, where that is known."""

import functools
import inspect
import operator
import pkgutil
import sys
from typing import Any

from marlenv.tasks.recipes import Task

# Each stock module's `env` and `parallel_env` pass their keywords on to its `raw_env`.
_STOCK = ("pettingzoo.", "mpe2.")

# The modules whose env passes its keywords on in turn, and the name there of what gets them.
_PASSED_ON = {
    "marlenv.fast.pistonball": "pistonball.raw_env",
    "pettingzoo.butterfly.cooperative_pong.cooperative_pong": "CooperativePong",
    "pettingzoo.sisl.multiwalker.multiwalker": "_env",
    "pettingzoo.sisl.pursuit.pursuit": "_env",
}


def defaults_of(task: Task) -> dict[Any, Any]:
    """By name, and by position too. Where a user's own `**kwargs` go is not known, so those have none."""
    factory, preset = _unregistered(task)
    try:
        parameters = inspect.signature(_receiver(factory)).parameters.values()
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


def _receiver(factory: Any) -> Any:
    """The function or class whose signature names a factory's arguments."""
    if inspect.isfunction(factory) and str(factory.__module__).startswith(_STOCK):
        modules = [vars(module) for name, module in list(sys.modules.items()) if name.startswith(_STOCK)]
        homes = (names for names in modules if any(names.get(one) is factory for one in ("env", "parallel_env")))
        factory = next((names["raw_env"] for names in homes if "raw_env" in names), factory)
    if (inner := _PASSED_ON.get(getattr(factory, "__module__", ""))) is None:
        return factory
    try:
        return operator.attrgetter(inner)(sys.modules[factory.__module__])
    except AttributeError:  # Another release of the task.
        return factory
