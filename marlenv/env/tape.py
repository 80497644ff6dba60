"""The tape: it records rows as the envs step, and turns them into one TensorDict at the end.

A step costs one copy of the envs' rows. Each frame is recorded once: `"next"` is put together at
the end from the frame that follows, or from the final frame where an episode ended.
"""

import itertools
from typing import Any

import numpy as np
from tensordict import TensorDict

from marlenv.env.engine import Engine, Selection
from marlenv.env.memory import map_ahead
from marlenv.env.table import TensorTable
from marlenv.env.tensors import Tensors, nest
from marlenv.layout.layout import Layout
from marlenv.layout.leaves import Array, Arrays, Key

_LARGE = 4096  # A leaf of this many bytes gets a column to itself, which is returned without a copy.
_FIRST_CHUNK = 1 << 16  # Bytes to start with, when the length is not known.


class Tape:
    """The rows of all envs, step by step.

    Args:
        length: The number of steps if it is known. Otherwise the tape grows in chunks.
    """

    def __init__(self, engine: Engine, length: int | None) -> None:
        self._engine, self._layout = engine, engine.layout
        self._rows, self._final_rows = engine.buffers.rows, engine.buffers.final_rows
        self._spans = _spans(engine.layout)
        self._sources = [self._rows[:, start:end] for start, end in self._spans]
        self._columns: list[list[Array]] = [[] for _ in self._spans]  # The chunks of each span.
        self._extras = TensorTable((engine.num_envs, 0))
        self._latest: list[tuple[Array, Array]] = []  # Each span's latest chunk, time first, and its source.
        self._start = self._end = 0  # The steps that the latest chunk holds.
        self._add_chunk(length or max(1, _FIRST_CHUNK // self._rows.size))
        self._following = {
            key: np.empty((engine.num_envs, length, *leaf.shape), leaf.dtype)
            for key, leaf in engine.layout.inputs.items()
            if length and leaf.nbytes >= _LARGE
        }
        map_ahead([*(column[0] for column in self._columns), *self._following.values()])
        self._finals = bytearray()
        self._final_places: list[int] = []  # Env and step, in turn.

    def record(self, step: int) -> None:
        """Record every env's input and actions."""
        if step == self._end:
            self._add_chunk(max(self._end - self._start, step // 4))
        for chunk, source in self._latest:
            chunk[step - self._start] = source

    def record_some(self, ids: Array, steps: Array) -> None:
        """Record some envs, each at a step of its own. The length must be known."""
        for chunk, source in self._latest:
            chunk[steps, ids] = source[ids]

    def record_extras(self, selection: Selection, step: Any, extras: Tensors) -> None:
        """Record what a policy wrote besides actions."""
        envs = selection.index if selection.batch_size else 0
        self._extras.put((envs, step), extras, len(selection.batch_size))

    def record_final(self, env_id: int, step: int) -> None:
        """Record the frame that an episode ended on, which an autoreset has set aside."""
        self._finals += self._final_rows[env_id].data
        self._final_places += (env_id, step)

    def finish(self, length: int) -> TensorDict:
        """The first `length` steps. The envs must be where those steps left them."""
        engine, layout = self._engine, self._layout
        self._latest = []
        arrays = self._unpack(length)
        latest = engine.buffers.views
        finals = layout.views(np.frombuffer(self._finals, np.uint8).reshape(-1, layout.row_size))
        envs, steps = np.array(self._final_places, np.intp).reshape(-1, 2).T
        for key in (*layout.inputs, *layout.rewards):
            frames = arrays.pop(key) if key in layout.rewards else arrays[key]
            following = self._following.pop(key) if key in self._following else np.empty_like(frames)
            arrays[("next", *key)] = following
            following[:, :-1] = frames[:, 1:]
            following[:, -1] = latest[key]
            following[envs, steps] = finals[key]

        self._extras.resize(1, length)
        tensors = engine.to_tensors(arrays) | {k: v.to(engine.device) for k, v in self._extras.tensors.items()}
        batch_size = engine.everyone.batch_size
        if not batch_size:
            tensors = {key: value[0] for key, value in tensors.items()}
        return nest(
            tensors, (*batch_size, length), engine.group_sizes, engine.device, [*[None] * len(batch_size), "time"]
        )

    def _add_chunk(self, length: int) -> None:
        self._start, self._end = self._end, self._end + length
        self._latest = []
        for column, source in zip(self._columns, self._sources, strict=True):
            column.append(np.empty((len(source), length, source.shape[1]), np.uint8))
            self._latest.append((column[-1].swapaxes(0, 1), source))
        self._extras.resize(1, self._end)

    def _unpack(self, length: int) -> Arrays:
        """A `[num_envs, length, ...]` array for each key. Each column is freed once it is read."""
        layout = self._layout
        wanted: list[Key] = [*layout.inputs, *layout.actions, *layout.rewards]
        arrays = {}
        for (start, end), column in zip(self._spans, self._columns, strict=True):
            whole = len(column) == 1 and length == self._end
            column[-1] = column[-1][:, : length - self._start]
            for key in wanted:
                offset, size = layout.offsets[key], layout.leaves[key].nbytes
                if start <= offset and offset + size <= end:
                    pieces = [layout.view(key, chunk, offset - start) for chunk in column]
                    if whole and size == end - start:
                        arrays[key] = pieces[0]
                    else:
                        shape = (len(self._rows), length, *layout.leaves[key].shape)
                        arrays[key] = np.concatenate(pieces, 1, out=np.empty(shape, pieces[0].dtype))
                    del pieces
            column.clear()
        return {key: arrays[key] for key in wanted}


def _spans(layout: Layout) -> list[tuple[int, int]]:
    """The byte ranges of a row to record apart: each large leaf, and the runs of small ones."""
    leaves = [(layout.offsets[key], leaf.nbytes) for key, leaf in layout.leaves.items()]
    spans = []
    for large, run in itertools.groupby(leaves, key=lambda leaf: leaf[1] >= _LARGE):
        ranges = [(offset, offset + size) for offset, size in run]
        spans += ranges if large else [(ranges[0][0], ranges[-1][1])]
    return spans
