"""Habits of published envs that bend PettingZoo's API, and still play in a plain loop."""

import numpy as np
import pytest
from envs import PAIR, THREE, InTurn, Move, Stage, Together, in_api
from gymnasium import spaces
from helpers import F, T, assert_same, both_apis, flat, refused
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper

from marlenv import PettingZooEnv, VectorEnv
from marlenv._warnings import Warner
from marlenv.data.layout import Layout
from marlenv.data.options import Options
from marlenv.envs.pettingzoo.player import RandomPlayer
from marlenv.envs.pettingzoo.survey import survey_env


def play(game, **options):
    return PettingZooEnv(game, seed=0, **options).rollout(9)


def acted(data, *key):
    return data[("a", *key)][data["a", "mask"]]


@both_apis
@pytest.mark.parametrize("nested", [False, True])
def test_a_mask_beside_a_bare_space(parallel, nested):
    def see(agent, t):
        return {"observation": {"at": [t, t]} if nested else [t, t], "action_mask": np.eye(3, dtype=np.int8)[t % 3]}

    data = play(in_api(parallel, observation_space=spaces.Dict(at=PAIR) if nested else PAIR, see=see))
    assert data[("a", "observation", *["at"] * nested)][:, 0, 0].tolist() == [0, 1, 2, 3]
    assert (data["a", "action"] * data["a", "mask"]).amax(-1).tolist() == [0, 1, 2, 0]


@both_apis
def test_an_env_with_no_base_class(parallel):
    classes = (ParallelEnv, Stage, Together) if parallel else (AECEnv, Stage, InTurn)
    members = {name: value for cls in classes for name, value in vars(cls).items()}
    duck = type("Duck", (), {name: value for name, value in members.items() if name[:2] != "__" or name == "__init__"})
    assert_same(play(duck), play(in_api(parallel)))
    assert_same(play(duck()), play(in_api(parallel)))


@both_apis
def test_with_no_observation_space_the_first_observations_imply_one(parallel):
    class Undeclared(Together if parallel else InTurn):
        observation_space = ParallelEnv.observation_space

    def see(agent, t):
        return {"grid": np.full((2, 3), t, np.uint8), "action_mask": [0, 1, 0]}

    data = play(Undeclared(agents=("a_0", "a_1", "a_2"), absent=["a_2"], see=see))
    grid = data["a", "observation", "grid"].numpy()
    assert (grid.shape, grid.dtype, grid[:, 1, 0, 0].tolist()) == ((4, 3, 2, 3), np.uint8, [0, 1, 2, 3])
    assert set(acted(data, "action").tolist()) == {1}
    with refused(ValueError, "no observation space", "'fog'"):
        play(Undeclared(see=lambda agent, t: "fog"))


@both_apis
def test_group_map_names_everyone_when_reset_rewrites_possible_agents(parallel):
    class Crowd(Together if parallel else InTurn):
        def start(self, seed, options, absent):
            self.possible_agents = [f"a_{i}" for i in range(1 + len(self.seeds) % 3)]
            self.spaces = dict.fromkeys(self.possible_agents, PAIR), dict.fromkeys(self.possible_agents, THREE)
            super().start(seed, options, absent)

    with VectorEnv(Crowd, 2, group_map={"a": ["a_0", "a_1", "a_2"]}) as env:
        data = env.rollout(12, break_when_any_done=False)
    assert data["a", "alive"][:, ::4].sum(-1).tolist() == [[1, 2, 3]] * 2
    with refused(ValueError, "'a_1' appeared", "group_map"):
        play(Crowd())


def test_a_parallel_agent_with_no_observation_sits_out():
    class Busy(Together):
        def step(self, actions):
            self.senders.append(list(actions))
            observations, *rest = super().step(dict.fromkeys(self.agents, 0))
            return {agent: seen for agent, seen in observations.items() if (agent, self.t) != ("a_1", 2)}, *rest

    game = Busy()
    game.senders = []
    data = play(game)
    assert data["a", "mask"][:, 1].tolist() == [T, T, F, T]
    assert data["a", "observation"][:, 1, 0].tolist() == [0, 1, 0, 3]
    assert data["a", "alive"].all()
    assert flat(data, "next", "a", "done") == [[F, F]] * 3 + [[T, T]]
    assert [len(senders) for senders in game.senders] == [2, 2, 1, 2]


@both_apis
@pytest.mark.parametrize(
    ("space", "see"),
    [(spaces.Box(0, 9, (1,)), float), (spaces.Box(0, 9, ()), np.atleast_1d), (spaces.Discrete(9), np.atleast_2d)],
)
def test_one_number_fits_any_space_of_one_number(parallel, space, see):
    seen = play(in_api(parallel, observation_space=space, see=lambda agent, t: see(t)))["a", "observation"][:, 0]
    assert (seen.shape[1:], seen.flatten().tolist()) == (space.shape, [0, 1, 2, 3])


