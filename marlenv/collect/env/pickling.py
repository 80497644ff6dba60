"""Envs pickle as the call that makes a fresh one."""

from collections.abc import Callable, Mapping
from typing import Any

from marlenv._pickling import dumps
from marlenv.data.leaves import Array
from marlenv.migrate import load_call


def pickled_as(make: Callable[[], Any]) -> tuple[Any, ...]:
    """What `__reduce__` returns for an object that `make` builds again. It may hold lambdas."""
    return load_call, (dumps(make),)


def with_settings(make: Callable[[], Any], settings: Mapping[str, Array]) -> Any:
    """The env that `make` builds, with the standing options and `set_attr` values from `Settings.of_envs`."""
    env = make()
    try:
        env._driver.pool.replace_settings(settings)
    except BaseException:
        env.close()
        raise
    return env


with_settings.__module__ = "marlenv.migrate"  # Where pickles look for it.
