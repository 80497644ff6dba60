"""`marlenv list`."""

import itertools

from marlenv.envs.other.openspiel import games as openspiel
from marlenv.envs.tasks import catalog
from marlenv.envs.tasks.twins import PREFIX, TWINS


def list_tasks() -> None:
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
