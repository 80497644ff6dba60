"""Finding a task, and what is refused when an env is built."""

import pickle
from importlib.util import find_spec

import gymnasium
import pettingzoo
import pytest
from envs import InTurn, Together
from helpers import assert_same, refused, run_python
from pettingzoo.utils import wrappers

from marlenv import PettingZooEnv

pytestmark = pytest.mark.oldest


@pytest.mark.parametrize("name", ["tictactoe_v3", "classic/tictactoe-v3", "classic/tictactoe_v3", "tictactoe"])
def test_spellings_of_a_name(name):
    env = PettingZooEnv(name)
    assert (env.unwrapped.metadata["name"], env.parallel) == ("tictactoe_v3", False)


def test_parallel_is_the_default_where_a_task_has_it():
    assert PettingZooEnv("simple_spread").parallel
    assert not PettingZooEnv("mpe/simple_spread", parallel=False).parallel


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("tictactoe_v2", "'tictactoe_v3'"),
        ("tictacto_v3", "'tictactoe_v3'"),
        ("simple_sprad_v4", "'simple_spread_v"),
        ("qqq", "marlenv list"),
        ("fast/tic_tac_toe", "'fast/tictactoe_v3'"),
        ("fast/tictactoe_v2", "'fast/tictactoe_v3'"),
        ("fast/multiwalker", "plain task 'multiwalker'"),
        ("fast/qqq", "marlenv list"),
        ("envs/duel.py", "'file.py:make'"),
    ],
)
def test_an_unknown_name_gets_the_closest(name, hint):
    with refused(ValueError, repr(name), hint):
        PettingZooEnv(name)


@pytest.mark.skipif(find_spec("multi_agent_ale_py") is not None, reason="Atari is installed")
def test_atari_names_resolve_to_their_family():
    with refused(ImportError, "pip install 'pettingzoo[atari]'"):
        PettingZooEnv("pong_v3")


@pytest.mark.slow
def test_only_the_family_asked_for_is_imported():
    code = """
import sys, marlenv
assert not {"torch", "tensordict", "numpy", "pettingzoo"} & set(sys.modules)
marlenv.PettingZooEnv("tictactoe_v3").rollout(3)
print(sorted({"mpe2", "pymunk", "Box2D", "rlcard", "torchrl", "ray", "pettingzoo.butterfly"} & set(sys.modules)))
"""
    assert run_python("-c", code).stdout == "[]\n"


@pytest.mark.skipif(not hasattr(pettingzoo, "register"), reason="no registry")
def test_a_task_that_the_user_registered():
    pettingzoo.register("parallel", "mine/together-v2", Together, kwargs={"length": 2})
    try:
        assert len(PettingZooEnv("together_v2").rollout(9)) == 2
    finally:
        del pettingzoo.parallel_registry["mine/together-v2"]


def test_import_paths_and_files(tmp_path):
    (tmp_path / "game.py").write_text("from envs import Together\nclass Game(Together): pass\n")
    for task in ("envs:Together", f"{tmp_path / 'game.py'}:Game"):
        assert len(PettingZooEnv(task, length=3).rollout(9)) == 3
    with refused(ValueError, "'Gone'", "Together"):
        PettingZooEnv("envs:Gone")
    with refused(ImportError, "nowhere"):
        PettingZooEnv("nowhere.at_all:make")
    with refused(ValueError, "no file"):
        PettingZooEnv("nowhere.py:make")


def test_an_env_is_used_itself_and_closed_with_its_wrapper():
    game = InTurn()
    with PettingZooEnv(wrappers.OrderEnforcingWrapper(game)) as env:
        assert env.unwrapped is game
    assert game.closed
    env.close()
    with refused(RuntimeError, "closed"):
        env.reset()


def test_a_parallel_env_is_converted_to_turns():
    game = Together()
    del game.metadata
    assert len(PettingZooEnv(game, parallel=False).rollout(99)) == 8


class Baseless:
    possible_agents = ("a_0", "a_1")

    def observation_space(self, agent):
        return gymnasium.spaces.Discrete(3)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, 0), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.agents = []
        return [dict.fromkeys(actions, value) for value in (2, 5.0, True, False, {})]


@pytest.mark.parametrize(("parallel", "steps"), [(None, 1), (True, 1), (False, 2)])
def test_an_env_with_no_base_class_plays_in_either_api(parallel, steps):
    with PettingZooEnv(Baseless, parallel) as env:
        data = env.rollout(9)
        assert isinstance(env.unwrapped, Baseless)
    assert (len(data), data["next", "a", "reward"].sum()) == (steps, 10)


def test_task_kwargs_carry_names_that_clash():
    env = PettingZooEnv(lambda seed, length: Together(length=seed + length), seed=0, length=1, task_kwargs={"seed": 2})
    assert len(env.rollout(9)) == 3


@pytest.mark.parametrize(
    ("task", "options", "kind", "word"),
    [
        ("tictactoe_v3", {"parallel": True}, ValueError, "parallel=False"),
        ("tictactoe_v3", {"return_state": True}, ValueError, "return_state"),
        ("tictactoe_v3", {"use_masks": True}, TypeError, "use_masks"),
        ("tictactoe_v3", {"observe": "some"}, ValueError, "'acting'"),
        ("tictactoe_v3", {"max_episode_steps": 0}, ValueError, "max_episode_steps"),
        ("tictactoe_v3", {"seed": -1}, ValueError, "seed"),
        ("tictactoe_v3", {"device": "abacus"}, ValueError, "abacus"),
        ("tictactoe_v3", {"info_spaces": {"why": str}}, TypeError, "Text(16)"),
        ("tictactoe_v3", {"parallel": "no"}, TypeError, "parallel"),
        ("tictactoe_v3", {"task_kwargs": 3}, TypeError, "task_kwargs"),
        ("tictactoe_v3", {"task_kwargs": {1: 2}}, TypeError, "task_kwargs"),
        ("./envs:Together", {}, ValueError, "file.py:Together"),
        (".envs:Together", {}, ValueError, "my_env:Together"),
        (Together(), {"length": 2}, ValueError, "already built"),
        (lambda: gymnasium.make("CartPole-v1"), {}, TypeError, "no PettingZoo env"),
        (3, {}, TypeError, "not a int"),
    ],
)
def test_refused_when_built(task, options, kind, word):
    with refused(kind, word):
        PettingZooEnv(task, **options)


@pytest.mark.parametrize("task", ["simple_spread", lambda: Together(length=2)])
def test_an_env_pickles_as_a_fresh_one(task):
    env = PettingZooEnv(task, seed=5, categorical_actions=False)
    data = env.rollout(3)
    clone = pickle.loads(pickle.dumps(env))
    with refused(RuntimeError, "reset"):
        clone.step(data[0].clone())
    assert_same(clone.rollout(3), data)
