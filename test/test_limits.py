"""The memory guard under the limits of a container, a job or a shell."""

import psutil
import pytest
from helpers import refused
from processes import linux_only

from marlenv import VectorEnv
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


@linux_only
def test_what_ulimit_v_leaves_is_the_limit_of_one_process():
    venv, process = VectorEnv("tictactoe_v3", 2), psutil.Process()
    before = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 300_000_000, before[1]))
    try:
        with refused(MemoryError, "ulimit -v", "4,000,000 steps"):
            venv.rollout(2_000_000, break_when_any_done=False)
        require_room(600e6, "A share each", "", processes=4)
    finally:
        process.rlimit(psutil.RLIMIT_AS, before)
