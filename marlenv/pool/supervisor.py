"""The pool of a `VectorEnv`: envs on any backend, stepped together or apart, restarted if asked."""

import logging
import math
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from marlenv._errors import WorkerError
from marlenv.layout.layout import Layout
from marlenv.layout.options import Options
from marlenv.layout.seeds import RESTARTS, draw_seed, stream
from marlenv.pool.backend import Backend
from marlenv.pool.dispatch import Dispatcher, Results
from marlenv.pool.host import Failure
from marlenv.pool.local import own_copy
from marlenv.pool.lost import mark_failed
from marlenv.tasks.recipes import Task

MAX_RESTARTS = 3
"""How often an env may be restarted without completing a step in between."""

_logger = logging.getLogger("marlenv")

Failures = dict[int, Failure]


class Supervisor:
    """A `Pool` whose envs fail with `WorkerError`, or with `restart` are built again."""

    def __init__(
        self,
        tasks: Sequence[Task],
        options: Options,
        first_seeds: Sequence[int | None],
        backend: Backend[Any],
        *,
        num_workers: int,
        timeout: float | None,
        restart: bool,
    ) -> None:
        self.in_flight: set[int] = set()
        self._tasks, self._options, self._restart = tasks, options, restart
        self._arrived: Results = {}  # Of the steps in flight.
        self._strikes: Counter[int] = Counter()
        self._restart_seeds = [stream(seed, RESTARTS) for seed in first_seeds] if restart else []
        self._rebuilt: set[int] = set()  # Envs whose next reset needs a seed.
        self._settings: dict[str, dict[int, Any]] = {}  # What `set_attr` wrote, for rebuilt envs.
        self.dispatcher = Dispatcher(backend, len(tasks), num_workers, timeout)
        try:
            recipes = {i: (task, options, first_seeds[i], i == 0) for i, task in enumerate(tasks)}
            surveys = self._run_or_raise("build", recipes)
            for env_id in range(1, len(tasks)):
                surveys[0].merge(surveys.pop(env_id), env_id)
            self.layout = Layout(surveys[0], options, env_id=True, failed=restart)
            self.buffers = backend.allocate(self.layout, len(tasks))
            self._run_or_raise("attach", dict.fromkeys(recipes, (self.layout, len(tasks))))
        except BaseException:
            self.dispatcher.close()
            raise
        # A dying worker may leave its rows half written.
        self._last_good = self.buffers.rows.copy() if restart else None

    def reset(self, ids: Sequence[int], seeds: Sequence[int | None], options: Any) -> None:
        """See `Pool.reset`."""
        waiting = dict(zip(ids, seeds, strict=True))
        for env_id, seed in waiting.items():
            if self._restart and seed is not None:
                self._restart_seeds[env_id] = stream(seed, RESTARTS)
        while waiting:
            arguments = {i: (self._reset_seed(i) if seed is None else seed, options) for i, seed in waiting.items()}
            self._rebuilt.difference_update(waiting)
            failures = _failures(self.dispatcher.run("reset", arguments, patient=self._restart))
            self._mend(failures)
            # A new worker's envs are all new, even those that its forerunner had just reset.
            waiting = {i: seed for i, seed in waiting.items() if i in self._rebuilt}

    def step(self, ids: Sequence[int], autoreset: bool) -> list[int]:
        """See `Pool.step`."""
        results = self.dispatcher.run("step", self._prepare(ids, autoreset), patient=self._restart)
        return self._conclude(results, autoreset)

    def send(self, ids: Sequence[int]) -> None:
        """Start a step with autoreset."""
        self.in_flight.update(ids)
        self.dispatcher.submit("step", self._prepare(ids, True), self._arrived)

    def recv(self, min_envs: int, timeout: float | None) -> tuple[list[int], list[int]]:
        """Wait for `min_envs` steps. Returns all the envs that are ready, and those of them that ended."""
        arrived, wanted = self._arrived, min(min_envs, len(self.in_flight))
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while len(arrived) < wanted and (left := deadline - time.monotonic()) > 0:
            if not self._restart and _failures(arrived):
                break
            self.dispatcher.pump(left)
        while self.dispatcher.pump(0):
            pass
        # An error takes the failed envs only. The others wait for the next call.
        results: Results = (not self._restart and _failures(arrived)) or dict(arrived)
        for env_id in results:
            del arrived[env_id]
        self.in_flight.difference_update(results)
        return sorted(results), self._conclude(results, autoreset=True)

    def abandon(self) -> set[int]:
        """Give up the steps in flight. Returns their envs, which need a reset."""
        abandoned, self.in_flight, self._arrived = self.in_flight, set(), {}
        return abandoned

    def call(self, ids: Sequence[int], method: str, *args: Any) -> list[Any]:
        """See `Pool.call`."""
        if self._restart:  # Replace workers that died while idle, so that they cannot fail the call.
            self._mend(_failures(self.dispatcher.run("ping", dict.fromkeys(ids, ()), patient=True)))
        results = self._run_or_raise("call", dict.fromkeys(ids, (method, *args)))
        if self._restart and method == "set_attr":
            self._settings.setdefault(args[0], {}).update(dict.fromkeys(ids, own_copy(args[1])))
        return [results[i] for i in ids]

    def close(self) -> None:
        """See `Pool.close`."""
        self.dispatcher.close()

    def _prepare(self, ids: Sequence[int], autoreset: bool) -> dict[int, tuple[Any, ...]]:
        if self._last_good is not None:
            self._last_good[list(ids)] = self.buffers.rows[list(ids)]
        return dict.fromkeys(ids, (autoreset,))

    def _conclude(self, results: Results, autoreset: bool) -> list[int]:
        """Deal with the results of a step, and return the envs whose episode ended."""
        ended = sorted(env_id for env_id, result in results.items() if result is not None)
        failures = _failures({env_id: results[env_id] for env_id in ended})
        for env_id in [i for i in self._strikes if i in results and i not in failures]:
            del self._strikes[env_id]
        self._mend(failures)
        if failures and self._last_good is not None:
            lost = list(failures)
            rows = self._last_good[lost]
            mark_failed(self.layout, rows)
            (self.buffers.final_rows if autoreset else self.buffers.rows)[lost] = rows
            if autoreset:
                self.reset(lost, [None] * len(lost), None)
        return ended

    def _mend(self, failures: Failures) -> None:
        """Build failed envs again, and their workers if need be. Without `restart`, raise."""
        while failures:
            if not self._restart:
                raise self._error(failures)
            self._strikes.update(failures.keys())
            if hopeless := {i: failure for i, failure in failures.items() if self._strikes[i] > MAX_RESTARTS}:
                raise self._error(hopeless, f"Gave up after {MAX_RESTARTS} restarts without one good step. ")
            _logger.warning("Restarting. %s", self._error(failures))
            failures = self._rebuild(sorted(self.dispatcher.relaunch(failures).union(failures)))

    def _rebuild(self, ids: list[int]) -> Failures:
        self._rebuilt.update(ids)
        stages: list[tuple[str, dict[int, tuple[Any, ...]]]] = [
            ("build", {i: (self._tasks[i], self._options, self._reset_seed(i), False) for i in ids}),
            ("attach", dict.fromkeys(ids, (self.layout, len(self._tasks)))),
        ]
        for name, values in self._settings.items():
            stages.append(("call", {i: ("set_attr", name, values[i]) for i in ids if i in values}))
        failures: Failures = {}
        for method, arguments in stages:
            healthy = {i: args for i, args in arguments.items() if i not in failures}
            failures |= _failures(self.dispatcher.run(method, healthy, patient=True))
        return failures

    def _reset_seed(self, env_id: int) -> int | None:
        return draw_seed(self._restart_seeds[env_id]) if env_id in self._rebuilt else None

    def _run_or_raise(self, method: str, arguments: dict[int, tuple[Any, ...]]) -> Results:
        results = self.dispatcher.run(method, arguments, patient=False)
        if failures := _failures(results):
            raise failures[min(failures)].refusal or self._error(failures)
        return results

    def _error(self, failures: Failures, preface: str = "") -> WorkerError:
        ids = set(failures)
        for env_id, failure in failures.items():
            if failure.worker_lost:
                ids.update(self.dispatcher.block_of(env_id))
        first = failures[min(failures)]
        advice = " Pass on_failure='restart' to survive this." if first.worker_lost and not self._restart else ""
        who = f"Envs {sorted(ids)}" if len(ids) > 1 else f"Env {min(ids)}"
        return WorkerError(f"{preface}{who} failed. {first.message}{advice}", ids)


def _failures(results: Results) -> Failures:
    return {env_id: result for env_id, result in results.items() if type(result) is Failure}
