"""`BatchTool`: the base of the tools that carry a state from batch to batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch
from tensordict import TensorDict, TensorDictBase

from marlenv._locks import Lock
from marlenv.collect.saving.format import stamp, unstamp
from marlenv.migrate import tool_attributes
from marlenv.train.steps import Steps

State = TypeVar("State")

Writes = Sequence[Callable[[], None]]
"""Changes in place that complete a new state, to arrays too large to copy. They cannot fail, and may be repeated."""


class BatchTool(ABC, Generic[State]):
    """Takes consecutive batches. Threads take turns.

    A call works out the next state without changing the current one, and commits it in one assignment. So neither an
    error, Ctrl-C nor a signal handler ever finds half of a batch in the state.
    """

    _KIND: ClassVar[str]  # The name in its saved states.
    _FIELDS: ClassVar[tuple[str, ...]]  # What a saved state of any format has.
    _committed: tuple[State, Writes]

    def __init__(self) -> None:
        self._lock = Lock()
        self._committed = self._empty_state(), ()

    def __call__(self, batch: TensorDictBase) -> TensorDict:
        """The turns or episodes that end in `batch`, ordered by env and time. There may be none."""
        with self._lock.claim(), torch.no_grad():
            result, state, writes = self._process(self._state(), Steps(batch))
            self._committed = state, writes
            self._state()
            return result

    def reset(self) -> None:
        """Drop the turns or episodes under way."""
        with self._lock.claim():
            self._committed = self._empty_state(), ()

    def state_dict(self) -> dict[str, Any]:
        """A copy of the turns or episodes under way, for `torch.save`."""
        with self._lock.claim():
            return stamp(self._KIND, self._to_fields(self._state()))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take up the turns or episodes under way in a `state_dict`, in place of those held."""
        fields = unstamp(state, self._KIND, self._FIELDS)
        self._require_settings(fields)
        with self._lock.claim():
            self._committed = self._from_fields(fields), ()

    def __getstate__(self) -> dict[str, Any]:
        with self._lock.claim():
            settings = {name: value for name, value in vars(self).items() if name not in ("_lock", "_committed")}
            return settings | {"_fields": self._to_fields(self._state())}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        attributes = tool_attributes(self._KIND, stored)
        fields = attributes.pop("_fields")
        vars(self).update(attributes, _lock=Lock())
        self._committed = self._empty_state() if fields is None else self._from_fields(fields), ()

    def _after(self, steps: Steps) -> tuple[TensorDict, Self]:
        """The result for a batch, and a tool that has taken it. This one is as it was until that one is used."""
        result, state, writes = self._process(self._state(), steps)
        successor = object.__new__(type(self))
        vars(successor).update(vars(self), _committed=(state, writes))
        return result, successor

    def _state(self) -> State:
        """The committed state, once its writes are done."""
        state, writes = self._committed
        if writes:
            for write in writes:
                write()
            self._committed = state, ()
        return state

    def _require_settings(self, fields: Mapping[str, Any]) -> None:
        """Refuse a saved state that does not fit this tool's settings."""

    @abstractmethod
    def _empty_state(self) -> State:
        """The state before the first batch."""

    @abstractmethod
    def _process(self, state: State, steps: Steps) -> tuple[TensorDict, State, Writes]:
        """The result for a batch, the next state and its writes. `state` must still hold what it held."""

    @abstractmethod
    def _to_fields(self, state: State) -> dict[str, Any]:
        """A copy of `state` as plain values. Part of the stored format."""

    @abstractmethod
    def _from_fields(self, fields: Mapping[str, Any]) -> State:
        """A state with a copy of what `_to_fields` returned."""
