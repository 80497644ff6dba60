"""Calling an RLlib class as RLlib does."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from pettingzoo import AECEnv, ParallelEnv

from marlenv.envs.batched.env import BatchedEnv
from marlenv.envs.block import own_copy
from marlenv.envs.other.rllib import is_rllib

_CONFIG = "config"


class EnvConfig(dict[Any, Any]):
    """One env's own copy of a config, with the attributes of RLlib's `EnvContext`.

    Attributes:
        worker_index: 0 in the user's process, and from 1 in workers.
        vector_index: The env's place among those of its process.
        num_workers: The number of workers.
    """

    remote = recreated_worker = False

    def __init__(
        self, config: Mapping[Any, Any], worker_index: int = 0, vector_index: int = 0, num_workers: int = 0
    ) -> None:
        super().__init__((name, own_copy(value)) for name, value in dict(config).items())
        self.worker_index, self.vector_index, self.num_workers = worker_index, vector_index, num_workers


def call_factory(factory: Callable[..., Any], kwargs: Mapping[str, Any], **place: int) -> Any:
    """What `factory` makes of `kwargs`. An RLlib class gets an `EnvConfig` with the attributes in `place`."""
    if not _is_rllib_class(factory):
        return factory(**kwargs)
    parameters = inspect.signature(factory).parameters
    first = next((one for one in parameters.values() if one.kind < one.KEYWORD_ONLY), None)
    name = first.name if first is not None and first.name in kwargs and _CONFIG not in kwargs else _CONFIG
    own = {
        key: EnvConfig(value, **place) if key == name and isinstance(value, Mapping) else own_copy(value)
        for key, value in kwargs.items()
    }
    if first is None or first.name in own.keys() - {name}:
        return factory(**own)
    if name in own and (name == first.name or name not in parameters):
        return factory(own.pop(name), **own)
    if first.default is first.empty and first.kind is not first.VAR_POSITIONAL and name not in own:
        return factory(EnvConfig({}, **place), **own)
    return factory(**own)


def _is_rllib_class(factory: object) -> bool:
    is_foreign = isinstance(factory, type) and not issubclass(factory, AECEnv | ParallelEnv | BatchedEnv)
    return is_foreign and is_rllib(factory)
