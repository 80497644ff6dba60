"""marlenv applies the rules of docs/data.md to a batched env as it does to the PettingZoo envs that it drives."""

import functools
from importlib.util import find_spec

import numpy as np
import pytest
from batched_envs import Sticks
from driven import Driven, parts
from envs import InTurn, Together, in_api, knockout
from gymnasium import spaces
from helpers import assert_same, both_apis
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from strategies import fixed_leaves, games, nested

from marlenv import MarlGroupMapType, PettingZooEnv, VectorEnv

pytestmark = pytest.mark.oldest

AGENTS = ("a_0", "a_1", "a_2")
ONE_EACH = MarlGroupMapType.ONE_GROUP_PER_AGENT
GROUPINGS = [
    None,
    ONE_EACH,
    MarlGroupMapType.ALL_IN_ONE_GROUP,
    {"ends": ["a_2", "a_0"], "middle": ["a_1"]},
    {"mixed": ["a_1", "a_2", "a_0"]},
]


def play(env, steps):
    """Steps of all envs, then of some out of order, then of all again, by which time they are out of phase."""
    data = [env.rollout(steps, break_when_any_done=False)]
    inputs = env.reset(ids=[2, 0])
    for _ in range(3):
        stepped, inputs = env.step_and_maybe_reset(env.rand_action(inputs))
        data.append(stepped)
    return [*data, env.rollout(steps, break_when_any_done=False)]


def assert_equal_data(make, steps=6, masked=False, infos=None, root_infos=None, **options):
    """Both forms of the rules, NumPy's and the kernel's, against the sim of a PettingZoo env."""
    declared = (infos or {}) | ({None: root_infos} if root_infos else {})
    plain = VectorEnv(make, 3, seed=0, **({"info_spaces": declared} | options))
    data = play(plain, steps)
    for compiled in (False, True) if find_spec("numba") else (False,):
        ours = VectorEnv(functools.partial(Driven, make, masked, infos, root_infos, compiled), 3, seed=0, **options)
        assert repr(ours).partition("\n")[2] == repr(plain).partition("\n")[2]
        for mine, theirs in zip(play(ours, steps), data, strict=True):
            assert_same(mine, theirs)
        driven = ours.get_attr("envs", ids=0)[0]
        np.testing.assert_equal([driven[row].received for row in range(3)], plain.get_attr("received"))
    return data[0]


def with_masks_observed(make):
    """A batched env's mask counts as part of the observation, which observe="acting" may hide."""
    env = make()
    see, tell = env.see, env.tell
    env.spaces = spaces.Dict(seen=env.spaces[0], action_mask=spaces.MultiBinary(3)), env.spaces[1]
    env.see, env.tell = lambda *key: {"seen": see(*key)} | tell(*key), lambda *key: {}
    return env


def has_fleeting_agent(env):
    """Whether an AEC agent joins and retires within one step. A batched env's would never have been in the game."""
    env.reset()
    while isinstance(env, InTurn) and env.agents:
        before = set(env.agents)
        env.step(0)
        while env.agents and any(env.last()[2:4]):
            if env.agent_selection not in before:
                return True
            env.step(None)
    return False


@pytest.mark.slow
@settings(max_examples=25)
@given(
    games(),
    st.fixed_dictionaries(
        {
            "max_episode_steps": st.none() | st.integers(1, 6),
            "done_on_any": st.booleans(),
            "observe": st.sampled_from(["all", "acting"]),
            "group_map": st.sampled_from(GROUPINGS),
            "categorical_actions": st.booleans(),
        }
    ),
)
def test_drawn_lives(make, options):
    assume(not has_fleeting_agent(make()))
    data = assert_equal_data(functools.partial(with_masks_observed, make), 11, **options)
    assert data["next", "done"].any()


def draw_mask(space, rng):
    if isinstance(space, spaces.Discrete):
        return (rng.random(space.n) < 0.5).astype(np.int8)
    if isinstance(space, spaces.MultiDiscrete):
        return tuple(draw_mask(spaces.Discrete(size), rng) for size in space.nvec)
    masks = {key: draw_mask(part, rng) for key, part in parts(space) or ()}
    return tuple(masks.values()) if isinstance(space, spaces.Tuple) else masks or None


def has_mask(space):
    return isinstance(space, spaces.Discrete | spaces.MultiDiscrete) or any(has_mask(p) for _, p in parts(space) or ())


