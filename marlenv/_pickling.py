"""The pickler for all that holds a user's code: tasks, requests to workers, and saved settings."""

import functools
import io
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle

CachedFunction = type(functools.cache(print))


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Cloudpickle, which also takes the cached functions of a script, notebook or file task. Caches arrive empty."""

    @classmethod
    def dumps(cls, value: Any, bulk: list[Any] | None = None) -> bytes:
        """`value` as bytes, which `pickle.loads` reads. With `bulk`, the memory of its arrays goes there instead."""
        file = io.BytesIO()
        cls(file, protocol=5, buffer_callback=None if bulk is None else bulk.append).dump(value)
        return file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        """How to build `value` again, or `NotImplemented` for the usual way."""
        if type(value) is CachedFunction and not is_importable(value):
            attributes = dict(vars(value))
            return _cached, (attributes["__wrapped__"], attributes.pop("cache_parameters")()), attributes
        if type(value) is functools.cached_property:  # Python 3.11 gives it a lock.
            return functools.cached_property, (value.func,), {"attrname": value.attrname}
        return super().reducer_override(value)


dumps = Pickler.dumps


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


_cached.__module__ = "marlenv.migrate"  # Where pickles look for it.


def _goes_by_name(module: str) -> bool:
    """Whether what a module defines is pickled as its name, for another process to import."""
    by_value = ("__main__", *cloudpickle.list_registry_pickle_by_value())
    return module in sys.modules and not any(f"{module}.".startswith(f"{name}.") for name in by_value)


def is_importable(function: Any) -> bool:
    """Whether another process finds this very function or class under its name."""
    if not _goes_by_name(module := str(getattr(function, "__module__", None))):
        return False
    try:
        return functools.reduce(getattr, function.__qualname__.split("."), sys.modules[module]) is function
    except AttributeError:
        return False
