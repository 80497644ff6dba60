"""`Collector(policy_in_workers=True)` when policies raise, workers die or hang, and the user interrupts."""

import contextlib
import itertools
import os
import signal
import time

import pytest
import torch
from batched_envs import Clock
from envs import Dice
from helpers import assert_same, refused
from in_workers import Marker, assert_loss_is_as_before_the_batch
from interrupts import interrupt_before
from processes import is_gone, linux_only, nothing_is_left_behind  # noqa: F401

from marlenv import Collector, VectorEnv, WorkerError

pytestmark = pytest.mark.slow


def collect(env, policy=None, steps=3, **options):
    return Collector(env, policy, frames_per_batch=steps * env.num_envs, policy_in_workers=True, **options)


def test_a_lost_workers_rows_are_those_of_one_that_died_before_the_batch():
    batch = assert_loss_is_as_before_the_batch(Dice, "a", 3)
    assert batch["next", "failed"][2:, :, 0].tolist() == [[True, False, False]] * 2


def test_so_are_they_if_some_of_its_episodes_had_just_ended():
    assert_loss_is_as_before_the_batch("fast/tictactoe_v3", "player", 7)


def test_an_env_that_raises_is_restarted_in_its_worker_as_it_would_be_from_the_parent(tmp_path, caplog):
    def make(workers):
        tasks = [Dice, Dice, lambda: Dice("raise", 3, tmp_path / str(workers))]
        return VectorEnv(tasks, 3, num_workers=workers, seed=0, on_failure="restart")

    with make(2) as env:
        plain = make(0)
        for one in env, plain:
            one.set_attr("length", 5)
        batch = next(iter(collect(env, steps=12)))
        assert "Env 2 failed" in caplog.text
        assert_same(batch, next(iter(Collector(plain, frames_per_batch=36))))
        assert batch["next", "failed"].sum((1, 2)).tolist() == [0, 0, 1]


def test_an_exception_in_the_policy_comes_with_its_batch_and_restarts_nothing():
    with VectorEnv(Clock, 2, num_workers=1, on_failure="restart") as env:
        divisor, pids = [1], env.worker_pids
        collector = collect(env, {"a": lambda agents: Marker(1 // divisor[0])(agents)}, lag=1)
        batches = iter(collector)
        next(batches)
        divisor[0] = 0
        next(batches)
        divisor[0] = 1
        assert (env.get_attr("length"), collector.state_dict()["ahead"]) == ([4, 4], [])
        with refused(WorkerError, "ZeroDivisionError", "divisor[0]"):
            next(batches)
        assert (bool(next(iter(collector))["is_init"][:, 0].all()), env.worker_pids) == (True, pids)


def test_a_worker_that_is_lost_three_times_in_a_batch_is_an_error():
    with VectorEnv(Clock, 2, num_workers=1, on_failure="restart") as env, refused(WorkerError, "3 times", "shorter"):
        next(iter(collect(env, lambda td: os._exit(1))))


def test_the_timeout_bounds_a_step_and_neither_a_batch_nor_start_up():
    def policy(agents):
        time.sleep(pause[0])
        return Marker()(agents)

    with VectorEnv(Clock, 2, num_workers=1, worker_timeout=1) as env:
        pause, batches = [0.25], iter(collect(env, {"a": policy}, steps=8))
        assert next(batches).shape == (2, 8)
        pause[0] = 100
        with refused(WorkerError, "worker_timeout=1"):
            next(batches)


@linux_only
@pytest.mark.parametrize(("lag", "on_failure"), [(0, "raise"), (1, "restart")])
def test_a_worker_that_freezes_between_batches_is_caught(lag, on_failure):
    ballast = torch.zeros(1 << 20)  # More than a socket holds.
    with VectorEnv(Clock, 600, num_workers=1, worker_timeout=2, on_failure=on_failure) as env:
        batches = iter(collect(env, {"a": lambda agents: Marker(int(ballast[0]))(agents)}, steps=9, lag=lag))
        next(batches)
        os.kill(frozen := env.worker_pids[0], signal.SIGSTOP)
        ballast += 1
        if on_failure == "raise":
            with refused(WorkerError, "worker_timeout=2"):
                next(batches)
        else:
            assert torch.cat([next(batches), next(batches)], 1)["next", "failed"].sum() == 600
        assert is_gone(frozen)


@linux_only
def test_a_slow_load_of_the_policy_is_no_silence_but_a_freeze_in_it_is():
    class Loading(Marker):
        def __setstate__(self, state):
            vars(self).update(state)
            if os.getpid() != self.parent:
                os.kill(os.getpid(), signal.SIGSTOP) if self.freezes else time.sleep(2.5)

    policy = Loading()
    policy.parent, policy.freezes = os.getpid(), False
    with VectorEnv(Clock, 2, num_workers=1, worker_timeout=1) as env:
        batches = iter(collect(env, {"a": policy}))
        assert next(batches).shape == (2, 3)
        policy.freezes = True
        with refused(WorkerError, "worker_timeout=1"):
            next(batches)


def test_close_does_not_wait_for_the_batch_under_way():
    with VectorEnv(Clock, 2, num_workers=1) as env:
        pause, (pid,) = [0], env.worker_pids

        def policy(agents):
            time.sleep(pause[0] if os.getpid() == pid else 0)  # The parent calls it too, to check the copy.
            return Marker()(agents)

        batches = iter(collect(env, {"a": policy}, lag=1))
        next(batches)
        pause[0] = 1000
        last = next(batches)
    assert (is_gone(pid), last["a", "observation"][0, :, 0, 0].tolist()) == (True, [3, 0, 1])


def test_a_state_after_a_lost_worker_goes_on_in_another_env():
    with VectorEnv(Clock, 2, num_workers=1) as env:
        env.set_attr("bonus", 3.0)
        batches = iter(collector := collect(env))
        next(batches)
        os.kill(env.worker_pids[0], signal.SIGKILL)
        with refused(WorkerError, "died", "on_failure='restart'"):
            next(batches)
        (resumed := Collector(VectorEnv(Clock, 2), frames_per_batch=6)).load_state_dict(collector.state_dict())
    assert next(iter(resumed))["next", "a", "reward"].unique().tolist() == [3]


@pytest.mark.parametrize("lag", [0, 1])
def test_an_interrupt_on_any_line_gives_no_wrong_data(lag):
    with VectorEnv(Clock, 2, num_workers=2, on_failure="restart") as env:
        collector = collect(env, {"a": Marker()}, lag=lag)
        next(iter(collector))
        for line in itertools.count(0, 23):
            with contextlib.suppress(KeyboardInterrupt), interrupt_before(line):
                next(iter(collector))
                break
            data = torch.cat(list(itertools.islice(collector, 2)), 1)
            clock = data["a", "observation"][..., 0]
            assert torch.equal(data["a", "turns"], clock.long())
            assert torch.equal(data["next", "a", "observation"][..., 0], clock + 1)
            assert torch.equal(data["is_init"][..., 0], clock[..., 0] == 0)
            assert ((clock[:, 1:] == clock[:, :-1] + 1) | (clock[:, 1:] == 0)).all()
        assert line > 1000
