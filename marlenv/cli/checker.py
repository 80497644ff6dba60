"""`Checker`: what `marlenv check` does with an env of any kind."""

import contextlib
import pickle
import random
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from marlenv.cli.findings import EpisodeNotes, Findings, frame_faults
from marlenv.data.layout import Layout
from marlenv.data.leaves import Arrays, Key, Role
from marlenv.data.options import Agent, Options
from marlenv.envs.tasks.recipes import Task

_UNCOMPARED = (Role.INFO, Role.INFO_MASK, Role.ENV_ID, Role.EPISODE)

Trace = list[dict[Key, int]]
"""For each frame, a checksum of each leaf."""


class Checker(ABC):
    """Plays seeded episodes and inspects each frame, then plays them in other circumstances to see them repeat.

    A subclass says how its kind of env is played, and which circumstances to try.
    """

    def __init__(self, task: Task, options: Options, seeds: list[int], findings: Findings) -> None:
        self.task, self.options, self.seeds, self.findings = task, options, seeds, findings
        self._notes: EpisodeNotes | None = None

    def run(self, env: Any) -> None:
        """Add to the findings. `env` is the first that the task made, and is closed."""
        self._repeat(self._play_first(env))

    @contextlib.contextmanager
    def inspecting(self, layout: Layout) -> Iterator[None]:
        """Inspect the frames that are recorded meanwhile, and at the end note what held in all their games."""
        self._notes = notes = EpisodeNotes(layout, self.findings)
        yield
        self._notes = None
        notes.conclude()

    def record(
        self,
        trace: Trace,
        layout: Layout,
        views: Arrays,
        *,
        game: int,
        seed: int | None,
        asked: Callable[[], Collection[Agent]],
    ) -> None:
        """Add a game's frame to its trace. `asked` gives the agents that the env wants an action from.

        Infos are left out, since they may hold such things as the time.
        """
        if self._notes:
            when = f"At step {len(trace)} with seed {seed}"
            self._notes.add(game, views, asked(), when)
            for topic, message in frame_faults(layout, views):
                self.findings.add_fault(topic, f"{when}: {message}")
        keys = [key for key, leaf in (layout.inputs | layout.rewards).items() if leaf.role not in _UNCOMPARED]
        trace.append({key: zlib.crc32(views[key].tobytes()) for key in keys})

    @abstractmethod
    def _play_first(self, env: Any) -> list[Trace]:
        """Play each seed in `env` while `inspecting`, and close it."""

    @abstractmethod
    def _repeat(self, traces: list[Trace]) -> None:
        """Play the seeds again in new envs, and add a finding where they do not give `traces`."""


def first_difference(one: Trace, other: Trace) -> str | None:
    """The key and the step at which two traces part, if they do."""
    for step, (mine, theirs) in enumerate(zip(one, other, strict=False)):
        for key, checksum in mine.items():
            if theirs[key] != checksum:
                return f"{key} at step {step}"
    return None


def global_generators() -> bytes:
    """The state of Python's and NumPy's global random generators."""
    return pickle.dumps((random.getstate(), np.random.get_state()))
