"""Finding out, as an env is built, how many numbers its rewards hold and where to read them.

A wrapper may turn vectors into one number and still forward `reward_space`, or change rewards
in `last()` alone. Only trying it shows that.
"""

import contextlib
import copy
import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from marlenv.data.leaves import MASK, Space
from marlenv.data.options import Agent
from marlenv.data.values import as_array
from marlenv.envs.pettingzoo.last import ask_last
from marlenv.envs.pettingzoo.wrappers import definers, is_parallel, layers, undone

_SAMPLES = (0.0, 0.375, -1234.5)  # Scaling, shifting, clipping and rounding each change one of these.


def reward_holder(env: Any) -> Any:
    """The layer that has a `reward_space` method, or None. PettingZoo's converters do not forward it."""
    return next((layer for layer in definers(env, "reward_space") if callable(layer.reward_space)), None)


def reward_sizes(env: Any, declared: Mapping[Agent, Space], observations: Mapping[Agent, Any]) -> dict[Agent, int]:
    """The sizes above 1 of the rewards that come out of `env`. It may play a few steps, and leave them played."""
    sizes = {agent: math.prod(space.shape or ()) for agent, space in declared.items()}
    holder = reward_holder(env)
    around = itertools.takewhile(lambda layer: layer is not holder, layers(env))
    if max(sizes.values()) > 1 and any(not type(layer).__module__.startswith("pettingzoo.") for layer in around):
        with contextlib.suppress(Exception), undone(env):  # What goes wrong here is reported in play.
            given = _first_rewards(env, observations)
            # A plain 0 is how PettingZoo clears a reward of any size.
            seen = {agent: as_array(paid).size for agent, paid in given.items() if type(paid) is not int or paid}
            changed = {sizes[agent]: size for agent, size in seen.items()}
            sizes = {agent: seen.get(agent, changed.get(size, size)) for agent, size in sizes.items()}
    return {agent: size for agent, size in sizes.items() if size > 1}


def pays_in_last(env: Any) -> bool:
    """Whether an AEC env's `last()` gives other rewards than the ones that the env holds."""
    try:
        with undone(env, whole=True):
            return _last_changes_rewards(env)
    except Exception:  # Reading `last()` alone is right for every env.
        return True


def _last_changes_rewards(env: Any) -> bool:
    ledgers = definers(env, "_cumulative_rewards")
    if not ledgers:
        return False
    for agent, flag, sample in itertools.product(env.agents, (False, True), _SAMPLES):
        reward = np.full(np.shape(ledgers[0]._cumulative_rewards[agent]), sample)[()]
        if not np.array_equal(np.ravel(_last_reward(env, agent, reward, flag)), np.ravel(reward)):
            return True
    with contextlib.suppress(Exception):  # An env may hold 0 at first, and vectors later.
        return np.size(_last_reward(env, agent, np.array(_SAMPLES), False)) != len(_SAMPLES)
    return False


def _last_reward(trial: Any, agent: Agent, reward: Any, terminated: bool) -> Any:
    """The reward that `last()` gives when it is this agent's turn and the env holds `reward` for it."""
    for name, value in ("rewards", reward), ("_cumulative_rewards", reward), ("terminations", terminated):
        for layer in definers(trial, name):
            setattr(layer, name, {**getattr(layer, name), agent: copy.copy(value)})
    for layer in definers(trial, "agent_selection"):
        layer.agent_selection = agent
    return ask_last(trial)[1]


def _first_rewards(env: Any, observations: Mapping[Agent, Any]) -> dict[Agent, Any]:
    """What each agent is given once all have moved."""
    if is_parallel(env):
        actions = {agent: _some_action(env.action_space(agent), observations[agent]) for agent in observations}
        return {agent: paid for agent, paid in env.step(actions)[1].items() if agent in actions}
    rewards = {}
    for _ in range(2 * len(env.agents)):
        agent = env.agent_selection
        observation, rewards[agent], terminated, truncated, info = ask_last(env)
        if terminated or truncated:
            break
        env.step(_some_action(env.action_space(agent), observation, info))
    return rewards


def _some_action(space: Space, *holders: Any) -> Any:
    for holder in holders:
        if isinstance(space, spaces.Discrete) and isinstance(holder, Mapping) and MASK in holder:
            return int(space.start + np.argmax(holder[MASK]))
    space = copy.deepcopy(space)
    space.seed(0)
    return space.sample()
