"""Envs pickle as the call that makes a fresh one."""

import pickle
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from marlenv._pickling import dumps
from marlenv.data.leaves import Array


def pickled_as(make: Callable[[], Any]) -> tuple[Any, ...]:
    """What `__reduce__` returns for an object that `make` builds again. It may hold lambdas."""
    return _make, (dumps(make),)


def with_settings(make: Callable[[], Any], briefing: Mapping[str, Array]) -> Any:
    """The env that `make` builds, with the standing options and `set_attr` values of a `Settings.briefing`."""
    env = make()
    try:
        env._driver.pool.settings.untold[:] = True
        env._driver.pool.settings.follow(briefing)
        env._driver.pool.catch_up(env._driver.everyone.ids)
    except BaseException:
        env.close()
        raise
    return env


def with_options(make: Callable[[], Any], options: list[Any]) -> Any:
    """Pickles of 0.3 and earlier name this function."""
    env = _as_it_was(make)()
    env.set_options(options)
    return env


def _make(recipe: bytes) -> Any:
    return _as_it_was(pickle.loads(recipe))()


def _as_it_was(make: Any) -> Any:
    """A call of `VectorEnv` that 0.3 or earlier pickled, with what it meant then spelled out."""
    if not isinstance(make, partial) or getattr(make.func, "__name__", None) != "VectorEnv":
        return make
    in_process = {} if make.keywords.get("num_workers") else {"backend": "process", "actor_options": None}
    return partial(make, **{"reseed": False, "probe_steps": 0} | make.keywords | in_process)
