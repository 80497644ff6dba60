"""Writing infos: into their slots or, if they have no place in the tensors, towards `env.other_infos()`."""

import copy
import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from marlenv._pickling import dumps
from marlenv.data.accessors import make_writer
from marlenv.data.info_keys import Slots, is_empty
from marlenv.data.leaves import MASK, Arrays, Key, under
from marlenv.data.options import Agent
from marlenv.data.values import Misfit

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


OtherInfo.__module__ = _unpack.__module__ = "marlenv.migrate"  # Where pickles look for them.


def _load(plain: Any, pickled: bytes | None) -> Any:
    try:
        return plain if pickled is None else pickle.loads(pickled)
    except Exception:
        return plain


class InfoWriter:
    """Writes the infos of one agent, or of the env, over views that are all zero.

    What has no slot, or does not fit its slot, goes to `write_other` with its key.
    """

    def __init__(
        self, slots: Slots, views: Arrays, write_other: Callable[[Key, Any], None], *, skip_mask: bool
    ) -> None:
        self._write_other = write_other
        self._skipped = (MASK,) if skip_mask else None
        self._slots = {}
        for key, slot in slots.items():
            values = under(views, "info", *key)
            write = make_writer(slot.space, values, exact=slot.exact)
            self._slots[key] = write, values, views[("info_mask", *key)]

    def __call__(self, info: Any, path: Key = ()) -> None:
        """Write `info`, which lies at `path` in the whole dict."""
        if type(info) is not dict and not isinstance(info, Mapping):
            if not is_empty(info):
                self._write_other(path, info)
            return
        for name, value in info.items():
            key = (*path, str(name))
            if key == self._skipped:
                continue
            slot = self._slots.get(key)
            if slot is None:
                self(value, key)
                continue
            if type(value) is not float and is_empty(value):
                continue
            write, values, present = slot
            try:
                write(value)
            except Misfit:
                for view in values.values():
                    view[...] = 0
                self._write_other(key, value)
            else:
                present[...] = True
