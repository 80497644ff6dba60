"""Memory that workers write a batch into, and that the parent then hands out as that batch.

Each segment is a file in memory without a name, whatever the size of /dev/shm. It lasts for as long as a process has it
mapped, so a batch outlives the workers. Only Linux has such files, and elsewhere rows come back with the replies.
"""

import mmap
import os
import uuid
import weakref
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from marlenv._errors import TooLargeError
from marlenv.data.leaves import Array
from marlenv.pool import memfd

_KEPT = 3  # The batch that a loop still holds, the one that it is being handed, and the one under way.
_MOST_MAPPED = 8192  # An eighth of the mappings that Linux allows a process by default.

Use = TypeVar("Use", bound=Hashable)


class Address(NamedTuple):
    """Where a worker finds the segments of a batch.

    Attributes:
        board: The number of the `memfd.Board` that they are posted on.
    """

    names: list[str]
    board: int


class _Segment:
    def __init__(self, size: int) -> None:
        self.name, self.descriptor = uuid.uuid4().hex, memfd.create("marlenv-batch")
        weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, size)
        # Python's own mmap would hold a descriptor for each batch that the user keeps.
        path = f"/proc/self/fd/{self.descriptor}"
        self.memory = torch.from_file(path, shared=True, size=size, dtype=torch.uint8, device="cpu").numpy()
        _MAPPED[self.name] = self.memory
        self.loan: weakref.ref[Array] | None = None

    @property
    def is_free(self) -> bool:
        return self.loan is None or self.loan() is None


class Segments:
    """The parent's segments. One is used again once no tensor refers to it, since fresh memory is slow to write to."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, list[_Segment]] = {}
        _ALL.add(self)

    @property
    def names(self) -> set[str]:
        """Those that may be used again."""
        return {segment.name for kept in self._kept.values() for segment in kept}

    def lend(self, sizes: Mapping[Use, int], board: memfd.Board) -> tuple[list[Array], Address]:
        """A segment of each size, posted on `board`. Each is the caller's for as long as any view of it lives."""
        self._kept = {use: [one for one in self._kept.get(use, []) if len(one.memory) == sizes[use]] for use in sizes}
        try:
            segments = [self._free_segment(use, size) for use, size in sizes.items()]
            address = Address([segment.name for segment in segments], board.number)
            board.post(address.names, [segment.descriptor for segment in segments])
        except (OSError, RuntimeError) as error:  # The second is torch's.
            raise TooLargeError(
                f"There is no room for another batch of {sum(sizes.values()) / 1e6:,.0f} MB in shared memory "
                f"({error}). Collect shorter batches, or keep fewer."
            ) from error
        # Through the buffer, each is the base of all its views.
        lent: list[Array] = [np.frombuffer(segment.memory.data, np.uint8) for segment in segments]
        for segment, memory in zip(segments, lent, strict=True):
            segment.loan = weakref.ref(memory)
        return lent, address

    def _free_segment(self, use: Hashable, size: int) -> _Segment:
        segment = next((one for one in self._kept[use] if one.is_free), None) or _Segment(size)
        self._kept[use] = [*(one for one in self._kept[use] if one is not segment), segment][-_KEPT:]
        return segment

    def _retire_lent(self) -> None:
        """A fork shares the batches that exist, and must not see them written over."""
        for kept in self._kept.values():
            for segment in kept:
                if not segment.is_free:
                    segment.loan = weakref.ref(segment.memory)


def are_mappings_scarce() -> bool:
    """Whether the user keeps so many segments that further batches must be copied out of theirs."""
    return len(_MAPPED) >= _MOST_MAPPED


class Mappings:
    """A worker's views of the segments."""

    def __init__(self) -> None:
        self._mapped: dict[str, Array] = {}

    def find(self, address: Address, kept: set[str]) -> list[Array]:
        """The bytes of a batch's segments. Those of any that is no longer `kept` are let go."""
        self._mapped = {name: memory for name, memory in self._mapped.items() if name in kept}
        if missing := set(address.names) - self._mapped.keys():
            with memfd.posted(address.board) as descriptors:
                if not missing <= descriptors.keys():
                    raise FileNotFoundError("The parent has given up the batch.")
                for name in missing:
                    self._mapped[name] = np.frombuffer(mmap.mmap(descriptors[name], 0), np.uint8)
        return [self._mapped[name] for name in address.names]


def _before_fork() -> None:
    for segments in list(_ALL):
        segments._retire_lent()


_MAPPED: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()
_ALL: weakref.WeakSet[Segments] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
