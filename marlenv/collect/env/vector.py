"""`VectorEnv`: many envs as one batch."""

import functools
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from marlenv._errors import ArgumentError, ArgumentTypeError, EnvStateError, require_count, require_seconds
from marlenv._limits import MAX_ENVS, MAX_WORKERS
from marlenv._warnings import Warner
from marlenv.collect.driver import Driver
from marlenv.collect.env.base import EnvBase, Ids
from marlenv.data.chance.seeds import SeedLike, seeds_for
from marlenv.data.leaves import Array
from marlenv.data.options import Options
from marlenv.data.selection import Selection, as_ids, require_ids, same_ids
from marlenv.data.table import TensorTable
from marlenv.data.tensors import flatten, require_tensordict, usable_device
from marlenv.data.transfer import index_on, move
from marlenv.envs.tasks import recipes
from marlenv.pool.dispatch import Backend, Dispatcher
from marlenv.pool.host import Host
from marlenv.pool.pool import Pool
from marlenv.pool.process import ProcessBackend
from marlenv.pool.settings import objects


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

    __module__ = "marlenv"  # Where pickles look for it.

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
        num_envs = require_count("num_envs", num_envs, maximum=MAX_ENVS)
        num_workers = min(require_count("num_workers", num_workers, minimum=0), num_envs)
        require_count("num_workers", num_workers, minimum=0, maximum=MAX_WORKERS)
        if on_failure not in ("raise", "restart"):
            raise ArgumentError(f"on_failure must be 'raise' or 'restart', not {on_failure!r}.")
        require_seconds("worker_timeout", worker_timeout, may_be_zero=False)
        options = Options.take_from(kwargs)
        remake = functools.partial(remake, **vars(options))  # A pickle keeps them, should a default change.
        tasks = _recipes(task, num_envs, parallel, recipes.task_arguments(task_kwargs, kwargs))
        device, first_seeds = usable_device(device), seeds_for(seed, np.arange(num_envs), num_envs)
        where, restart = _where(backend, num_workers, actor_options, worker_timeout), on_failure == "restart"
        dispatcher = Dispatcher(
            where, range(num_envs), Warner(), num_workers=num_workers, timeout=worker_timeout, restart=restart
        )
        pool = Pool.build(dispatcher, tasks, options, first_seeds)
        self._sent, self._sent_state = TensorTable((num_envs,)), TensorTable((num_envs,))
        super().__init__(Driver(pool, tasks.tolist(), device), seed, remake)

    @property
    def num_envs(self) -> int:
        """The number of envs."""
        return self._driver.num_envs

    @property
    def worker_pids(self) -> list[int]:
        """The process ids of the current workers on this machine, in order."""
        return self._driver.pool.pids if self._driver.is_open else []

    def send(self, tensordict: TensorDictBase) -> None:
        """Start `step_and_maybe_reset` for the envs in `tensordict["env_id"]`, without waiting."""
        with self._driver.pool.claim(), torch.no_grad():  # The tables outlive the step, and must not keep its graph.
            pool = self._driver.pool
            selection, state = self._load(tensordict, None)
            given = move({key: value for key, value in flatten(tensordict).items() if key[0] != "next"}, self.device)
            if not len(pool.in_flight):
                self._sent, self._sent_state = TensorTable(self.batch_size), TensorTable(self.batch_size)
            index, dims = index_on(selection.index, self.device), len(selection.batch_size)
            self._sent.replace(index, given, dims)
            self._sent_state.replace(index, state, dims)
            pool.send(selection.ids)

    def recv(self, min_envs: int = 1, timeout: float | None = None) -> tuple[TensorDict, TensorDict]:
        """Finish the steps of all the envs that are ready, in the order of their ids.

        Args:
            min_envs: Wait until this many are ready, or all that are in flight.
            timeout: The most seconds to wait. After it there may be fewer rows, or none.

        Returns:
            The rows that were sent with their `"next"`, and the inputs to go on from.
        """
        min_envs = require_count("min_envs", min_envs, minimum=0)
        require_seconds("timeout", timeout, may_be_zero=True)
        with self._driver.pool.claim():
            if not len(self._driver.pool.in_flight):
                raise EnvStateError("No env is in flight, so recv has nothing to wait for. Call send first.")
            ids, restarted = self._driver.pool.recv(min_envs, timeout)
            selection, index = Selection.of(ids), index_on(ids, self.device)
            stepped, state = self._driver.nest(self._sent.get(index), selection.batch_size), self._sent_state.get(index)
            outcome, following = self._results(selection, state, restarted)
            return stepped.set("next", outcome), following

    def get_attr(self, name: str, ids: Ids = None) -> list[Any]:
        """An attribute of each env, from the outermost wrapper or env that itself defines it."""
        with self._driver.pool.claim():
            return self._driver.pool.ask("get_attr", self._select(ids).ids, name=name)

    def set_attr(self, name: str, value: Any, ids: Ids = None) -> list[None]:
        """Set an existing attribute of each env, where `get_attr` reads it. Restarted envs keep it."""
        with self._driver.pool.claim():
            chosen = self._select(ids).ids
            self._driver.pool.set_attr(chosen, name, value)
            return [None] * len(chosen)

    def call(self, name: str, *args: Any, ids: Ids = None, **kwargs: Any) -> list[Any]:
        """Call a method of each env, found as by `get_attr`, and return the results."""
        with self._driver.pool.claim():
            return self._driver.pool.ask("call", self._select(ids).ids, name=name, args=args, kwargs=kwargs)

    def render(self, env_id: int = 0) -> Any:
        """What one env's `render` returns. Build the envs with `render_mode=` for that."""
        return self.call("render", ids=require_count("env_id", env_id, minimum=0))[0]

    def _choose(self, ids: Ids, *, distinct: bool = True) -> Selection:
        everyone = self._driver.everyone
        chosen = everyone.ids if ids is None else as_ids(ids)
        if same_ids(chosen, everyone.ids):
            return everyone
        require_ids(chosen, self.num_envs, distinct=distinct)
        return Selection.of(chosen)

    def _selection_of(self, tensordict: TensorDictBase, ids: Ids) -> Selection:
        require_tensordict(tensordict, "The input")
        own = tensordict.get("env_id", None)
        selection = self._select(own if ids is None else ids)
        if ids is not None and own is not None and not same_ids(as_ids(own), selection.ids):
            raise ArgumentError(
                f"ids is {selection.ids.tolist()}, but the input's rows are those of envs {as_ids(own).tolist()}. "
                "Index the input instead, as in venv.step(td[ids])."
            )
        if len(selection.ids) == 1 and not tensordict.batch_size:  # Such as td[2].
            return Selection.alone(int(selection.ids[0]))
        if tensordict.batch_size != selection.batch_size:
            raise ArgumentError(
                f"The input has batch size {list(tensordict.batch_size)}, but is for {len(selection.ids)} envs. "
                "It needs one row for each, and 'env_id' or ids= unless it is for all."
            )
        return selection


