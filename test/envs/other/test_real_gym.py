"""lbforaging, RWARE and highway-env."""

import os
import pickle

import gymnasium
import pytest
import torch
from helpers import ROOT, assert_same, assert_snippets_print_what_is_shown
from other_apis import assert_equals_own_loop, tuple_loop

from marlenv import Collector, PettingZooEnv, VectorEnv
from marlenv.cli.main import main
from marlenv.envs.tasks.mends import mend

if not os.environ.get("MARLENV_LOOPBACK"):
    pytest.skip("These envs are run only under test/loopback", allow_module_level=True)
for package in ("lbforaging", "rware", "highway_env"):
    pytest.importorskip(package)

pytestmark = [pytest.mark.gym, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
FORAGING, RWARE = "lbforaging:Foraging-8x8-2p-2f-v3", "rware:rware-tiny-2ag-v2"
QUIET_ROAD = {"config": {"duration": 9, "initial_vehicle_count": 1, "spawn_probability": 0, "simulation_frequency": 3}}


@pytest.mark.filterwarnings("ignore:Agent .* was paid")
@pytest.mark.parametrize("num_workers", [None, 1])
@pytest.mark.parametrize(
    ("env_id", "steps", "arguments"),
    [
        (FORAGING, 120, {}),
        (RWARE, 50, {"max_steps": 20, "msg_bits": 1}),
        ("highway_env:intersection-multi-agent-v0", 11, QUIET_ROAD),
        ("highway_env:intersection-multi-agent-v1", 20, QUIET_ROAD),
    ],
)
def test_the_data_equals_the_envs_own_loop(env_id, steps, arguments, num_workers):
    def make():
        env = gymnasium.make(env_id, **arguments)
        return env if "highway" in env_id else mend(env)

    assert assert_equals_own_loop(f"gym/{env_id}", make, tuple_loop, steps, num_workers, **arguments)


def test_building_leaves_the_first_episode_of_lbforaging_alone():
    for seed in range(10):
        for task in (f"gym/{FORAGING}", gymnasium.make(FORAGING)):
            first = PettingZooEnv(task, seed=seed).reset()["agent", "observation"]
            assert first.tolist() == [seen.tolist() for seen in gymnasium.make(FORAGING).reset(seed=seed)[0]]


def first_sights(env, seeds):
    return [[seen.tolist() for seen in env.reset(seed=seed)[0]] for seed in seeds]


def test_a_seeded_reset_of_bare_lbforaging_depends_on_the_episode_before():
    first, second = first_sights(gymnasium.make(FORAGING), [0, 0])
    assert first != second


@pytest.mark.parametrize(
    "task",
    [
        f"gym/{FORAGING}",
        lambda: gymnasium.wrappers.TimeLimit(gymnasium.make(FORAGING), 99),
        lambda: pickle.loads(pickle.dumps(mend(gymnasium.make(FORAGING).unwrapped))),
    ],
)
def test_a_seed_of_lbforaging_gives_a_new_envs_episode(task):
    env = PettingZooEnv(task)
    for seed in (0, 0, 1, 1):
        assert [env.reset(seed=seed)["agent", "observation"].tolist()] == first_sights(gymnasium.make(FORAGING), [seed])


def stand_still(agents):
    return agents.set("action", torch.zeros(agents.shape, dtype=torch.int64))


@pytest.mark.parametrize(("env_id", "limit"), [(FORAGING, "max_episode_steps"), (RWARE, "max_steps")])
def test_the_time_limit_is_a_termination_when_bare_and_a_truncation_when_mended(env_id, limit):
    def make():
        spec = gymnasium.make(env_id).spec
        return gymnasium.envs.registration.load_env_creator(spec.entry_point)(**spec.kwargs | {limit: 3})

    bare = make()
    bare.reset(seed=0)
    assert [bare.step((0, 0))[2:4] for _ in range(3)][-1] == (True, False)
    after = PettingZooEnv(make, seed=0).rollout(9, {"agent": stand_still})["next"]
    assert after["truncated"].flatten().tolist() == [False, False, True]
    assert not after["agent", "terminated"].any()


def test_a_field_that_is_empty_at_the_time_limit_is_a_termination():
    env = mend(gymnasium.make(FORAGING))
    env.reset(seed=0)
    env.unwrapped.current_step, env.unwrapped.field[:] = 49, 0
    assert env.step((0, 0))[2:4] == (True, False)


def test_idle_robots_are_terminated():
    after = PettingZooEnv(f"gym/{RWARE}", max_steps=3, max_inactivity_steps=3).rollout(9, {"agent": stand_still})
    assert after["next", "terminated"].flatten().tolist() == [False, False, True]


@pytest.mark.parametrize("env_id", [RWARE, FORAGING])
def test_a_collector_resumes(env_id):
    def collector():
        return Collector(VectorEnv(f"gym/{env_id}", 2, seed=0, reseed=True), None, frames_per_batch=20)

    first, second = collector(), collector()
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert_same(next(iter(second)), next(iter(first)))


def test_the_docs_snippet_prints_what_is_shown(tmp_path):
    assert_snippets_print_what_is_shown(ROOT / "docs/other_envs.md", tmp_path, "lbforaging")


def test_rware_keeps_its_own_agents_attribute():
    with VectorEnv(f"gym/{RWARE}", 1) as venv:
        venv.reset()
        assert [type(agent).__name__ for agent in venv.get_attr("agents")[0]] == ["Agent", "Agent"]


def test_check_passes_all_three():
    assert main(["check", f"gym/{RWARE}", "--steps", "30"]) == 0
    road = f"config={QUIET_ROAD['config']}"
    assert main(["check", "gym/highway_env:intersection-multi-agent-v1", road, "--episodes", "1"]) == 0
    assert main(["check", f"gym/{FORAGING}", "--episodes", "30", "--steps", "5"]) == 0
