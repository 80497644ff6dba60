"""Tensors on their way to and from a worker. They arrive on the CPU."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from marlenv._pickling import Pickler
from marlenv.layout.leaves import Array
from marlenv.tensors.flat import as_bytes
from marlenv.tensors.transfer import CPU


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
    """Pickles tensors and devices as the CPU's, without graphs, and equal tensors as equal bytes."""

    def reducer_override(self, value: Any) -> Any:
        """See `Pickler.reducer_override`."""
        if type(value) is torch.device and value.type != "meta":
            return torch.device, ("cpu",)
        if not isinstance(value, Tensor) or value.is_meta:
            return super().reducer_override(value)
        plain, needs_grad = value.detach().to(CPU), value.requires_grad and value.is_leaf
        is_weight = isinstance(value, Parameter)
        if type(plain) is not Tensor or plain.is_quantized or plain.layout is not torch.strided:
            return NotImplemented if value.is_cpu else (_weight, (plain, is_weight, needs_grad))
        # The order in memory can change rounding.
        order = sorted(range(plain.ndim), key=lambda dim: -plain.stride()[dim])
        stored = plain.permute(order).resolve_conj().resolve_neg()
        arguments = as_bytes(stored).numpy(), plain.dtype, tuple(stored.shape), order, is_weight, needs_grad
        attributes = vars(value) or None if type(value) in (Tensor, Parameter) else None
        return _tensor, arguments, attributes, None, None, _update


def _viewed(raw: Array, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    if not raw.size:
        return torch.empty(shape, dtype=dtype, device=CPU)
    return torch.from_numpy(raw.reshape(-1)).view(dtype).view(shape)


def _tensor(raw: Array, dtype: torch.dtype, shape: tuple[int, ...], order: list[int], *as_weight: bool) -> Tensor:
    # The copy is aligned as torch aligns its own tensors, so that kernels round as they do in the parent.
    return _weight(_viewed(raw, dtype, shape).clone().permute(np.argsort(order).tolist()).detach(), *as_weight)


def _weight(tensor: Tensor, is_weight: bool, needs_grad: bool) -> Tensor:
    return Parameter(tensor, needs_grad) if is_weight else tensor.requires_grad_(needs_grad)


def _update(tensor: Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)
