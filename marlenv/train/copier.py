"""Copying the same rows of many tensors. Rows that follow each other go in one piece, since most rows are tiny."""

import math

import numpy as np
import torch
from torch import Tensor

from marlenv.data.frames import item_type
from marlenv.data.leaves import Array
from marlenv.data.tensors import as_bytes, assign
from marlenv.data.transfer import CPU, upload
from marlenv.train.steps import pick

_CHUNK = 1 << 18  # Bytes in transit, which stay in the cache.


class Copier:
    """Does `target[to] = source[start]` for tensors on `device`. No row may be in `to` twice."""

    def __init__(self, to: Array, start: Array, device: torch.device) -> None:
        self._indices = upload({"to": to.copy(), "from": start.copy()}, device) if device != CPU and len(to) else None
        self._windows = _windows(to, start) if device == CPU and len(to) else []

    def __call__(self, target: Tensor, source: Tensor) -> None:
        """`target` must be contiguous."""
        if self._indices is not None:
            assign(target, self._indices["to"], pick(source, self._indices["from"], 1))
        if self._windows and (row := math.prod(target.shape[1:]) * target.element_size()):
            into, out_of = _bytes(target), _bytes(source)
            for width, to, start in self._windows:
                targets, sources = _sliding(into, width, row), _sliding(out_of, width, row)
                count = max(1, _CHUNK // (width * row))
                for first in range(0, len(to), count):
                    targets[to[first : first + count]] = sources[start[first : first + count]]


def runs(starts: Array, counts: Array) -> Array:
    """So many consecutive numbers from each start, end to end."""
    numbers: Array = np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)
    return numbers


def _windows(to: Array, start: Array) -> list[tuple[int, Array, Array]]:
    """The copy as windows of a few widths. A run that is up to twice as long as its window gets one at each end."""
    firsts = np.flatnonzero(np.append(True, (np.diff(to) != 1) | (np.diff(start) != 1)))
    lengths = np.diff(firsts, append=len(to))
    classes, windows = np.frexp(lengths)[1], []
    for size in np.unique(classes):
        own, rest = firsts[classes == size], lengths[classes == size]
        rest -= (width := int(rest.min()))
        places = np.sort(np.append(own, (own + rest)[rest > 0]))
        windows.append((width, to[places], start[places]))
    return windows


def _bytes(tensor: Tensor) -> Array:
    try:
        return tensor.numpy().reshape(-1).view(np.uint8)
    except (TypeError, RuntimeError, ValueError):  # NumPy lacks its dtype, or it has a graph or gaps.
        return as_bytes(tensor.detach()).numpy()


def _sliding(memory: Array, width: int, row: int) -> Array:
    """An item for each row, which holds `width` rows from there on."""
    return np.ndarray((len(memory) // row - width + 1,), item_type(width * row), memory, 0, (row,))
