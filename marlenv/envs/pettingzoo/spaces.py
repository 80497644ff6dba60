"""An env's spaces: those that it declares, and those that its first values imply."""

import warnings
from collections.abc import Hashable, Mapping
from typing import Any

from gymnasium import spaces

from marlenv._errors import EnvDataError
from marlenv.data import info_keys
from marlenv.data.leaves import Space, parts
from marlenv.data.options import Agent
from marlenv.data.values import Misfit, as_array, brief


def declared_space(env: Any, method: str, agent: Agent, teammate: Agent | None = None) -> Space:
    """The space that `method` gives for `agent`, or for `teammate` if the env does not know the agent yet."""
    try:
        space = getattr(env, method)(agent)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        if teammate is not None:
            return declared_space(env, method, teammate)
        raise EnvDataError(
            f"The env's {method}({agent!r}) raised {error!r}. It must be a method that gives a space "
            "for every agent, including those yet to join."
        ) from error
    if not isinstance(space, spaces.Space):
        raise EnvDataError(f"The env's {method}({agent!r}) is {brief(space)}. It must be a gymnasium space.")
    return space


def declares_observations(env: Any, agent: Agent) -> bool:
    """Whether the env tries to give an observation space. One that tries and fails is at fault."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Your environment should override")
            return env.observation_space(agent) is not None
    except NotImplementedError:
        return False
    except AttributeError as error:
        return error.name not in ("observation_space", "observation_spaces")
    except (LookupError, TypeError, ValueError):
        return True


def space_like(value: Any) -> Space:
    """An unbounded space with the structure, shapes and dtypes of `value`. It raises `Misfit`."""
    if isinstance(value, Mapping):
        return spaces.Dict({name: space_like(part) for name, part in value.items()})
    try:
        array = as_array(value)
    except Misfit:
        if not isinstance(value, tuple):
            raise
        return spaces.Tuple(map(space_like, value))
    return info_keys.unbounded(array.shape, array.dtype)


def outline(space: Any) -> Hashable:
    """Which actions a space holds now. It is far quicker to compare than a space, which may also change in place."""
    if isinstance(space, spaces.Discrete):
        return space.n, space.start
    if isinstance(space, spaces.Box):
        return space.shape, space.low.tobytes(), space.high.tobytes()
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.tobytes(), space.start.tobytes()
    if (entries := parts(space)) is not None:
        return frozenset((name, outline(part)) for name, _, part in entries)
    return getattr(space, "shape", None)
