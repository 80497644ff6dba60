"""`VectorEnv` under interrupts, forks and threads, and at the limits of size. All with real processes."""

import contextlib
import itertools
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from envs import Counter, Dice, Together
from gymnasium import spaces
from helpers import eventually, refused, run_python
from processes import is_gone, linux_only, nothing_is_left_behind  # noqa: F401

import marlenv
from marlenv import MarlEnvError, PettingZooEnv, VectorEnv, WorkerError

pytestmark = pytest.mark.slow

POOL = str(Path(marlenv.__file__).parent / "pool")


def interrupted_at(line, run):
    """Run with a KeyboardInterrupt before the pool's `line`th line. Says whether there were that many."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(POOL) else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        run()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


def assert_in_step(venv):
    data = venv.rollout(3)
    shown = data["next", "a", "observation"][..., 0, :]
    assert shown[..., 0].tolist() == [[1, 2, 3]] * venv.num_envs
    assert shown[..., 1].tolist() == data["a", "action"][..., 0].tolist()


@pytest.mark.parametrize(("num_workers", "on_failure"), [(0, "raise"), (2, "raise"), (2, "restart")])
def test_an_interrupt_on_any_line_of_a_step_leaves_right_data(num_workers, on_failure):
    with VectorEnv(Counter, 2, num_workers=num_workers, on_failure=on_failure, worker_timeout=20) as venv:
        pids = venv.worker_pids
        for line in itertools.count():
            td = venv.rand_action(venv.reset())
            if not interrupted_at(line, lambda td=td: venv.step(td)):
                break
            assert_in_step(venv)
        assert (line > 30, venv.worker_pids) == (True, pids)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_after_an_interrupt_in_send_or_recv_either_recv_or_reset_works(num_workers):
    with VectorEnv(Counter, 2, num_workers=num_workers, worker_timeout=20) as venv:
        for line in itertools.count():
            td = venv.rand_action(venv.reset())
            if not interrupted_at(line, lambda td=td: venv.send(td) or venv.recv(2)):
                break
            with contextlib.suppress(MarlEnvError):
                stepped = venv.recv(2)[0]
                assert stepped["next", "a", "observation"][:, 0].tolist() == [[1, a] for a in td["a", "action"][:, 0]]
            assert_in_step(venv)
        assert line > 50


def test_an_interrupt_during_a_restart_is_survived():
    with VectorEnv(Counter, 2, on_failure="restart") as venv:
        for line in itertools.count(0, 3):
            td = venv.rand_action(venv.reset())
            venv.call("__setattr__", "delay", "no number", ids=1)
            if not interrupted_at(line, lambda td=td: venv.step_and_maybe_reset(td)):
                break
            venv.call("__setattr__", "delay", 0)
            assert_in_step(venv)
        assert line > 200


@linux_only
def test_a_broken_off_setting_does_not_make_a_lost_worker_stop_the_others():
    with VectorEnv(Counter, 2, num_workers=2, worker_timeout=20) as venv:
        lost = venv.worker_pids[1]
        os.kill(lost, 9)
        assert eventually(lambda: is_gone(lost))
        for line in itertools.count():
            try:
                interrupted_at(line, lambda: venv.set_options({"level": 1}))
            except WorkerError:
                break
            assert venv.reset(ids=[0])["env_id"].tolist() == [0]
        assert line > 20


@linux_only
def test_a_fork_is_refused_and_harms_nothing():
    with VectorEnv(Counter, 2, num_workers=1, on_failure="restart") as venv:
        td = venv.reset()
        if not (child := os.fork()):
            try:
                venv.rollout(5)
            except MarlEnvError as error:
                os._exit(7 if "fork" in str(error) else 1)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        assert venv.rollout(3, tensordict=td)["a", "observation"][..., 0, 0].tolist() == [[0, 1, 2]] * 2


@pytest.mark.parametrize("num_workers", [0, 2])
def test_two_threads_take_turns(num_workers):
    def play(env_id):
        td, seen = venv.reset(ids=[env_id]), []
        for _ in range(200):
            td = venv.step_and_maybe_reset(venv.rand_action(td))[1]
            seen.append(td["a", "observation"][0, 0, 0].item())
        return seen

    with VectorEnv(Counter, 2, num_workers=num_workers) as venv, ThreadPoolExecutor(2) as threads:
        assert list(threads.map(play, [0, 1])) == [list(range(1, 201))] * 2


def test_the_timeout_covers_a_worker_that_does_not_read():
    with VectorEnv(Counter, 1, num_workers=1, worker_timeout=2) as venv:
        venv.set_attr("blob", np.arange(10**6))
        assert venv.get_attr("blob")[0][-1] == 10**6 - 1
        psutil.Process(venv.worker_pids[0]).suspend()
        with refused(WorkerError, "worker_timeout=2"):
            venv.set_attr("blob", np.zeros(10**6))


@linux_only
def test_a_crashed_workers_children_go_with_it(tmp_path):
    def make():
        env = Dice("exit", 2, tmp_path / "struck")
        env.simulator = subprocess.Popen(["sleep", "60"]).pid
        return env

    with VectorEnv(make, 1, num_workers=1, on_failure="restart") as venv:
        (simulator,) = venv.get_attr("simulator")
        assert venv.rollout(2)["next", "failed"].any()
        assert eventually(lambda: is_gone(simulator))


@pytest.mark.parametrize("call", [lambda venv: venv.get_attr("fragile"), lambda venv: venv.set_attr("fragile", 5)])
def test_a_kill_during_a_call_is_survived(call, tmp_path):
    class Fragile(Dice):
        fragile = property(lambda self: self.strike("call") or self.length, lambda self, to: self.strike("call") or to)

    with VectorEnv(
        Fragile, 2, num_workers=1, on_failure="restart", fault="exit", at="call", once=tmp_path / "x"
    ) as venv:
        pids = venv.worker_pids
        assert call(venv) in ([5, 5], [None, None])
        assert venv.worker_pids != pids


@linux_only
def test_workers_start_without_standard_streams_and_restart_after_a_chdir(tmp_path):
    (tmp_path / "here.py").write_text("from envs import Counter\nclass Here(Counter): print(open('here.py').name)")
    code = """
