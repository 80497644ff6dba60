"""Measure marlenv beside bare PettingZoo and its peers, and print Markdown tables.

python benchmarks/run.py [SUITE ...] [--tasks TASK ...] [--rounds 9] [--chart FILE]
"""

import argparse
import functools
import logging
import os
import statistics
import time
import warnings

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")

import bare
import contenders as play
import matplotlib.pyplot as plt
import psutil
import torch
from timing import print_table, race, spread

import marlenv
from marlenv.interop.torchrl import to_torchrl


def ratio(times, name, base):
    return spread(times[name].over(times[base])) if {name, base} <= times.keys() else "-"


def single(args):
    """One env, in three ways of use."""
    results = {}
    for task in args.tasks:
        entries = {"bare": bare.in_process(task)}
        for name, make in (("marlenv", play.ours), ("TorchRL", play.torchrls)):
            make_env = functools.partial(make, task)
            entries[f"{name} random"] = play.rollout(make_env)
            entries[f"{name} MLP"] = play.rollout(make_env, play.MLP(task))
            entries[f"{name} loop"] = play.step_loop(make_env)
        if bare.TASKS[task][0] == "aec":
            entries["TorchRL untuned"] = play.rollout(functools.partial(play.torchrls, task, tuned=False))
        results[task] = race(entries, args.rounds, least=40)
    ways = {"random rollout": "random", "MLP rollout": "MLP", "`step` loop": "loop"}
    rows = [
        [task, times["bare"], *(ratio(times, f"marlenv {way}", "bare") for way in ways.values())]
        for task, times in results.items()
    ]
    print_table("One env: marlenv's time over the bare loop's", ["task", "bare, µs a step", *ways], rows)
    rows = [
        [task, *(ratio(times, f"TorchRL {way}", f"marlenv {way}") for way in ways.values())]
        for task, times in results.items()
    ]
    for row, times in zip(rows, results.values(), strict=True):
        row.append(ratio(times, "TorchRL untuned", "marlenv random"))
    print_table("One env: times faster than TorchRL's wrapper", ["task", *ways, "random, its default groups"], rows)
    if args.chart:
        chart(results, args.chart)


def chart(results, path):
    _, axes = plt.subplots(figsize=(7, 3.4), layout="constrained")
    for shift, name in ((-0.2, "marlenv"), (0.2, "TorchRL")):
        ratios = [statistics.median(times[f"{name} random"].over(times["bare"])) for times in results.values()]
        bars = axes.barh([place + shift for place in range(len(results))], ratios, 0.4, label=name)
        axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color="grey", linestyle=":")
    axes.set_yticks(range(len(results)), list(results))
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("time of a random rollout over the bare loop's (less is better)")
    axes.legend()
    plt.savefig(path)


def many(args):
    """64 envs, on one core and on two. Pistonball's frames are so large that it gets 4."""
    tables = {0: [], 2: []}
    for task in args.tasks:
        envs, length = (
            (4, 8) if task == "pistonball" else (64, 4 if task in ("chess", "knights_archers_zombies") else 16)
        )
        policy = play.MLP(task)
        for workers, rows in tables.items():
            make_env = functools.partial(play.ours, task, envs, workers)
            peer = functools.partial(play.torchrl_parallel if workers else play.torchrl_serial, task, envs)
            entries = {
                "bare": (bare.two_processes if workers else bare.in_process)(task, envs),
                "random": play.collector(make_env, None, length),
                "MLP": play.collector(make_env, policy, length),
                "TorchRL": play.collector(peer, policy, 4),
            }
            if bare.TASKS[task][0] == "parallel":
                entries["SuperSuit"] = play.supersuits(task, envs, workers)
            times = race(entries, args.rounds, seconds=0.4)
            throughputs = [ratio(times, "bare", name) for name in ("random", "MLP")]
            rows.append(
                [task, times["bare"], *throughputs, ratio(times, "SuperSuit", "random"), ratio(times, "TorchRL", "MLP")]
            )
    for workers, rows in tables.items():
        peers = ["random, over SuperSuit", f"MLP, over {'ParallelEnv' if workers else 'SerialEnv'}"]
        header = ["task", "bare, µs a step", "random, over bare", "MLP, over bare", *peers]
        print_table(f"`Collector` with {workers} workers: throughput", header, rows)


def by_id(args):
    """Half of 64 envs at a time."""
    rows = []
    for task in (task for task in args.tasks if bare.TASKS[task][0] == "aec"):
        entries = {f"marlenv, {workers} workers": play.ours_by_id(task, 64, workers) for workers in (0, 2)}
        entries |= {
            "Tianshou, in process": play.tianshou_by_id(task, 64, False),
            "Tianshou, 64 processes": play.tianshou_by_id(task, 64, True),
        }
        times = race(entries, args.rounds, least=3)
        rows.append([task, *(times.get(name, "-") for name in entries)])
    if rows:
        print_table("Stepping by id: µs a step", ["task", *entries], rows)


