"""An RLlib `MultiAgentEnv`. Nothing here imports Ray."""

import re
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from marlenv._errors import EnvDataError
from marlenv.data.options import Agent
from marlenv.envs.other.adapter import ParallelAdapter
from marlenv.envs.other.tuples import has_tuples
from marlenv.envs.pettingzoo.sim import ALL, is_truncated
from marlenv.envs.pettingzoo.survey import require_dict

_COMMON = "__common__"
_NO_AGENTS = {ALL, _COMMON}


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


class RLlibAdapter(ParallelAdapter):
    """An agent acts when it is observed.

    Many of these envs never update `agents`. So an agent joins when it is listed at reset, observed or paid, and only
    a flag makes it finish. It comes back only if the env takes it out of `agents` and puts it in again.
    """

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.possible_agents = self._all_agents(())
        self._is_settled = False
        self._live: dict[Agent, bool] = {}  # Whether each has been observed.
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
        observations = _given(observations, "observations")
        if not self._is_settled:
            agents = self._all_agents(observations)
            if agents != self.possible_agents or not self._attribute_of_env("possible_agents"):
                self.possible_agents = agents  # `group_map` may add agents to a list that a reset replaces.
        listed = self._listed()
        first = [agent for agent in self.possible_agents if agent in listed or agent in observations]
        self._live = {agent: agent in observations for agent in [*first, *observations] if agent not in _NO_AGENTS}
        self._is_settled, self._finished, self.agents = True, {}, list(self._live)
        return observations, self._infos(infos)

    def step(self, actions: Mapping[Agent, Any]) -> tuple[Mapping[Any, Any], ...]:
        """Take one step of the env. An agent that finishes as it appears is in `agents` for that step."""
        observations, rewards, terminations, truncations, infos = self._step_env(actions)
        observations, rewards = _given(observations, "observations"), _given(rewards, "rewards")
        terminations, truncations = require_dict(terminations, "terminateds"), require_dict(truncations, "truncateds")
        flagged = {agent for flags in (terminations, truncations) for agent, flag in flags.items() if flag}
        live, finished = self._live, self._finished
        listed = self._listed() if finished or flagged else set()
        for agent, has_left in list(finished.items()):
            if agent not in listed:
                finished[agent] = True
            elif has_left and agent in observations and agent not in flagged:
                del finished[agent]
        paid = (agent for agent, reward in rewards.items() if agent not in live and np.any(reward))
        new = [one for one in (*observations, *paid) if not (one in live or one in finished or one in _NO_AGENTS)]
        live |= dict.fromkeys(new, False)
        live |= dict.fromkeys(live.keys() & observations.keys(), True)
        ended = list(live) if ALL in flagged else flagged & live.keys()
        for agent in ended:
            del live[agent]
            finished[agent] = agent not in listed
        if any(live.values()):
            self._refuse_returns(observations, flagged)
        elif live:  # As in RLlib, agents that were never observed keep no episode going.
            live.clear()
            if any(is_truncated(agent, terminations, truncations) for agent in ended):
                truncations = {**truncations, ALL: True}
            else:
                terminations = {**terminations, ALL: True}
        self.agents = [*live, *(agent for agent in dict.fromkeys(new) if agent not in live)]
        return observations, rewards, terminations, truncations, self._infos(infos)

    def _refuse_returns(self, observations: Mapping[Agent, Any], flagged: set[Agent]) -> None:
        """Refuse the observation of a finished agent without a flag. It may be a leftover, or a call to act."""
        for agent in self._finished:
            if agent in observations and agent not in flagged:
                raise EnvDataError(
                    f"Agent {agent!r} has finished, but the env observes it again without a flag, which RLlib refuses "
                    "too. If it plays again, give it a new id, or take it out of the env's `agents` as it finishes "
                    "and put it in again as it comes back. If not, leave it out of the observations."
                )

    def _listed(self) -> set[Agent]:
        """The ids in the env's `agents`, which may hold objects of its own instead."""
        return {agent for agent in self._attribute_of_env("agents") if isinstance(agent, Hashable)}

    def _infos(self, infos: Any) -> dict[Any, Any]:
        own = dict(require_dict(infos or {}, "infos"))
        common = self._at_root(own.pop(_COMMON, None))
        return own | common

    def _all_agents(self, first: Iterable[Agent]) -> list[Agent]:
        """Every agent that can appear, as far as the env and its first observations tell."""
        ids = self._attribute_of_env("_agent_ids")
        if possible := self._attribute_of_env("possible_agents"):
            is_from_set = isinstance(ids, set) and ids == set(possible)  # RLlib's base class lists it as it comes.
            return _in_order(ids if is_from_set else possible)
        if not ids and not self._attribute_of_env("agents") and (get_ids := self._attribute_of_env("get_agent_ids")):
            ids = get_ids()
        named = [self._attribute_of_env(name) for name in ("action_spaces", "observation_spaces", "agents")]
        known = [agent for source in (*named, ids, set(first) - _NO_AGENTS) for agent in _in_order(source)]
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
                is_by_agent = isinstance(space, Mapping) and not space.keys().isdisjoint(
                    [agent, *self.possible_agents[:1]]
                )
                return space[agent] if is_by_agent else space
        return None


def _given(values: Any, name: str) -> dict[Agent, Any]:
    """A dict by agent without its Nones, which RLlib takes for entries that are left out."""
    return {agent: value for agent, value in require_dict(values, name).items() if value is not None}


def _in_order(agents: Iterable[Agent]) -> list[Agent]:
    """A list of `agents`. A set's own order differs between processes, so it is sorted, with 2 before 10."""
    if not isinstance(agents, set | frozenset):
        return list(agents)
    return sorted(agents, key=lambda agent: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(agent)))
