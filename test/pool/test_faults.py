"""`VectorEnv` when envs raise, workers die or hang, and the parent is stopped. All with real processes."""

import contextlib
import functools
import gc
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from compiled import Compiles
from envs import Dice
from helpers import F, T, assert_same, eventually, flat, python_env, refused, run_python
from processes import is_gone, linux_only, nothing_is_left_behind  # noqa: F401

from marlenv import Collector, VectorEnv, WorkerError

pytestmark = pytest.mark.slow


def with_one_bad(**fault):
    """Four envs, of which env 2 has the fault."""
    return [Dice, Dice, functools.partial(Dice, **fault), Dice]


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("at", ["init", "reset", 2])
def test_an_exception_comes_with_its_env_and_traceback(at, num_workers):
    words = ["ZeroDivisionError: the dice fell", "in strike"]
    with refused(WorkerError, *words) as caught, VectorEnv(with_one_bad(at=at), 4, num_workers=num_workers) as venv:
        venv.rollout(3)
    assert caught.value.env_ids == [2]


@pytest.mark.parametrize("num_workers", [0, 2])
def test_after_an_exception_the_envs_need_a_reset_and_then_work(num_workers):
    with VectorEnv(with_one_bad(at=2), 4, num_workers=num_workers) as venv:
        td = venv.rollout(1)[:, 0]
        with refused(WorkerError):
            venv.step(td)
        with refused(RuntimeError, "reset"):
            venv.step(td)
        assert venv.rollout(1).shape == (4, 1)


def test_recv_raises_for_the_failed_env_and_keeps_the_others():
    with VectorEnv(with_one_bad(at=1), 4, num_workers=2) as venv:
        venv.send(venv.rand_action(venv.reset()))
        with refused(WorkerError, "Env 2"):
            venv.recv(4)
        assert venv.recv(4)[0]["env_id"].tolist() == [0, 1, 3]


def test_a_killed_worker_is_noticed_while_another_hangs():
    hangs = functools.partial(Dice, "hang", 1)
    with VectorEnv([hangs, Dice, functools.partial(Dice, "exit", 1), Dice], 4, num_workers=2) as venv:
        with refused(WorkerError, "Worker 1", "signal 9") as caught:
            venv.rollout(3)
        assert caught.value.env_ids == [2, 3]
    venv.close()


@pytest.mark.parametrize("fault", ["hang", "spin"])
def test_a_silent_worker_is_ended_at_the_timeout(fault):
    with VectorEnv(with_one_bad(fault=fault, at=2), 4, num_workers=2, worker_timeout=1) as venv:
        with refused(WorkerError, "worker_timeout=1") as caught:
            venv.rollout(3)
        assert (caught.value.env_ids, is_gone(venv.worker_pids[1])) == ([2, 3], True)


def test_compiling_is_not_silence_even_after_a_restart_but_a_hung_kernel_is():
    with VectorEnv(Compiles, 1, num_workers=1, worker_timeout=1, on_failure="restart", seconds=1.2) as venv:
        venv.call("__setattr__", "hangs", True)
        venv.call("__setattr__", "seconds", 0)
        assert flat(venv.rollout(2, break_when_any_done=False)[0], "next", "failed") == [T, F]


def test_start_up_does_not_count_against_the_timeout():
    with VectorEnv(lambda: time.sleep(1.5) or Dice(), 1, num_workers=1, worker_timeout=1) as venv:
        assert venv.rollout(2).shape == (1, 2)


@pytest.mark.parametrize(
    ("fault", "num_workers", "lost"), [("raise", 0, [2]), ("raise", 2, [2]), ("exit", 2, [2, 3]), ("hang", 2, [2, 3])]
)
@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_restart_leaves_the_other_envs_untouched(fault, num_workers, lost, asynchronous, tmp_path):
    def collect(tasks, **options):
        with VectorEnv(tasks, 4, seed=0, on_failure="restart", **options) as venv:
            batch = next(iter(Collector(venv, frames_per_batch=40, asynchronous=asynchronous)))
        return batch.exclude("collector")

    calm = collect(Dice)
    data = collect(with_one_bad(fault=fault, at=3, once=tmp_path / "struck"), num_workers=num_workers, worker_timeout=2)
    others = [env_id for env_id in range(4) if env_id not in lost]
    assert_same(data[others], calm[others])
    assert data["next", "failed"].nonzero()[:, :2].tolist() == [[env_id, 2] for env_id in lost]
    row = data[2, 2]
    assert (flat(row, "next", "truncated"), flat(row, "next", "a", "truncated"), flat(row, "next", "a", "reward")) == (
        T,
        [T, T],
        [0, 0],
    )
    assert row["next", "a", "observation"].tolist() == row["a", "observation"].tolist()
    assert flat(data[2], "is_init") == [T, F, F, T, F, F, F, F, T, F]
    assert data[2, 3]["a", "observation"].tolist() != data[2, 0]["a", "observation"].tolist()


