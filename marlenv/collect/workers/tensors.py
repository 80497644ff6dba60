"""Tensors on their way to and from a worker. They arrive on the CPU."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from marlenv._pickling import Pickler
from marlenv.data.leaves import Array
from marlenv.data.tensors import as_bytes
from marlenv.data.transfer import CPU


class Form(NamedTuple):
    """What a key of a batch holds for one env."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Form":
        """That of a tensor with a row for each env."""
        return cls(tensor.dtype, tuple(tensor.shape[1:]))

    @property
    def nbytes(self) -> int:
        """The room that one env takes."""
        return torch.Size(self.shape).numel() * self.dtype.itemsize

    def tensor(self, raw: Array) -> Tensor:
        """A view of `[envs, nbytes]` bytes."""
        return _viewed(raw, self.dtype, (len(raw), *self.shape))


def raw_rows(tensor: Tensor) -> Array:
    """The `[envs, nbytes]` bytes of a tensor on the CPU."""
    return as_bytes(tensor).numpy().reshape(len(tensor), -1)


class TensorPickler(Pickler):
    """Pickles a tensor of data, such as recurrent state, as its values alone. That is quicker than `torch.save`."""

    def reducer_override(self, value: Any) -> Any:
        """See `Pickler.reducer_override`."""
        if not isinstance(value, Tensor):
            return super().reducer_override(value)
        return _tensor, (as_bytes(value.detach().to(CPU)).numpy(), value.dtype, tuple(value.shape))


def _viewed(raw: Array, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    if not raw.size:
        return torch.empty(shape, dtype=dtype, device=CPU)
    return torch.from_numpy(raw.reshape(-1)).view(dtype).view(shape)


def _tensor(raw: Array, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return _viewed(raw, dtype, shape).clone()  # The copy is aligned as torch aligns its own tensors.
