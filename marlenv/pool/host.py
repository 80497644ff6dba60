"""The far end of a link: it runs requests on an in-process pool, and reports each env's failure."""

import contextlib
import pickle
import traceback
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from marlenv._errors import ArgumentTypeError, EnvDataError, EnvStateError, MarlEnvError
from marlenv._warnings import Warner
from marlenv.layout.layout import Layout
from marlenv.layout.survey import Survey
from marlenv.pool.base import Buffers
from marlenv.pool.local import LocalPool

Request = tuple[str, dict[int, tuple[Any, ...]]]
"""A method of `Host`, and the arguments to call it with for each env."""


@dataclass(frozen=True)
class Failure:
    """Why a request failed for an env.

    Attributes:
        refusal: The error itself, if it was marlenv turning down an argument.
        worker_lost: The worker died or fell silent, and took all its envs with it.
    """

    message: str
    refusal: MarlEnvError | None = None
    worker_lost: bool = False

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        """The failure for an exception."""
        refusal = error if isinstance(error, MarlEnvError) and not isinstance(error, EnvDataError) else None
        trace = "".join(traceback.format_exception(error))
        return cls(f"{type(error).__name__}: {error}\n\n{trace}", refusal)


@dataclass
class Reply:
    """The outcome of a request: each env's result or failure, and any warnings."""

    results: dict[int, Any] = field(default_factory=dict)
    otherwise: Failure | None = None  # The result of the envs that `results` leaves out.
    notes: list[tuple[Hashable, str]] = field(default_factory=list)


class Host:
    """Serves a block of envs.

    Args:
        make_buffers: Gives the buffers for a layout and a number of envs.
    """

    def __init__(self, make_buffers: Callable[[Layout, int], Buffers]) -> None:
        self.buffers: Buffers | None = None
        self._make_buffers = make_buffers
        self._notes: list[tuple[Hashable, str]] = []
        self._pool = LocalPool(Warner(lambda *note: self._notes.append(note)))
        self._started: set[int] = set()

    def handle(self, request: Request) -> Reply:
        """Run a request. One env's exception does not keep the others from running."""
        method, arguments = getattr(self, f"_{request[0]}"), request[1]
        results = {}
        for env_id, args in arguments.items():
            try:
                if (result := method(env_id, *args)) is not None:
                    results[env_id] = result
            except Exception as error:
                results[env_id] = Failure.of(error)
        notes, self._notes = self._notes, []
        return Reply(results, notes=notes)

    def serve(self, message: bytes) -> bytes:
        """`handle`, between pickles."""
        try:
            return cloudpickle.dumps(self.handle(pickle.loads(message)))  # type: ignore[no-any-return]
        except Exception as error:
            error.add_note("Whatever goes to or comes from a worker must be picklable, and importable there.")
            return pickle.dumps(Reply(otherwise=Failure.of(error)))

    def close(self) -> None:
        """Close the envs, even if some fail to."""
        for env_id in list(self._pool.envs):
            self._discard(env_id)

    def _discard(self, env_id: int) -> None:
        self._started.discard(env_id)
        with contextlib.suppress(Exception):
            self._pool.discard(env_id)

    def _build(self, env_id: int, *args: Any) -> Survey:
        self._discard(env_id)
        return self._pool.build(env_id, *args)

    def _attach(self, env_id: int, layout: Layout, num_envs: int) -> None:
        self.buffers = self.buffers or self._make_buffers(layout, num_envs)
        self._pool.attach(env_id, layout, self.buffers)

    def _reset(self, env_id: int, seed: int | None, options: Any) -> None:
        self._pool.reset((env_id,), (seed,), options)
        self._started.add(env_id)

    def _step(self, env_id: int, autoreset: bool) -> bool | None:
        if env_id not in self._started:
            raise EnvStateError("The episode was lost when its worker was restarted.")
        return True if self._pool.step((env_id,), autoreset) else None

    def _ping(self, env_id: int) -> None:
        """Answer, to show that the worker is alive."""

    def _call(self, env_id: int, method: str, *args: Any) -> Any:
        return self._pool.call((env_id,), method, *args)[0]


def pack(request: Request) -> bytes:
    """A request as bytes. Lambdas and classes of a script or notebook travel by value."""
    try:
        return cloudpickle.dumps(request)  # type: ignore[no-any-return]
    except Exception as error:
        raise ArgumentTypeError(
            f"Workers need a task, and arguments, that can be pickled, but: {error}. "
            "Create what cannot be pickled inside the function that makes the env."
        ) from error