def assert_equal_in_spaces(observed, acted, parallel, masked, **options):
    observed, acted, rng = dict(zip(AGENTS, observed)), dict(zip(AGENTS, acted)), np.random.default_rng(0)  # noqa: B905
    for space in observed.values():
        space.seed(0)
    values = {(agent, t): space.sample() for agent, space in observed.items() for t in range(5)}
    infos = {(a, t): {"action_mask": draw_mask(acted[a], rng)} for a, t in values if masked and has_mask(acted[a])}
    stage = {"see": lambda *key: values[key], "tell": lambda *key: infos.get(key, {})}
    make = functools.partial(in_api, parallel, agents=AGENTS, observation_space=observed, action_space=acted, **stage)
    assert_equal_data(make, masked=masked, **options)


trios = st.lists(nested(fixed_leaves), min_size=1, max_size=3).map(lambda some: (some * 3)[:3])


@pytest.mark.slow
@settings(max_examples=20)
@given(trios, trios, st.booleans(), st.booleans(), st.booleans())
def test_drawn_spaces(observed, acted, parallel, masked, categorical):
    assert_equal_in_spaces(observed, acted, parallel, masked, categorical_actions=categorical)


@both_apis
@pytest.mark.parametrize("group_map", GROUPINGS)
@pytest.mark.parametrize(
    "acted",
    [
        [spaces.Discrete(2, start=-1), spaces.Discrete(4), spaces.Discrete(1)],
        [spaces.MultiDiscrete([2, 3], start=[1, 5]), spaces.MultiDiscrete([4]), spaces.MultiDiscrete([2, 2, 2])],
    ],
)
def test_uneven_teammates(acted, group_map, parallel):
    observed = [spaces.Box(1, 2, shape) for shape in ((2, 3), (3, 1), (3, 3))]
    assert_equal_in_spaces(observed, acted, parallel, True, group_map=group_map, categorical_actions=parallel)


@pytest.mark.parametrize("cut", [{"max_episode_steps": 1}, {"max_episode_steps": 4}, {"done_on_any": True}])
def test_a_waiting_agent_shows_its_latest_observation_at_a_cut(cut):
    make = functools.partial(knockout, see=lambda agent, t: [t + 1, 0])
    data = assert_equal_data(make, observe="acting", **cut)["next"][0]
    last = data["p", "observation"][data["done"][:, 0]][0, :, 0].tolist()
    assert last == {1: [1, 2, 0], 4: [5, 4, 0], None: [3, 2, 3]}[cut.get("max_episode_steps")]


def test_a_restored_game_knows_its_latest_observations():
    one, other = (PettingZooEnv(Sticks, observe="acting", max_episode_steps=2, seed=seed) for seed in (0, 1))
    one.rollout(1)
    last = other.rollout(1, tensordict=other.restore(one.snapshot()))[0]
    assert last["next", "player", "observation"][1] == last["player", "observation"][1] > 0


class Napping(Together):
    """a_1 is not observed on odd steps, and so sits out the next."""

    def step(self, actions):
        assert ("a_1" in actions) == (self.t % 2 == 0)
        observations, *rest = super().step({"a_1": None} | actions)
        return {agent: seen for agent, seen in observations.items() if agent == "a_0" or self.t % 2 == 0}, *rest


@pytest.mark.parametrize("limit", [None, 2])
def test_an_agent_sits_out(limit):
    assert assert_equal_data(Napping, max_episode_steps=limit)["a", "mask"][0, :3, 1].tolist() == [True, False, True]


@pytest.mark.parametrize("options", [{}, {"observe": "acting"}, {"group_map": ONE_EACH}, {"info_spaces": False}])
@pytest.mark.parametrize("parallel", [True, False])
def test_infos_and_state(parallel, options):
    def make():
        stage = {
            "tell": lambda agent, t: {"at": [t, int(agent[-1])], "end": {"rank": t}} if t % 3 else {},
            "announce": lambda t: {"round": t} if t % 2 else {},
        }
        env = Together(("p_0", "p_1"), events={1: {"p_0": "terminate"}}, **stage) if parallel else knockout(**stage)
        env.state_space = spaces.Dict(t=spaces.Discrete(9, start=-2), all=spaces.Box(0, 9, (2, 2)))
        env.state = lambda: {"t": env.t, "all": np.full((2, 2), env.t)}
        return env

    infos = {"at": spaces.Box(0, 9, (2,)), "end": {"rank": spaces.Discrete(9, start=1)}}
    data = assert_equal_data(make, infos=infos, root_infos={"round": spaces.Discrete(9)}, return_state=True, **options)
    assert data["state", "t"][0, :3].tolist() == [2, 3, 4]


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("group_map", [None, ONE_EACH])
def test_vector_rewards(size, group_map):
    def make():
        env = Together(events={2: {"a_0": "terminate"}}, pay=lambda agent, t: np.arange(size) + t / 3)
        env.reward_space = lambda agent: spaces.Box(0, 9, (size,))
        return env

    assert assert_equal_data(make, group_map=group_map)["next", "a_0" if group_map else "a", "reward"].shape[-1] == size