@both_apis
@pytest.mark.parametrize("removes", [False, True])
@pytest.mark.parametrize("flag", ["terminated", "truncated"])
def test_all_as_the_only_flag(parallel, removes, flag):
    class Joint(Together):
        def step(self, actions):
            observations, rewards, _, _, infos = super().step(actions)
            self.agents = [] if removes and self.t == 2 else self.agents
            flags = ({"__all__": self.t == 2 and flag == name} for name in ("terminated", "truncated"))
            return observations, rewards, *flags, infos

    class Turns(InTurn):
        def step(self, action):
            super().step(action)
            self.agents = [] if removes and self.t == 2 else self.agents
            (self.terminations if flag == "terminated" else self.truncations)["__all__"] = self.t == 2

    data = play(Joint if parallel else Turns)
    assert flat(data, "next", flag) == [F, T]
    assert flat(data, "next", "a", flag) == [[F, F], [T, T]]


def test_one_bool_in_place_of_a_dict_of_flags():
    class Joint(Together):
        def step(self, actions):
            observations, rewards, _, _, infos = super().step(actions)
            return observations, rewards, False, self.t == 2, infos

    assert flat(play(Joint), "next", "a", "truncated") == [[F, F], [T, T]]


def narrowing(parallel, at, length=4):
    game = Together(length=length) if parallel else InTurn([Move()] * length)
    game.action_space = lambda agent: spaces.Discrete(2 if game.t >= at else 5)
    return game


@both_apis
def test_an_action_space_that_changes_is_refused_before_it_is_acted_in(parallel):
    game = narrowing(parallel, at=2)
    with refused(ValueError, "'a_0'", "Discrete(2)", "action_mask"):
        play(game)
    assert game.t == 2


def test_an_action_space_that_changes_in_place_for_a_late_episode_is_refused():
    game = Together(action_space=spaces.Box(0, 9, (2,)))
    env = PettingZooEnv(game)
    env.rollout(100, break_when_any_done=False)
    game.action_space("a_0").high[0] = 1
    with refused(ValueError, "action space"):
        env.rollout(2)


@both_apis
def test_watch_spaces_sees_a_late_change(parallel):
    game = narrowing(parallel, at=150, length=200)
    player = RandomPlayer(game, Layout(survey_env(game, Options(), 0), Options()), Warner())
    player.sim.watch_spaces()
    player.reset(0)
    with refused(ValueError, "action space"):
        while not player.step():
            pass
    assert game.t == 150


@both_apis
def test_graphs_of_tuples_and_dicts(parallel):
    space = spaces.Graph(spaces.Tuple([spaces.Discrete(9)] * 2), spaces.Dict(cost=PAIR, kind=spaces.Tuple([THREE])))
    edges = {"cost": np.array([[4, 5]], np.float32), "kind": (np.array([2]),)}
    graph = spaces.GraphInstance((np.array([1, 2]), np.array([7, 8])), edges, np.array([[0, 1]]))
    env = PettingZooEnv(in_api(parallel, observation_space=space, see=lambda agent, t: graph), max_length=3)
    td = env.reset()
    stored = td["a", "observation"][0]
    assert [stored["nodes", "values", part].tolist() for part in "01"] == [[1, 2, 0], [7, 8, 0]]
    assert stored["edges", "values", "cost"].tolist() == [[4, 5], [0, 0], [0, 0]]
    np.testing.assert_equal(tuple(env.by_agent(td, "observation")["a_0"]), tuple(graph))
    graph = graph._replace(nodes=(np.array([1, 2]), np.array([7])))
    with refused(ValueError, "nodes", "one length"):
        env.reset()


@both_apis
@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(
    ("reset", "advice"),
    [
        (lambda seed=None: None, "def reset(self, seed=None, options=None)"),
        (lambda options=None: None, "def reset(self, seed=None, options=None)"),
        (lambda level, seed=None, options=None: None, "def reset(self, seed=None, options=None)"),
        (lambda seed=None, options=None: options["level"], "set_options"),
        (lambda seed=None, options=None: (options or {})["level"], "set_options"),
    ],
)
def test_a_reset_that_cannot_be_called_gets_advice(parallel, wrapped, reset, advice):
    game = in_api(parallel)
    game.reset, reset.__qualname__ = reset, "Game.reset"
    with refused(ValueError, advice):
        PettingZooEnv((BaseParallelWrapper if parallel else BaseWrapper)(game) if wrapped else game)
