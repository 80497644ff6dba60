"""Envs pickle as the call that makes a fresh one."""

import pickle
from collections.abc import Callable
from typing import Any

from marlenv._pickling import dumps


def pickled_as(make: Callable[[], Any]) -> tuple[Any, ...]:
    """What `__reduce__` returns for an object that `make` builds again. It may hold lambdas."""
    return _make, (dumps(make),)


def with_options(make: Callable[[], Any], options: list[Any]) -> Any:
    """The env that `make` builds, with these standing reset options."""
    env = make()
    env.set_options(options)
    return env


def _make(recipe: bytes) -> Any:
    return pickle.loads(recipe)()
