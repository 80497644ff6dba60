"""Every error the package raises. Each also derives from the built-in that fits it."""

import operator
from collections.abc import Iterable
from typing import Any, cast

from marlenv.migrate import load_error


class MarlEnvError(Exception):
    """The base of every error that marlenv raises."""

    __module__ = "marlenv"  # Where pickles look for it.

    def __reduce__(self) -> tuple[Any, ...]:
        kind, args, *state = cast(tuple[Any, ...], super().__reduce__())
        return (
            (load_error, (type(self).__name__, *args), *state) if kind.__module__ == __name__ else (kind, args, *state)
        )


class ArgumentError(MarlEnvError, ValueError):
    """An argument has a value that cannot work."""


class ArgumentTypeError(MarlEnvError, TypeError):
    """An argument is the wrong kind of thing."""


class ActionError(MarlEnvError, ValueError):
    """An action cannot be sent to the env."""


class EnvDataError(MarlEnvError, ValueError):
    """The env returned something that breaks its spaces or PettingZoo's API."""


class EnvStateError(MarlEnvError, RuntimeError):
    """The call does not fit the state that the env is in."""


class EnvAttributeError(MarlEnvError, AttributeError):
    """Neither the env nor its wrappers define a name."""


class SpecKeyError(MarlEnvError, KeyError):
    """A spec has no such key."""


class SnapshotIndexError(MarlEnvError, IndexError):
    """A snapshot has no such game."""


class NotDiscreteError(MarlEnvError, AttributeError):
    """A spec that is not discrete was asked for its number of values."""


class UnknownNameError(ArgumentError, KeyError):
    """A league has no policy of that name."""

    __str__ = Exception.__str__  # KeyError's would put the message in quotes.


class MissingPackageError(MarlEnvError, ImportError):
    """An optional package is not installed."""

    @classmethod
    def of(cls, user: str, cause: ImportError, *packages: str) -> "MissingPackageError":
        """Say that `user` failed on `cause`, and that installing `packages` mends it."""
        return cls(f"{user} needs a missing package ({cause}). Run: pip install {' '.join(packages)}")


class TooLargeError(MarlEnvError, MemoryError):
    """The data asked for does not fit in memory."""


class WorkerError(MarlEnvError, RuntimeError):
    """An env of a `VectorEnv` raised, or its worker died or fell silent.

    The message holds the env's own traceback, where there is one.

    Attributes:
        env_ids: The envs that failed.
        seed: The seed of the episode in which a PettingZoo env failed, or None if it is not known. If several
            failed at once, it is that of the one whose traceback the message holds.
        actions: `{agent: action}` for each step of that episode, up to and including the one that failed, in the
            env's own values. It is empty if the reset failed, and None if they are not known.
    """

    __module__ = "marlenv"  # Where pickles look for it.

    def __init__(
        self,
        message: str,
        env_ids: Iterable[int] = (),
        seed: int | None = None,
        actions: list[dict[Any, Any]] | None = None,
    ) -> None:
        super().__init__(message)
        self.seed, self.actions = seed, actions
        self.env_ids = sorted(map(int, env_ids))


def require_count(name: str, value: object, minimum: int = 1, maximum: int | None = None) -> int:
    """Return `value` as an int, refusing anything but a whole number from `minimum` to `maximum`."""
    try:
        count = operator.index(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
    except TypeError:
        raise ArgumentTypeError(f"{name} must be an int, not {value!r}.") from None
    if count < minimum:
        raise ArgumentError(f"{name} must be at least {minimum}, not {count}.")
    if maximum is not None and count > maximum:
        raise ArgumentError(f"{name} can be at most {maximum:,}, not {count:,}.")
    return count


def require_seconds(name: str, value: Any, *, may_be_zero: bool) -> None:
    """Refuse a timeout that is neither None nor a length of time."""
    if value is None:
        return
    wanted = f"{name} must be None or {'at least' if may_be_zero else 'more than'} 0 seconds, not {value!r}."
    if not hasattr(value, "__float__"):
        raise ArgumentTypeError(wanted)
    if not (value >= 0 if may_be_zero else value > 0):
        raise ArgumentError(wanted)


def require_flag(name: str, value: object) -> bool:
    """Return `value` as a bool, refusing text: "no" and "False" would both count as true."""
    if isinstance(value, str | bytes):
        raise ArgumentTypeError(f"{name} must be True or False, not the string {value!r}.")
    return bool(value)
