"""An object that cannot be played is told what it looks like."""

import gymnasium
import pytest
from gymnasium.spaces import Box
from helpers import ROOT, refused
from other_apis import Orchard

from marlenv import PettingZooEnv, VectorEnv
from marlenv.cli.main import main


class TwoPartAction(Orchard):
    def __init__(self):
        super().__init__()
        self.observation_space = Box(0, 1, (2,))


class NoSeed(Orchard):
    def reset(self):
        return self._observe()


class BareReset(Orchard):
    def reset(self, **kwargs):
        return super().reset(**kwargs)[0]


class FourValues(Orchard):
    def step(self, actions):
        return self._observe(), [0, 0], [False, False], {}


class LikeVmas(Orchard):
    world, num_envs = object(), 1


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: gymnasium.make("CartPole-v1"), ["single-agent", "GymEnv"]),
        (TwoPartAction, ["single-agent", "Tuple observation space"]),
        (NoSeed, ["old Gym", "five values"]),
        (LikeVmas, ["VMAS", "restorable=False"]),
        (lambda: gymnasium.make_vec("CartPole-v1", 2), ["vector env", "restorable=False"]),
    ],
)
def test_a_refusal_names_the_kind_and_the_fix(make, words):
    for task in (make, make()):
        with refused(TypeError, *words):
            PettingZooEnv(task)


@pytest.mark.parametrize("task", [BareReset, FourValues])
def test_old_gyms_results_are_refused(task):
    with refused(ValueError, "old Gym", "five values"):
        PettingZooEnv(task).rollout(1)


@pytest.mark.parametrize(
    ("task", "kind", "word"),
    [
        ("gym/CartPole-v1", TypeError, "single-agent"),
        ("gym/Orchad-v1", ValueError, "gym/my_pkg:Orchad-v1"),
        ("gym/other_apis:Orchad-v1", ValueError, "`Orchard`"),
        ("gym/", ValueError, "No task"),
        ("gym/.x:Orchard-v1", ValueError, "No task"),
        ("gym/no_such_module:Orchard-v1", ImportError, "Install"),
        ("gym/absent.py:Orchard", ValueError, "no file"),
    ],
)
def test_a_bad_gym_name_is_refused(task, kind, word):
    with refused(kind, word):
        PettingZooEnv(task)


def test_the_example_of_a_batched_simulator_passes_check_and_refuses_snapshots():
    task = f"{ROOT}/examples/batched_simulator.py:Carts"
    assert main(["check", task]) == 0
    env = VectorEnv(task, 16, seed=0)
    data = env.rollout(50, break_when_any_done=False)
    assert data["next", "done"].any()
    moved = data["cart", "observation"] + data["cart", "action"]
    assert moved.allclose(data["next", "cart", "observation"], atol=1e-5)
    with refused(RuntimeError, "restorable=False"):
        env.snapshot()


def test_a_misspelt_argument_is_refused():
    with refused(TypeError, "'end'", "spelling"):
        PettingZooEnv("gym/Orchard-v1", end=3)


def test_a_vector_env_builds_its_own():
    with refused(TypeError, "builds its own"):
        VectorEnv(Orchard(), 2)
