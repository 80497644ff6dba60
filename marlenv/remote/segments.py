"""Memory that workers write a batch into, and that the parent then hands out as that batch.

Each segment is a file in memory without a name, whatever the size of /dev/shm. It lasts for as long as a process has it
mapped, so a batch outlives the workers. Only Linux has such files, and elsewhere rows come back with the replies.
"""

import mmap
import os
import uuid
import weakref
from typing import NamedTuple

import numpy as np
import torch

from marlenv._errors import TooLargeError
from marlenv.layout.leaves import Array
from marlenv.pool import memfd

SMALLEST = 256 << 10
"""A batch of fewer bytes is not worth a mapping, of which a process can have only so many."""

_KEPT = 3  # The batch that a loop still holds, the one that it is being handed, and the one under way.


class Address(NamedTuple):
    """Where a worker finds a segment."""

    name: str
    path: str


class _Segment:
    def __init__(self, size: int) -> None:
        name = f"marlenv-batch-{uuid.uuid4()}"
        descriptor = memfd.create(name)
        weakref.finalize(self, os.close, descriptor)
        self.address = Address(name, f"/proc/{os.getpid()}/fd/{descriptor}")
        os.ftruncate(descriptor, size)
        # Python's own mmap would hold a descriptor for each batch that the user keeps.
        self.memory = torch.from_file(
            self.address.path, shared=True, size=size, dtype=torch.uint8, device="cpu"
        ).numpy()
        self.loan: weakref.ref[Array] | None = None


class Segments:
    """The parent's segments. One is used again once no tensor refers to it, since fresh memory is slow to write to."""

    def __init__(self) -> None:
        self._kept: list[_Segment] = []
        _ALL.add(self)

    @property
    def names(self) -> set[str]:
        """Those that may be used again."""
        return {segment.address.name for segment in self._kept}

    def lend(self, size: int) -> tuple[Array, Address]:
        """So many bytes, which are the caller's for as long as any view of them lives."""
        free = [one for one in self._kept if len(one.memory) == size and (one.loan is None or one.loan() is None)]
        try:
            segment = free[0] if free else _Segment(size)
        except OSError as error:
            raise TooLargeError(
                f"There is no room for a batch of {size / 1e6:.0f} MB in shared memory ({error}). "
                "Collect shorter batches."
            ) from error
        lent = np.frombuffer(segment.memory.data, np.uint8)  # Through the buffer, it is the base of all its views.
        segment.loan = weakref.ref(lent)
        others = [one for one in self._kept if one is not segment and len(one.memory) == size]
        self._kept = [*others, segment][-_KEPT:]
        return lent, segment.address

    def _retire_lent(self) -> None:
        """A fork shares the batches that exist, and must not see them written over."""
        for segment in self._kept:
            if segment.loan is not None and segment.loan() is not None:
                segment.loan = weakref.ref(segment.memory)


class Mappings:
    """A worker's views of the segments."""

    def __init__(self) -> None:
        self._mapped: dict[str, Array] = {}

    def find(self, address: Address, kept: set[str]) -> Array:
        """The bytes of a segment. Those of any that is no longer `kept` are let go."""
        self._mapped = {name: memory for name, memory in self._mapped.items() if name in kept}
        if address.name not in self._mapped:
            with open(address.path, "r+b") as file:
                if address.name not in os.readlink(f"/proc/self/fd/{file.fileno()}"):
                    raise FileNotFoundError("The parent has given up the batch.")
                self._mapped[address.name] = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
        return self._mapped[address.name]


def _before_fork() -> None:
    for segments in list(_ALL):
        segments._retire_lent()


_ALL: weakref.WeakSet[Segments] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
