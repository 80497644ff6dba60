"""The suites for PettingZoo envs: marlenv beside the plain loop, and beside the other libraries that wrap them."""

import functools
import time

import bare
import contenders as play
import psutil
import rivals
from timing import print_table, race, rate, speedup, spread

import marlenv
from marlenv.interop.torchrl import to_torchrl

WRAPPED = ["tictactoe", "connect_four", "chess", "simple_spread", "knights_archers_zombies", "pistonball"]


def single(args):
    """One env, in three ways of use."""
    results = {}
    for task in args.tasks or WRAPPED:
        entries = {"bare": bare.in_process(task)}
        for name, make in (("marlenv", play.ours), ("TorchRL", rivals.torchrls)):
            make_env = functools.partial(make, task)
            entries[f"{name} random"] = play.rollout(make_env)
            entries[f"{name} MLP"] = play.rollout(make_env, play.MLP(task))
            entries[f"{name} loop"] = play.step_loop(make_env)
        results[task] = race(entries, args.rounds, least=40)
    ways = {"random rollout": "random", "MLP rollout": "MLP", "`step` loop": "loop"}
    rows = [
        [task, f"{times['bare'].rate:,.0f}", *(speedup(times, f"marlenv {way}", "bare") for way in ways.values())]
        for task, times in results.items()
    ]
    print_table("One env: times as fast as the plain loop", ["task", "plain loop, steps a second", *ways], rows)
    rows = [
        [task, *(speedup(times, f"marlenv {way}", f"TorchRL {way}") for way in ways.values())]
        for task, times in results.items()
    ]
    print_table("One env: times as fast as TorchRL's wrapper", ["task", *ways], rows)


def many(args):
    """64 envs, on one core and on two. Pistonball's frames are so large that it gets 4."""
    tables = {0: [], 2: []}
    for task in args.tasks or WRAPPED:
        envs, length = (
            (4, 8) if task == "pistonball" else (64, 4 if task in ("chess", "knights_archers_zombies") else 16)
        )
        policy = play.MLP(task)
        for workers, rows in tables.items():
            make_env = functools.partial(play.ours, task, envs, workers)
            peer = functools.partial(rivals.torchrl_parallel if workers else rivals.torchrl_serial, task, envs)
            entries = {
                "bare": (bare.two_processes if workers else bare.in_process)(task, envs),
                "random": play.collector(make_env, None, length),
                "MLP": play.collector(make_env, policy, length),
                "TorchRL": rivals.torchrl_collector(peer, policy, 4),
            }
            if bare.TASKS[task][0] == "parallel":
                entries["SuperSuit"] = rivals.supersuits(task, envs, workers)
            times = race(entries, args.rounds, seconds=0.4)
            pairs = [("random", "bare"), ("MLP", "bare"), ("random", "SuperSuit"), ("MLP", "TorchRL")]
            rows.append([task, *(speedup(times, *pair) for pair in pairs)])
    for workers, rows in tables.items():
        ours = ["random, against the plain loop", "MLP, against the plain loop"]
        peers = ["random, against SuperSuit", f"MLP, against `{'ParallelEnv' if workers else 'SerialEnv'}`"]
        print_table(f"`Collector` with {workers} workers: times as fast", ["task", *ours, *peers], rows)


def by_id(args):
    """Half of 64 envs at a time."""
    rows = []
    for task in (task for task in args.tasks or WRAPPED if bare.TASKS[task][0] == "aec"):
        entries = {f"marlenv, {workers} workers": play.ours_by_id(task, 64, workers) for workers in (0, 2)}
        entries |= {
            "Tianshou, in process": rivals.tianshou_by_id(task, 64, False),
            "Tianshou, 64 processes": rivals.tianshou_by_id(task, 64, True),
        }
        times = race(entries, args.rounds, least=3)
        rows.append([task, *(rate(times, name) for name in entries)])
    if rows:
        print_table("Stepping by id: steps a second", ["task", *entries], rows)


def asynchronous(args):
    """Envs that sleep 1 ms on nine steps in ten, and 20 ms on the tenth."""
    make_env = functools.partial(marlenv.VectorEnv, bare.Crowd, 8, num_workers=8, stall=0.02)
    times = race({"step": play.step_loop(make_env), "send": play.send_loop(make_env)}, args.rounds, seconds=0.5)
    row = [f"{times['step'].rate:,.0f}", f"{times['send'].rate:,.0f}", speedup(times, "send", "step")]
    print_table(
        "Eight envs whose step time varies: steps a second",
        ["`step_and_maybe_reset`", "`send` / `recv`", "times as fast"],
        [row],
    )


def interop(args):
    """Inside TorchRL's own collector, with random legal actions."""
    spread_task = "simple_spread"
    races = {
        "tictactoe, over its wrapper": (
            lambda: to_torchrl(play.ours("tictactoe")),
            lambda: rivals.torchrls("tictactoe"),
            100,
        ),
    }
    for processes in (32, 2):
        theirs = functools.partial(rivals.torchrl_parallel, spread_task, 32, processes)
        races[f"32 of simple_spread on 2 workers, over its ParallelEnv of {processes} processes"] = (
            lambda: to_torchrl(play.ours(spread_task, 32, 2)),
            theirs,
            10,
        )
    rows = []
    for name, (mine, theirs, length) in races.items():
        times = race(
            {
                "ours": rivals.torchrl_collector(mine, None, length),
                "theirs": rivals.torchrl_collector(theirs, None, length),
            },
            args.rounds,
            seconds=0.4,
        )
        rows.append([name, f"{times['ours'].rate:,.0f}", speedup(times, "ours", "theirs")])
    print_table("`to_torchrl` in TorchRL's `Collector`", ["case", "steps a second", "times as fast"], rows)


def start_up(args):
    """From nothing to the first reset, for four workers of simple_spread."""
    makers = {
        "marlenv": lambda: play.ours("simple_spread", 4, 4),
        "TorchRL ParallelEnv, fork": lambda: rivals.torchrl_parallel("simple_spread", 4, 4),
        "TorchRL ParallelEnv, spawn": lambda: rivals.torchrl_parallel("simple_spread", 4, 4, "spawn"),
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
        rows.append([f"{small:,} to {10 * small:,} {name}", speedup(times, small, 10 * small)])

    def build(groups):
        return marlenv.PettingZooEnv(bare.Crowd, agents=groups, name="agent{}")

    def statistics(groups):
        return functools.partial(marlenv.EpisodeStats(), build(groups).rollout(4))

    for name, call in (("to build", lambda size: functools.partial(build, size)), ("in `EpisodeStats`", statistics)):
        times = race({size: play.repeated(call(size)) for size in (100, 1000)}, args.rounds)
        rows.append([f"100 to 1,000 groups, {name}", speedup(times, 100, 1000)])
    print_table("Growth", ["from", "time grows by"], rows)
