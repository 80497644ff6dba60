"""What `marlenv check` does with a batched env."""

import contextlib
import functools
import pickle
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from marlenv.cli.checker import Checker, Trace, first_difference, global_generators
from marlenv.cli.findings import Findings
from marlenv.collect.env.base import driver_of
from marlenv.collect.env.vector import VectorEnv
from marlenv.data.leaves import Array
from marlenv.data.options import Agent, Options
from marlenv.data.selection import Selection
from marlenv.data.values import Misfit, cast
from marlenv.envs.batched.env import BatchedEnv, declaration_of
from marlenv.envs.batched.sim import named_arrays

_EPISODES = 2  # For each env, so that one of them starts among other envs' games in progress.
_GENERATORS = np.random.Generator | np.random.RandomState | random.Random
_OWN_STREAMS = (
    "so the data depends on num_envs and num_workers. Draw with self.random(ids) or self.integers(ids, limit), "
    "which give each env a stream of its own."
)


class BatchedChecker(Checker):
    """Plays the seeds side by side, with a monitor on the env's arrays, and repeats each of them alone."""

    def _play_first(self, env: Any) -> list[Trace]:
        declaration, given = declaration_of(env), self.options
        declaration.survey(given)
        while len(self.seeds) in (1, len(declaration.agents)):  # As many envs as agents would hide a swap of the two.
            self.seeds = [*self.seeds, self.seeds[-1] + 1]
        self.options = replace(given, return_state=declaration.state_space is not None)
        other_seeds = [seed + len(self.seeds) for seed in self.seeds]
        with (
            self._games(env, self.options, self.seeds) as together,
            self._games(self.task.make(), self.options, other_seeds) as double,
        ):
            double.play(1)
            ArrayMonitor(env, double.env, self.findings)
            with self.inspecting(together.layout):
                traces = together.play(_EPISODES)
        if self.options != given:  # The env must also do without a `state` to write to.
            with self._games(self.task.make(), given, self.seeds[:1]) as stateless:
                stateless.play(1)
        return traces

    def _repeat(self, traces: list[Trace]) -> None:
        if self.findings.faults.keys().isdisjoint({"generator", "outside", ("rows", "reset"), ("rows", "step")}):
            for seed, trace in zip(self.seeds, traces, strict=True):
                self._play_alone(seed, trace)

    def _play_alone(self, seed: int, among_others: Trace) -> None:
        with self._games(self.task.make(), self.options, [seed]) as alone:
            (fresh,), (used,) = alone.play(_EPISODES), alone.play(1)
        if difference := first_difference(fresh, used):
            self.findings.add_fault(
                "seed",
                f"Seeds do not repeat: two runs with seed {seed} and the same actions differ in {difference}. Draw "
                "with self.random or self.integers alone, and have reset write every array that the last episode "
                "changed.",
            )
        elif difference := first_difference(fresh, among_others):
            self.findings.add_fault(
                "neighbours",
                f"An env's data depends on the other envs: the game with seed {seed} differs in {difference} when it "
                "is played alone. Look for a sum, maximum or `if` over all of ids, a use of num_envs or of an id as a "
                "value, and code that expects ids in order.",
            )

    @contextlib.contextmanager
    def _games(self, env: Any, options: Options, seeds: list[int]) -> Iterator["_Games"]:
        with self.findings.closing(VectorEnv(lambda: env, len(seeds), **vars(options))) as venv:
            yield _Games(self, env, venv, seeds)


class _Games:
    """One game for each seed, in the rows of `env`."""

    def __init__(self, checker: Checker, env: Any, venv: VectorEnv, seeds: list[int]) -> None:
        self._checker, self.env, self._venv, self._seeds = checker, env, venv, seeds
        self._driver = driver_of(self._venv)
        self.layout = self._driver.layout
        self._driver.pool.warner.warn = checker.findings.add_fault  # type: ignore[method-assign]

    def play(self, episodes: int) -> list[Trace]:
        """Play so many episodes in each env. Every other call is for only some of the envs, in a drawn order."""
        driver, count, rng = self._driver, len(self._seeds), np.random.default_rng(0)
        traces: list[Trace] = [[] for _ in self._seeds]
        left, in_part = np.full(count, episodes), False
        self._venv.reset(seed=self._seeds)
        self._record(np.arange(count), traces)
        while len(ids := rng.permutation(np.flatnonzero(left))):
            ids = ids[: rng.integers(len(ids)) + 1] if (in_part := not in_part) else ids
            selection = Selection.of(ids)
            self._venv.step(self._venv.rand_action(driver.nest(driver.inputs(selection), selection.batch_size)))
            self._checker.findings.steps += len(ids)
            self._record(ids, traces)
            if len(ended := ids[driver.arrays[("done",)][ids, 0]]):
                left[ended] -= 1
                self._venv.reset(ids=ended.tolist())
                self._record(ended, traces)
        return traces

    def _record(self, ids: Array, traces: list[Trace]) -> None:
        for row in ids:
            views = {key: array[row, ...] for key, array in self._driver.arrays.items()}
            asked = functools.partial(self._asked, row)
            self._checker.record(traces[row], self.layout, views, game=row, seed=self._seeds[row], asked=asked)

    def _asked(self, row: int) -> list[Agent]:
        """The agents that the env wants an action from, if they are alive."""
        env, turn_based = self.env, declaration_of(self.env).turn_based
        agents = enumerate(self._driver.layout.env_spec.agents)
        return [agent for place, agent in agents if (env.turn[row] == place if turn_based else env.acts[row, place])]


