"""Memory that workers write a batch into, and that the parent then hands out as that batch.

Each segment is a file in memory without a name, whatever the size of /dev/shm. It lasts for as long as a process has it
mapped, so a batch outlives the workers. Only Linux has such files, and elsewhere rows come back with the replies.
"""

import mmap
import os
import uuid
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from marlenv._errors import TooLargeError
from marlenv.collect.workers.tensors import Form
from marlenv.data.layout import Layout, aligned
from marlenv.data.leaves import Array, Arrays, Key
from marlenv.data.tensors import torch_dtype
from marlenv.pool import memfd

SMALLEST = 256 << 10
"""Fewer bytes are not worth a mapping, of which a process can have only so many."""

_ALIGNMENT = 64
_MOST_APART = 16  # Each segment that is kept for later batches holds a descriptor.
_KEPT = 3  # The batch that a loop still holds, the one that it is being handed, and the one under way.
_MOST_MAPPED = 8192  # An eighth of the mappings that Linux allows a process by default.

Use = TypeVar("Use", bound=Hashable)


class Plan:
    """The keys of a batch, each with a row for each of `num_envs`.

    Whoever keeps one key must not keep the memory of the others. So each large key has a segment to itself, and is
    handed out as it lies. The rest lie one after the other in a common segment, from which the parent copies them.

    Attributes:
        size: The bytes that they take.
        apart: The keys that have a segment to themselves.
        sizes: The bytes of each segment, by its key. The common one is under None.
    """

    def __init__(self, forms: Mapping[Key, Form], num_envs: int) -> None:
        self.forms, self._num_envs, self._starts = forms, num_envs, dict[Key, int]()
        largest = sorted(forms, key=lambda key: -forms[key].nbytes)[:_MOST_APART]
        self.apart = {key for key in largest if forms[key].nbytes * num_envs >= SMALLEST}
        self.sizes: dict[Key | None, int] = {}
        for key, form in forms.items():
            self._starts[key] = start = self.sizes.get(self._segment(key), 0)
            self.sizes[self._segment(key)] = start + aligned(max(1, form.nbytes * num_envs), _ALIGNMENT)
        self.size = sum(self.sizes.values())

    def rows(self, segments: Sequence[Array]) -> Arrays:
        """The `[num_envs, nbytes]` bytes of each key, in segments of its `sizes`."""
        memory, rows = dict(zip(self.sizes, segments, strict=True)), {}
        for key, form in self.forms.items():
            own = memory[self._segment(key)][self._starts[key] :][: form.nbytes * self._num_envs]
            rows[key] = own.reshape(self._num_envs, form.nbytes)
        return rows

    def _segment(self, key: Key) -> Key | None:
        return key if key in self.apart else None


def own_forms(layout: Layout, steps: int) -> dict[Key, Form]:
    """The keys that a batch of so many steps has, whatever its policy writes."""
    outcome = {("next", *key): leaf for key, leaf in (layout.inputs | layout.rewards).items()}
    leaves = layout.inputs | layout.actions | outcome
    return {key: Form(torch_dtype(leaf.dtype), (steps, *leaf.shape)) for key, leaf in leaves.items()}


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
