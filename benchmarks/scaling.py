"""The suites for `Collector(policy_in_workers=True)`, with the small MLP and 32 steps a batch."""

import contextlib
import functools
import os
import statistics
import subprocess
import sys
import time

import bare
import contenders as play
import psutil
import rivals
from remote import LOOPBACK, ROOT, Remote, together
from timing import cpu_share, print_table, race, rate, speedup

import marlenv

STEPS, WORKERS = 32, 2
LINK = 10e9 / 8  # Bytes a second.

# The task, the envs, and whether they are twins.
MAIN_CASES = {
    "8,192 twins of simple_spread": ("simple_spread", 8192, True),
    "64 plain tictactoe": ("tictactoe", 64, False),
}
CASES = MAIN_CASES | {"32 plain simple_spread": ("simple_spread", 32, False)}

ALONE, PAIR = "one process", "two independent processes"
LOCK_STEP, IN_WORKERS, TORCHRL = "the policy in the parent", "the policy in the workers", "TorchRL's collector"


def chosen(cases, args):
    return {name: case for name, case in cases.items() if not args.tasks or case[0] in args.tasks}


@contextlib.contextmanager
def weighed(make_env, policy, memory, **options):
    """A `Collector` that adds one worker's memory to `memory` when it is done."""
    env = make_env()
    with play.collector(lambda: env, policy, STEPS, **options) as run:
        yield run
        memory.append(psutil.Process(env.worker_pids[0]).memory_full_info())


def projection(times, make_env, policy, envs):
    """How many workers a parent and a link can feed, if costs grow in proportion and each is as fast as one process."""
    with make_env() as env:
        batch = next(iter(marlenv.Collector(env, policy, frames_per_batch=envs)))
    size, speed = batch.bytes() / envs, times[ALONE].rate
    parent = statistics.median(times[IN_WORKERS].cpu) / 1e6
    figures = f"{size:,.0f}", f"{parent * envs * STEPS * 1e3:.2f}", f"{speed:,.0f}"
    return [*figures, f"{1 / (parent * speed):,.1f}", f"{LINK / (size * speed):,.1f}"]


def two_workers(args, backend):
    """Speed, the parent's share and memory, and what they promise for more workers."""
    speeds, sizes, projections = [], [], []
    with Remote() as one, Remote() as other:
        for case, (task, envs, twin) in chosen(CASES, args).items():
            policy, memory = play.MLP(task), {LOCK_STEP: [], IN_WORKERS: []}
            whole, half = (functools.partial(play.ours, task, size, twin=twin) for size in (envs, envs // WORKERS))
            shared = functools.partial(whole, WORKERS, backend=backend)
            entries = {
                ALONE: play.collector(whole, policy, STEPS),
                PAIR: together([one, other], play.collector, half, policy, STEPS),
                LOCK_STEP: weighed(shared, policy, memory[LOCK_STEP]),
                IN_WORKERS: weighed(shared, policy, memory[IN_WORKERS], policy_in_workers=True),
            }
            if case in MAIN_CASES:
                entries[TORCHRL] = rivals.torchrl_workers(half, policy, envs * STEPS, backend)
            times = race(entries, args.rounds, seconds=0.4)
            for way in entries:
                share = "-" if way == PAIR else cpu_share(times, way, ALONE)
                speeds.append([case, way, rate(times, way), *(speedup(times, way, to) for to in (ALONE, PAIR)), share])
            for way, found in memory.items():
                sizes += [[case, way, f"{worker.rss / 1e6:.0f}", f"{worker.uss / 1e6:.0f}"] for worker in found]
            if IN_WORKERS in times:
                projections.append([case, *projection(times, whole, policy, envs)])
    ratios = ["over one process", "over the two", "the parent's CPU time, over one process's"]
    print_table(f"Two workers, `backend={backend!r}`", ["envs", "way", "steps a second", *ratios], speeds)
    print_table("A worker's memory", ["envs", "way", "MB resident", "of which its own"], sizes)
    measured = ["bytes a step", "the parent's ms a batch", "one process's steps a second"]
    header = ["envs", *measured, "workers for one parent", "workers for a 10 Gbit link"]
    print_table("A projection to more workers", header, projections)


def on_processes(args):
    two_workers(args, "process")


def on_ray(args):
    """Ray starts only without a network, so this runs itself again under `test/loopback`."""
    if not os.environ.get("MARLENV_LOOPBACK"):
        options = ["--rounds", str(args.rounds), *(["--tasks", *args.tasks] if args.tasks else [])]
        subprocess.run([LOOPBACK, sys.executable, ROOT / "benchmarks/run.py", "on_ray", *options], check=True)
        return
    import ray

    ray.init(address="local", num_cpus=2 * WORKERS, include_dashboard=False, log_to_driver=False)
    try:
        two_workers(args, "ray")
    finally:
        ray.shutdown()


@contextlib.contextmanager
def learning(make_env, policy, lag, durations):
    """A learner that sleeps as long as a batch takes.

    Without a lag it writes each batch's time into `durations`. With one it sleeps for their mean, so that the two
    learners of a round sleep alike, however the machine's speed drifts.
    """
    with play.collector(make_env, policy, STEPS, policy_in_workers=True, lag=lag) as collect:
        collect(1)  # The workers import torch.

        def run(batches):
            taken = 0
            if not lag:
                durations.clear()
            for _ in range(batches):
                started = time.perf_counter()
                taken += collect(1)
                if not lag:
                    durations.append(time.perf_counter() - started)
                time.sleep(statistics.mean(durations) if lag else durations[-1])
            return taken

        yield run


def lag(args):
    """`lag=1` over `lag=0`, on two workers."""
    rows = []
    for case, (task, envs, twin) in chosen(MAIN_CASES, args).items():
        make_env, policy, durations = functools.partial(play.ours, task, envs, WORKERS, twin=twin), play.MLP(task), []
        times = race({lag: learning(make_env, policy, lag, durations) for lag in (0, 1)}, args.rounds, 1.0, least=6)
        rows.append([case, rate(times, 0), rate(times, 1), speedup(times, 1, 0)])
    header = ["envs", "`lag=0`, steps a second", "`lag=1`, steps a second", "times as fast"]
    print_table("With a learner that sleeps as long as a batch takes", header, rows)


def sleeping(args, workers=16):
    """Eight envs a worker, which sleep 1 ms on nine steps in ten, and 20 ms on the tenth."""

    def collector(workers, **options):
        make_env = functools.partial(marlenv.VectorEnv, bare.Crowd, 8 * workers, num_workers=workers, stall=0.02)
        return play.collector(make_env, play.MLP(bare.Crowd), STEPS, **options)

    base = f"one worker, {IN_WORKERS}"
    entries = {
        base: collector(1, policy_in_workers=True),
        f"{workers} workers in lock-step": collector(workers),
        f"{workers} workers, `asynchronous=True`": collector(workers, asynchronous=True),
        f"{workers} workers, {IN_WORKERS}": collector(workers, policy_in_workers=True),
    }
    times = race(entries, args.rounds, seconds=1.5)
    rows = [[way, rate(times, way), speedup(times, way, base, ".1f")] for way in entries]
    print_table("Envs whose step time varies", ["way", "steps a second", "over one worker"], rows)
