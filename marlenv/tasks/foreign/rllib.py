"""An RLlib `MultiAgentEnv`. Nothing here imports Ray."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from marlenv.layout.options import Agent
from marlenv.sim.base import ALL
from marlenv.sim.survey import require_dict
from marlenv.tasks.foreign.adapter import Adapter
from marlenv.tasks.foreign.tuples import has_tuples

_COMMON = "__common__"


def is_rllib(env: Any) -> bool:
    """Whether `env` has the methods of a `MultiAgentEnv`, under any of Gymnasium's wrappers."""
    while isinstance(env, gymnasium.Wrapper) and not hasattr(env, "get_action_space"):
        if has_tuples(env) and not has_tuples(env.env):  # This wrapper changes the API.
            return False
        env = env.env
    if hasattr(env, "with_agent_groups") or hasattr(env, "get_agent_ids"):
        return True
    has_getters = hasattr(env, "get_action_space") and hasattr(env, "get_observation_space")
    if has_tuples(env):  # They may be the spaces that all its agents share.
        return has_getters and bool(getattr(env, "possible_agents", None))
    return has_getters or isinstance(getattr(env, "action_spaces", None), Mapping)


class RLlibAdapter(Adapter):
    """An agent acts when it is observed.

    Many of these envs never update `agents`. So an agent joins when it is listed at reset, observed or paid, and only
    a flag makes it finish. It comes back only if the env takes it out of `agents` and puts it in again.
    """

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.possible_agents = self._roster(())
        self._is_settled = False
        self._finished: dict[Agent, bool] = {}  # Whether each has left the env's `agents` since.

    def observation_space(self, agent: Agent) -> Any:
        """The agent's space, in whichever way the env gives it."""
        return self._space("observation_space", agent)

    def action_space(self, agent: Agent) -> Any:
        """The agent's space, in whichever way the env gives it."""
        return self._space("action_space", agent)

    @property
    def state_space(self) -> Any:
        """The env's own, or None."""
        return self._declared_state_space()

    def state(self) -> Any:
        """The env's `state()` or `get_state()`."""
        for method in ("state", "get_state"):
            if (holder := self._holder(method)) is not None:
                return getattr(holder, method)()
        raise NotImplementedError("It has no state() method.")

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Mapping[Agent, Any], dict[Any, Any]]:
        """Start an episode."""
        observations, infos = self._reset_env(seed, options)
        require_dict(observations, "observations")
        if not self._is_settled and (roster := self._roster(observations)) != self.possible_agents:
            self.possible_agents = roster
        self._is_settled, self._finished = True, {}
        listed = self._told("agents")
        self.agents = [agent for agent in self.possible_agents if agent in listed or agent in observations]
        self.agents += [agent for agent in observations if agent not in self.agents and agent not in (ALL, _COMMON)]
        return observations, self._infos(infos)

    def step(self, actions: Mapping[Agent, Any]) -> tuple[Mapping[Any, Any], ...]:
        """Take one step of the env."""
        observations, rewards, terminations, truncations, infos = self._step_env(actions)
        observations, rewards = require_dict(observations, "observations"), require_dict(rewards, "rewards")
        terminations, truncations = require_dict(terminations, "terminateds"), require_dict(truncations, "truncateds")
        if self._finished:
            self._note_returns(observations)
        paid = (agent for agent in self.possible_agents if agent not in self.agents and np.any(rewards.get(agent)))
        met = dict.fromkeys([*self.agents, *observations, *paid])
        is_over = terminations.get(ALL) or truncations.get(ALL)
        before, self.agents = self.agents, []
        for agent in met:
            if is_over or terminations.get(agent) or truncations.get(agent):
                if agent in before:
                    self._finished[agent] = agent not in self._told("agents")
            elif agent not in self._finished and agent not in (ALL, _COMMON):
                self.agents.append(agent)
        return observations, rewards, terminations, truncations, self._infos(infos)

    def _note_returns(self, observations: Mapping[Agent, Any]) -> None:
        listed = self._told("agents")
        for agent, has_left in list(self._finished.items()):
            if agent not in listed:
                self._finished[agent] = True
            elif has_left and agent in observations:
                del self._finished[agent]

    def _infos(self, infos: Any) -> dict[Any, Any]:
        own = dict(require_dict(infos or {}, "infos"))
        common = self._at_root(own.pop(_COMMON, None))
        return own | common

    def _told(self, name: str) -> Any:
        """The outermost layer's value for `name`. Gymnasium's wrappers forward none."""
        for layer in self.behind:
            if hasattr(layer, name) or not isinstance(layer, gymnasium.Wrapper):
                return getattr(layer, name, None) or ()
        return ()

    def _roster(self, first: Iterable[Agent]) -> list[Agent]:
        """Every agent that can appear, as far as the env and its first observations tell."""
        ids = self._told("_agent_ids")
        if possible := self._told("possible_agents"):
            is_from_set = isinstance(ids, set) and ids == set(possible)  # RLlib's base class lists it as it comes.
            return _in_order(ids if is_from_set else possible)
        if not ids and not self._told("agents") and (get_ids := self._told("get_agent_ids")):
            ids = get_ids()
        named = [self._told(name) for name in ("action_spaces", "observation_spaces", "agents")]
        known = [agent for source in (*named, ids, set(first) - {ALL, _COMMON}) for agent in _in_order(source)]
        joint = getattr(self._env, "action_space", None)
        if known and isinstance(joint, spaces.Dict) and known[0] in joint.spaces:
            known = [*joint.spaces, *known]
        return list(dict.fromkeys(known))

    def _space(self, name: str, agent: Agent) -> Any:
        """What the outermost layer that has a say gives: by a method, by a dict, or as one space."""
        for layer in self.behind:
            if callable(get := getattr(layer, f"get_{name}", None)):
                return get(agent)
            if by_agent := getattr(layer, f"{name}s", None):
                return by_agent[agent]
            space = getattr(layer, f"_{name}" if isinstance(layer, gymnasium.Wrapper) else name, None)
            if space is not None:
                return space[agent] if isinstance(space, Mapping) and agent in space.keys() else space
        return None


def _in_order(agents: Iterable[Agent]) -> list[Agent]:
    """A list of `agents`. A set's own order differs between processes, so it is sorted, with 2 before 10."""
    if not isinstance(agents, set | frozenset):
        return list(agents)
    return sorted(agents, key=lambda agent: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(agent)))
