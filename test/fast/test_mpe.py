"""The twins of the MPE tasks, against mpe2."""

import importlib
import inspect
import subprocess
import sys

import numpy as np
import pytest
import torch
from twins import assert_bits_equal, compare, prove

from marlenv import VectorEnv
from marlenv._errors import ArgumentError
from marlenv.envs.tasks.twins import TWINS
from marlenv.fast.particles.physics import BATCH

pytestmark = pytest.mark.slow

COUNTS = {  # For each task, the least and the most of each count that is drawn.
    "simple_spread_v4": {"N": (1, 5)},
    "simple_tag_v4": {"num_good": (1, 3), "num_adversaries": (0, 4), "num_obstacles": (0, 3)},
    "simple_v3": {},
    "simple_adversary_v3": {"N": (1, 5)},
    "simple_crypto_v3": {},
    "simple_push_v3": {},
    "simple_reference_v3": {},
    "simple_speaker_listener_v4": {},
    "simple_world_comm_v3": {
        "num_good": (1, 3),
        "num_adversaries": (0, 4),
        "num_obstacles": (0, 2),
        "num_food": (1, 3),
        "num_forests": (0, 3),
    },
}


def draw_arguments(task, rng):
    arguments = {name: int(rng.integers(least, most + 1)) for name, (least, most) in COUNTS[task].items()}
    arguments["max_cycles"] = int(rng.choice([1, 7, 25, 100]))
    flags = ["continuous_actions", "return_state"]
    if task in ("simple_spread_v4", "simple_tag_v4"):
        flags.append("terminate_on_success")
    if task in ("simple_spread_v4", "simple_reference_v3"):
        arguments["local_ratio"] = [0, 1, rng.random(), rng.random()][rng.integers(4)]
    return arguments | {flag: bool(rng.integers(2)) for flag in flags}


@pytest.mark.parametrize("task", COUNTS)
def test_twin_equals_its_task(task):
    assert prove(task, lambda rng: draw_arguments(task, rng), rounds=6, steps=30, long_steps=250) > 0


def play_both(task, steps, policy, **arguments):
    """The data of a policy, which must be the same in the twin and in its task."""
    results = []
    for name in (f"fast/{task}", task):
        with VectorEnv(name, 2, seed=0, **arguments) as env:
            results.append(env.rollout(steps, policy, break_when_any_done=False))
    assert_bits_equal(*results)
    return results[0]


def throttles_towards(offset):
    """The continuous action that pushes along an offset."""
    x, y = offset.unbind(-1)
    return torch.stack([0 * x, -x, x, -y, y], -1).clamp(0, 1)


@pytest.mark.parametrize(
    ("task", "arguments"),
    [
        ("simple_spread_v4", {"N": 10}),
        ("simple_adversary_v3", {"N": 9}),
        ("simple_tag_v4", {"num_good": 9, "num_adversaries": 9, "num_obstacles": 8}),
        ("simple_tag_v4", {"num_good": 0}),
        ("simple_world_comm_v3", {"num_good": 8, "num_adversaries": 8, "num_food": 9, "num_forests": 9}),
        ("simple_world_comm_v3", {"num_adversaries": 0}),
    ],
)
def test_crowds_and_missing_teams(task, arguments):
    compare(task, 12, num_envs=1, max_cycles=8, return_state=True, **arguments)


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("task", ["simple_spread_v4", "simple_tag_v4", "simple_push_v3"])
def test_motion_is_equal_in_float64(task, continuous):
    """Observations are float32, so they would hide a faint contact force that was wrongly skipped."""
    arguments = {"seed": 1, "continuous_actions": continuous, "max_cycles": 10}
    with VectorEnv(f"fast/{task}", 4, **arguments) as twin, VectorEnv(task, 4, **arguments) as plain:
        for steps in (1, 2, 3, 5, 9):
            for env in (twin, plain):
                env.rollout(steps)
            expected = [[agent.state.p_vel for agent in world.agents] for world in plain.get_attr("world")]
            assert np.array(twin.get_attr("velocity")).tobytes() == np.array(expected).tobytes()