import os, sys, here, marlenv
os.close(0); os.close(1)
with marlenv.VectorEnv(here.Here, 1, num_workers=1, on_failure="restart") as venv:
    os.chdir("/"); os.kill(venv.worker_pids[0], 9)
    print("saw", venv.rollout(2)["next", "a", "observation"][0, :, 0, 0].tolist(), file=sys.stderr)
"""
    assert "saw [1.0, 2.0]" in run_python("-c", code, cwd=tmp_path).stderr


def test_send_keeps_no_graph():
    with VectorEnv(Counter, 2) as venv:
        weights = torch.ones(2, requires_grad=True)
        td = venv.rand_action(venv.reset())
        venv.send(td.set(("a", "logits"), td["a", "observation"] * weights))
        alive = weakref.ref(weights)
        del td, weights
        assert alive() is None
        assert venv.recv()[0]["a", "logits"].shape == (2, 1, 2)


def test_in_this_process_the_envs_exception_is_the_cause():
    with refused(WorkerError) as caught:
        VectorEnv(Dice, 2, at=1).rollout(2)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def nested(depth):
    return spaces.Tuple([nested(depth - 1)]) if depth else spaces.Discrete(2)


def heavy():
    env = Together()
    env.ballast = np.ones(2**18)
    return env


@pytest.mark.parametrize(
    ("kind", "word", "build"),
    [
        (ValueError, "num_envs", lambda: VectorEnv(Together, 10**8)),
        (ValueError, "num_workers", lambda: VectorEnv(Together, 10**5, num_workers=10**5)),
        (ValueError, "max_length", lambda: PettingZooEnv(Together, max_length=10**12)),
        (ValueError, "action space", lambda: PettingZooEnv(Together, action_space=spaces.Discrete(10**12))),
        (ValueError, "nests", lambda: PettingZooEnv(Together, action_space=nested(100))),
        (ValueError, "nests", lambda: PettingZooEnv(Together, observation_space=nested(100), see=lambda *_: 0)),
        (
            MemoryError,
            "action space",
            lambda: PettingZooEnv(Together, action_space=spaces.MultiDiscrete([2**24] * 10**5)),
        ),
        (MemoryError, "num_envs=1,000,000", lambda: VectorEnv(heavy, 10**6)),
        (MemoryError, "num_envs", lambda: VectorEnv(Together, 10**6, observation_space=spaces.Box(0, 1, (2**17,)))),
        (
            MemoryError,
            "max_length",
            lambda: PettingZooEnv(
                Together,
                max_length=2**24,
                observation_space=spaces.Sequence(spaces.Box(0, 1, (10**5,))),
                see=lambda *_: (),
            ),
        ),
    ],
)
def test_too_much_is_refused_by_name(kind, word, build):
    with refused(kind, word):
        build()
