"""Kill 100 workers in one run, and check that memory and file descriptors stay flat.

python benchmarks/soak.py
"""

import logging
import sys

import psutil

from marlenv import Collector, VectorEnv

KILLS = 100
logging.disable(logging.WARNING)
me, readings, failed = psutil.Process(), [], 0
with VectorEnv("simple_spread_v4", 8, num_workers=2, on_failure="restart", seed=0) as venv:
    for kills, batch in enumerate(Collector(venv, frames_per_batch=80, total_frames=80 * (KILLS + 1))):
        failed += int(batch["next", "failed"].sum())
        if kills % 10 == 0:
            readings.append((me.memory_info().rss / 1e6, me.num_fds(), len(me.children())))
            print("{:3} kills: {:.1f} MB, {} descriptors, {} workers".format(kills, *readings[-1]))
        if kills < KILLS:
            psutil.Process(venv.worker_pids[kills % 2]).kill()

early, late = readings[1], readings[-1]
print(f"{failed} steps failed. From kill 10 to kill {KILLS}, memory grew by {late[0] - early[0]:.1f} MB.")
sys.exit(failed != 4 * KILLS or late[1:] != early[1:] or late[0] - early[0] > 5 or bool(me.children()))
