"""What one reset shows of an env: its agents, their spaces and its info keys."""

import contextlib
import re
import traceback
import warnings
from collections.abc import Hashable, Mapping
from typing import Any

from gymnasium import spaces

from marlenv._errors import ArgumentError, EnvDataError
from marlenv.data import info_keys
from marlenv.data.chance.seeds import SEED_LIMIT
from marlenv.data.groups import named_groups
from marlenv.data.leaves import MASK, Space, parts
from marlenv.data.options import Agent, ByAgent, Options
from marlenv.data.survey import EnvSpec, Survey
from marlenv.data.values import Misfit, as_array, brief
from marlenv.envs.pettingzoo.last import ask_last, has_own_last
from marlenv.envs.pettingzoo.masks import is_joint, is_packed, mask_in
from marlenv.envs.pettingzoo.rewards import pays_in_last, reward_holder, reward_sizes
from marlenv.envs.pettingzoo.wrappers import is_parallel, layers, undone

_BAD_SIGNATURE = re.compile(r"reset\(\) (got|missing|takes)")
_ABOUT_OPTIONS = re.compile(r"option|KeyError|'NoneType'", re.IGNORECASE)


def survey_env(env: Any, options: Options, seed: int | None) -> Survey:
    """Reset `env` and look at it."""
    parallel = is_parallel(env)
    listings = _listings(env)
    result = _first_reset(env, seed)
    is_rewritten = any(a is not b or x != y for (a, x), (b, y) in zip(listings, _listings(env), strict=False))
    observations, infos = unpack_reset(result) if parallel else _first_turn(env)
    infos = require_dict(infos or {}, "infos")
    if not hasattr(env, "agents"):
        raise EnvDataError("The env has no `agents` after reset. Its reset must list the live agents there.")
    agents = _agents(env, options, is_rewritten)

    def declared(holder: Any, method: str) -> dict[Agent, Space]:
        return {agent: declared_space(holder, method, agent, teammate) for agent, teammate in agents.items()}

    action_spaces = declared(env, "action_space")
    if declares_observations(env, next(iter(agents))):
        observation_spaces = declared(env, "observation_space")
    else:
        observations = observations if parallel else {**_waiting_observations(env), **observations}
        observation_spaces = _implied_spaces(observations, action_spaces)
    state_space = _state_space(env) if options.return_state else None
    survey = Survey(EnvSpec(parallel, list(agents), observation_spaces, action_spaces, state_space))
    _find_masks(survey, observations, infos)
    if options.info_spaces is not False:
        survey.learn(infos)
    survey.env_spec.pays_in_last = not parallel and has_own_last(env) and pays_in_last(env)
    if (holder := reward_holder(env)) is not None:
        survey.env_spec.reward_sizes = reward_sizes(env, declared(holder, "reward_space"), observations)
    return survey


def unpack_reset(result: Any) -> tuple[Any, Any]:
    """The observations and infos that a Parallel env's `reset` returned."""
    if not isinstance(result, tuple | list) or len(result) != 2 or not isinstance(result[0], Mapping):
        raise EnvDataError(
            f"The env's reset returned {brief(result)}. It must return (observations, infos), two dicts by agent."
        )
    return result[0], result[1]


def require_dict(value: Any, name: str) -> ByAgent:
    """`value`, which the env gave as its `name`, if it is a dict."""
    if type(value) is not dict and not isinstance(value, Mapping):
        raise EnvDataError(f"The env's {name} are {brief(value)}. They must be a dict by agent.")
    return value


def note_large_seed(error: Exception, seed: int | None) -> None:
    """Add to the error of a reset that its seed may be the cause, if it is one that some envs cannot take."""
    if seed is not None and seed >= SEED_LIMIT:
        error.add_note(f"The seed was {seed}. Some envs, such as Hanabi, take only seeds below 2**31.")


def _first_reset(env: Any, seed: int | None) -> Any:
    try:
        return env.reset(seed=seed, options=None)
    except (AssertionError, AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, TypeError) and _BAD_SIGNATURE.search(str(error)):
            raise EnvDataError(
                f"The env cannot be called as reset(seed=..., options=...): {error}. Define it, and that of "
                "each wrapper, as `def reset(self, seed=None, options=None)`. It may ignore the options."
            ) from error
        if _ABOUT_OPTIONS.search(f"{error!r} {traceback.extract_tb(error.__traceback__)[-1].line}"):
            raise EnvDataError(
                f"The env's reset(options=None) raised {error!r}. It is reset once without options as it is built. "
                "If it needs some, give them defaults in its reset or in a wrapper, and then choose "
                "those of later resets with env.set_options(options)."
            ) from error
        note_large_seed(error, seed)
        raise


def _first_turn(env: Any) -> tuple[ByAgent, ByAgent]:
    """The observation of an AEC env's first mover, and every info."""
    infos = require_dict(env.infos or {}, "infos")
    if not getattr(env, "agents", None):
        return {}, infos
    mover = env.agent_selection
    if not has_own_last(env):
        return {mover: env.observe(mover)}, infos
    with undone(env):
        observation, *_, info = ask_last(env)
    return {mover: observation}, {**infos, mover: info}


