"""A Gymnasium env whose spaces have an entry for each agent, with EPyMARL's conventions."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from marlenv._errors import EnvDataError
from marlenv.data.leaves import MASK, Space, parts
from marlenv.data.options import Agent
from marlenv.data.values import brief
from marlenv.envs.other.adapter import SEQUENCES, ParallelAdapter
from marlenv.envs.pettingzoo.masks import count_flags, is_flat, mask_in, split_flat

_BOOLS = (bool, np.bool_)
_TIME_LIMIT_KEYS = ("episode_limit", "TimeLimit.truncated")
_MASK_KEYS = (MASK, "avail_actions")


class GymAdapter(ParallelAdapter, ABC):
    """Every agent is there from the reset, and one that has finished stays so.

    `keys` gives each agent's index or key in the env's spaces.
    """

    def __init__(self, env: Any, keys: dict[Agent, Any]) -> None:
        super().__init__(env)
        self.possible_agents, self._keys = list(keys), keys
        self._masker, self._stater = self._holder("get_avail_actions"), self._holder("get_state")
        self._observations: Mapping[Agent, Any] = {}
        self._masks: dict[Agent, Any] = {}
        self._widened: dict[Agent, Space] = {}
        self._unflagged = dict.fromkeys(keys, False)
        self._has_root = True

    def prepare_for_aec(self) -> None:
        """Give each agent the info, since the converter has no place for the env's own."""
        self._has_root = False

    def observation_space(self, agent: Agent) -> Any:
        """The agent's entry of the env's space."""
        return self._env.observation_space[self._keys[agent]]

    def action_space(self, agent: Agent) -> Any:
        """The agent's entry of the env's space, or a wider one that holds all that its masks can allow."""
        return self._widened[agent] if agent in self._widened else self._env.action_space[self._keys[agent]]

    @property
    def state_space(self) -> Any:
        """The space of `state`, or None if only its values tell."""
        if self._stater is not None:
            return self._declared_state_space()
        return spaces.flatten_space(spaces.Tuple(map(self.observation_space, self._keys)))

    def state(self) -> Any:
        """The env's `get_state()`, or else all the observations, flattened and joined. A missing one is zeros."""
        if self._stater is not None:
            return self._stater.get_state()
        seen = ((self.observation_space(agent), self._observations.get(agent)) for agent in self._keys)
        return np.concatenate(
            [np.zeros(spaces.flatdim(space)) if one is None else spaces.flatten(space, one) for space, one in seen]
        )

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[Agent, Any], dict[Any, Any]]:
        """Start an episode with all the agents."""
        observations, info = self._reset_env(seed, options)
        self.agents = list(self.possible_agents)
        observed = self._observed(observations, self.agents)
        return observed, self._infos(info, self.agents, at_reset=True)

    def step(self, actions: Mapping[Agent, Any]) -> tuple[Mapping[Any, Any], ...]:
        """Take one step of the env."""
        live = self.agents
        observations, rewards, terminated, truncated, info = self._play(actions)
        observed, infos = self._observed(observations, live), self._infos(info, live)
        if type(terminated) in _BOOLS and type(truncated) in _BOOLS and not (terminated or truncated):
            terminations = truncations = self._unflagged
        else:
            terminations, truncations = self._flags(terminated, "terminated"), self._flags(truncated, "truncated")
            for agent in self._timed_out(info, terminations) if info and any(terminations.values()) else ():
                terminations[agent], truncations[agent] = False, True
            self.agents = [agent for agent in live if not (terminations[agent] or truncations[agent])]
        return observed, self._shared_out(rewards, "reward", live), terminations, truncations, infos

    @abstractmethod
    def _play(self, actions: Mapping[Agent, Any]) -> Any:
        """Step the env, with `_idle` actions for the finished agents that need one."""

    @abstractmethod
    def _by_agent(self, given: Any, name: str, otherwise: str = "") -> dict[Agent, Any]:
        """`given`, which is the env's `name` for its agents, as a dict. `otherwise` says what else it may be."""

    def _split_info(self, info: Any) -> tuple[Any, dict[Agent, Any]]:
        """The env's own part of an info, and the agents' parts."""
        return info, {}

    def _idle(self, agent: Agent) -> Any:
        """The first legal action of an agent that has finished."""
        space, mask = self.action_space(agent), self._masks.get(agent)
        return _first_action(space, mask_in(self._observations.get(agent)) if mask is None else mask)

    def _observed(self, observations: Any, live: list[Agent]) -> dict[Agent, Any]:
        self._observations = given = self._by_agent(observations, "observations")
        return given if len(live) == len(self._keys) else {agent: given[agent] for agent in live if agent in given}

    def _infos(self, info: Any, live: list[Agent], *, at_reset: bool = False) -> dict[Any, Any]:
        if type(info) is dict and not info and self._masker is None and not at_reset:
            self._masks = {}
            return {} if self._has_root else {agent: {} for agent in live}
        shared, own = self._split_info(info)
        root = self._at_root(shared)
        masks = self._given_masks(root) or {agent: mask_in(one) for agent, one in own.items()}
        if at_reset:
            self._widen(masks)
        self._masks = {
            agent: _fitted(mask, self.action_space(agent), agent in self._widened)
            for agent, mask in masks.items()
            if mask is not None
        }
        infos = {agent: own[agent] for agent in live if agent in own}
        infos |= {agent: {**infos.get(agent, {}), MASK: self._masks[agent]} for agent in live if agent in self._masks}
        if self._has_root:
            return root | infos
        shared = {name: value for name, value in (shared or {}).items() if name != MASK}
        return {agent: shared | infos.get(agent, {}) for agent in live}

    def _given_masks(self, info: dict[Any, Any]) -> dict[Agent, Any]:
        """The masks from `get_avail_actions`, or else from `info`, whose "action_mask" is then taken out."""
        if self._masker is not None:
            return self._by_agent(self._masker.get_avail_actions(), "get_avail_actions()")
        name = next((name for name in _MASK_KEYS if info.get(name) is not None), None)
        if name is None:
            return {}
        given = info.pop(name) if name == MASK else info[name]
        if isinstance(given, Mapping) and given.keys() <= set(self._keys.values()):
            return {agent: given.get(key) for agent, key in self._keys.items()}
        if not is_flat(given):
            return self._by_agent(given, f"info[{name!r}]", ", or one mask for all")
        sizes = [count_flags(self._env.action_space[key]) for key in self._keys.values()]
        if len(given) == sum(sizes):
            return dict(zip(self._keys, split_flat(given, sizes), strict=True))
        return dict.fromkeys(self._keys, given)

    def _widen(self, masks: Mapping[Agent, Any]) -> None:
        """Give the largest Discrete action space to each agent whose mask is that wide.

        EPyMARL gives all agents that many actions and reads only the masks, so envs allow actions beyond an agent's
        own space. SMAClite's healers can heal the last of their allies in no other way.
        """
        own = {agent: self._env.action_space[key] for agent, key in self._keys.items()}
        discrete = {agent: space for agent, space in own.items() if isinstance(space, spaces.Discrete)}
        largest = max((int(space.n) for space in discrete.values()), default=0)
        for agent, space in discrete.items():
            mask = mask_in(self._observations.get(agent)) if masks.get(agent) is None else masks[agent]
            if space.n < largest and is_flat(mask) and len(mask) >= largest:
                self._widened[agent] = spaces.Discrete(largest, start=space.start)

    def _timed_out(self, info: Any, terminations: Mapping[Agent, bool]) -> list[Agent]:
        """The agents that are called terminated, while the info says that time ran out."""
        shared, own = self._split_info(info)
        ended = [agent for agent in self.agents if terminations[agent]]
        found = [agent for agent in ended if any(_is_set(own.get(agent, {}).get(name)) for name in _TIME_LIMIT_KEYS)]
        for name in _TIME_LIMIT_KEYS:
            marks = shared.get(name)
            if isinstance(marks, Mapping) or np.size(marks) > 1:
                marks = self._by_agent(marks, f"info[{name!r}]", ", or one value for all")
                found += [agent for agent in ended if _is_set(marks.get(agent))]
            elif _is_set(marks) and len(ended) == len(self.agents):  # A time limit would have ended them all.
                return ended
        return found

    def _flags(self, given: Any, name: str) -> dict[Agent, bool]:
        """A flag for each live agent."""
        flags = self._shared_out(given, name, self.agents)
        if not all(type(flag) in _BOOLS or _is_number(flag) for flag in flags.values()):
            raise EnvDataError(f"The env gave {brief(given)} as {name}. Give one bool, or one for each agent.")
        own = ((agent, flags.get(agent, False)) for agent in self.agents)
        return {agent: flag if type(flag) is bool else bool(np.asarray(flag).any()) for agent, flag in own}

    def _shared_out(self, given: Any, name: str, live: list[Agent]) -> dict[Agent, Any]:
        """A value for each agent, from one for each, or from one for all that are `live`."""
        if isinstance(given, (SEQUENCES, Mapping)) or np.ndim(given):
            if len(given) != 1 or isinstance(given, Mapping):
                return self._by_agent(given, name, ", or one value for all")
            given = given[0]
        return dict.fromkeys(live, given)


