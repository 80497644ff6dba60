"""The Ray backend on a real cluster of two nodes. Runs only under test/loopback."""

import functools
import os
import signal
import sys

import pytest

if not os.environ.get("MARLENV_LOOPBACK"):
    pytest.skip("Ray is started only under test/loopback", allow_module_level=True)

import time

import ray
from batched_envs import PlainRace, Race
from compiled import Compiles
from crashing import Crashing
from envs import Dice, Together
from helpers import ROOT, F, T, assert_same, assert_snippets_print_what_is_shown, eventually, flat, refused, run_python
from in_workers import Marker, assert_as_without_workers, assert_loss_is_as_before_the_batch
from processes import is_gone
from ray.cluster_utils import Cluster
from turn_oracle import Player

from marlenv import Collector, TurnCollector, VectorEnv, WorkerError

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def cluster():
    node = {"num_cpus": 1, "object_store_memory": 100_000_000, "resources": {"table": 1}}
    nodes = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    nodes.add_node(**node)
    ray.init(address=nodes.address)
    yield nodes
    ray.shutdown()
    nodes.shutdown()


def on_ray(task, num_envs, **options):
    return VectorEnv(task, num_envs, num_workers=2, backend="ray", **options)


def test_the_docs_example_starts_a_ray_of_its_own(tmp_path):
    assert_snippets_print_what_is_shown(ROOT / "docs/vector.md", tmp_path, needs="ray")


@pytest.mark.usefixtures("cluster")
def test_data_is_the_same_as_in_process():
    expected = VectorEnv("tictactoe_v3", 5, seed=2).rollout(30, break_when_any_done=False)
    with on_ray("tictactoe_v3", 5, seed=2) as venv:
        assert_same(venv.rollout(30, break_when_any_done=False), expected)
        venv.set_seed(2)
        assert_same(next(iter(Collector(venv, frames_per_batch=150, asynchronous=True))).exclude("collector"), expected)


@pytest.mark.usefixtures("cluster")
def test_actor_options_spread_the_workers_over_two_nodes():
    class Placed(Dice):
        def node(self):
            return ray.get_runtime_context().get_node_id()

    with on_ray(Placed, 4, actor_options={"resources": {"table": 1}}) as venv:
        assert len(set(venv.call("node"))) == 2
        venv.set_attr("length", 1, ids=3)
        td = venv.rand_action(venv.reset())
        assert flat(venv.step(td[[3, 0]]), "next", "done") == [T, F]
        assert venv.get_attr("t") == [1, 0, 0, 1]
        pids = venv.worker_pids
    assert len(pids) == 2
    assert eventually(lambda: all(map(is_gone, pids)))
    with refused(ValueError, "num_cups"):
        on_ray(Dice, 2, actor_options={"num_cups": 1})


@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize(
    ("fault", "word", "lost"),
    [("raise", "in strike", [2]), ("exit", "died", [2, 3]), ("hang", "worker_timeout", [2, 3])],
)
def test_faults_in_actors_are_worker_errors(fault, word, lost):
    with (
        on_ray([Dice, Dice, functools.partial(Dice, fault, 2), Dice], 4, worker_timeout=3) as venv,
        refused(WorkerError, word) as caught,
    ):
        venv.rollout(3)
    assert caught.value.env_ids == lost


@pytest.mark.parametrize(
    "options",
    [
        {"name": "table"},
        {"get_if_exists": True, "name": "table"},
        {"max_restarts": -1},
        {"max_task_retries": 1},
        {"max_concurrency": 2},
    ],
)
def test_actor_options_that_would_give_wrong_data_are_refused(options):
    with refused(ValueError, *options):
        on_ray(Dice, 2, actor_options=options)


@pytest.mark.usefixtures("cluster")
def test_one_worker_may_have_a_name_that_is_free():
    options = {"name": "table", "get_if_exists": True, "max_restarts": 0, "max_task_retries": 0, "max_concurrency": 1}
    named = functools.partial(VectorEnv, Dice, 2, num_workers=1, backend="ray", actor_options=options)
    with named(on_failure="restart") as venv:
        with refused(ValueError, "table", "free"):
            named()
        start = venv.reset()
        os.kill(venv.worker_pids[0], signal.SIGKILL)
        assert flat(venv.rollout(2, break_when_any_done=False, tensordict=start)[0], "next", "failed") == [T, F]


@pytest.mark.usefixtures("cluster")
def test_cached_functions_and_path_hooks_reach_an_actor(monkeypatch):
    class Searching(Dice):
        @staticmethod
        @functools.cache
        def finds(entry):
            return entry in sys.path

    hook = "__editable__.games-1.0.finder.__path_hook__"
    monkeypatch.setattr(sys, "path", [*sys.path, hook])
    with VectorEnv(Searching, 1, num_workers=1, backend="ray") as venv:
        assert venv.call("finds", hook) == [True]


@pytest.mark.usefixtures("cluster")
def test_compiling_is_not_silence_but_a_hung_kernel_is():
    with VectorEnv(Compiles, 1, num_workers=1, backend="ray", worker_timeout=1, seconds=1.2) as venv:
        assert venv.rollout(2).shape == (1, 2)
        venv.set_attr("hangs", True)
        with refused(WorkerError, "worker_timeout=1"):
            venv.rollout(2)


