"""Envs, collectors and leagues that several threads use."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from batched_envs import Clock
from helpers import assert_same, refused
from processes import linux_only, nothing_is_left_behind  # noqa: F401

from marlenv import Collector, League, PettingZooEnv, VectorEnv


def announcing(started):
    def policy(agents):
        started.set()
        time.sleep(0.002)
        return agents.set("action", torch.zeros(agents.shape, dtype=torch.int64))

    return policy


@pytest.fixture
def thread():
    with ThreadPoolExecutor(1) as executor:
        yield executor


def test_states_taken_while_a_thread_collects_resume_exactly(thread):
    def make():
        return Collector(VectorEnv(Clock, 2, seed=0), {"a": announcing(started)}, frames_per_batch=6, total_frames=120)

    started, states = threading.Event(), []
    collecting = thread.submit(list, collector := make())
    started.wait()
    while not collecting.done():
        states.append(collector.state_dict())
    states = {state["batches"]: state for state in states}
    assert len(states) > 5
    for done, state in list(states.items())[::3]:
        (resumed := make()).load_state_dict(state)
        for batch, expected in zip(resumed, collecting.result()[done:], strict=True):
            assert_same(batch, expected)


@pytest.mark.parametrize("options", [None, {}, {"num_workers": 2}, {"num_workers": 2, "on_failure": "restart"}])
def test_closing_from_another_thread_ends_a_rollout_and_starts_no_worker(thread, options):
    env, started = PettingZooEnv(Clock) if options is None else VectorEnv(Clock, 2, **options), threading.Event()
    before = set(psutil.Process().children()) - set(map(psutil.Process, getattr(env, "worker_pids", [])))
    rolling = thread.submit(env.rollout, 10_000, {"a": announcing(started)}, break_when_any_done=False)
    started.wait()
    env.close()
    with refused(RuntimeError, "closed"):
        rolling.result(10)
    assert set(psutil.Process().children()) == before


def test_a_league_can_change_while_a_thread_collects(thread):
    started = threading.Event()
    league = League(announcing(started), seed=0)
    collecting = thread.submit(list, Collector(VectorEnv(Clock, 4), league, frames_per_batch=80, total_frames=400))
    started.wait()
    while not collecting.done():
        league.add(name := str(len(league.names)), None)
        time.sleep(0.003)
        league.remove(name)
    data = torch.cat(collecting.result(), 1)
    lineups = data["a", "league", "policy"]
    assert len(lineups.unique()) > 3
    assert (lineups[:, 1:] == lineups[:, :-1])[~data["is_init"][:, 1:, 0]].all()


@linux_only
def test_a_fork_does_not_inherit_a_held_lock(thread):
    env, started, finish = VectorEnv(Clock, 2), threading.Event(), threading.Event()
    rolling = thread.submit(env.rollout, 1, lambda td: started.set() or (finish.wait() and env.rand_action(td)))
    started.wait()
    if not (child := os.fork()):
        threading.Timer(20, os._exit, [0]).start()
        os._exit(env.rollout(3).shape[1])
    finish.set()
    assert (os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), rolling.result().shape[1]) == (3, 1)