def test_more_envs_than_the_kernels_take_at_once():
    compare("simple_push_v3", 2, num_envs=BATCH + 3)


def test_spread_ends_when_every_landmark_is_covered():
    def policy(td):
        seen = td["agent", "observation"]
        own_landmark = torch.stack([seen[:, 0, 4:6], seen[:, 1, 6:8]], 1)
        return td.set(("agent", "action"), throttles_towards(own_landmark - 0.3 * seen[..., :2]))

    data = play_both("simple_spread_v4", 60, policy, N=2, continuous_actions=True, terminate_on_success=True)
    assert data["next", "terminated"].any()


def test_tag_ends_when_the_prey_is_caught():
    def policy(td):
        td["adversary", "action"] = throttles_towards(5 * td["adversary", "observation"][..., -4:-2])
        return td.set(("agent", "action"), torch.zeros(2, 1, 5))

    data = play_both("simple_tag_v4", 60, policy, continuous_actions=True, terminate_on_success=True)
    caught = data["next", "terminated"][..., 0]
    assert caught.any()
    assert (data["next", "adversary", "reward"][caught] >= 10).all()


def test_fine_of_a_fleeing_prey_stops_growing():
    def policy(td):
        return td.set(("agent", "action"), torch.full((2, 1), 2))

    data = play_both("simple_tag_v4", 40, policy, num_adversaries=0, num_obstacles=0, max_cycles=40)
    assert data["next", "agent", "reward"][:, -1].max() == -10


def test_silence_is_no_error_in_crypto():
    def policy(td):
        return td.update({(group, "action"): torch.full((2, 1, 4), -0.0) for group in ("eve", "bob", "alice")})

    data = play_both("simple_crypto_v3", 3, policy, continuous_actions=True)
    assert not data["next", "eve", "reward"].any()


@pytest.mark.parametrize("task", COUNTS)
def test_arguments_have_the_names_and_defaults_of_mpe2(task):
    def defaults(factory):
        return {name: parameter.default for name, parameter in inspect.signature(factory).parameters.items()}

    twin = importlib.import_module(TWINS[task]).parallel_env
    assert defaults(twin) | {"render_mode": None} == defaults(importlib.import_module(f"mpe2.{task}").raw_env)


@pytest.mark.parametrize(
    "argument", [{"N": 0}, {"local_ratio": 1.5}, {"local_ratio": np.float32(0.3)}, {"max_cycles": None}]
)
def test_a_bad_argument_is_refused_by_name(argument):
    with pytest.raises(ArgumentError, match=f"{next(iter(argument))} must be"):
        VectorEnv("fast/simple_spread_v4", 1, **argument)


@pytest.mark.parametrize(
    "argument",
    [
        {"benchmark_data": True},
        {"curriculum": True},
        {"num_agent_neighbors": 1},
        {"num_landmark_neighbors": 1},
        {"radius": 0.5},
        {"knn_mode": "masked"},
    ],
)
def test_what_is_not_reproduced_is_refused(argument):
    with pytest.raises(ArgumentError, match=f"{next(iter(argument))}.*plain task 'simple_spread_v4'"):
        VectorEnv("fast/simple_spread_v4", 1, **argument)


@pytest.mark.parametrize("task", ["simple_v3", "simple_spread_v4"])
def test_rendering_is_left_to_the_plain_task(task):
    with pytest.raises(AttributeError, match=f"plain task '{task}'"):
        VectorEnv(f"fast/{task}", 1).render()


def test_twins_need_neither_mpe2_nor_pygame():
    modules = [module for task, module in TWINS.items() if task.startswith("simple")]
    assert len(modules) == len(COUNTS)
    program = f"import sys; sys.modules.update(mpe2=None, pygame=None); import {', '.join(modules)}"
    subprocess.run([sys.executable, "-c", program], check=True)
