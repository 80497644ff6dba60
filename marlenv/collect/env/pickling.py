"""Envs pickle as the call that makes a fresh one."""

from collections.abc import Callable, Mapping
from typing import Any

from marlenv._pickling import dumps
from marlenv.data.leaves import Array
from marlenv.migrate import load_call


def pickled_as(make: Callable[[], Any]) -> tuple[Any, ...]:
    """What `__reduce__` returns for an object that `make` builds again. It may hold lambdas."""
    return load_call, (dumps(make),)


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


with_settings.__module__ = "marlenv.migrate"  # Where pickles look for it.
