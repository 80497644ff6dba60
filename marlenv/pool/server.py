"""The far end of a connection: it runs requests on a host, and replies with results, failures and warnings."""

import contextlib
import pickle
import traceback
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from marlenv._errors import ArgumentTypeError, EnvDataError, MarlEnvError
from marlenv._pickling import dumps
from marlenv._warnings import Warner
from marlenv.data.frames import Buffers
from marlenv.data.leaves import Array
from marlenv.envs.pettingzoo.infos import OtherInfo, OtherInfos
from marlenv.pool.host import Host

_PICKLING = "Whatever goes to or comes from a worker must be picklable, and importable there."


class Request(NamedTuple):
    """A call of `Host.<method>`, or else of `Block.<method>`, for some envs of one block. See also `Guest`.

    Attributes:
        parcels: Large values by name, which several workers get. A backend may send each only once.
    """

    method: str
    ids: Array
    arguments: dict[str, Any]
    parcels: Mapping[str, bytes] | None = None


class Guest(Protocol):
    """Code from a layer that needs torch, which a worker imports once it is asked to play batches by itself."""

    def equip(self, *parcels: Any, **orders: Any) -> None:
        """Get ready for a batch, with the list of its parcels and the orders for this worker."""

    def play(self) -> object:
        """Play it."""


@dataclass(frozen=True, eq=False)
class Failure:
    """Why a request failed for some envs.

    Attributes:
        ids: The envs. In a reply, None stands for all those of the request.
        refusal: The error itself, if it was marlenv turning down an argument.
        cause: The exception, if it was raised in this process.
        lost: The envs that a worker took with it, when it died or fell silent.
    """

    ids: Any
    message: str
    refusal: MarlEnvError | None = None
    cause: Exception | None = None
    lost: range = range(0)

    @classmethod
    def of(cls, ids: Array | None, error: Exception) -> "Failure":
        """The failure for an exception."""
        refusal = error if isinstance(error, MarlEnvError) and not isinstance(error, EnvDataError) else None
        trace = "".join(traceback.format_exception(error))
        return cls(ids, f"{type(error).__name__}: {error}\n\n{trace}", refusal, error)

    def __reduce__(self) -> tuple[Any, ...]:
        return Failure, (self.ids, self.message, self.refusal)  # An env's exception may not survive a pickle.


@dataclass
class Reply:
    """The outcome of a request."""

    result: Any = None
    failures: list[Failure] = field(default_factory=list)
    warnings: list[tuple[Hashable, str]] = field(default_factory=list)
    other_infos: Sequence[OtherInfo] = ()


class Server:
    """Serves one block.

    Args:
        find_buffers: Gives the block's buffers, for a `layout`, the block's `envs` and `num_envs` in all.

    Attributes:
        calls: Counts the requests, with those that a guest makes.
        pulse: While a guest plays, the seconds between two signs of life.
    """

    def __init__(self, find_buffers: Callable[..., Buffers]) -> None:
        self.buffers: Buffers | None = None
        self.calls = 0
        self.pulse: float | None = None
        self._find_buffers = find_buffers
        self._guest: Guest | None = None
        self._parcels: dict[str, bytes] = {}
        # The callbacks hold these lists and not the server, so that it is freed as soon as it is dropped.
        failures: list[Failure] = []
        warnings: list[tuple[Hashable, str]] = []
        self._failures, self._warnings = failures, warnings
        self.host = Host(
            Warner(lambda *warning: warnings.append(warning)),
            lambda ids, error: failures.append(Failure.of(ids, error)),
        )

    def handle(self, request: Request) -> Reply:
        """Run a request."""
        method, ids, arguments, parcels = request
        self.calls += 1
        self._failures.clear()
        self.host.other_infos.clear()
        result = None
        try:
            if method == "attach":
                self.buffers = self.buffers or self._find_buffers(**arguments)
                self.host.attach(ids, self.buffers)
            elif method == "store":
                known = {**self._parcels, **(parcels or {})}
                self._parcels = {name: known[name] for name in arguments["names"]}
            elif method == "equip":
                self._equip(**arguments)
            elif method == "play":
                result = self._play(**arguments)
            else:
                result = getattr(self.host if hasattr(Host, method) else self.host.block, method)(ids, **arguments)
        except Exception as error:
            self._failures.append(Failure.of(None, error))
        reply = Reply(result, self._failures[:], self._warnings[:])
        self._warnings.clear()
        if self.host.other_infos and method in ("reset", "step"):
            reply.other_infos = OtherInfos.of(self.host.other_infos)
        return reply

    def serve(self, message: bytes, parcels: Mapping[str, bytes] | None = None, bulk: list[Any] | None = None) -> bytes:
        """`handle`, between pickles. `parcels` came beside the message, and `bulk` takes the reply's arrays."""
        try:
            request: Request = pickle.loads(message)
            return dumps(self.handle(request._replace(parcels=parcels) if parcels else request), bulk)
        except Exception as error:
            return pickle.dumps(_unpicklable(error))

    def close(self) -> None:
        """Close the envs, even if some fail to."""
        with contextlib.suppress(Exception):
            self.host.close()

    def _equip(self, names: list[str], guest: Callable[["Server", range], Guest], envs: range, orders: Any) -> None:
        self._guest = self._guest or guest(self, envs)
        self._guest.equip([self._parcels[name] for name in names], **orders)

    def _play(self, pulse: float) -> object:
        try:
            self.pulse = pulse
            return self._guest and self._guest.play()
        finally:
            self.pulse = None
            self._failures.clear()  # Those were the guest's own requests'.


def pack(request: Request) -> bytes:
    """A request as bytes. Lambdas and classes of a script or notebook travel by value."""
    try:
        return dumps(request)
    except Exception as error:
        raise ArgumentTypeError(
            f"Workers need a task, and arguments, that can be pickled, but: {error}. "
            "Create what cannot be pickled inside the function that makes the env."
        ) from error


def unpack(message: bytes, bulk: Iterable[Any] = ()) -> Reply:
    """The reply that `Server.serve` gave."""
    try:
        return pickle.loads(message, buffers=bulk)  # type: ignore[no-any-return]
    except Exception as error:
        return _unpicklable(error)


def _unpicklable(error: Exception) -> Reply:
    error.add_note(_PICKLING)
    return Reply(failures=[Failure.of(None, error)])
