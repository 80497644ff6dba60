"""`VectorEnv`: many envs as one batch."""

import functools
from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal, cast

import torch
from tensordict import TensorDict, TensorDictBase

from marlenv._errors import ArgumentError, ArgumentTypeError, EnvStateError, WorkerError, require_count
from marlenv.env.base import EnvBase, Ids, usable_device
from marlenv.env.engine import Engine, Selection
from marlenv.env.table import TensorTable
from marlenv.env.tensors import flatten, require_tensordict
from marlenv.layout.options import Options
from marlenv.layout.seeds import SeedLike, seeds_for
from marlenv.pool.backend import Backend, InlineBackend
from marlenv.pool.process import ProcessBackend
from marlenv.pool.supervisor import Supervisor
from marlenv.sim.api import is_env
from marlenv.tasks import recipes


class VectorEnv(EnvBase):
    """Many copies of a PettingZoo env, in this process, in worker processes or on Ray.

    The keys are those of `PettingZooEnv` with a leading `[num_envs]`, and `"env_id"`. With the same
    seed, the data is the same for every backend and number of workers.

    Args:
        task: As for `PettingZooEnv`, or a list of `num_envs` functions that each make an env.
        num_envs: The number of envs.
        parallel: As for `PettingZooEnv`.
        num_workers: 0 runs the envs in this process. Otherwise contiguous blocks of envs go to
            this many workers, or to one each if there are fewer envs.
        backend: What the workers are: `"process"` or `"ray"`.
        worker_timeout: Seconds that a worker may take over one call, start-up aside. None waits
            for ever.
        on_failure: `"raise"` a `WorkerError`, or `"restart"` the lost envs, which report a
            truncated step with `"failed"` True.
        actor_options: Options for each Ray actor, such as `{"num_cpus": 1}`.
        seed: One seed for each env, or an int from which they are derived. Env 0 gets it as it is.
        device: As for `PettingZooEnv`.
        task_kwargs: As for `PettingZooEnv`.
        **kwargs: The other options of `PettingZooEnv`, and arguments for the task.
    """

    def __init__(
        self,
        task: Any,
        num_envs: int,
        parallel: bool | None = None,
        *,
        num_workers: int = 0,
        backend: Literal["process", "ray"] = "process",
        worker_timeout: float | None = 300.0,
        on_failure: Literal["raise", "restart"] = "raise",
        actor_options: Mapping[str, Any] | None = None,
        seed: SeedLike = None,
        device: torch.device | str = "cpu",
        task_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        remake = functools.partial(
            VectorEnv,
            task,
            num_envs,
            parallel,
            num_workers=num_workers,
            backend=backend,
            worker_timeout=worker_timeout,
            on_failure=on_failure,
            actor_options=actor_options,
            device=device,
            task_kwargs=task_kwargs,
            **kwargs,
        )
        num_envs = require_count("num_envs", num_envs)
        num_workers = min(require_count("num_workers", num_workers, minimum=0), num_envs)
        if on_failure not in ("raise", "restart"):
            raise ArgumentError(f"on_failure must be 'raise' or 'restart', not {on_failure!r}.")
        if worker_timeout is not None and not worker_timeout > 0:
            raise ArgumentError(f"worker_timeout must be a positive number of seconds or None, not {worker_timeout}.")
        options = Options.take_from(kwargs)
        tasks = _recipes(task, num_envs, parallel, recipes.task_arguments(task_kwargs, kwargs))
        device, first_seeds = usable_device(device), seeds_for(seed, range(num_envs), num_envs)
        pool = Supervisor(
            tasks,
            options,
            first_seeds,
            _backend(backend, num_workers, actor_options),
            num_workers=max(num_workers, 1),
            timeout=worker_timeout,
            restart=on_failure == "restart",
        )
        self._sent, self._sent_state = TensorTable((num_envs,)), TensorTable((num_envs,))
        super().__init__(Engine(pool, pool.layout, (num_envs,), device), tasks[0].name, seed, remake)

    @property
    def num_envs(self) -> int:
        """The number of envs."""
        return self._engine.num_envs

    @property
    def worker_pids(self) -> list[int]:
        """The process ids of the current workers on this machine, in order."""
        return self._pool.dispatcher.pids if self._engine.is_open else []

    def send(self, tensordict: TensorDictBase) -> None:
        """Start `step_and_maybe_reset` for the envs in `tensordict["env_id"]`, without waiting."""
        selection, state = self._load(tensordict, None)
        given = {key: value for key, value in flatten(tensordict).items() if key[0] != "next"}
        if not self._pool.in_flight:
            self._sent, self._sent_state = TensorTable(self.batch_size), TensorTable(self.batch_size)
        dims = len(selection.batch_size)
        index = selection.ids if dims else selection.ids[0]
        self._sent.replace(index, {key: value.to(self.device) for key, value in given.items()}, dims)
        self._sent_state.replace(index, state, dims)
        self._engine.moves += 1
        self._pool.send(selection.ids)

    def recv(self, min_envs: int = 1, timeout: float | None = None) -> tuple[TensorDict, TensorDict]:
        """Finish the steps of all the envs that are ready, in the order of their ids.

        Args:
            min_envs: Wait until this many are ready, or all that are in flight.
            timeout: The most seconds to wait. After it there may be fewer rows, or none.

        Returns:
            The rows that were sent with their `"next"`, and the inputs to go on from.
        """
        engine, pool = self._engine, self._pool
        min_envs = require_count("min_envs", min_envs, minimum=0)
        if timeout is not None and not timeout >= 0:
            raise ArgumentError(f"timeout must be None or at least 0 seconds, not {timeout}.")
        if not pool.in_flight:
            raise EnvStateError("No env is in flight, so recv has nothing to wait for. Call send first.")
        sent = set(pool.in_flight)
        try:
            ids, restarted = pool.recv(min_envs, timeout)
        except (WorkerError, KeyboardInterrupt):
            engine.unready.update(sent - pool.in_flight)
            raise
        selection = Selection.of(ids)
        state = self._sent_state.get(selection.index)
        stepped = engine.nest(self._sent.get(selection.index), selection.batch_size)
        stepped.set("next", engine.nest(engine.outcomes(selection, restarted) | state, selection.batch_size))
        return stepped, self._following(selection, state, restarted)

    def get_attr(self, name: str, ids: Ids = None) -> list[Any]:
        """An attribute of each env, from the outermost wrapper or env that itself defines it."""
        return self._pool.call(self._select(ids).ids, "get_attr", name)

    def set_attr(self, name: str, value: Any, ids: Ids = None) -> list[None]:
        """Set an existing attribute of each env, where `get_attr` reads it. Restarted envs keep it."""
        return self._pool.call(self._select(ids).ids, "set_attr", name, value)

    def call(self, name: str, *args: Any, ids: Ids = None, **kwargs: Any) -> list[Any]:
        """Call a method of each env, found as by `get_attr`, and return the results."""
        return self._pool.call(self._select(ids).ids, "call_method", name, args, kwargs)

    def render(self, env_id: int = 0) -> Any:
        """What one env's `render` returns. Build the envs with `render_mode=` for that."""
        return self.call("render", ids=require_count("env_id", env_id, minimum=0))[0]

    @property
    def _pool(self) -> Supervisor:
        return cast(Supervisor, self._engine.pool)

    def _select(self, ids: Ids) -> Selection:
        everyone = self._engine.everyone
        chosen = everyone.ids if ids is None else _as_ids(ids)
        selection = everyone if chosen == everyone.ids else Selection.of(chosen)
        if selection is not everyone:
            if unknown := [env_id for env_id in chosen if not 0 <= env_id < self.num_envs]:
                raise ArgumentError(f"There are no envs {unknown}. Ids go from 0 to {self.num_envs - 1}.")
            if len(set(chosen)) < len(chosen):
                repeated = [env_id for env_id, count in Counter(chosen).items() if count > 1]
                raise ArgumentError(f"The ids {repeated} are repeated. Name each env once.")
        if busy := self._pool.in_flight.intersection(chosen):
            raise EnvStateError(f"Envs {sorted(busy)} are in flight. Call recv for them first.")
        return selection

    def _selection_of(self, tensordict: TensorDictBase, ids: Ids) -> Selection:
        require_tensordict(tensordict, "The input")
        own = tensordict.get("env_id", None)
        selection = self._select(own if ids is None else ids)
        if ids is not None and own is not None and _as_ids(own) != selection.ids:
            raise ArgumentError(
                f"ids is {selection.ids}, but the input's rows are those of envs {_as_ids(own)}. "
                "Index the input instead, as in venv.step(td[ids])."
            )
        if len(selection.ids) == 1 and not tensordict.batch_size:  # Such as td[2].
            return Selection(selection.ids, (selection.ids[0], ...), ())
        if tensordict.batch_size != selection.batch_size:
            raise ArgumentError(
                f"The input has batch size {list(tensordict.batch_size)}, but is for {len(selection.ids)} envs. "
                "It needs one row for each, and 'env_id' or ids= unless it is for all."
            )
        return selection


def _as_ids(ids: Any) -> list[int]:
    plain = ids.tolist() if hasattr(ids, "tolist") else ids
    if isinstance(plain, int) or not hasattr(plain, "__iter__"):
        plain = [plain]
    chosen = [one.tolist() if hasattr(one, "tolist") else one for one in plain]
    if any(type(one) is not int for one in chosen):
        raise ArgumentTypeError(f"Env ids must be an int or a flat sequence of ints, not {ids!r}.")
    return chosen


def _recipes(task: Any, num_envs: int, parallel: bool | None, kwargs: dict[str, Any]) -> list[recipes.Task]:
    sources = list(task) if isinstance(task, list | tuple) else [task]
    if any(map(is_env, sources)):
        raise ArgumentTypeError("A VectorEnv builds its own envs. Pass a name, or a function that makes an env.")
    if isinstance(task, list | tuple) and len(task) != num_envs:
        raise ArgumentError(f"task lists {len(task)} factories, but num_envs is {num_envs}. Give one for each env.")
    return [recipes.resolve(source, parallel, kwargs) for source in sources] * (num_envs // len(sources))


def _backend(name: str, num_workers: int, actor_options: Mapping[str, Any] | None) -> Backend[Any]:
    if name not in ("process", "ray"):
        raise ArgumentError(f"backend must be 'process' or 'ray', not {name!r}.")
    if actor_options is not None and name != "ray":
        raise ArgumentError("actor_options is for Ray actors. Pass backend='ray', or leave it out.")
    if not num_workers:
        return InlineBackend()
    if name == "process":
        return ProcessBackend()
    from marlenv.pool.ray import RayBackend

    return RayBackend(actor_options or {})
