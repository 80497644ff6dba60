"""From whatever a user calls a task to a recipe that makes its env, here or in a worker."""

import contextlib
import functools
import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils.conversions import aec_to_parallel, parallel_to_aec

from marlenv._errors import ArgumentError, ArgumentTypeError, MissingPackageError
from marlenv.data.options import Options
from marlenv.envs.batched.env import BatchedEnv, declaration_of
from marlenv.envs.other.adapter import ParallelAdapter, can_play, name_of
from marlenv.envs.other.config import call_factory
from marlenv.envs.other.kinds import adapt
from marlenv.envs.other.openspiel.envs import find_game
from marlenv.envs.other.openspiel.games import PREFIX as OPENSPIEL
from marlenv.envs.other.registry import GymFactory, is_gym_name
from marlenv.envs.pettingzoo.wrappers import is_env, is_parallel, layers
from marlenv.envs.tasks import catalog, mends, twins


@dataclass(frozen=True)
class Task:
    """A recipe for one env."""

    name: str
    factory: catalog.Factory
    kwargs: Mapping[str, Any]
    parallel: bool | None
    entry: catalog.CatalogEntry | None = None

    def may_need_spare(self, options: Options) -> bool:
        """Whether to try a spare first, as far as can be told before any env is made."""
        is_batched = isinstance(self.factory, type) and issubclass(self.factory, BatchedEnv)
        if options.probe_steps == 0 or is_batched:
            return False
        return options.probe_steps is not None or not mends.has_known_keys(self)

    def is_spare(self, env: Any) -> bool:
        """Whether `env`, the first that this task made, is to be tried and closed. If not, it is used."""
        # Converting an env between PettingZoo's APIs may take its outermost wrapper off.
        built = [layer for held in _held(self.factory) if is_built(held) for layer in layers(held)]
        is_users = any(layer is held for held in built for layer in layers(env))
        return not is_users and not isinstance(env, BatchedEnv)

    def make(self, **place: int) -> Any:
        """Build the env, in the API that was asked for. `place` is for an RLlib class's config."""
        try:
            env = call_factory(self.factory, self.kwargs, **place)
        except ImportError as error:
            if self.entry is None:
                raise
            raise self.entry.missing(error) from error
        except TypeError as error:
            if not any(f"unexpected keyword argument {name!r}" in str(error) for name in self.kwargs):
                raise
            raise ArgumentTypeError(
                f"Task {self.name!r} refused its arguments: {error}. "
                "Every keyword that is not an option of marlenv goes to the task; check the spelling."
            ) from error
        if isinstance(env, BatchedEnv):
            return self._require_api(env)
        mends.mend(env)
        if not is_env(env):
            env = adapt(env, self.name)
        _supply(env, unwrapped=env, close=_do_nothing)  # A base class would have.
        return self._convert(env)

    def _require_api(self, env: BatchedEnv) -> BatchedEnv:
        turn_based = declaration_of(env).turn_based
        if self.parallel is not None and self.parallel == turn_based:
            raise ArgumentError(
                f"Task {self.name!r} is {'turn-based' if turn_based else 'simultaneous'}, and a batched env cannot be "
                "converted. Leave parallel= out."
            )
        return env

    def _convert(self, env: Any) -> Any:
        if self.parallel is None or self.parallel == is_parallel(env):
            return env
        if not self.parallel:
            if isinstance(env, ParallelAdapter):
                env.prepare_for_aec()
            _supply(env, metadata={}, render_mode=None)  # The converter needs them.
            return parallel_to_aec(env)
        if not getattr(env, "metadata", {}).get("is_parallelizable"):
            raise ArgumentError(
                f"Task {self.name!r} is turn-based and has no Parallel form (its metadata lacks "
                "'is_parallelizable'). Pass parallel=False."
            )
        return aec_to_parallel(env)


def is_built(thing: object) -> bool:
    """Whether `thing` is an env of any kind, as opposed to a way to make one."""
    return isinstance(thing, BatchedEnv) or is_env(thing) or (can_play(thing) and not callable(thing))


def _held(factory: object) -> list[object]:
    """The objects that a function names. An env among them, as in `lambda: env`, is one that the user has built."""
    if not inspect.isfunction(factory):
        return []
    held = [*(factory.__defaults__ or ()), *map(factory.__globals__.get, factory.__code__.co_names)]
    for cell in factory.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            held.append(cell.cell_contents)
    return held


def _supply(env: Any, **defaults: Any) -> None:
    for name, default in defaults.items():
        if not hasattr(env, name):
            setattr(env, name, default)


def _do_nothing() -> None:
    pass


_do_nothing.__module__ = "marlenv.migrate"  # Where pickles look for it.


