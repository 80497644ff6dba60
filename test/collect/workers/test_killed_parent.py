"""A parent that is killed while its workers play."""

import contextlib
import subprocess
import sys

import psutil
import pytest
from helpers import eventually, python_env
from processes import is_gone

pytestmark = pytest.mark.slow

PARENT = """
import os, pathlib, sys, time
from batched_envs import Clock
from in_workers import Marker
from marlenv import Collector, VectorEnv

def policy(agents):
    if stalls and os.getpid() != parent:
        (folder / str(os.getpid())).touch()
        time.sleep(1000)
    return Marker()(agents)

parent = os.getpid()
folder, stalls, env = pathlib.Path(sys.argv[1]), False, VectorEnv(Clock, 2, num_workers=2)
batches = iter(Collector(env, {"a": policy}, frames_per_batch=6, policy_in_workers=True, lag=1))
next(batches)
stalls = True
next(batches)
print(*env.worker_pids, flush=True)
time.sleep(1000)
"""


def test_a_parent_that_is_killed_with_a_batch_under_way_leaves_nothing_running(tmp_path):
    command, family = [sys.executable, "-c", PARENT, str(tmp_path)], []
    with subprocess.Popen(command, env=python_env(), stdout=subprocess.PIPE, text=True) as parent:
        try:
            workers = parent.stdout.readline().split()
            family = psutil.Process(parent.pid).children(recursive=True)
            assert len(workers) == 2
            assert set(workers) <= {str(process.pid) for process in family}
            assert eventually(lambda: all((tmp_path / pid).exists() for pid in workers))
            parent.kill()
            assert eventually(lambda: all(is_gone(process.pid) for process in family))
        finally:
            for process in parent, *family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
