"""A worker's side of a `Loan`: a pool of its own, over rows that the parent lends it."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from marlenv._errors import WorkerError
from marlenv._warnings import Warner
from marlenv.data.leaves import Array
from marlenv.data.values import name_envs
from marlenv.pool.backend import InlineBackend
from marlenv.pool.dispatch import Dispatcher
from marlenv.pool.server import Failure, Server
from marlenv.pool.supervisor import Supervisor
from marlenv.pool.vector import VectorPool


@dataclass
class Lent:
    """What a worker is lent: its rows of the pool, and its envs' settings and frames where it needs them."""

    rows: dict[str, Any]
    settings: Mapping[str, Array] | None
    frames: list[Array] | None


@dataclass
class Returned:
    """What a worker gives back.

    Attributes:
        rows: Its rows of the pool, after the batch or where an error stopped it.
        result: What its guest made.
    """

    rows: dict[str, Any] = field(default_factory=dict)
    result: Any = None
    error: WorkerError | None = None
    warnings: list[tuple[Hashable, str]] = field(default_factory=list)
    restarts: list[str] = field(default_factory=list)


class Borrower:
    """A worker's side of each batch.

    Attributes:
        pool: A pool of the worker's own envs, in which they fail and are restarted as in the parent's.
    """

    def __init__(self, server: Server, envs: range) -> None:
        assert server.buffers is not None
        layout, self._returned = server.buffers.current.layout, Returned()
        warner = Warner(lambda *warning: self._returned.warnings.append(warning))
        dispatcher = Dispatcher(InlineBackend(server), len(envs), 1, None, warner)
        supervisor = Supervisor(dispatcher, server.host.tasks, layout.options, len(envs), ("failed",) in layout.leaves)
        supervisor.log = lambda message: self._returned.restarts.append(message)
        self.pool = VectorPool(layout, server.buffers, supervisor, warner)
        self.pool.first_id = supervisor.first = envs.start

    def borrow(self, lent: Lent) -> None:
        """Take up the envs where the parent has them."""
        pool = self.pool
        pool.set_rows(slice(0, pool.num_envs), lent.rows)
        if lent.settings is not None:
            pool.settings.follow(lent.settings)
        if lent.frames is not None:
            pool.buffers.current.put(np.arange(pool.num_envs), lent.frames)

    def give_back(self, play: Callable[[], Any]) -> Returned:
        """The rows after `play`, with its result or its error."""
        pool, returned = self.pool, self._returned
        try:
            returned.result = play()
        except WorkerError as error:
            returned.error = WorkerError(str(error), error.env_ids)
        except Exception as error:
            ids = np.arange(pool.num_envs) + pool.first_id
            returned.error = WorkerError(
                f"The policy failed in the worker of {name_envs(ids).lower()}. {Failure.of(None, error).message}", ids
            )
        returned.rows, self._returned = pool.rows(slice(0, pool.num_envs)), Returned()
        return returned