def _is_number(value: Any) -> bool:
    array = np.asarray(value)
    return array.size == 1 and array.dtype.kind in "biuf"


def _is_set(mark: Any) -> bool:
    """Whether an info's value is a raised flag. Some envs give the limit itself under "episode_limit"."""
    return _is_number(mark) and bool(np.asarray(mark).item() == 1)


def _fitted(mask: Any, space: Space, is_widened: bool) -> Any:
    """A Discrete's mask, with zeros taken from its end or, if its space was widened, added there."""
    if not isinstance(space, spaces.Discrete) or not is_flat(mask):
        return mask
    if len(mask) < space.n:
        return np.pad(mask, (0, int(space.n) - len(mask))) if is_widened else mask
    return mask if any(mask[space.n :]) else mask[: space.n]


def _by_part(mask: Any, keys: list[Any], sizes: list[int]) -> Mapping[Any, Any]:
    """The mask of each of an action's parts. It is empty if `mask` is None or joint."""
    if isinstance(mask, Mapping):
        return mask
    if is_flat(mask):
        mask = split_flat(mask, sizes) if len(mask) == sum(sizes) else ()
    elif getattr(mask, "ndim", 0) and mask.shape != (len(keys), max(sizes, default=0)):
        return {}
    return dict(zip(keys, mask, strict=True)) if mask is not None and len(mask) == len(keys) else {}


def _first_action(space: Space, mask: Any = None) -> Any:
    """The first legal value of each discrete part, and the value nearest to zero of each continuous one."""
    if (entries := parts(space)) is not None:
        masks = _by_part(mask, [key for _, key, _ in entries], [count_flags(part) for _, _, part in entries])
        by_key = {key: _first_action(part, masks.get(key)) for _, key, part in entries}
        return tuple(by_key.values()) if isinstance(space, spaces.Tuple) else by_key
    if isinstance(space, spaces.Discrete):
        return int(space.start + (0 if mask is None else np.argmax(mask)))
    if isinstance(space, spaces.MultiDiscrete):
        action = space.start.copy()
        for place, own in _by_part(mask, list(range(action.size)), space.nvec.ravel().tolist()).items():
            action.flat[place] += np.argmax(own) if is_flat(own) else 0
        return action
    zeros = np.zeros(space.shape or (), space.dtype)
    return np.clip(zeros, space.low, space.high) if isinstance(space, spaces.Box) else zeros