def _recipes(task: Any, num_envs: int, parallel: bool | None, kwargs: dict[str, Any]) -> Array:
    sources = list(task) if isinstance(task, list | tuple) else [task]
    if any(map(recipes.is_built, sources)):
        raise ArgumentTypeError("A VectorEnv builds its own envs. Pass a name, or a function that makes an env.")
    if isinstance(task, list | tuple) and len(task) != num_envs:
        raise ArgumentError(f"task lists {len(task)} factories, but num_envs is {num_envs}. Give one for each env.")
    distinct = {id(source): source for source in sources}  # One that is listed twice gets one spare.
    resolved = {key: recipes.resolve(source, parallel, kwargs) for key, source in distinct.items()}
    return objects(resolved[id(source)] for source in sources).repeat(num_envs // len(sources))


def _where(
    name: str, num_workers: int, actor_options: Mapping[str, Any] | None, timeout: float | None
) -> Host | Backend[Any]:
    """Where the envs run: on a host in this process, or in the workers of a backend."""
    if name not in ("process", "ray"):
        raise ArgumentError(f"backend must be 'process' or 'ray', not {name!r}.")
    if actor_options is not None and name != "ray":
        raise ArgumentError("actor_options is for Ray actors. Pass backend='ray', or leave it out.")
    if not num_workers:
        if name == "ray":
            raise ArgumentError("backend='ray' needs workers. Pass num_workers, or leave backend out.")
        return Host()
    if name == "process":
        return ProcessBackend(num_workers)
    from marlenv.pool.ray import RayBackend

    return RayBackend(actor_options or {}, timeout)