def asynchronous(args):
    """Envs that sleep 1 ms on nine steps in ten, and 20 ms on the tenth."""
    make_env = functools.partial(marlenv.VectorEnv, bare.Crowd, 8, num_workers=8, stall=0.02)
    times = race({"step": play.step_loop(make_env), "send": play.send_loop(make_env)}, args.rounds, seconds=0.5)
    row = [times["step"], times["send"], ratio(times, "step", "send")]
    print_table(
        "Eight envs whose step time varies: µs a step", ["`step_and_maybe_reset`", "`send` / `recv`", "gain"], [row]
    )


def interop(args):
    """Inside TorchRL's own collector, with random legal actions."""
    spread_task = "simple_spread"
    races = {
        "tictactoe, over its wrapper": (
            lambda: to_torchrl(play.ours("tictactoe")),
            lambda: play.torchrls("tictactoe"),
            100,
        ),
    }
    for processes in (32, 2):
        theirs = functools.partial(play.torchrl_parallel, spread_task, 32, processes)
        races[f"32 of simple_spread on 2 workers, over its ParallelEnv of {processes} processes"] = (
            lambda: to_torchrl(play.ours(spread_task, 32, 2)),
            theirs,
            10,
        )
    rows = []
    for name, (mine, theirs, length) in races.items():
        times = race(
            {"ours": play.collector(mine, None, length), "theirs": play.collector(theirs, None, length)},
            args.rounds,
            seconds=0.4,
        )
        rows.append([name, times["ours"], ratio(times, "theirs", "ours")])
    print_table("`to_torchrl` in TorchRL's `Collector`", ["case", "µs a step", "times faster"], rows)


def start_up(args):
    """From nothing to the first reset, for four workers of simple_spread."""
    makers = {
        "marlenv": lambda: play.ours("simple_spread", 4, 4),
        "TorchRL ParallelEnv, fork": lambda: play.torchrl_parallel("simple_spread", 4, 4),
        "TorchRL ParallelEnv, spawn": lambda: play.torchrl_parallel("simple_spread", 4, 4, "spawn"),
    }
    rows = []
    for name, make in makers.items():
        seconds = []
        for _ in range(3):
            before, started = set(psutil.Process().children()), time.perf_counter()
            env = make()
            env.reset()
            seconds.append(time.perf_counter() - started)
            worker = max(
                (child.memory_full_info() for child in set(psutil.Process().children()) - before),
                key=lambda memory: memory.rss,
            )
            env.close()
        rows.append([name, spread(seconds), f"{worker.rss / 1e6:.0f}", f"{worker.uss / 1e6:.0f}"])
    print_table("Starting four workers", ["", "seconds", "MB resident in each", "of which its own"], rows)


def growth(args):
    """The time for ten times as much, on an env that costs next to nothing."""

    def rollout(envs=1, steps=100, agents=2):
        return play.fixed_rollout(lambda: marlenv.VectorEnv(bare.Crowd, envs, agents=agents), steps)

    rows = []
    for name, small in (("envs", 64), ("steps", 1000), ("agents", 100)):
        times = race({size: rollout(**{name: size}) for size in (small, 10 * small)}, args.rounds)
        rows.append([f"{small:,} to {10 * small:,} {name}", ratio(times, 10 * small, small)])
    print_table("Growth", ["from", "time grows by"], rows)


def credit(args):
    """`gae` and `AgentTransitions` beside the time to collect their batch of 1,024 steps."""
    rows = []
    for task, group, envs in (("tictactoe", "player", 0), ("tictactoe", "player", 64), ("simple_spread", "agent", 64)):
        batches = iter(marlenv.Collector(play.ours(task, envs), frames_per_batch=1024))
        batch, transitions = next(batches), marlenv.AgentTransitions(group)
        for step in (batch, batch["next"]):
            step[group, "state_value"] = torch.rand(step[group, "done"].shape)
        calls = {
            "collect": functools.partial(next, batches),
            "gae": functools.partial(marlenv.gae, batch, group, gamma=0.99, lmbda=0.95),
            "transitions": functools.partial(transitions, batch),
        }
        times = race({name: play.repeated(call) for name, call in calls.items()}, args.rounds)
        rows.append(
            [
                f"{task}, {envs or 1}",
                *(spread(times[name].over(times["collect"]), ".1%") for name in ("gae", "transitions")),
            ]
        )
    print_table("Credit: share of the time to collect", ["task, envs", "`gae`", "`AgentTransitions`"], rows)


SUITES = {suite.__name__: suite for suite in (single, many, by_id, asynchronous, interop, start_up, growth, credit)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; by default all")
    parser.add_argument("--tasks", nargs="+", choices=bare.TASKS, default=list(bare.TASKS))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--chart", help="where to save the chart of the single suite")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - SUITES.keys():
        parser.error(f"no suite {sorted(unknown)}; choose from {', '.join(SUITES)}")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for suite in arguments.suites or SUITES:
        SUITES[suite](arguments)