@pytest.mark.usefixtures("cluster")
def test_a_killed_actor_is_restarted():
    calm = VectorEnv(Dice, 4, seed=0, on_failure="restart").rollout(8, break_when_any_done=False)
    with on_ray(Dice, 4, seed=0, on_failure="restart") as venv:
        start = venv.reset()
        os.kill(venv.worker_pids[1], signal.SIGKILL)
        data = venv.rollout(8, break_when_any_done=False, tensordict=start)
    assert_same(data[:2], calm[:2])
    assert data["next", "failed"].nonzero()[:, :2].tolist() == [[2, 0], [3, 0]]


@pytest.mark.usefixtures("cluster")
def test_a_batched_env_gives_the_data_of_the_plain_one_and_is_restarted():
    options = {"seed": 0, "on_failure": "restart", "info_spaces": {"sprinted_home": bool}}
    expected = VectorEnv(PlainRace, 5, **options).rollout(12, break_when_any_done=False)
    with on_ray(Race, 5, **options) as venv:
        assert_same(venv.rollout(12, break_when_any_done=False), expected)
        venv.set_attr("squares", [1, 2], ids=4)
        assert venv.get_attr("squares")[4].tolist() == [1, 2]
        start = venv.reset(seed=0)
        os.kill(venv.worker_pids[1], signal.SIGKILL)
        data = venv.rollout(12, break_when_any_done=False, tensordict=start)
    assert_same(data[:2], expected[:2])
    assert data["next", "failed"][:, 0, 0].tolist() == [F, F, F, T, T]


def test_actors_that_cannot_be_placed_get_a_message_and_close_after_shutdown_is_quiet():
    code = """
import os, ray, warnings, envs
from marlenv import MarlEnvError, VectorEnv
ray.init(address="local", num_cpus=1, include_dashboard=False, object_store_memory=100_000_000)
with warnings.catch_warnings():
    warnings.filterwarnings("error", "Ray has not yet placed")
    try: VectorEnv(envs.Dice, 1, num_workers=1, backend="ray", actor_options={"num_cpus": 64})
    except UserWarning as warning: print(warning)
    warnings.filterwarnings("ignore", "Ray has not yet placed")
    venv = VectorEnv(envs.Dice, 1, num_workers=1, backend="ray")
ray.shutdown()
try: venv.reset()
except MarlEnvError as error: print(error)
venv.close()
print("running:", ray.is_initialized())
"""
    result = run_python("-c", code)
    assert all(words in result.stdout for words in ("{'num_cpus': 64}", "Ray was shut down", "running: False"))
    assert "Traceback" not in result.stderr


@pytest.mark.usefixtures("cluster")
def test_with_the_policy_in_the_actors_every_key_is_the_same():
    with on_ray("fast/tictactoe_v3", 5, seed=0) as env:
        assert_as_without_workers(env, "player", VectorEnv("fast/tictactoe_v3", 5, seed=0))
        env.set_seed(0)
        settings = {"frames_per_batch": 35, "total_frames": 105, "gamma": 1, "lmbda": 0.5}
        ours = TurnCollector(env, Player(memory=True), policy_in_workers=True, lag=1, **settings)
        here = TurnCollector(VectorEnv("fast/tictactoe_v3", 5, seed=0), Player(memory=True), **settings)
        for (turns, _), (expected, _) in zip(ours, here, strict=True):
            assert_same(turns["player"], expected["player"])


@pytest.mark.usefixtures("cluster")
def test_an_actor_that_is_lost_in_a_batch_has_its_rows_played_again():
    batch = assert_loss_is_as_before_the_batch(Dice, "a", 3, backend="ray")
    assert batch["next", "failed"][2:, :, 0].tolist() == [[T, F, F]] * 2


@pytest.mark.usefixtures("cluster")
def test_with_the_policy_in_the_actors_the_timeout_bounds_a_step():
    def policy(agents):
        time.sleep(pause[0])
        return Marker()(agents)

    with on_ray(Dice, 2, worker_timeout=2) as env:
        pause = [0.5]
        batches = iter(Collector(env, {"a": policy}, frames_per_batch=24, policy_in_workers=True))
        assert next(batches).shape == (2, 12)
        pause[0] = 100
        with refused(WorkerError, "worker_timeout=2"):
            next(batches)


@pytest.mark.parametrize("in_workers", [False, True])
def test_other_infos_come_back(cluster, in_workers):
    with on_ray(Together, 2, agents=["a_0"], tell=lambda agent, t: {"path": ["go"] * t}) as venv:
        next(iter(Collector(venv, frames_per_batch=4, policy_in_workers=in_workers)))
        assert venv.other_infos() == [(i, t, "a_0", "path", ["go"] * (t + 1)) for i in range(2) for t in range(2)]


@pytest.mark.usefixtures("cluster")
def test_an_error_has_the_seed_and_the_actions_that_the_env_got():
    with on_ray(Crashing, 2, seed=[7, 8], probe_steps=0) as env, pytest.raises(WorkerError) as caught:
        env.rollout(5)
    assert len(caught.value.actions) == 3
    assert f"<7 {caught.value.actions}>" in str(caught.value)
    assert caught.value.seed == 7