def task_arguments(task_kwargs: Mapping[str, Any] | None, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keywords that go to the task."""
    if not isinstance(task_kwargs, Mapping | None) or not all(isinstance(name, str) for name in task_kwargs or ()):
        raise ArgumentTypeError(
            f"task_kwargs must be a dict of the task's arguments by name, such as {{'seed': 3}}, not {task_kwargs!r}."
        )
    if twice := sorted(kwargs.keys() & (task_kwargs or {}).keys()):
        raise ArgumentError(f"{twice} are given both as keywords and in task_kwargs. Give each once.")
    return {**kwargs, **(task_kwargs or {})}


def resolve(task: object, parallel: bool | None, kwargs: Mapping[str, Any]) -> Task:
    """The recipe for a name, an import path, a module, a factory or an env."""
    if parallel not in (None, True, False):
        raise ArgumentTypeError(f"parallel must be True, False or None, not {parallel!r}.")
    if isinstance(task, str) and task.strip().startswith(OPENSPIEL):
        return Task(task.strip(), find_game(task, parallel, kwargs), kwargs, parallel)
    if isinstance(task, str) and is_gym_name(task):
        return Task(task.strip(), GymFactory.named(task), kwargs, parallel)
    if isinstance(task, str) and ":" not in task and not task.endswith(".py"):
        if task.strip().startswith(twins.PREFIX):
            plain, factory, kwargs = twins.find_twin(task, parallel, kwargs)
            return Task(twins.PREFIX + plain, factory, kwargs, parallel)
        entry = catalog.find(task)
        try:
            factories = entry.factories()
        except ImportError as error:
            raise entry.missing(error) from error
        return Task(entry.name, _choose(task, *factories, parallel), kwargs, parallel, entry)

    source = load_object(task) if isinstance(task, str) else task
    name = task if isinstance(task, str) else getattr(source, "__name__", type(source).__name__)
    if is_built(source):
        if kwargs:
            raise ArgumentError(
                f"The env is already built, so it cannot take {sorted(kwargs)}. "
                "Pass its class or a function that makes it, or check the spelling."
            )
        if not isinstance(task, str) and not isinstance(source, BatchedEnv) and not is_env(source):
            name = name_of(source)
        has_own_name = isinstance(source, AECEnv | ParallelEnv)  # The text of any other object may hold its address.
        return Task(str(source) if has_own_name else name, lambda: source, {}, parallel)
    if isinstance(source, ModuleType):
        return Task(name, _choose(name, *catalog.module_factories(source), parallel), kwargs, parallel)
    if callable(source):
        return Task(name, source, kwargs, parallel)
    raise ArgumentTypeError(f"A task is a name, an env or a function that makes one, not a {type(source).__name__}.")


def _choose(
    name: str, aec: catalog.Factory | None, joint: catalog.Factory | None, parallel: bool | None
) -> catalog.Factory:
    factory = (aec or joint) if parallel is False else (joint or aec)
    if factory is None:
        raise ArgumentError(f"Task {name!r} defines neither `env` nor `parallel_env`.")
    return factory


def load_object(path: str, what: str = "Task") -> object:
    """The object named by `package.module:name` or `path/to/file.py:name`. Errors call it `what`."""
    where, _, name = path.rpartition(":")
    if not where or not name:
        raise ArgumentError(f"{what} {path!r} must have the form 'my_pkg.my_env:make' or 'file.py:make'.")
    if not where.endswith(".py") and (where.startswith(".") or "/" in where or "\\" in where):
        raise ArgumentError(
            f"{what} {path!r} names neither a file nor a module. Give a file with its ending, as in "
            f"'path/to/file.py:{name}', or a module by its full name, as in 'my_pkg.my_env:{name}'."
        )
    try:
        module = _load_file(Path(where).resolve()) if where.endswith(".py") else importlib.import_module(where)
    except ModuleNotFoundError as error:
        raise MissingPackageError(
            f"{what} {path!r} cannot be imported: {error}. Install that module or add it to PYTHONPATH."
        ) from error
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        choices = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise ArgumentError(f"{where} has no {name!r}. It has: {', '.join(choices)}.") from None


@functools.cache
def _load_file(file: Path) -> ModuleType:
    place = hashlib.sha256(bytes(file)).hexdigest()[:12]  # The same in each process, as a kernel's cache needs.
    spec = importlib.util.spec_from_file_location(f"_marlenv_task_{place}_{file.stem}", file)
    if spec is None or spec.loader is None or not file.is_file():
        raise ArgumentError(f"There is no file {file}. Give the path from the working directory.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # As for a script, the file's neighbours can be imported.
    spec.loader.exec_module(module)
    cloudpickle.register_pickle_by_value(module)  # Workers cannot import it by this name.
    return module
