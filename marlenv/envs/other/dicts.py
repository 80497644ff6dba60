"""A Gymnasium env whose Dict spaces have an entry for each agent."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from gymnasium import spaces

from marlenv._errors import ArgumentTypeError, EnvDataError
from marlenv.data.options import Agent
from marlenv.data.values import brief
from marlenv.envs.other.gym import GymAdapter
from marlenv.envs.pettingzoo.sim import ALL


def has_dicts(env: Any) -> bool:
    """Whether `env`'s action space and observation space are dicts of spaces with the same keys."""
    actions, observations = (_keys(getattr(env, name, None)) for name in ("action_space", "observation_space"))
    return actions == observations != set()


def _keys(space: Any) -> set[Any]:
    is_keyed = isinstance(space, Mapping) and all(isinstance(one, spaces.Space) for one in space.values())
    return set(space.keys()) if is_keyed else set()


class DictAdapter(GymAdapter):
    """The keys are the agents. One agent's spaces may look the same, so a step must show that they are."""

    def __init__(self, env: Any) -> None:
        super().__init__(env, {agent: agent for agent in env.action_space})
        self._is_by_agent = False

    def _play(self, actions: Mapping[Agent, Any]) -> Any:
        if len(actions) < len(self._observations):
            # The env shows an agent that has finished. It expects its action, unless its `agents` says otherwise.
            told = agents if isinstance(agents := self._attribute_of_env("agents"), Iterable) else ()
            listed = {one for one in told if isinstance(one, Hashable) and one in self._keys}
            actions = {
                agent: actions[agent] if agent in actions else self._idle(agent)
                for agent in self._keys
                if agent in actions or (agent in self._observations and (agent in listed or not listed))
            }
        result = self._step_env(actions)
        self._is_by_agent = self._is_by_agent or any(map(self._names_agents, result[1:4]))
        if not self._is_by_agent:
            raise ArgumentTypeError(
                f"{self} looks like a single-agent Gymnasium env, since its step gave the reward {brief(result[1])} "
                f"and no flags by agent. If {brief(self.possible_agents)} are agents, return the rewards as a dict "
                "with those keys. For one agent, use Gymnasium itself or TorchRL's GymEnv."
            )
        return result

    def _names_agents(self, given: Any) -> bool:
        return isinstance(given, Mapping) and all(key in self._keys or key == ALL for key in given)

    def _by_agent(self, given: Any, name: str, otherwise: str = "") -> dict[Agent, Any]:
        if not self._names_agents(given):
            raise EnvDataError(
                f"The env gave {brief(given)} as its {name}. It must give a dict whose keys are among those of its "
                f"action space, {brief(self.possible_agents)}{otherwise}."
            )
        return {agent: value for agent, value in given.items() if value is not None}

    def _flags(self, given: Any, name: str) -> dict[Agent, bool]:
        return super()._flags(True if isinstance(given, Mapping) and given.get(ALL) else given, name)

    def _split_info(self, info: Any) -> tuple[Any, dict[Agent, Any]]:
        if not isinstance(info, Mapping):
            return info, {}
        own = {key: dict(value) for key, value in info.items() if key in self._keys and isinstance(value, Mapping)}
        return {key: value for key, value in info.items() if key not in own}, own
