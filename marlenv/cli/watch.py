"""Watching what a batched env does to its arrays in each call."""

import contextlib
import functools
import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from marlenv.cli.findings import Findings
from marlenv.cli.traces import global_generators
from marlenv.data.leaves import Array
from marlenv.data.values import Misfit, cast
from marlenv.envs.batched.env import BatchedEnv, declaration_of
from marlenv.envs.batched.sim import named_arrays

_GENERATORS = np.random.Generator | np.random.RandomState | random.Random
_OWN_STREAMS = (
    "so the data depends on num_envs and num_workers. Draw with self.random(ids) or self.integers(ids, limit), "
    "which give each env a stream of its own."
)


class Watch:
    """Stands between marlenv and a built env.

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
            guarded = value.view(_Whole)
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


class _Whole(np.ndarray[Any, Any]):
    """A view of an integer array, which reports each value written to it that it cannot hold."""

    report: Callable[[Misfit], None] | None = None

    def __array_finalize__(self, source: Any) -> None:
        if isinstance(source, _Whole) and np.may_share_memory(self, source):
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
