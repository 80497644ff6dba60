"""What `marlenv check` does with a batched env."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from marlenv.cli.findings import Findings
from marlenv.cli.frames import frame_faults
from marlenv.cli.oddities import Oddities
from marlenv.cli.traces import Trace, checksums, first_difference
from marlenv.cli.watch import Watch
from marlenv.collect.env.base import driver_of
from marlenv.collect.env.vector import VectorEnv
from marlenv.data.leaves import Array
from marlenv.data.options import Agent, Options
from marlenv.data.selection import Selection
from marlenv.envs.batched.env import BatchedEnv, declaration_of
from marlenv.envs.tasks.recipes import Task

_EPISODES = 2  # For each env, so that one of them starts among other envs' games in progress.


def inspect_batched(task: Task, env: BatchedEnv, options: Options, seeds: list[int], findings: Findings) -> None:
    """Play the seeds side by side in `env`, under watch, and then each alone, to see that the games are the same."""
    declaration = declaration_of(env)
    declaration.survey(options)
    while len(seeds) in (1, len(declaration.agents)):  # As many envs as agents would hide a swap of the two.
        seeds = [*seeds, seeds[-1] + 1]
    stated = replace(options, return_state=declaration.state_space is not None)
    other_seeds = [seed + len(seeds) for seed in seeds]
    with _games(env, stated, seeds, findings) as together, _games(task.make(), stated, other_seeds, findings) as double:
        double.play(1)
        Watch(env, double.env, findings)
        traces = together.play(_EPISODES, inspect=True)
    if stated != options:  # The env must also do without a `state` to write to.
        with _games(task.make(), options, seeds[:1], findings) as stateless:
            stateless.play(1)
    if findings.faults.keys().isdisjoint({"generator", "outside", ("rows", "reset"), ("rows", "step")}):
        for seed, trace in zip(seeds, traces, strict=True):
            _play_alone(task, stated, seed, trace, findings)


def _play_alone(task: Task, options: Options, seed: int, among_others: Trace, findings: Findings) -> None:
    with _games(task.make(), options, [seed], findings) as alone:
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


@contextlib.contextmanager
def _games(env: Any, options: Options, seeds: list[int], findings: Findings) -> Iterator["_Games"]:
    with findings.closing(VectorEnv(lambda: env, len(seeds), **vars(options))) as venv:
        yield _Games(env, venv, seeds, findings)


class _Games:
    """One game for each seed, in the rows of `env`."""

    def __init__(self, env: Any, venv: VectorEnv, seeds: list[int], findings: Findings) -> None:
        self.env, self._venv, self._seeds, self._findings = env, venv, seeds, findings
        self._driver = driver_of(self._venv)
        self._driver.pool.warner.warn = findings.add_fault  # type: ignore[method-assign]

    def play(self, episodes: int, *, inspect: bool = False) -> list[Trace]:
        """Play so many episodes in each env. Every other call is for only some of the envs, in a drawn order."""
        driver, count, rng = self._driver, len(self._seeds), np.random.default_rng(0)
        traces: list[Trace] = [[] for _ in self._seeds]
        left, in_part = np.full(count, episodes), False
        oddities = Oddities(driver.layout, self._findings) if inspect else None
        self._venv.reset(seed=self._seeds)
        self._record(np.arange(count), traces, oddities)
        while len(ids := rng.permutation(np.flatnonzero(left))):
            ids = ids[: rng.integers(len(ids)) + 1] if (in_part := not in_part) else ids
            selection = Selection.of(ids)
            self._venv.step(self._venv.rand_action(driver.nest(driver.inputs(selection), selection.batch_size)))
            self._findings.steps += len(ids)
            self._record(ids, traces, oddities)
            if len(ended := ids[driver.arrays[("done",)][ids, 0]]):
                left[ended] -= 1
                self._venv.reset(ids=ended.tolist())
                self._record(ended, traces, oddities)
        if oddities:
            oddities.conclude()
        return traces

    def _record(self, ids: Array, traces: list[Trace], oddities: Oddities | None) -> None:
        layout = self._driver.layout
        for row in ids:
            views = {key: array[row, ...] for key, array in self._driver.arrays.items()}
            if oddities:
                when = f"At step {len(traces[row])} with seed {self._seeds[row]}"
                oddities.add(row, views, self._asked(row), when)
                for topic, message in frame_faults(layout, views):
                    self._findings.add_fault(topic, f"{when}: {message}")
            traces[row].append(checksums(layout, views))

    def _asked(self, row: int) -> list[Agent]:
        """The agents that the env wants an action from, if they are alive."""
        env, turn_based = self.env, declaration_of(self.env).turn_based
        agents = enumerate(self._driver.layout.env_spec.agents)
        return [agent for place, agent in agents if (env.turn[row] == place if turn_based else env.acts[row, place])]
