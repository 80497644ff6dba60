"""lbforaging, RWARE and highway-env. `make test-gym` runs these."""

import os

import gymnasium
import pytest
from helpers import ROOT, assert_same, assert_snippets_print_what_is_shown
from other_apis import assert_equals_own_loop, tuple_loop

from marlenv import Collector, PettingZooEnv, VectorEnv
from marlenv.cli.main import main

if not os.environ.get("MARLENV_LOOPBACK"):
    pytest.skip("These envs are run only under test/loopback", allow_module_level=True)
for package in ("lbforaging", "rware", "highway_env"):
    pytest.importorskip(package)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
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
        return gymnasium.make(env_id, **arguments)

    assert assert_equals_own_loop(f"gym/{env_id}", make, tuple_loop, steps, num_workers, **arguments)


def test_building_leaves_the_first_episode_of_lbforaging_alone():
    for seed in range(10):
        for task in (f"gym/{FORAGING}", gymnasium.make(FORAGING)):
            first = PettingZooEnv(task, seed=seed).reset()["agent", "observation"]
            assert first.tolist() == [seen.tolist() for seen in gymnasium.make(FORAGING).reset(seed=seed)[0]]


def test_a_replay_of_lbforaging_is_exact_or_refused():
    """With a short sight, many games that differ look alike."""
    task, outcomes = "gym/lbforaging:Foraging-2s-15x15-2p-1f-v3", set()
    with PettingZooEnv(task) as env, PettingZooEnv(task) as other:
        for seed in range(600):
            env.reset(seed=seed)
            other.reset(seed=seed + 1000)
            try:
                other.restore(env.snapshot())
            except RuntimeError:
                outcomes.add("refused")
                continue
            outcomes.add("exact")
            mine, theirs = env.unwrapped, other.unwrapped
            assert (mine.field == theirs.field).all()
            assert [player.position for player in mine.players] == [player.position for player in theirs.players]
    assert outcomes == {"exact", "refused"}


@pytest.mark.parametrize(("env_id", "games"), [(RWARE, True), (FORAGING, False)])
def test_a_collector_resumes(env_id, games):
    def collector():
        return Collector(VectorEnv(f"gym/{env_id}", 2, seed=0, reseed=True), None, frames_per_batch=20)

    first, second = collector(), collector()
    next(iter(first))
    second.load_state_dict(first.state_dict(games=games))
    batch = next(iter(second))
    assert batch["is_init"][:, 0].all() != games
    if games:
        assert_same(batch, next(iter(first)))


def test_the_docs_snippet_prints_what_is_shown(tmp_path):
    assert_snippets_print_what_is_shown(ROOT / "docs/other_envs.md", tmp_path, "lbforaging")


def test_rware_keeps_its_own_agents_attribute():
    with VectorEnv(f"gym/{RWARE}", 1) as venv:
        venv.reset()
        assert [type(agent).__name__ for agent in venv.get_attr("agents")[0]] == ["Agent", "Agent"]


def test_check_passes_rware_and_highway_and_finds_what_lbforaging_leaves_over(capsys):
    assert main(["check", f"gym/{RWARE}", "--steps", "30"]) == 0
    road = f"config={QUIET_ROAD['config']}"
    assert main(["check", "gym/highway_env:intersection-multi-agent-v1", road, "--episodes", "1"]) == 0
    assert main(["check", f"gym/{FORAGING}", "--episodes", "30", "--steps", "5"]) == 1
    assert "outlives reset" in capsys.readouterr().out