def test_idle_envs_of_a_killed_worker_fail_on_their_next_step_and_keep_their_settings():
    with VectorEnv(Dice, 4, num_workers=2, on_failure="restart") as venv:
        venv.set_attr("length", 9, ids=3)
        td = venv.rand_action(venv.reset())
        pids = venv.worker_pids
        os.kill(pids[1], signal.SIGKILL)
        assert venv.get_attr("length") == [5, 5, 5, 9]
        assert flat(venv.step(td[[0, 2]]), "next", "failed") == [F, T]
        assert flat(venv.step(td[[3]]), "next", "failed") == [T]
        assert [new == old for new, old in zip(venv.worker_pids, pids, strict=True)] == [T, F]
        assert not venv.rollout(4)["next", "failed"].any()


@pytest.mark.parametrize(("fault", "at"), [("exit", 1), ("raise", 1), ("raise", "reset")])
def test_an_env_that_keeps_failing_ends_in_an_error(fault, at):
    with VectorEnv(with_one_bad(fault=fault, at=at), 4, num_workers=2, on_failure="restart") as venv:
        with refused(WorkerError, "Gave up") as caught:
            venv.rollout(50, break_when_any_done=False)
        assert 2 in caught.value.env_ids


@linux_only
@pytest.mark.parametrize(
    ("stop", "fault"),
    [(signal.SIGINT, "hang"), (signal.SIGINT, None), (signal.SIGKILL, "hang"), (signal.SIGKILL, "spin")],
)
def test_workers_go_with_their_parent(stop, fault, tmp_path):
    code = f"""
import os, signal, time, envs
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell ignores it for what it runs in the background.
from marlenv import VectorEnv
once = {str(tmp_path / "struck")!r}
with VectorEnv(envs.Dice, 2, num_workers=2, fault={fault!r}, at={fault and 1}, once=once) as venv:
    if (fork := os.fork()) == 0:  # As a data loader would. It must not keep the workers alive.
        os.close(2); time.sleep(8); os._exit(0)
    os.setpgid(fork, fork)
    print(*venv.worker_pids, flush=True)
    while True: venv.rollout(100)
"""
    shared_before = set(os.listdir("/dev/shm"))
    settings = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", code], env=python_env(), **settings) as parent:
        workers = [int(pid) for pid in parent.stdout.readline().split()]
        assert len(workers) == 2
        assert not fault or eventually((tmp_path / "struck").exists)
        family = psutil.Process(parent.pid).children()
        try:
            os.killpg(parent.pid, stop)
            assert eventually(lambda: all(map(is_gone, workers)), seconds=6)
            assert parent.stderr.read().count("Traceback") == (stop == signal.SIGINT)
        finally:
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
    of_other_libraries = ("sem.", "torch", "__KMP_")
    assert not {name for name in set(os.listdir("/dev/shm")) - shared_before if not name.startswith(of_other_libraries)}


@linux_only
def test_closing_frees_every_descriptor_and_mapping():
    def held():
        gc.collect()
        me = psutil.Process()
        return me.num_fds(), sum("memfd:marlenv" in region.path for region in me.memory_maps())

    before = held()
    with VectorEnv(Dice, 2, num_workers=2) as venv:
        data = venv.rollout(3)
    assert (held(), venv.worker_pids) == (before, [])
    assert data["next", "a", "reward"].sum() == 12


def test_an_env_that_is_dropped_takes_its_workers_along():
    pids = VectorEnv(Dice, 1, num_workers=1).worker_pids
    assert is_gone(pids[0])


@linux_only
def test_too_little_room_for_shared_memory_is_a_clear_error():
    code = """
import resource, envs, gymnasium
from marlenv import VectorEnv
resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
try: VectorEnv(envs.Together, 8, num_workers=1, observation_space=gymnasium.spaces.Box(0, 9, (10**5,)))
except MemoryError as error: print(error)
"""
    assert "no room for 13 MB of shared memory" in run_python("-c", code).stdout


def test_a_restart_replays_what_was_set_and_not_what_became_of_it():
    with VectorEnv(Dice, 2, num_workers=1, on_failure="restart") as venv:
        events = {}
        for env_id in range(2):
            events[9] = {"a_0": env_id}
            venv.set_attr("events", events, ids=env_id)
        os.kill(venv.worker_pids[0], signal.SIGKILL)
        assert venv.get_attr("events") == [{9: {"a_0": 0}}, {9: {"a_0": 1}}]
