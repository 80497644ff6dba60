"""The infos that have no place in the tensors, on their way from a sim to `env.other_infos()`."""

import copy
import pickle
from collections.abc import Iterable
from typing import Any, NamedTuple

from marlenv._pickling import dumps
from marlenv.data.options import Agent

_IMMUTABLE = frozenset({str, bytes, bool, int, float, type(None)})

InfoKey = str | tuple[str, ...] | None

Found = dict[tuple[int, int, Agent, InfoKey], Any]
"""Values by the other fields of their `OtherInfo`. An AEC sim may show an info twice in a step, and the last counts."""


class OtherInfo(NamedTuple):
    """One info that has no place in the tensors.

    Attributes:
        env_id: The env that gave it.
        step: The step of the call that gave it or, if a reset gave it, the step that follows that reset.
        agent: The env's own id for the agent, or None at the root.
        key: Its name, a tuple of names if it is nested, or None if the agent's whole info is no dict.
        value: A copy of what the env gave.
    """

    env_id: int
    step: int
    agent: Agent
    key: InfoKey
    value: Any


class OtherInfoWriter:
    """Takes the other infos of one sim.

    Attributes:
        found: Where they go, if anywhere. The sims of a block share it.
        step: 0 in a step and 1 in a reset, as in a step that is followed by a reset.
    """

    def __init__(self) -> None:
        self.found: Found | None = None
        self.env_id = self.step = 0

    def write(self, agent: Agent, path: tuple[str, ...], value: Any) -> None:
        """Keep a copy of the value at `path` in an agent's info."""
        if self.found is not None:
            self.found[self.env_id, self.step, agent, path[0] if len(path) == 1 else path or None] = copy_of(value)


class OtherInfos(list[OtherInfo]):
    """A list that can go to another process whatever its values are. Those that cannot go arrive as text."""

    @classmethod
    def of(cls, found: Found) -> "OtherInfos":
        """What the sims have written."""
        return cls(OtherInfo(*place, value) for place, value in found.items())

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, ([(*info[:-1], *_pack(info.value)) for info in self],)


def shifted(infos: Iterable[OtherInfo], *, envs: int = 0, steps: int = 0) -> list[OtherInfo]:
    """These infos with `envs` added to each env id, and `steps` to each step."""
    return [OtherInfo(env_id + envs, step + steps, agent, key, value) for env_id, step, agent, key, value in infos]


def copy_of(value: Any) -> Any:
    """A copy of `value`, or its `repr` if it cannot be copied."""
    if type(value) in _IMMUTABLE:
        return value
    try:
        return copy.deepcopy(value)
    except Exception:
        return _as_text(value)


def _as_text(value: Any) -> str:
    try:
        return repr(value)
    except Exception:
        return object.__repr__(value)


def _pack(value: Any) -> tuple[Any, bytes | None]:
    """What arrives if nothing is unpickled, and the pickle if there is one."""
    if type(value) in _IMMUTABLE:
        return value, None
    try:
        return f"<{type(value).__qualname__} that could not be unpickled>", dumps(value)
    except Exception:
        return _as_text(value), None


def _unpack(packed: list[tuple[int, int, Agent, InfoKey, Any, bytes | None]]) -> OtherInfos:
    return OtherInfos(OtherInfo(*fields[:4], _load(*fields[4:])) for fields in packed)


def _load(plain: Any, pickled: bytes | None) -> Any:
    try:
        return plain if pickled is None else pickle.loads(pickled)
    except Exception:
        return plain
