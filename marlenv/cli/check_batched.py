"""What `marlenv check` does with a batched env."""

from dataclasses import replace
from typing import Any

import numpy as np

from marlenv.batched.env import BatchedEnv, declaration_of
from marlenv.cli.findings import Findings
from marlenv.cli.frames import frame_faults
from marlenv.cli.traces import Trace, checksums, first_difference
from marlenv.cli.watch import Watch
from marlenv.env.base import driver_of
from marlenv.env.vector import VectorEnv
from marlenv.layout.leaves import Array
from marlenv.layout.options import Options
from marlenv.tasks.recipes import Task
from marlenv.tensors.selection import Selection

_EPISODES = 2  # For each env, so that one of them starts among other envs' games in progress.


def inspect_batched(task: Task, env: BatchedEnv, options: Options, seeds: list[int], findings: Findings) -> None:
    """Play the seeds side by side in `env`, under watch, and then each alone, to see that the games are the same."""
    declaration = declaration_of(env)
    with task.refusing():
        declaration.survey(options)
    while len(seeds) in (1, len(declaration.agents)):  # As many envs as agents would hide a swap of the two.
        seeds = [*seeds, seeds[-1] + 1]
    stated = replace(options, return_state=declaration.state_space is not None)
    other_seeds = [seed + len(seeds) for seed in seeds]
    with _Games(env, stated, seeds, findings) as together, _Games(task.make(), stated, other_seeds, findings) as double:
        double.play(1)
        Watch(env, double.env, findings)
        traces = together.play(_EPISODES, inspect=True)
    if stated != options:  # The env must also do without a `state` to write to.
        with _Games(task.make(), options, seeds[:1], findings) as stateless:
            stateless.play(1)
    if findings.faults.keys().isdisjoint({"generator", "outside", ("rows", "reset"), ("rows", "step")}):
        for seed, trace in zip(seeds, traces, strict=True):
            _play_alone(task, stated, seed, trace, findings)


def _play_alone(task: Task, options: Options, seed: int, among_others: Trace, findings: Findings) -> None:
    with _Games(task.make(), options, [seed], findings) as alone:
        (fresh,), (used,) = alone.play(_EPISODES), alone.play(1)
    if difference := first_difference(fresh, used):
        findings.add_fault(
            "seed",
            f"Seeds do not repeat: two runs with seed {seed} and the same actions differ in {difference}. Draw with "
            "self.random or self.integers alone, and have reset write every array that the last episode changed.",
        )
    elif difference := first_difference(fresh, among_others):
        findings.add_fault(
            "neighbours",
            f"An env's data depends on the other envs: the game with seed {seed} differs in {difference} when it is "
            "played alone. Look for a sum, maximum or `if` over all of ids, a use of num_envs or of an id as a value, "
            "and code that expects ids in order.",
        )


class _Games:
    """One game for each seed, in the rows of `env`."""

    def __init__(self, env: Any, options: Options, seeds: list[int], findings: Findings) -> None:
        self.env, self._seeds, self._findings = env, seeds, findings
        self._venv = VectorEnv(lambda: env, len(seeds), **vars(options))
        self._driver = driver_of(self._venv)
        self._driver.pool.warner.warn = findings.add_fault  # type: ignore[method-assign]

    def __enter__(self) -> "_Games":
        return self

    def __exit__(self, *exception: object) -> None:
        self._venv.close()

    def play(self, episodes: int, *, inspect: bool = False) -> list[Trace]:
        """Play so many episodes in each env. Every other call is for only some of the envs, in a drawn order."""
        driver, count, rng = self._driver, len(self._seeds), np.random.default_rng(0)
        traces: list[Trace] = [[] for _ in self._seeds]
        left, in_part = np.full(count, episodes), False
        self._venv.reset(seed=self._seeds)
        self._record(np.arange(count), traces, inspect)
        while len(ids := rng.permutation(np.flatnonzero(left))):
            ids = ids[: rng.integers(len(ids)) + 1] if (in_part := not in_part) else ids
            selection = Selection.of(ids)
            self._venv.step(self._venv.rand_action(driver.nest(driver.inputs(selection), selection.batch_size)))
            self._findings.steps += len(ids)
            self._record(ids, traces, inspect)
            if len(ended := ids[driver.arrays[("done",)][ids, 0]]):
                left[ended] -= 1
                self._venv.reset(ids=ended.tolist())
                self._record(ended, traces, inspect)
        return traces

    def _record(self, ids: Array, traces: list[Trace], inspect: bool) -> None:
        layout = self._driver.layout
        for row in ids:
            views = {key: array[row, ...] for key, array in self._driver.arrays.items()}
            for topic, message in frame_faults(layout, views) if inspect else ():
                self._findings.add_fault(topic, f"At step {len(traces[row])} with seed {self._seeds[row]}: {message}")
            traces[row].append(checksums(layout, views))
