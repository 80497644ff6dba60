"""The memory of rollouts. The first write to a fresh page can cost ten times the copy itself."""

import math
import weakref
from typing import Any

import numpy as np

from marlenv._errors import TooLargeError
from marlenv.data.leaves import Array, Key


def no_room(error: MemoryError) -> TooLargeError:
    """What fitted when it was first asked for may no longer fit beside the batches that are kept."""
    return TooLargeError(f"There is no room for more steps ({error}). Ask for fewer, or keep fewer.")


def fresh(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """As `np.empty`, with an error that says what to do."""
    try:
        return np.empty(shape, dtype)
    except MemoryError as error:
        raise no_room(error) from error


class Lender:
    """Lends arrays, and lends their memory again once no array or tensor refers to it.

    It remembers two loans for each key, since a loop still holds its last batch while the next is collected.
    """

    # The sizes of a rollout that it suits. The allocator reuses less by itself, and more is too much to sit on.
    SIZES = range(4 << 20, 512 << 20)

    def __init__(self) -> None:
        self._loans: dict[Key, list[tuple[Array, weakref.ref[Array]]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Lender, ()

    def empty(self, key: Key, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """As `np.empty`."""
        size, loans = math.prod(shape) * dtype.itemsize, self._loans.get(key, [])
        free = [memory for memory, loan in loans if loan() is None and size <= len(memory) <= 2 * size]
        memory = free[0] if free else fresh((size,), np.dtype(np.uint8))
        # Through the buffer, NumPy makes this array the base of all its views. So it lives as long as any of them.
        lent = np.frombuffer(memory.data, np.uint8, size)
        in_use = [(other, loan) for other, loan in loans if loan() is not None]
        self._loans[key] = [*in_use[-1:], (memory, weakref.ref(lent))]
        return lent.view(dtype).reshape(shape)
