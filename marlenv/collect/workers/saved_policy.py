"""A policy saved for the workers. It is saved again only if it has changed."""

import functools
import hashlib
import io
import mmap
import os
import struct
import uuid
import weakref
import zipfile
from collections.abc import Callable
from typing import IO, Any, Literal, NoReturn

import torch
from torch.nn.parameter import is_lazy

from marlenv._errors import ArgumentTypeError, MarlEnvError
from marlenv.collect.play.copying import load, save
from marlenv.collect.play.introspection import modules_in
from marlenv.collect.workers.pickling import DescribingPickler, ImportingPickler, WorkerPickler
from marlenv.data.transfer import CPU
from marlenv.pool import memfd

_CHUNK = 1 << 16  # Bytes are compared in pieces that stay in the cache.


class Description:
    """All that a copy of a policy would hold, without copying its tensors.

    Attributes:
        structure: The pickle of all but the tensors' values.
        storages: The memory of the tensors.
        code: The classes, Python modules and importable functions in it, which a frozen copy shares with the learner.
        with_own_code: It includes the classes and modules of the user's files, which otherwise go by name.
    """

    def __init__(self, policy: Any, with_own_code: bool) -> None:
        describer = DescribingPickler(file := io.BytesIO(), protocol=5)
        describer.with_own_code = self.with_own_code = with_own_code
        describer.dump(policy)
        self.code = describer.code
        self.structure, self.storages = file.getvalue(), [storage for _, storage in describer.storages.values()]

    def values(self) -> list[memoryview]:
        """The bytes of each storage, as they are now."""
        return [
            torch.empty(0, dtype=torch.uint8, device=CPU).set_(storage.cpu()).numpy().data  # type: ignore[no-untyped-call]
            for storage in self.storages
        ]


class MemoryFile(mmap.mmap):
    """A saved policy that the parent and its workers all map.

    Attributes:
        descriptor: That of the file, in the process that wrote it.
    """

    descriptor: int

    @classmethod
    def written(cls, write: Callable[[IO[bytes]], None]) -> "MemoryFile":
        """A new one, with what `write` puts into it."""
        with open(memfd.create("marlenv-policy"), "wb") as file:
            write(file)
            file.flush()
            mapped = cls(file.fileno(), 0, access=mmap.ACCESS_READ)
            mapped.descriptor = os.dup(file.fileno())
        weakref.finalize(mapped, os.close, mapped.descriptor)
        return mapped

    @classmethod
    def posted(cls, name: str, board: int) -> "MemoryFile":
        """In a worker, the one that the parent has posted under `name`."""
        with memfd.posted(board) as descriptors:
            if name not in descriptors:
                raise FileNotFoundError("The parent has given up the batch.")
            return cls(descriptors[name], 0, access=mmap.ACCESS_READ)

    def seekable(self) -> Literal[True]:
        """`zipfile` asks."""
        return True

    def readinto(self, buffer: memoryview) -> int:
        """Lets torch read straight into a tensor."""
        found = memoryview(self)[self.tell() :][: len(buffer)]
        buffer[: len(found)] = found
        self.seek(len(found), os.SEEK_CUR)
        return len(found)


class SavedPolicy:
    """A policy as it was at one moment.

    Args:
        description: Of the policy at that moment.
        saved: What `copying.save` wrote.

    Attributes:
        name: No other has it.
        code: That of the description.
    """

    def __init__(self, description: Description, saved: bytes | MemoryFile) -> None:
        self.name, self.data, self.with_own_code = "p" + uuid.uuid4().hex, saved, description.with_own_code
        self._structure, self.code = description.structure, description.code
        entries = zipfile.ZipFile(opened(self.data)).infolist()  # `torch.save` writes a zip file without compression.
        headers = [entry.header_offset for entry in entries if "/data/" in entry.filename]
        self._starts = [start + 30 + sum(struct.unpack_from("<HH", saved, start + 26)) for start in headers]

    @classmethod
    def of(cls, policy: Any, last: "SavedPolicy | None", in_file: bool) -> "SavedPolicy":
        """That of a policy as it is now, which is the `last` if that still holds it."""
        description = describe(policy)
        if last is not None and isinstance(last.data, MemoryFile) == in_file and last._fits(description):
            return last
        write = functools.partial(save, policy, WorkerPickler if description.with_own_code else ImportingPickler)
        try:
            if in_file:
                return cls(description, MemoryFile.written(write))
            write(file := io.BytesIO())
            return cls(description, file.getvalue())
        except Exception as error:
            _refuse_pickling(error)

    def copy(self) -> Any:
        """A new copy of the policy, on the CPU."""
        return load(opened(self.data), CPU)

    def holds(self, policy: Any) -> bool:
        """Whether the policy is still as it was. All its bytes are read, since nothing counts writes to `.data`."""
        try:
            return self._fits(Description(policy, self.with_own_code))
        except Exception:  # It has come to hold what cannot be copied.
            return False

    def _fits(self, now: Description) -> bool:
        if now.structure != self._structure or len(now.storages) > len(self._starts):
            return False
        return all(
            self.data[start + at : start + min(at + _CHUNK, len(values))].startswith(values[at : at + _CHUNK])
            for values, start in zip(now.values(), self._starts, strict=False)
            for at in range(0, len(values), _CHUNK)
        )


def opened(saved: bytes | MemoryFile) -> Any:
    """A saved policy as a file to read."""
    if isinstance(saved, bytes):
        return io.BytesIO(saved)
    saved.seek(0)
    return saved


def digest(thing: Any, with_own_code: bool) -> bytes | None:
    """A digest of all that a copy would hold, or None if it has come to hold what cannot be copied."""
    try:
        description = Description(thing, with_own_code)
    except Exception:
        return None
    found = hashlib.sha256(description.structure)
    for values in description.values():
        found.update(values)
    return found.digest()


def describe(policy: Any) -> Description:
    """A policy with the user's classes and modules or, if those hold what cannot be copied, without."""
    try:
        return Description(policy, with_own_code=True)
    except Exception:
        try:
            return Description(policy, with_own_code=False)
        except MarlEnvError:
            raise
        except Exception as error:
            _refuse_pickling(error)


def require_copyable(policies: list[Any]) -> None:
    """Refuse at once what `SavedPolicy.of` would. A lazy layer may yet be run before the first batch."""
    for policy in policies:
        if not any(is_lazy(weight) for module in modules_in(policy) for weight in module.parameters(recurse=False)):
            describe(policy)


def _refuse_pickling(error: Exception) -> NoReturn:
    raise ArgumentTypeError(
        f"With policy_in_workers=True the policy is pickled, with its closures and the globals that it names, but: "
        f"{error}. Keep what cannot be pickled, such as a lock, a file or a logger's writer, out of the policy."
    ) from error
