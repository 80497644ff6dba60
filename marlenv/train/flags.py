"""Operations on many flags, in the forms for which torch has vector instructions on the CPU.

It has none for `where`, for reducing or casting `bool`, or for broadcasting over a short last dimension. Each of
those takes 3 to 20 times as long as its stand-in here. None of these waits for a device.
"""

import torch
from torch import Tensor

_FEW = 8  # Up to so many copies, joining them is faster than broadcasting.
_MANY = 4096  # Flags from which a faster kernel is worth two more calls.


def spread(tensor: Tensor, size: int) -> Tensor:
    """A last dimension of 1 as one of `size`, for reading."""
    if size == 1:
        return tensor
    if 0 < size <= _FEW:
        return torch.cat([tensor] * size, -1)
    return tensor.expand(*tensor.shape[:-1], size)


def as_numbers(flags: Tensor, dtype: torch.dtype = torch.uint8) -> Tensor:
    """`flags` as 0 and 1, which may share their memory."""
    numbers = flags.view(torch.uint8)
    return numbers if dtype == torch.uint8 else numbers.to(dtype)


def as_weights(flags: Tensor, like: Tensor) -> Tensor:
    """`flags`, which lack the last dimension of `like`, as 0 and 1 in its shape and dtype."""
    return as_numbers(spread(flags.unsqueeze(-1), like.shape[-1]), like.dtype)


def any_of(flags: Tensor, *dims: int) -> Tensor:
    """Whether any is set along `dims`, or at all."""
    if flags.numel() < _MANY:
        return flags.any(dims or None)
    return as_numbers(flags).amax(dims).bool()


def zero_unless(values: Tensor, weights: Tensor) -> Tensor:
    """`values` where `weights` are positive, and 0 elsewhere, even for NaN."""
    if not values.is_floating_point():
        return values * weights.sign()
    kept: Tensor = torch.ops.aten.threshold_backward.default(values, weights, 0)  # The gradient of ReLU is just that.
    return kept
