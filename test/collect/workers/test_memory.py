"""What the batches that workers play keep of memory, mappings and descriptors."""

import subprocess
import sys

import psutil
import pytest
import torch
from batched_envs import Clock
from helpers import assert_same
from processes import linux_only

from marlenv import Collector, VectorEnv
from marlenv.collect.workers import shared_memory

pytestmark = [pytest.mark.slow, linux_only]
NUM_ENVS, STEPS = 8192, 8


@pytest.fixture(scope="module")
def env():
    with VectorEnv(Clock, NUM_ENVS, num_workers=1) as env:
        yield env


def batches_of(env, in_workers=True):
    def policy(agents):
        return agents.set("action", torch.zeros(agents.shape, dtype=torch.int64))

    env.set_seed(0)
    return iter(Collector(env, {"a": policy}, frames_per_batch=NUM_ENVS * STEPS, policy_in_workers=in_workers))


def count_mappings():
    return sum("marlenv-batch" in region.path for region in psutil.Process().memory_maps(grouped=False))


@pytest.mark.parametrize("in_workers", [True, False])
@pytest.mark.parametrize("key", [("next", "done"), ("next", "a", "reward")])
def test_keeping_one_key_keeps_no_other(env, key, in_workers):
    batches, process = batches_of(env, in_workers), psutil.Process()
    size = [next(batches).bytes() for _ in range(4)][-1]
    before, descriptors = process.memory_info().vms, process.num_fds()
    kept = [next(batches)[key] for _ in range(30)]
    assert process.memory_info().vms - before < sum(one.nbytes for one in kept) + 5 * size < 15 * size
    assert process.num_fds() <= descriptors + 3


def test_kept_batches_are_copied_out_once_mappings_are_scarce(env, monkeypatch):
    monkeypatch.setattr(shared_memory, "_MOST_MAPPED", count_mappings() + 40)
    batches = batches_of(env)
    kept = [next(batches) for _ in range(10)]
    mappings = count_mappings()
    kept += [next(batches) for _ in range(4)]
    assert count_mappings() == mappings > 0
    for batch, expected in zip(kept, batches_of(env, in_workers=False), strict=False):
        assert_same(batch.exclude("collector"), expected.exclude("collector"))


def test_batches_are_shared_with_a_parent_that_is_not_dumpable():
    script = """
import ctypes, marlenv
libc, set_dumpable, drop_capability, trace = ctypes.CDLL(None), 4, 24, 19
libc.prctl(drop_capability, trace, 0, 0, 0)  # Root's workers are then like any other user's.
assert libc.prctl(set_dumpable, 0, 0, 0, 0) == 0
with marlenv.VectorEnv("fast/tictactoe_v3", 2048, num_workers=1) as env:
    batch = next(iter(marlenv.Collector(env, frames_per_batch=2048 * 9, policy_in_workers=True)))
print(int(batch["next", "done"].any(1).sum()), "marlenv-batch" in open("/proc/self/maps").read())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["2048", "True"]
