"""Looking through the wrappers around an env."""

from collections.abc import Iterator
from typing import Any

from pettingzoo.utils import wrappers

from marlenv._errors import EnvAttributeError
from marlenv.sim.api import is_env

_TURN_STATE = ("agents", "agent_selection", "rewards", "_cumulative_rewards", "terminations", "truncations", "infos")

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


def owner(env: Any, name: str) -> Any:
    """The outermost wrapper or env that itself defines `name`, rather than forwarding it."""
    layers = list(_layers(env))
    defining = [layer for layer in layers if name in getattr(layer, "__dict__", ()) or hasattr(type(layer), name)]
    # Failing that, a layer may serve the name from a `__getattr__` of its own.
    defining = defining or [layer for layer in reversed(layers) if hasattr(layer, name)]
    if not defining:
        searched = ", ".join(type(layer).__name__ for layer in layers)
        raise EnvAttributeError(f"No layer of the env defines {name!r}. Looked in: {searched}.")
    return defining[0]


def _layers(env: Any) -> Iterator[Any]:
    yield env
    attributes = getattr(env, "__dict__", {})
    inner = [attributes[name] for name in ("env", "aec_env") if is_env(attributes.get(name))]
    if inner:
        yield from _layers(inner[0])
    elif env.unwrapped is not env:
        yield env.unwrapped
