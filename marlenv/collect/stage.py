"""The stage, where small leaves wait on their way to the tape.

The tape keeps each env's steps together, so writing one flag of each env would touch a cache line for each.
The stage takes a run of steps as the buffers hold them, a copy for each span, and then turns them all at once.
"""

from collections.abc import Callable, Iterable

import numpy as np

from marlenv.data.frames import Buffers, Frames, item_type, rows_as_bytes
from marlenv.data.leaves import Array, Arrays, Key

_BYTES = 2 << 20  # What stays in the cache.
_LEAST_STEPS = 32  # What makes turning cheap. A short tape gets fewer, so that the stage stays a small part of it.
_FREE = 1 << 13  # Bytes for each env that are too few to count beside any tape, if they fit in the cache.
_SKEW = 64  # Bytes between the steps of many envs, which would otherwise all fall in one set of the cache.

Finals = tuple[Array, Array, Arrays]
"""Some envs, the step on which each ended an episode, and the items of each leaf in the frame that it ended on."""


class Stage:
    """A run of steps of some leaves, for a tape of about `length` steps.

    Attributes:
        count: The steps that it holds. It must be emptied when they fill its `room`.
    """

    def __init__(self, buffers: Buffers, keys: Iterable[Key], length: int) -> None:
        self._buffers, self._keys = buffers, list(keys)
        step_size = max(1, sum(buffers.current.arrays[key].nbytes for key in self._keys))
        free = min(_FREE * max(len(buffers.current.rows), 4), _BYTES) // step_size
        self.room = min(length, max(free, min(max(_BYTES // step_size, _LEAST_STEPS), length // 8), 1))
        self._frames = _Shelf(buffers.current, self._keys, self.room)
        self._finals: _Shelf | None = None
        self._ended: dict[int, Array] = {}  # By step, the envs that ended on it.
        self._turn = _quickest_turn(buffers)
        self.count = 0

    def add(self) -> None:
        """Keep the envs' current frames and actions."""
        self._frames.put(self.count)
        self.count += 1

    def add_finals(self, ids: Array, step: int) -> None:
        """Keep the frames that the latest step ended these envs' episodes on."""
        self._finals = self._finals or _Shelf(self._buffers.final, self._keys, self.room)
        self._finals.put(len(self._ended))  # One copy for all envs is quicker than one for each leaf of some.
        self._ended[step] = ids

    def empty(self, tape: Arrays, end: int) -> list[Finals]:
        """Write the steps into `tape`, up to `end`, and return their final frames."""
        count, ended, self.count, self._ended = self.count, self._ended, 0, {}
        for key, items in self._frames.leaves.items():
            self._turn(rows_as_bytes(tape[key], 2)[:, end - count : end], items[:count].T)
        if self._finals is None or not ended:
            return []
        envs, shelves = np.concatenate(list(ended.values())), np.repeat(range(len(ended)), [*map(len, ended.values())])
        return [
            (envs, np.take(list(ended), shelves), {key: one[shelves, envs] for key, one in self._finals.leaves.items()})
        ]


class _Shelf:
    """Room for so many copies of some leaves of `frames`.

    Attributes:
        leaves: Each leaf, as `[copies, num_envs]` items.
    """

    def __init__(self, frames: Frames, keys: list[Key], copies: int) -> None:
        self._spans: list[tuple[Array, Array]] = []
        self.leaves: Arrays = {}
        for items, places in frames.spans(keys):
            step = items.nbytes + _SKEW * (items.nbytes > 1024)
            memory = np.empty(copies * step, np.uint8)
            self._spans.append(
                (np.ndarray((copies, len(items)), items.dtype, memory, 0, (step, items.itemsize)), items)
            )
            for key, (start, stride) in places.items():
                dtype = item_type(frames.layout.leaves[key].nbytes)
                self.leaves[key] = np.ndarray((copies, len(frames.rows)), dtype, memory, start, (step, stride))

    def put(self, place: int) -> None:
        for copies, items in self._spans:
            copies[place] = items


def _quickest_turn(buffers: Buffers) -> Callable[[Array, Array], None]:
    if not buffers.current.layout.env_spec.compiled:
        return np.copyto
    from marlenv.envs.batched.compiled import copies

    return copies.copy_items if copies.ARE_COMPILED else np.copyto
