"""`marlenv check`: play an env at random, and tell its author what is wrong."""

import textwrap
import warnings
from typing import Any

from marlenv._errors import EnvDataError, MarlEnvError, WorkerError, require_count
from marlenv.cli.checker import Checker
from marlenv.cli.findings import Findings, describe
from marlenv.cli.pettingzoo import PettingZooChecker
from marlenv.data.options import Options
from marlenv.envs.batched.env import BatchedEnv
from marlenv.envs.tasks import recipes


def check(task: str, settings: dict[str, Any], episodes: int, steps: int, against: str | None) -> int:
    """Print what is wrong with a task, and where it differs from the task `against`. Returns the exit status."""
    seed = require_count("seed", settings.pop("seed"), minimum=0)
    seeds, findings, agreement = list(range(seed, seed + episodes)), Findings(), None
    settings.pop("device", None)
    settings.setdefault("max_episode_steps", steps)
    try:
        _inspect(task, dict(settings), seeds, findings)
        if against is not None:
            from marlenv.cli.against import Comparison

            with warnings.catch_warnings(action="ignore"):  # The inspection has told of them.
                agreement = Comparison((task, against), settings, seeds, findings).run()
    except SystemExit as leaving:
        findings.add_fault("stopped", describe(leaving, "as it was built or played"))
    except Exception as caught:
        error = (caught.__cause__ or caught) if isinstance(caught, WorkerError) else caught
        if isinstance(error, EnvDataError):
            findings.add_fault("stopped", str(error))
        elif isinstance(error, MarlEnvError) and not isinstance(caught, WorkerError):
            raise
        else:
            findings.add_fault("stopped", describe(error, "in random play with legal actions"))

    for label, messages in (("FAULT", findings.faults.values()), ("NOTE", findings.notes.values())):
        for message in messages:
            print(f"{label}: {textwrap.indent(message, '  ').strip()}\n")
    if agreement:
        print(agreement)
    count = len(findings.faults)
    print(f"{task}: {count or 'no'} fault{'' if count == 1 else 's'} in {findings.steps:,} random steps.")
    return 1 if count else 0


def _inspect(task: str, settings: dict[str, Any], seeds: list[int], findings: Findings) -> None:
    parallel, options = settings.pop("parallel"), Options.take_from(settings)
    recipe = recipes.resolve(task, parallel, recipes.task_arguments(settings.pop("task_kwargs", None), settings))
    env = recipe.make()
    kind: type[Checker] = PettingZooChecker
    if isinstance(env, BatchedEnv):
        from marlenv.cli.batched import BatchedChecker  # It imports torch, which the other kind does without.

        kind = BatchedChecker
    kind(recipe, options, seeds, findings).run(env)
