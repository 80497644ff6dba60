"""What the adapters share: the way to the user's env, and the form of what it returns."""

import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import gymnasium

from marlenv._errors import ArgumentError, EnvDataError
from marlenv.data.values import brief
from marlenv.envs.pettingzoo.wrappers import AdapterLayer, unwrapped

SEQUENCES = (tuple, list)

OLD_GYM = (
    "That looks like old Gym's API. Port the env to Gymnasium's, or wrap it so: the spaces come from gymnasium.spaces, "
    "reset(seed=None, options=None) returns (observations, info), and step returns five values, (observations, "
    "rewards, terminated, truncated, info), where old Gym's returns four."
)


class ParallelAdapter(AdapterLayer):
    """A Parallel env in front of `env`."""

    def __init__(self, env: Any) -> None:
        self.behind = list(_layers(env))
        self.agents: list[Any] = []
        self._env, self._core = env, unwrapped(env)
        self._seeded: Any = None

    def __str__(self) -> str:
        return name_of(self._env)

    @property
    def unwrapped(self) -> Any:
        """The user's env beneath all its wrappers."""
        return self._core

    @property
    def metadata(self) -> Any:
        """The env's own."""
        return getattr(self._env, "metadata", {})

    @property
    def render_mode(self) -> Any:
        """The env's own."""
        return getattr(self._env, "render_mode", None)

    def render(self) -> Any:
        """What the env's `render` returns."""
        return self._env.render()

    def close(self) -> None:
        """Close the env, if it can be."""
        if hasattr(self._env, "close"):
            self._env.close()

    def prepare_for_aec(self) -> None:
        """Become what PettingZoo's converter to AEC can follow, or refuse."""
        raise ArgumentError(f"{self} has no AEC form. Leave parallel= out: 'mask' then says whose turn it is.")

    def chance(self) -> bytes:
        """The state of Gymnasium's `np_random`, if a seed made it."""
        return pickle.dumps(self._seeded.bit_generator.state) if hasattr(self._seeded, "bit_generator") else b""

    def _holder(self, method: str) -> Any:
        """The outermost layer that has this method, or None. Gymnasium's wrappers forward none."""
        return next((layer for layer in self.behind if callable(getattr(layer, method, None))), None)

    def _attribute_of_env(self, name: str) -> Any:
        """The outermost layer's value for `name`. Gymnasium's wrappers forward none."""
        for layer in self.behind:
            if hasattr(layer, name) or not isinstance(layer, gymnasium.Wrapper):
                return getattr(layer, name, None) or ()
        return ()

    def _declared_state_space(self) -> Any:
        return next((layer.state_space for layer in self.behind if hasattr(layer, "state_space")), None)

    def _reset_env(self, seed: int | None, options: Any) -> tuple[Any, Mapping[Any, Any]]:
        before = getattr(self._core, "_np_random", None)
        result = self._env.reset(seed=seed, options=options)
        after = getattr(self._core, "_np_random", None)
        self._seeded = None if seed is None or after is before else after
        if not isinstance(result, SEQUENCES) or len(result) != 2 or not isinstance(result[1], Mapping | None):
            raise EnvDataError(f"The env's reset returned {brief(result)}, and not (observations, info). {OLD_GYM}")
        return result[0], result[1] or {}

    def _step_env(self, actions: Any) -> Any:
        result = self._env.step(actions)
        if not isinstance(result, SEQUENCES) or len(result) != 5:
            what = f"{len(result)} values" if isinstance(result, SEQUENCES) else brief(result)
            raise EnvDataError(f"The env's step returned {what}. {OLD_GYM}")
        return result

    def _at_root(self, info: Any) -> dict[Any, Any]:
        """The entries of an `infos` dict that show `info` as the env's own, and as no agent's."""
        if type(info) is not dict and not isinstance(info, Mapping | None):
            raise EnvDataError(f"The env's info is {brief(info)}. It must be a dict.")
        agents = self.possible_agents
        return {_NoAgent(name) if name in agents else name: value for name, value in info.items()} if info else {}


@dataclass(frozen=True)
class _NoAgent:
    """An info key that is spelled like an agent's id."""

    name: Any

    def __str__(self) -> str:
        return str(self.name)


def name_of(env: Any) -> str:
    """What to call a built env, in words that are the same in every process."""
    return getattr(getattr(env, "spec", None), "id", None) or type(unwrapped(env)).__name__


def can_play(thing: object) -> bool:
    """Whether `thing` is an env of any API, as opposed to a way to make one."""
    if isinstance(thing, type | ModuleType):  # Asking a module for a name may import something.
        return False
    return all(callable(getattr(thing, name, None)) for name in ("reset", "step"))


def _layers(env: Any) -> Iterator[Any]:
    yield env
    if can_play(inner := getattr(env, "__dict__", {}).get("env")) and inner is not env:
        yield from _layers(inner)
    elif unwrapped(env) is not env:
        yield env.unwrapped
