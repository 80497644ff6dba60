"""The suites for batched envs: twins against the plain loop and against batched peers, and snapshots."""

import contextlib
import functools
import itertools
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc

import bare
import contenders as play
import numpy as np
import peers
from gymnasium import spaces
from remote import LOOPBACK, Remote
from timing import one_core, print_table, race, rate, speedup, spread

import marlenv

PEERS_PYTHON = os.environ.get("PEERS_PYTHON")

# The envs and steps of one rollout, and the peers that have the task.
TWINS = {
    "tictactoe": (4096, 64, ["Pgx"]),
    "connect_four": (8192, 64, ["Pgx"]),
    "simple_spread": (8192, 50, ["VMAS", "JaxMARL"]),
    "simple_tag": (8192, 50, ["VMAS", "JaxMARL"]),
    "go_9": (256, 128, ["Pgx", "EnvPool"]),
    "go_19": (64, 128, ["Pgx", "EnvPool"]),
    "chess": (64, 64, ["Pgx"]),
    "pistonball": (1, 25, []),
}


# The peer that each twin meets with a policy in the loop.
WITH_POLICY = {"tictactoe": "Pgx", "connect_four": "Pgx", "simple_spread": "JaxMARL"}


# As TWINS, for the games with hidden information.
CARDS = {
    "rps": (4096, 64, []),
    "leduc_holdem": (4096, 32, ["Pgx"]),
    "texas_holdem": (2048, 32, []),
    "texas_holdem_no_limit": (2048, 32, []),
    "hanabi": (256, 32, ["JaxMARL"]),
}


@contextlib.contextmanager
def peer(*arguments, playing=peers.at_random):
    """A peer in a process and a venv of its own, without a network."""
    with Remote([LOOPBACK, PEERS_PYTHON]) as remote, remote.contender(playing, *arguments) as run:
        yield run


def against(times, ours, names):
    """How many times as fast as each of these peers a contender is, for those that ran."""
    ran = [name for name in names if name in times]
    return "; ".join(f"{speedup(times, ours, name)} {name} at {times[name].rate:,.0f}" for name in ran) or "-"


def twins(args):
    """A random rollout of each twin on one core, everything stored."""
    rows = []
    for task in (task for task in args.tasks or TWINS if task in TWINS):
        envs, steps, names = TWINS[task]
        make_env = functools.partial(play.ours, task, envs, twin=True)
        entries = {"bare": bare.in_process(task), "twin": play.going_on(make_env, steps)}
        entries |= {name: peer(name, task) for name in names if PEERS_PYTHON}
        with one_core():
            times = race(entries, args.rounds, seconds=0.4)
        with make_env() as env:
            env.reset()
            tracemalloc.start()
            returned = env.rollout(steps, break_when_any_done=False).bytes()
            peak = tracemalloc.get_traced_memory()[1] / returned
            tracemalloc.stop()
        rates = [f"{times[name].rate:,.0f}" for name in ("bare", "twin")]
        rows.append(
            [task, envs, *rates, speedup(times, "twin", "bare", ",.1f"), against(times, "twin", names), f"{peak:.2f}"]
        )
    header = ["task", "envs", "plain loop, steps a second", "twin, steps a second", "times as fast"]
    print_table("Twins", [*header, "times as fast as each peer", "peak memory over the data"], rows)


@contextlib.contextmanager
def timed_policy(make_env, policy, shares):
    """A `Collector` that adds to `shares`, after each run, the share of its time that the policy took."""
    spent = 0.0

    def timed(td):
        nonlocal spent
        started = time.perf_counter()
        td = policy(td)
        spent += time.perf_counter() - started
        return td

    with play.collector(make_env, timed, peers.SCAN) as collect:

        def run(batches):
            before, started = spent, time.perf_counter()
            taken = collect(batches)
            shares.append((spent - before) / (time.perf_counter() - started))
            return taken

        yield run


def with_policy(args):
    """A `Collector` with the small MLP on one core, beside a jitted scan with such an MLP. Both keep every step."""
    rows = []
    tasks = [task for task in args.tasks or WITH_POLICY if task in WITH_POLICY]
    with one_core(), Remote([LOOPBACK, PEERS_PYTHON]) if PEERS_PYTHON else contextlib.nullcontext() as remote:
        for task, envs in itertools.product(tasks, (64, 512, 4096)):
            name, shares = WITH_POLICY[task], []
            entries = {
                "twin": timed_policy(functools.partial(play.ours, task, envs, twin=True), play.MLP(task), shares)
            }
            if remote:
                entries[name] = remote.contender(peers.with_mlp, name, task, envs)
            times = race(entries, args.rounds)
            ours = [rate(times, "twin"), spread(shares[-args.rounds :], ".0%")]
            rows.append([task, f"{envs:,}", *ours, name, rate(times, name), speedup(times, "twin", name)])
    ours = ["twin, steps a second", "the policy's share of the time"]
    header = ["task", "envs", *ours, "peer", "its steps a second", "times as fast as the peer"]
    print_table("`Collector` with an MLP on one core", header, rows)