def _waiting_observations(env: Any) -> ByAgent:
    observations = {}
    for agent in () if has_own_last(env) else env.agents:
        with contextlib.suppress(Exception):  # It may have a view only on its own turn.
            observations[agent] = env.observe(agent)
    return observations


def _listings(env: Any) -> list[tuple[Any, list[Agent]]]:
    """The `possible_agents` that each layer holds, and a copy of it."""
    held = (getattr(layer, "possible_agents", None) for layer in layers(env))
    return [(agents, [] if agents is None else list(agents)) for agents in held]


def _agents(env: Any, options: Options, is_rewritten: bool) -> dict[Agent, Agent | None]:
    """Every agent that can appear. One that only `group_map` names comes with a teammate that the env knows."""
    groups = named_groups(options.group_map) if isinstance(options.group_map, Mapping) else None
    possible = getattr(env, "possible_agents", None)
    if possible is None and groups is None:
        raise ArgumentError(
            "The env has no possible_agents, so its agents cannot be laid out in advance. Give it that "
            "attribute, or name every agent that can appear with group_map={group: [agents]}."
        )
    known = [] if possible is None else list(possible)
    if possible is not None and (not known or len(set(known)) < len(known)):
        raise EnvDataError(f"The env's possible_agents is {brief(known)}. It must list each agent once.")
    agents: dict[Agent, Agent | None] = dict.fromkeys(known)
    if groups is not None and (possible is None or is_rewritten):
        for members in groups.values():
            teammate = next((agent for agent in members if agent in known), None)
            agents |= {agent: teammate for agent in members if agent not in agents}
    return agents


def _implied_spaces(observations: ByAgent, action_spaces: Mapping[Agent, Space]) -> dict[Agent, Space]:
    """Observation spaces for an env that has none. An agent not yet observed sees as one that acts like it does."""
    advice = "The env has no observation space, and its first observations do not imply one"
    try:
        seen = {agent: space_like(value) for agent in action_spaces if (value := observations.get(agent)) is not None}
    except Misfit as misfit:
        raise EnvDataError(f"{advice}: it gave {misfit.given}. Give it an observation_space(agent) method.") from None
    if not seen:
        raise EnvDataError(f"{advice}: no agent got one. Give it an observation_space(agent) method.")

    def model(agent: Agent) -> Agent:
        return agent if agent in seen else max(seen, key=lambda other: action_spaces[other] == action_spaces[agent])

    return {agent: seen[model(agent)] for agent in action_spaces}


def _find_masks(survey: Survey, observations: ByAgent, infos: ByAgent) -> None:
    """Note which agents are given a mask for each part of their action, and which a joint one."""
    env_spec = survey.env_spec
    shown = {agent: mask for agent in env_spec.agents if (mask := mask_in(infos.get(agent))) is not None}
    shown |= {agent: mask for agent in env_spec.agents if (mask := mask_in(observations.get(agent))) is not None}
    for agent, actions in env_spec.action_spaces.items():
        space = env_spec.observation_spaces[agent]
        # An agent that has not been shown anything yet is taken to be like one that has.
        alike = (other for other in shown if agent not in observations and env_spec.action_spaces[other] == actions)
        model = agent if agent in shown else next(alike, None)
        if isinstance(space, spaces.Dict) and MASK in space.spaces:
            shape = space[MASK].shape
        elif model is not None:
            shape = None
            with contextlib.suppress(Misfit):
                shape = None if isinstance(shown[model], tuple) else as_array(shown[model]).shape
        else:
            continue
        if shape is None or not is_joint(shape, actions):
            survey.masked.add(agent)
            continue
        env_spec.joint_masks.add(agent)
        if not (isinstance(space, spaces.Dict) and MASK in space.spaces):
            _make_room_for_mask(survey, agent, shown[model], observations.get(model))


def _make_room_for_mask(survey: Survey, agent: Agent, mask: Any, observation: Any) -> None:
    """Keep a joint mask that the agent's space does not name, in the place where the env gives it."""
    space = survey.env_spec.observation_spaces[agent]
    if mask_in(observation) is None:
        info_keys.learn(survey.seen.setdefault(agent, {}), {MASK: mask})
        return
    named = getattr(space, "spaces", {})
    rest = {"observation": space} if is_packed(observation) and "observation" not in named else named
    survey.env_spec.observation_spaces[agent] = spaces.Dict({**rest, MASK: space_like(mask)})


def _state_space(env: Any) -> Space:
    try:
        state = env.state()
        space = getattr(env, "state_space", None)
        if isinstance(space, spaces.Space):
            return space
        return space_like(state)
    except (NotImplementedError, AttributeError, TypeError, Misfit) as error:
        raise ArgumentError(
            "The global state was asked for, with return_state=True, but the env gives none. Give it a state() method "
            f"and a state_space, or do not ask for it. Its state() failed with {error!r}."
        ) from error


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
