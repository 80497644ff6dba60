"""What one reset shows of an env: its agents, their spaces and its info keys."""

import math
from collections.abc import Mapping
from typing import Any

from gymnasium import spaces

from marlenv._errors import ArgumentError, EnvDataError
from marlenv.layout import info_keys
from marlenv.layout.groups import named_groups
from marlenv.layout.leaves import MASK, Space
from marlenv.layout.options import Agent, Options
from marlenv.layout.survey import Roster, Survey
from marlenv.layout.values import Misfit, as_array, brief
from marlenv.sim.api import is_parallel
from marlenv.sim.wrappers import definers


def survey_env(env: Any, options: Options, seed: int | None) -> Survey:
    """Reset `env` and look at it."""
    parallel = is_parallel(env)
    result = env.reset(seed=seed, options=None)
    infos = require_dict((unpack_reset(result)[1] if parallel else env.infos) or {}, "infos")
    agents = _agents(env, options)
    survey = Survey(
        Roster(
            parallel,
            agents,
            {agent: _space(env, "observation_space", agent) for agent in agents},
            {agent: _space(env, "action_space", agent) for agent in agents},
            _state_space(env) if options.return_state else None,
            _reward_sizes(env, agents),
        )
    )
    for agent, space in survey.roster.observation_spaces.items():
        holders = (space.spaces if isinstance(space, spaces.Dict) else None, infos.get(agent))
        if any(isinstance(holder, Mapping) and MASK in holder for holder in holders):
            survey.masked.add(agent)
    if options.info_spaces is not False:
        survey.learn(infos)
    return survey


def unpack_reset(result: Any) -> tuple[Any, Any]:
    """The observations and infos that a Parallel env's `reset` returned."""
    if not isinstance(result, tuple | list) or len(result) != 2 or not isinstance(result[0], Mapping):
        raise EnvDataError(
            f"The env's reset returned {brief(result)}. It must return (observations, infos), two dicts by agent."
        )
    return result[0], result[1]


def require_dict(value: Any, name: str) -> Mapping[Any, Any]:
    """`value`, which the env gave as its `name`, if it is a dict."""
    if type(value) is not dict and not isinstance(value, Mapping):
        raise EnvDataError(f"The env's {name} are {brief(value)}. They must be a dict by agent.")
    return value


def _agents(env: Any, options: Options) -> list[Agent]:
    if (possible := getattr(env, "possible_agents", None)) is not None:
        agents = list(possible)
        if not agents or len(set(agents)) < len(agents):
            raise EnvDataError(f"The env's possible_agents is {brief(agents)}. It must list each agent once.")
        return agents
    if isinstance(options.group_map, Mapping):
        return list(dict.fromkeys(agent for members in named_groups(options.group_map).values() for agent in members))
    raise ArgumentError(
        "The env has no possible_agents, so its agents cannot be laid out in advance. Give it that "
        "attribute, or name every agent that can appear with group_map={group: [agents]}."
    )


def _space(env: Any, method: str, agent: Agent) -> Space:
    try:
        space = getattr(env, method)(agent)
    except (AttributeError, LookupError, TypeError) as error:
        raise EnvDataError(
            f"The env's {method}({agent!r}) raised {error!r}. It must be a method that gives a space "
            "for every agent, including those yet to join."
        ) from error
    if not isinstance(space, spaces.Space):
        raise EnvDataError(f"The env's {method}({agent!r}) is {brief(space)}. It must be a gymnasium space.")
    return space


def _reward_sizes(env: Any, agents: list[Agent]) -> dict[Agent, int]:
    # PettingZoo's converters do not forward `reward_space`, so it is looked for beneath them.
    holder = next((layer for layer in definers(env, "reward_space") if callable(layer.reward_space)), None)
    if holder is None:
        return {}
    sizes = {agent: math.prod(_space(holder, "reward_space", agent).shape or ()) for agent in agents}
    return {agent: size for agent, size in sizes.items() if size > 1}


def _state_space(env: Any) -> Space:
    try:
        state = env.state()
        space = getattr(env, "state_space", None)
        if isinstance(space, spaces.Space):
            return space
        return _space_like(state)
    except (NotImplementedError, AttributeError, TypeError, Misfit) as error:
        raise ArgumentError(
            f"return_state=True, but the env gives no state ({error!r}). "
            "Give it a state() method and a state_space, or pass return_state=False."
        ) from error


def _space_like(value: Any) -> Space:
    if isinstance(value, Mapping):
        return spaces.Dict({name: _space_like(part) for name, part in value.items()})
    array = as_array(value)
    return info_keys.unbounded(array.shape, array.dtype)
