"""Telling what an env is, and looking through the wrappers around it."""

import contextlib
import copy
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import gymnasium
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils import wrappers

from marlenv._errors import EnvAttributeError

_METHODS = ("reset", "step", "action_space")


def is_env(thing: object) -> bool:
    """Whether `thing` is a PettingZoo env, as opposed to a way to make one.

    It needs no base class. A Gymnasium env does not pass, since its `action_space` is no method.
    """
    if isinstance(thing, AECEnv | ParallelEnv):
        return True
    return not isinstance(thing, type | ModuleType) and all(callable(getattr(thing, name, None)) for name in _METHODS)


def is_parallel(env: object) -> bool:
    """Whether an env has the Parallel API. Without a base class, one that has no turn methods does."""
    if isinstance(env, AECEnv | ParallelEnv):
        return isinstance(env, ParallelEnv)
    return not (hasattr(env, "last") or hasattr(env, "agent_iter"))


class AdapterLayer(ParallelEnv):  # type: ignore[misc]
    """A Parallel env that only translates. The user's attributes and methods are those of the layers behind it.

    Attributes:
        behind: The user's wrappers and env, outermost first.
    """

    behind: list[Any]

    def chance(self) -> bytes:
        """The state of the generator that this episode's seed made. It is empty if none is known."""
        raise NotImplementedError


_TURN_STATE = ("agents", "agent_selection", "rewards", "_cumulative_rewards", "terminations", "truncations", "infos")

# PettingZoo's converters, and many other wrappers, copy these from the env when they are made.
_COPIED = ("render_mode", "metadata", "possible_agents", "state_space")

# These forward reads of the turn state untouched. Their subclasses may not.
_TRANSPARENT = (
    wrappers.AssertOutOfBoundsWrapper,
    wrappers.ClipOutOfBoundsWrapper,
    wrappers.OrderEnforcingWrapper,
    wrappers.TerminateIllegalWrapper,
)


def turn_state(env: Any) -> Any:
    """The innermost layer of an AEC env that shows the same agents, rewards and flags as `env`.

    Each stock wrapper adds about a microsecond to every read, and a move needs many.
    """
    while type(env) in _TRANSPARENT and vars(env).keys().isdisjoint(_TURN_STATE):
        env = env.env
    return env


def is_unaltered(wrapper: Any) -> bool:
    """Whether a wrapper of a stock type has PettingZoo's own methods, and no agents, rewards or flags of its own."""
    kind = type(wrapper)
    if any(name in _TURN_STATE or hasattr(kind, name) for name in vars(wrapper)):
        return False
    methods = (getattr(base, name) for base in (kind, wrappers.BaseWrapper) for name in (*_METHODS, "observe"))
    return all(is_pettingzoos(method) and not hasattr(method, "__wrapped__") for method in methods)


def is_pettingzoos(method: Any) -> bool:
    """Whether a method is that of one of PettingZoo's base classes or wrappers."""
    return (getattr(method, "__module__", None) or "").startswith("pettingzoo.utils.")


def owner(env: Any, name: str) -> Any:
    """The outermost wrapper or env that itself defines `name`, rather than forwarding it."""
    return _require_definers(env, name)[0]


def assign(env: Any, name: str, value: Any) -> None:
    """Set `name` on its `owner`, and all the way down if it is one that wrappers keep a copy of.

    Any other name that two layers define, such as a step counter, means two different things.
    """
    defining = _require_definers(env, name)
    for layer in defining if name in _COPIED else defining[:1]:
        if layer is defining[0] or not _is_read_only(layer, name):
            setattr(layer, name, value)


def definers(env: Any, name: str) -> list[Any]:
    """The layers that themselves define `name`, outermost first."""
    found = list(layers(env))
    defining = [layer for layer in found if _defines(layer, name)]
    defining = [layer for layer in defining if not isinstance(layer, AdapterLayer)] or defining
    # Failing that, a layer may serve the name from a `__getattr__` of its own.
    return defining or [layer for layer in reversed(found) if hasattr(layer, name)][:1]


def layers(env: Any) -> Iterator[Any]:
    """`env` and all that it wraps, outermost first."""
    yield env
    if isinstance(env, AdapterLayer):
        yield from env.behind
        return
    attributes = getattr(env, "__dict__", {})
    inner = [attributes[name] for name in ("env", "aec_env") if is_env(attributes.get(name))]
    if inner:
        yield from layers(inner[0])
    elif unwrapped(env) is not env:
        yield env.unwrapped


def unwrapped(env: Any) -> Any:
    """The env beneath all its wrappers. It need not have a base class."""
    return getattr(env, "unwrapped", env)


def adapter_of(env: Any) -> AdapterLayer | None:
    """The layer that translates from another API, if there is one."""
    return next((layer for layer in layers(env) if isinstance(layer, AdapterLayer)), None)


@contextlib.contextmanager
def undone(env: Any, *, whole: bool = False) -> Iterator[None]:
    """Have the wrappers forget what happens meanwhile, since an env that has no spare is surveyed itself.

    With `whole`, the env's own attributes are put back too, unless they were changed in place.
    """
    *around, core = found = list(layers(env))
    shared = {id(layer): layer for layer in found}
    held = [(vars(layer), dict(vars(layer))) for layer in ([*around, core] if whole else around)]
    try:
        for attributes, before in held[: len(around)]:
            for name, value in before.items():
                with contextlib.suppress(Exception):  # What cannot be copied, such as an open file, is shared.
                    attributes[name] = copy.deepcopy(value, shared)
        yield
    finally:
        for attributes, before in held:
            attributes.clear()
            attributes.update(before)


def _defines(layer: Any, name: str) -> bool:
    if name == "render_mode" and getattr(type(layer), name, None) is gymnasium.Wrapper.render_mode:
        return False  # It forwards reads, and refuses writes.
    return name in getattr(layer, "__dict__", ()) or hasattr(type(layer), name)


def _require_definers(env: Any, name: str) -> list[Any]:
    if not (defining := definers(env, name)):
        searched = ", ".join(type(layer).__name__ for layer in layers(env))
        raise EnvAttributeError(f"No layer of the env defines {name!r}. Looked in: {searched}.")
    return defining


def _is_read_only(layer: Any, name: str) -> bool:
    attribute = getattr(type(layer), name, None)
    return isinstance(attribute, property) and attribute.fset is None
