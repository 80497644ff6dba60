"""The command line: its arguments, and `marlenv list`."""

import argparse
import itertools
import os
import sys
from collections.abc import Sequence

import marlenv
from marlenv._errors import MarlEnvError, require_count
from marlenv.cli.settings import read_settings
from marlenv.envs.other.openspiel import games as openspiel
from marlenv.envs.tasks import catalog
from marlenv.envs.tasks.twins import PREFIX, TWINS

_TASK = "a name such as tictactoe_v3, gym/my_pkg:Id-v0, my_pkg.my_env:make, or path/to/file.py:Class"
_SETTINGS = "arguments for the task and options of PettingZooEnv, such as n_pistons=5 or observe=acting"


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. The status is 1 for a fault in the env, and 2 for a command that cannot run."""
    parser = _parser()
    args, rest = parser.parse_known_args(argv)  # Settings may come after the flags too.
    if rest and (args.command == "list" or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    sys.path.append(os.getcwd())
    try:
        return _run(args, rest)
    except MarlEnvError as error:
        print(f"marlenv: {error}", file=sys.stderr)
        return 2
    except SystemExit as leaving:  # Its status could be 0.
        from marlenv.cli.findings import describe

        print(f"marlenv: {describe(leaving, 'as it was built, played or closed')}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _run(args: argparse.Namespace, rest: list[str]) -> int:
    # Each command imports what it needs: `list` and the check of a PettingZoo env do without torch.
    if args.command == "list":
        _list_tasks()
        return 0
    given = read_settings(args.settings + rest)
    if given:
        print("Arguments:", ", ".join(f"{name}={value!r}" for name, value in given.items()), end="\n\n", flush=True)
    settings = {"parallel": args.parallel, "seed": args.seed} | given
    steps = require_count("--steps", args.steps)
    if args.command == "rollout":
        from marlenv.cli.rollout import roll_out

        roll_out(args.task, settings, steps, args.video, require_count("--envs", args.envs), args.policy)
        return 0
    from marlenv.cli.check import check

    return check(args.task, settings, require_count("--episodes", args.episodes), steps, args.against)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="marlenv", description="PettingZoo envs as TensorDicts.")
    parser.add_argument("--version", action="version", version=marlenv.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="show the tasks that can be made by name")
    rollout = commands.add_parser("rollout", help="play at random or with a policy; show the keys, returns and speed")
    check = commands.add_parser("check", help="play at random; say what is wrong with the env")
    for command in (rollout, check):
        command.add_argument("task", help=_TASK)
        command.add_argument("settings", nargs="*", metavar="NAME=VALUE", help=_SETTINGS)
        command.add_argument("--seed", type=int, default=0, help="default: %(default)s")
        api = command.add_mutually_exclusive_group()
        api.add_argument("--parallel", action="store_const", const=True, help="use the Parallel API")
        api.add_argument("--aec", action="store_const", const=False, dest="parallel", help="use the AEC API")
    rollout.add_argument("--steps", type=int, default=200, help="steps to take in each env (default: %(default)s)")
    rollout.add_argument("--envs", type=int, default=1, metavar="N", help="envs to play at once (default: %(default)s)")
    rollout.add_argument("--policy", metavar="FILE.py:NAME", help="a policy, as env.rollout takes it (default: random)")
    rollout.add_argument("--video", metavar="FILE", help="record the steps, for instance to out.gif")
    check.add_argument("--episodes", type=int, default=5, help="episodes to play (default: %(default)s)")
    check.add_argument("--steps", type=int, default=500, help="most steps of an episode (default: %(default)s)")
    check.add_argument("--against", metavar="TASK", help="a task that must give the same data")
    return parser


def _list_tasks() -> None:
    """Print the tasks by family, with what to install for each, and their twins."""
    entries = catalog.entries()
    width = max(map(len, TWINS))
    for family, members in itertools.groupby(entries, key=lambda entry: entry.family):
        tasks = list(members)
        print(f"{family or 'registered'}" + (f" (pip install {tasks[0].package})" if tasks[0].package else ""))
        for task in tasks:
            twin = f"{PREFIX}{task.name}" if task.family and task.name in TWINS else ""
            print(f"  {task.name:<{width}}  {twin}".rstrip())
    if all(entry.family != "mpe" for entry in entries):
        print("mpe (pip install mpe2)\n  not installed")
    games = [openspiel.PREFIX + name for name in openspiel.names()]
    print(f"openspiel (pip install {openspiel.PACKAGE})", *(games or ["not installed"]), sep="\n  ")
    listed = {entry.name for entry in entries if entry.family}
    print(f"\nA {PREFIX} name is a twin, which gives the same data sooner (pip install numba).")
    if unlisted := [PREFIX + name for name in TWINS if name not in listed]:
        print("These twins work without their task:", *unlisted, sep="\n  ")
