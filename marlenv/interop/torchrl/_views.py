"""Views of a leaf: the shapes and dtypes in which it is shown to TorchRL."""

from collections.abc import Callable

import numpy as np
import torch

from marlenv.data.leaves import Key, Leaf

LeafView = tuple[Leaf, Callable[[torch.Tensor], torch.Tensor] | None]
"""A leaf as it is shown, and the function that makes it from the env's own, unless they are the same."""

LeafViews = dict[Key, LeafView]


def as_features(leaf: Leaf) -> LeafView:
    """An observation as TorchRL encodes it: discrete ones one-hot, and scalars with a dimension.

    The parts of an uneven MultiDiscrete lie end to end.
    """
    grouped = leaf.group is not None
    if leaf.kind == "discrete":
        choices = leaf.choices()
        size = choices.shape[-1]
        if len(leaf.shape) != grouped + 1 or choices.all():
            return leaf.one_hot(), lambda value: torch.nn.functional.one_hot(value, size)
        own = torch.from_numpy(choices.any(0) if grouped else choices)
        flat = Leaf.of("box", (*leaf.shape[:-1], int(own.sum())), np.int64, 0, 1)
        return flat, lambda value: torch.nn.functional.one_hot(value, size)[..., own]
    if len(leaf.shape) == grouped:
        column = Leaf.of(leaf.kind, (*leaf.shape, 1), leaf.dtype, leaf.low[..., None], leaf.high[..., None])
        return column, lambda value: value.unsqueeze(-1)
    return leaf, None


def as_float(view: LeafView) -> LeafView:
    """A view in float32, without bounds."""
    leaf, convert = view
    if leaf.dtype == np.float32:
        return view
    floats = Leaf.of("box", leaf.shape, np.float32, -np.inf, np.inf)
    return floats, lambda value: (convert(value) if convert else value).float()
