"""The memory guard under the limits of a container, a job or a shell."""

import contextlib

import psutil
import pytest
import torch
from batched_envs import Clock
from helpers import refused
from processes import linux_only

from marlenv import Collector, MarlEnvError, Snapshot, VectorEnv, WholeEpisodes
from marlenv._limits import cgroup_limits, require_room


@pytest.mark.parametrize(
    ("membership", "files", "least"),
    [
        ("0::/slurm/job/step", {"slurm/job/step": "max", "slurm/job": 4000, "slurm": 9000, "slurm/other": 1}, 4000),
        ("5:cpu:/other\n4:blkio,memory:/job:1\n0::/", {"memory/job:1": 3000, "memory": 2**63, "memory/other": 1}, 3000),
        ("4:memory:/docker/unseen", {"memory": 2000}, 2000),
        ("0::/", {"": "max"}, None),
    ],
)
def test_the_least_limit_of_the_own_cgroup_and_its_ancestors_counts(membership, files, least, tmp_path):
    texts = {"proc/self/cgroup": membership}
    for folder, limit in files.items():
        texts[f"sys/fs/cgroup/{folder}/memory.{'limit_in_bytes' if 'memory' in folder else 'max'}"] = limit
    for path, text in texts.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")
    assert min(cgroup_limits(tmp_path), default=None) == least


@contextlib.contextmanager
def address_space(room):
    process = psutil.Process()
    before = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + room, before[1]))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_AS, before)


@linux_only
def test_what_ulimit_v_leaves_is_the_limit_of_one_process():
    venv = VectorEnv("tictactoe_v3", 2)
    with address_space(300_000_000):
        with refused(MemoryError, "ulimit -v", "4,000,000 steps"):
            venv.rollout(2_000_000, break_when_any_done=False)
        require_room(600e6, "A share each", "", processes=4)


def test_a_huge_length_is_refused_before_an_episode_has_ended():
    with refused(MarlEnvError, "length=10,000,000,000,000"):
        WholeEpisodes(length=10**13)(VectorEnv(Clock, 2).rollout(2))


@linux_only
def test_a_huge_snapshot_is_refused_however_it_is_made():
    env, many = VectorEnv("fast/leduc_holdem_v4", 2), torch.zeros(10**6, dtype=torch.long)
    env.reset()
    some = env.snapshot(many[:1000])
    for make in (lambda: env.snapshot(many), lambda: some[many], lambda: Snapshot.cat([some] * 1000)):
        with address_space(200_000_000), refused(MarlEnvError, "1,000,000 games"):
            make()
    assert len(env.snapshot([1, 0, 1])) == 3


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize("options", [{}, {"policy_in_workers": True, "lag": 1}])
def test_batches_that_no_longer_fit_are_refused(options):
    with VectorEnv(Clock, 8192, num_workers=len(options) // 2) as env:
        batches = iter(Collector(env, frames_per_batch=8192 * 32, **options))
        size = next(batches).bytes()
        with address_space(3 * size), refused(MarlEnvError, "no room", "keep fewer"):
            list(zip(range(30), batches, strict=False))
        if options:
            with address_space(20 * size), refused(MarlEnvError, "With a lag, 3 batches"):
                Collector(env, frames_per_batch=8192 * 320, **options)
