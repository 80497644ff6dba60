"""Drawn spaces and life histories, against the slow version in replay.py."""

import numpy as np
import pytest
from envs import Together, in_api
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from replay import assert_replays
from strategies import fixed_leaves, games, nested, sizes

from marlenv import MarlGroupMapType, PettingZooEnv, check_env_specs

pytestmark = pytest.mark.oldest

observation_spaces = nested(
    fixed_leaves | st.builds(spaces.Text, sizes) | st.builds(spaces.Sequence, nested(fixed_leaves))
)


def by_agent(strategy):
    return st.fixed_dictionaries({"a_0": strategy, "a_1": strategy})


@pytest.mark.slow
@settings(max_examples=150)
@given(by_agent(observation_spaces), by_agent(nested(fixed_leaves)), st.booleans(), st.booleans(), st.booleans())
def test_drawn_spaces(observed, acted, alike, parallel, one_hot):
    if alike:
        observed, acted = (dict.fromkeys(pair, pair["a_0"]) for pair in (observed, acted))
    for space in observed.values():
        space.seed(0)
    values = {(agent, t): space.sample() for agent, space in observed.items() for t in range(5)}

    def make():
        return in_api(parallel, observation_space=observed, action_space=acted, see=lambda agent, t: values[agent, t])

    env, bare = PettingZooEnv(make, max_length=50, categorical_actions=not one_hot, seed=0), make()
    data = env.rollout(8, break_when_any_done=False)
    assert assert_replays(data, env.group_map, bare, 0, one_hot=one_hot) == 2
    np.testing.assert_equal(env.unwrapped.received, bare.received)
    assert all(acted[agent].contains(action) for actions in env.unwrapped.received for agent, action in actions.items())
    np.testing.assert_equal(env.by_agent(data[1], "observation"), {agent: values[agent, 1] for agent in observed})
    check_env_specs(env, steps=3)


@settings(max_examples=50)
@given(st.lists(st.lists(sizes, min_size=1, max_size=3), min_size=2, max_size=2), st.booleans())
def test_drawn_uneven_multidiscrete_teammates(nvecs, one_hot):
    acted = {f"a_{index}": spaces.MultiDiscrete(nvec) for index, nvec in enumerate(nvecs)}
    env = PettingZooEnv(Together(action_space=acted), categorical_actions=not one_hot, seed=0)
    data = env.rollout(4)
    assert list(env.group_map) == ["a"]
    assert data["a", "action_mask"].any(-1).all()
    assert all(acted[agent].contains(action) for actions in env.unwrapped.received for agent, action in actions.items())


@pytest.mark.slow
@settings(max_examples=300)
@given(
    games(), st.none() | st.integers(1, 6), st.booleans(), st.sampled_from([None, MarlGroupMapType.ONE_GROUP_PER_AGENT])
)
def test_drawn_lives(make, limit, done_on_any, group_map):
    env = PettingZooEnv(make, group_map=group_map, max_episode_steps=limit, done_on_any=done_on_any, seed=0)
    data = env.rollout(14, break_when_any_done=False)
    assert assert_replays(data, env.group_map, make(), 0, limit=limit, done_on_any=done_on_any) >= 1
