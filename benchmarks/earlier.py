"""This checkout beside an earlier commit. Each has a process of its own, and they take turns on one core."""

import contextlib
import functools
import subprocess
import tempfile

import contenders as play
from remote import ROOT, Remote
from timing import one_core, print_table, race, rate, speedup
from twins import TWINS


def cases():
    """Yields what is timed, its task and envs, and the contender with its arguments."""

    def twin(task, envs):
        return functools.partial(play.ours, task, envs, twin=True)

    for task, envs in (("tictactoe", 64), ("connect_four", 512), ("simple_spread", 512), ("connect_four", 4096)):
        yield "`Collector` with the MLP, twin", task, envs, (play.collector, twin(task, envs), play.MLP(task), 32)
    for task, envs in (("simple_spread", 64), ("leduc_holdem", 512), ("texas_holdem_no_limit", 512), ("hanabi", 256)):
        yield "`Collector` with the MLP, twin", task, envs, (play.collector, twin(task, envs), play.MLP(task), 32)
    for task in ("tictactoe", "connect_four", "simple_spread", "leduc_holdem", "texas_holdem_no_limit"):
        contender = (play.collector, functools.partial(play.ours, task, 64), play.MLP(task), 32)
        yield "`Collector` with the MLP, plain", task, 64, contender
    contender = (play.expanding, twin("connect_four", 8192), 128)
    yield "`snapshot`, `restore` and `step` of 128", "connect_four", 8192, contender
    for name in ("EpisodeStats", "gae"):
        contender = (play.tool, name, twin("simple_spread", 8192), "agent", 25)
        yield f"`{name}` on 25 steps", "simple_spread", 8192, contender
    yield "random `rollout`, plain", "tictactoe", 1, (play.rollout, functools.partial(play.ours, "tictactoe"))
    for task, (envs, steps, _) in TWINS.items():
        yield "random `rollout`, twin", task, envs, (play.going_on, twin(task, envs), steps)


@contextlib.contextmanager
def checked_out(commit):
    """A folder that holds the package as it was at `commit`."""
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit, "marlenv"])
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield folder


def compare(args):
    """The commit needs the public API that `contenders.py` uses. It runs with this venv's packages."""
    rows = []
    with checked_out(args.against) as folder, one_core(), Remote(root=folder) as then, Remote() as now:
        for what, task, envs, contender in cases():
            if not args.tasks or task in args.tasks:
                times = race({"then": then.contender(*contender), "now": now.contender(*contender)}, args.rounds)
                rates = rate(times, "then"), rate(times, "now")
                rows.append([what, task, f"{envs:,}", *rates, speedup(times, "now", "then")])
    header = ["what", "task", "envs", f"{args.against}, steps a second", "now, steps a second", "times as fast"]
    print_table(f"Against {args.against}", header, rows)
