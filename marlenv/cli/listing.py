"""`marlenv list`."""

import itertools

from marlenv.tasks import catalog


def list_tasks() -> None:
    """Print the tasks by family, with what to install for each."""
    entries = catalog.entries()
    for family, members in itertools.groupby(entries, key=lambda entry: entry.family):
        tasks = list(members)
        print(f"{family or 'registered'}" + (f" (pip install {tasks[0].package})" if tasks[0].package else ""))
        for task in tasks:
            print(f"  {task.name}")
    if all(entry.family != "mpe" for entry in entries):
        print("mpe (pip install mpe2)\n  not installed")