def cards(args):
    """The games with hidden information on one core: at random, and with the MLP."""
    at_random, with_mlp = [], []
    for task in (task for task in args.tasks or CARDS if task in CARDS):
        (envs, steps, names), shares = CARDS[task], []
        make_env, names = functools.partial(play.ours, task, envs, twin=True), names if PEERS_PYTHON else []
        ours = {"bare": bare.in_process(task), "twin": play.going_on(make_env, steps)}
        with one_core():
            times = race(ours | {name: peer(name, task) for name in names}, args.rounds)
            theirs = {name: peer(name, task, envs, playing=peers.with_mlp) for name in names}
            mlps = race({"twin": timed_policy(make_env, play.MLP(task), shares)} | theirs, args.rounds)
        rates = rate(times, "bare"), rate(times, "twin")
        at_random.append([task, envs, *rates, speedup(times, "twin", "bare", ",.0f"), against(times, "twin", names)])
        share = spread(shares[-args.rounds :], ".0%")
        with_mlp.append([task, envs, rate(mlps, "twin"), share, against(mlps, "twin", names)])
    header = ["task", "envs", "plain loop, steps a second", "twin, steps a second", "times as fast"]
    print_table("Twins with hidden information", [*header, "times as fast as the peer"], at_random)
    header = ["task", "envs", "twin, steps a second", "the policy's share of the time", "times as fast as the peer"]
    print_table("`Collector` with an MLP", header, with_mlp)


def seeds(args):
    """What a seed for each episode costs a `Collector` with the MLP, on one core."""
    rows = []
    for task in args.tasks or [*WITH_POLICY, *CARDS]:
        policy, row = play.MLP(task), [task]
        for envs, twin in (64, True), (512, True), (64, False):
            make_env = functools.partial(play.ours, task, envs, twin=twin)
            entries = {
                one: play.collector(functools.partial(make_env, reseed=one), policy, 32) for one in (True, False)
            }
            with one_core():
                row.append(speedup(race(entries, args.rounds), True, False))
        rows.append(row)
    print_table("Speed as a share of that with `reseed=False`", ["task", "64 twins", "512 twins", "64 plain"], rows)


class Idle(marlenv.BatchedEnv):
    """Tic-tac-toe's keys and length of game, with no rules, in plain NumPy."""

    def __init__(self):
        seen = spaces.Dict(observation=spaces.Box(0, 1, (3, 3, 2), np.int8), action_mask=spaces.MultiBinary(9))
        super().__init__(["player_1", "player_2"], seen, spaces.Discrete(9), arrays={"left": 0}, turn_based=True)

    def reset(self, ids, options):
        self.left[ids] = 7 + ids % 2

    def step(self, ids):
        self.left[ids] -= 1
        self.turn[ids] ^= 1
        self.terminated[ids[self.left[ids] == 0]] = True


def blocks(args):
    """What marlenv itself costs: 4,096 envs that do next to nothing, without numba."""
    with one_core():
        idle = play.going_on(lambda: marlenv.VectorEnv(Idle, 4096), 100)
        times = race({"bare": bare.in_process("tictactoe"), "idle": idle}, args.rounds)
    row = [f"{times['idle'].rate:,.0f}", speedup(times, "idle", "bare", ".0f")]
    print_table("A block that costs nothing", ["steps a second", "times as fast as plain tic-tac-toe"], [row])


_FIRST_STEP = """
import sys, time
from marlenv import VectorEnv
started = time.perf_counter()
VectorEnv(sys.argv[1], 4096).rollout(1)
print(time.perf_counter() - started)
"""


def first_step(args):
    """Seconds from building 4,096 twins to their first step, in a new process that has imported marlenv."""
    rows = []
    for task in ("tictactoe", "connect_four", "simple_spread", "go", "chess", "leduc_holdem", "texas_holdem", "hanabi"):
        with tempfile.TemporaryDirectory() as cache:
            command, settings = (
                [sys.executable, "-c", _FIRST_STEP, f"fast/{task}"],
                os.environ | {"NUMBA_CACHE_DIR": cache},
            )
            rows.append([task, *(f"{float(subprocess.check_output(command, env=settings)):.1f}" for _ in range(2))])
    print_table("Seconds to the first step", ["twin", "compiling", "cached"], rows)


def snapshots(args):
    """Restoring one position into 4,096 twins, and what recording costs the cheapest PettingZoo env."""
    make_env = functools.partial(play.ours, "connect_four", 4096, twin=True)
    with make_env() as env:
        env.reset()
        restoring = play.repeated(functools.partial(env.restore, env.snapshot(ids=0)))
        times = race({"restore": restoring, "step": play.step_loop(make_env)}, args.rounds)
    steps = spread([ratio / 4096 for ratio in times["restore"].over(times["step"])])
    # One episode without end, so that the seed makes no difference but the recording.
    crowds = {
        seed: play.going_on(functools.partial(marlenv.PettingZooEnv, bare.Crowd, seed=seed, reseed=False), 1000)
        for seed in (0, None)
    }
    times = race(crowds | {"tictactoe": play.going_on(lambda: play.ours("tictactoe"), 1000)}, 5 * args.rounds, 0.05)
    rounds = zip(*(times[name].rounds for name in (0, None, "tictactoe")), strict=True)
    share = spread([(seeded - unseeded) / move for seeded, unseeded, move in rounds], ".1%")
    header = [
        "restoring one position into 4,096 twins, in steps of them",
        "recording, as a share of a tic-tac-toe move",
    ]
    print_table("Snapshots", header, [[steps, share]])