class ArrayMonitor:
    """Checks what each `reset` and `step` of a built env does to its arrays.

    Args:
        double: Another such env, in the middle of other games. It is handed the arrays before each step, and so
            does what the env does unless something outside them matters.
    """

    def __init__(self, env: BatchedEnv, double: BatchedEnv, findings: Findings) -> None:
        self._env, self._double, self._findings = env, double, findings
        self._arrays, self._doubles = dict(named_arrays(env)), dict(named_arrays(double))
        self._reset, self._step = env.reset, env.step
        if not declaration_of(env).compiled:  # What a kernel writes does not pass through Python.
            for name in {name.partition("[")[0] for name in self._arrays} - {"rng"}:
                self._guard(vars(env), name, name)
        step = self._step_both if declaration_of(env).restorable else functools.partial(self._call, "step", self._step)
        vars(env).update(reset=functools.partial(self._call, "reset", self._reset), step=step)

    def _guard(self, holder: dict[Any, Any], key: Any, name: str) -> None:
        value = holder[key]
        for inner in value if isinstance(value, dict) else ():
            self._guard(value, inner, f"{name}[{inner!r}]")
        if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
            guarded = value.view(_CheckedIntegers)
            guarded.report = lambda misfit: self._findings.add_fault(
                ("dtype", name),
                f"The env writes {misfit.given} to self.{name}, but {misfit.expected}, so NumPy changes it. "
                "Give the array another dtype, or convert the value yourself with astype.",
            )
            dict.__setitem__(holder, key, guarded)

    def _step_both(self, ids: Array) -> Any:
        for name, array in self._arrays.items():
            self._doubles[name][...] = array
        result = self._call("step", self._step, ids.copy())
        if "generator" not in self._findings.faults and (outcome := self._step_double(ids)):
            mine, theirs = _attributes(self._env), _attributes(self._double)
            suspects = ", ".join(f"self.{name}" for name in mine if mine[name] != theirs.get(name))
            self._findings.add_fault(
                "outside",
                f"The env keeps state outside its arrays{f' (look at {suspects})' if suspects else ''}: another "
                f"instance with the same arrays and actions {outcome}. Snapshots and restarts would lose that state. "
                "Declare it in arrays=, or pass restorable=False if it cannot lie there.",
            )
        return result

    def _step_double(self, ids: Array) -> str | None:
        """What the double does differently, if anything."""
        try:
            self._double.step(ids)
        except Exception as error:
            return f"raised {error!r}"
        changed = (name for name, array in self._arrays.items() if array.tobytes() != self._doubles[name].tobytes())
        return next((f"wrote other values to self.{name}" for name in changed), None)

    def _call(self, method: str, call: Callable[..., Any], ids: Array, *arguments: Any) -> Any:
        others = np.setdiff1d(np.arange(self._env.num_envs), ids)
        before, generators = {name: array[others] for name, array in self._arrays.items()}, self._generators()
        result = call(ids, *arguments)
        written = [name for name, rows in before.items() if rows.tobytes() != self._arrays[name][others].tobytes()]
        if written:
            self._findings.add_fault(
                ("rows", method),
                f"{method} changed rows of {', '.join(f'self.{name}' for name in written)} that are not in ids. Those "
                "envs are in other games, or are not being stepped. Index every write and every draw with ids.",
            )
        for name, state in self._generators().items():
            if state != generators.get(name):
                self._findings.add_fault("generator", f"All envs draw from one generator, {name}, {_OWN_STREAMS}")
        return result

    def _generators(self) -> dict[str, bytes]:
        own = {f"self.{name}": value for name, value in vars(self._env).items() if isinstance(value, _GENERATORS)}
        return {name: pickle.dumps(value) for name, value in own.items()} | {"a global one": global_generators()}


class _CheckedIntegers(np.ndarray[Any, Any]):
    """A view of an integer array, which reports each value written to it that it cannot hold."""

    report: Callable[[Misfit], None] | None = None

    def __array_finalize__(self, source: Any) -> None:
        if isinstance(source, _CheckedIntegers) and np.may_share_memory(self, source):
            self.report = source.report

    def __array_wrap__(self, result: Any, *_context: Any) -> Any:
        """What is computed from it is a plain array or number."""
        return result if result is self else result.view(np.ndarray)[()]

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, value)
        try:
            cast(value, np.shape(value), self.dtype)
        except Misfit as misfit:
            if self.report:
                self.report(misfit)


def _attributes(env: BatchedEnv) -> dict[str, bytes]:
    """The env's own attributes, as far as they can be compared."""
    found = {}
    for name, value in BatchedEnv.__getstate__(env).items():
        with contextlib.suppress(Exception):
            found[name] = pickle.dumps(value)
    return {name: value for name, value in found.items() if name not in ("_declaration", "reset", "step")}
