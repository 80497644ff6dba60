"""A Gymnasium env whose Tuple spaces have an entry for each agent."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from marlenv._errors import EnvDataError
from marlenv.layout.leaves import MASK, Space
from marlenv.layout.values import brief
from marlenv.tasks.foreign.adapter import SEQUENCES, Adapter

_BOOLS = (bool, np.bool_)


def count_entries(space: Any) -> int:
    """The length of a Tuple space or a list of spaces. It is 0 for anything else."""
    is_listed = isinstance(space, spaces.Tuple | tuple | list) and all(isinstance(one, spaces.Space) for one in space)
    return len(space) if is_listed else 0


def has_tuples(env: Any) -> bool:
    """Whether `env` has an action space and an observation space for each of some agents."""
    actions, observations = (count_entries(getattr(env, name, None)) for name in ("action_space", "observation_space"))
    return actions == observations > 0


class TupleAdapter(Adapter):
    """Entry `i` belongs to `agent_i`. An agent that has finished stays so, and the env gets its first legal action."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.possible_agents = [f"agent_{place}" for place in range(len(env.action_space))]
        self._places = {agent: place for place, agent in enumerate(self.possible_agents)}
        self._masker, self._stater = self._holder("get_avail_actions"), self._holder("get_state")
        self._observations: Sequence[Any] = ()
        self._masks: dict[str, Any] = {}
        self._unflagged = dict.fromkeys(self.possible_agents, False)
        self._has_root = True

    def prepare_for_aec(self) -> None:
        """Give each agent the info, since the converter has no place for the env's own."""
        self._has_root = False

    def observation_space(self, agent: str) -> Any:
        """The agent's entry of the env's space."""
        return self._env.observation_space[self._places[agent]]

    def action_space(self, agent: str) -> Any:
        """The agent's entry of the env's space."""
        return self._env.action_space[self._places[agent]]

    @property
    def state_space(self) -> Any:
        """The space of `state`, or None if only its values tell."""
        if self._stater is not None:
            return self._declared_state_space()
        return spaces.flatten_space(spaces.Tuple(self._env.observation_space))

    def state(self) -> Any:
        """The env's `get_state()`, or else all the observations, flattened and joined."""
        if self._stater is not None:
            return self._stater.get_state()
        return np.concatenate(list(map(spaces.flatten, self._env.observation_space, self._observations)))

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[Any, Any]]:
        """Start an episode with all the agents."""
        observations, info = self._reset_env(seed, options)
        self.agents = list(self.possible_agents)
        return self._observed(observations, self.agents), self._infos(info, self.agents)

    def step(self, actions: Mapping[str, Any]) -> tuple[dict[Any, Any], ...]:
        """Take one step of the env."""
        agents, live = self.possible_agents, self.agents
        if len(actions) < len(agents):
            actions = {agent: actions[agent] if agent in actions else self._idle(agent) for agent in agents}
        observations, rewards, terminated, truncated, info = self._step_env(tuple(map(actions.get, agents)))
        if type(terminated) in _BOOLS and type(truncated) in _BOOLS and not (terminated or truncated):
            terminations = truncations = self._unflagged
        else:
            terminations, truncations = self._flags(terminated, "terminated"), self._flags(truncated, "truncated")
            self.agents = [agent for agent in live if not (terminations[agent] or truncations[agent])]
        paid = self._shared_out(rewards, "reward", live)
        return self._observed(observations, live), paid, terminations, truncations, self._infos(info, live)

    def _idle(self, agent: str) -> Any:
        space, mask = self.action_space(agent), self._masks.get(agent)
        if mask is not None and isinstance(space, spaces.Discrete):
            return int(space.start + np.argmax(mask))
        return _first_action(space)

    def _observed(self, observations: Any, live: list[str]) -> dict[str, Any]:
        self._observations = observations
        given = self._by_agent(observations, "observations")
        return given if len(live) == len(given) else {agent: given[agent] for agent in live}

    def _infos(self, info: Any, live: list[str]) -> dict[Any, Any]:
        infos = {} if type(info) is dict and not info else self._at_root(info)
        if self._masker is not None:
            given = self._by_agent(self._masker.get_avail_actions(), "get_avail_actions()")
            self._masks = {agent: _unpadded(mask, self.action_space(agent)) for agent, mask in given.items()}
            infos |= {agent: {MASK: self._masks[agent]} for agent in live}
        if self._has_root:
            return infos
        shared = {name: value for name, value in (info or {}).items() if name != MASK}
        return {agent: shared | infos.get(agent, {}) for agent in live}

    def _flags(self, given: Any, name: str) -> dict[str, bool]:
        flags = self._shared_out(given, name, self.agents)
        if all(type(flag) in _BOOLS for flag in flags.values()):
            return flags
        if any(np.asarray(flag).size != 1 or np.asarray(flag).dtype.kind not in "biuf" for flag in flags.values()):
            raise EnvDataError(f"The env gave {brief(given)} as {name}. Give one bool, or one for each agent.")
        return {agent: bool(np.asarray(flags[agent]).any()) for agent in self.agents}

    def _shared_out(self, given: Any, name: str, live: list[str]) -> dict[str, Any]:
        """A value for each agent, from one for each, or from one for all that are `live`."""
        if isinstance(given, (SEQUENCES, Mapping)) or np.ndim(given):
            if len(given) != 1 or isinstance(given, Mapping):
                return self._by_agent(given, name, ", or one value for all")
            given = given[0]
        return dict.fromkeys(live, given)

    def _by_agent(self, given: Any, name: str, otherwise: str = "") -> dict[str, Any]:
        agents = self.possible_agents
        if not (isinstance(given, SEQUENCES) or getattr(given, "ndim", 0) > 0) or len(given) != len(agents):
            raise EnvDataError(
                f"The env gave {brief(given)} as its {name}. Its action space had {len(agents)} entries when it was "
                f"built, so it must give a tuple, list or array with one for each of {len(agents)} agents{otherwise}."
            )
        return dict(zip(agents, given, strict=True))


def _unpadded(mask: Any, space: Space) -> Any:
    """A mask without the zeros that EPyMARL adds to make it as long as the longest."""
    if isinstance(space, spaces.Discrete) and np.ndim(mask) == 1 and not any(mask[space.n :]):
        return mask[: space.n]
    return mask


def _first_action(space: Space) -> Any:
    """The first value of each discrete part, and the value nearest to zero of each continuous one."""
    if isinstance(space, spaces.Tuple):
        return tuple(map(_first_action, space))
    if isinstance(space, spaces.Dict):
        return {name: _first_action(part) for name, part in space.items()}
    if isinstance(space, spaces.Discrete):
        return int(space.start)
    if isinstance(space, spaces.MultiDiscrete):
        return space.start.copy()
    zeros = np.zeros(space.shape or (), space.dtype)
    return np.clip(zeros, space.low, space.high) if isinstance(space, spaces.Box) else zeros
