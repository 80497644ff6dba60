"""The stage, where small leaves wait on their way to the tape.

The tape keeps each env's steps together, so writing one flag of each env would touch a cache line for each.
The stage takes a run of steps as the buffers hold them, a copy for each span, and then turns them all at once.
"""

from collections.abc import Iterable

import numpy as np

from marlenv.layout.frames import Buffers, as_items
from marlenv.layout.leaves import Array, Arrays, Key

_BYTES = 4 << 20  # What stays in the cache.
_LEAST_STEPS = 32  # What makes turning cheap. A short tape gets fewer, so that the stage stays a small part of it.
_FREE = 1 << 14  # Bytes that are too few to count beside any tape.
_SKEW = 64  # Items between the steps of many envs, which would otherwise all fall in one set of the cache.


class Stage:
    """A run of steps of some leaves, for a tape of about `length` steps.

    Attributes:
        count: The steps that it holds. It must be emptied when they fill its `room`.
    """

    def __init__(self, buffers: Buffers, keys: Iterable[Key], length: int) -> None:
        self._layout, self._spans = buffers.current.layout, buffers.current.spans(keys)
        self._current = [buffers.current.items(span) for span in self._spans]
        self._final = [buffers.final.items(span) for span in self._spans]
        step_size = max(1, sum(items.nbytes for items in self._current))
        self.room = min(length, max(_FREE // step_size, min(max(_BYTES // step_size, _LEAST_STEPS), length // 5), 1))
        self._steps = [
            np.empty((self.room + 1, len(items) + _SKEW * (len(items) > _SKEW)), items.dtype)[:, : len(items)]
            for items in self._current
        ]
        self._copies = list(zip(self._steps, self._current, strict=True))
        self.count = 0
        self._finals: list[tuple[int, Array, list[Array]]] = []  # A step, the envs that ended on it, their spans.

    def add(self) -> None:
        """Keep the envs' current frames and actions."""
        for steps, current in self._copies:
            steps[self.count] = current
        self.count += 1

    def add_finals(self, ids: Array, step: int) -> None:
        """Keep the frames that a step ended these envs' episodes on."""
        self._finals.append((step, ids, [final[ids] for final in self._final]))

    def empty(self, tape: Arrays, end: int) -> None:
        """Write the steps into `tape`, up to `end`. Where it has a key under `"next"`, that is the frame after."""
        if not (count := self.count):
            return
        self.add()
        self.count = 0
        for span, steps in zip(self._spans, self._steps, strict=True):
            for key, frames in self._leaves(span, steps[: count + 1].T).items():
                if key in tape:
                    as_items(tape[key], 2)[:, end - count : end] = frames[:, :-1]
                if ("next", *key) in tape:
                    as_items(tape[("next", *key)], 2)[:, end - count : end] = frames[:, 1:]

    def write_finals(self, tape: Arrays, length: int) -> None:
        """Put each final frame under the `"next"` of its step, in a whole tape of `length` steps. This ends its use."""
        self._steps, self._copies = [], []  # Joining the final frames needs the room.
        if not self._finals:
            return
        steps, envs, spans = zip(*self._finals, strict=True)
        places = np.concatenate(envs) * length + np.repeat(steps, list(map(len, envs)))
        for span, pieces in zip(self._spans, zip(*spans, strict=True), strict=True):
            for key, frames in self._leaves(span, np.concatenate(pieces)).items():
                if ("next", *key) in tape:
                    as_items(tape[("next", *key)], 2).reshape(-1)[places] = frames

    def _leaves(self, span: list[Key], items: Array) -> Arrays:
        """The items of each leaf within those of a span."""
        offsets, leaves, raw = self._layout.offsets, self._layout.leaves, items[..., None].view(np.uint8)
        return {
            key: as_items(raw[..., offsets[key] - offsets[span[0]] :][..., : leaves[key].nbytes], items.ndim)
            for key in span
        }
