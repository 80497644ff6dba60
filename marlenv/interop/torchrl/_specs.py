"""Leaves as TorchRL's specs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torchrl.data import Binary, Bounded, Categorical, Composite, MultiCategorical, OneHot, Unbounded

from marlenv.collect.driver import Driver
from marlenv.data.leaves import Key, Leaf, under
from marlenv.data.specs import Spec


def composite(driver: Driver, leaves: Mapping[Key, Leaf], device: torch.device) -> Composite:
    """The spec of a TensorDict with these leaves, in which groups have their agent dimension."""

    def build(below: Mapping[Key, Leaf], shape: tuple[int, ...], group_sizes: Mapping[str, int]) -> Any:
        if () in below:
            return _leaf_spec(below[()], Spec(below[()], driver.everyone.batch_size, device))
        children = {
            name: build(under(below, name), (*shape, group_sizes[name]) if name in group_sizes else shape, {})
            for name in dict.fromkeys(key[0] for key in below)
        }
        return Composite(children, shape=torch.Size(shape), device=device)

    specs = build(leaves, driver.everyone.batch_size, driver.group_sizes)
    for key, choices in driver.layout.choices.items():
        if key in leaves and not choices.all() and type(specs[key]) in (Categorical, OneHot):  # Keep draws off padding.
            specs[key].update_mask(torch.tensor(choices, device=device))
    return specs


def _leaf_spec(leaf: Leaf, spec: Spec) -> Any:
    form: dict[str, Any] = {"shape": spec.shape, "dtype": spec.dtype, "device": spec.device}
    if leaf.kind == "one_hot":
        return OneHot(spec.n, **form)
    if leaf.kind == "binary" and leaf.dtype != bool:
        return Binary(spec.shape[-1], **form)
    if leaf.kind != "box":
        parts = np.broadcast_to(leaf.high, leaf.shape).reshape(-1, *leaf.shape[-1:])
        if len(leaf.shape) > 1 and leaf.high.ndim and (parts == parts[0]).all():
            return MultiCategorical((parts[0] + 1).tolist(), **form)
        return Categorical(spec.n, **form)
    if leaf.dtype == bool:
        return Categorical(2, **form)
    limits = np.finfo(leaf.dtype) if leaf.dtype.kind == "f" else np.iinfo(leaf.dtype)
    if (leaf.high >= limits.max).all() and (leaf.dtype == np.int64 or (leaf.low <= limits.min).all()):
        return Unbounded(**form)
    return Bounded(spec.low.clone(), spec.high.clone(), **form)
