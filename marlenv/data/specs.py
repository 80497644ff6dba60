"""Specs: the shape, dtype and range of each key."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from marlenv._errors import EnvAttributeError, NotDiscreteError, SpecKeyError
from marlenv.data.chance.sampling import make_draw
from marlenv.data.leaves import Key, Leaf, under
from marlenv.data.tensors import as_path, nest, to_array, torch_dtype
from marlenv.data.transfer import has_float64


def leaf_on(leaf: Leaf, device: torch.device) -> Leaf:
    """A leaf as it arrives on `device`, which may have no float64."""
    if leaf.dtype != np.float64 or has_float64(device):
        return leaf
    with np.errstate(over="ignore"):  # A bound that is too large becomes infinite, as such a value does.
        low, high = leaf.low.astype(np.float32), leaf.high.astype(np.float32)
    return replace(leaf, dtype=low.dtype, low=low, high=high)


class _Ours:
    if not TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept any name.

        def __getattr__(self, name: str) -> Any:
            if hasattr(type(self), name):  # A property has refused.
                return object.__getattribute__(self, name)
            raise EnvAttributeError(
                f"marlenv's specs have no {name!r}. TorchRL's modules need TorchRL's specs: take those from "
                "marlenv.interop.torchrl.to_torchrl(env), such as its full_action_spec_unbatched[group, 'action']."
            )


class Spec(_Ours):
    """The shape, dtype and range of one tensor. Envs make these; index one of their specs to get one.

    Attributes:
        shape: The tensor's shape, with the env's batch and the group's agents first.
        dtype: The tensor's dtype.
        device: Where `zero` and `rand` put their result.
    """

    __module__ = "marlenv.migrate"  # Where pickles look for it.

    def __init__(self, leaf: Leaf, batch_size: Sequence[int], device: torch.device) -> None:
        self._leaf = leaf = leaf_on(leaf, device)
        self.shape = torch.Size((*batch_size, *leaf.shape))
        self.dtype = torch_dtype(leaf.dtype)
        self.device = device

    @property
    def n(self) -> int:
        """The number of values of a discrete spec. In a padded group, the most that any agent has."""
        if self._leaf.kind == "box":
            raise NotDiscreteError("Only discrete specs have `n`. This one has `low` and `high`.")
        if self._leaf.kind == "one_hot":
            return self.shape[-1]
        return int(self._leaf.high.max(initial=0)) + 1

    @property
    def low(self) -> torch.Tensor:
        """The least value of each element."""
        return torch.tensor(self._leaf.low, device=self.device).expand(self.shape)

    @property
    def high(self) -> torch.Tensor:
        """The greatest value of each element."""
        return torch.tensor(self._leaf.high, device=self.device).expand(self.shape)

    def zero(self) -> torch.Tensor:
        """A tensor of zeros."""
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)

    def rand(self) -> torch.Tensor:
        """A random value from torch's global generator. For legal actions, use `env.rand_action`."""
        leaf = self._leaf
        legal = leaf.choices() if leaf.kind == "discrete" else leaf.high
        shape = (*self.shape, legal.shape[-1]) if leaf.kind == "discrete" else self.shape
        value = make_draw(leaf)(torch.rand(shape, dtype=torch.float64, device="cpu").numpy(), legal)
        return torch.as_tensor(value, device=self.device)

    def is_in(self, value: torch.Tensor) -> bool:
        """Whether `value` has this dtype and range, and this shape after any leading dimensions."""
        if not isinstance(value, torch.Tensor) or value.dtype != self.dtype:
            return False
        if value.shape[max(0, value.ndim - len(self.shape)) :] != self.shape:
            return False
        array, leaf = to_array(value), self._leaf
        inside = ((array >= leaf.low) & (array <= leaf.high)).all()
        return bool(inside and (leaf.kind != "one_hot" or (array.sum(-1) == 1).all()))

    def __repr__(self) -> str:
        leaf = self._leaf
        form = f"{leaf.dtype.name} {list(self.shape)}"
        if leaf.dtype == bool:
            return form
        if leaf.kind == "box":
            unbounded = np.isinf(leaf.low).all() and np.isinf(leaf.high).all()
            return form if unbounded else f"{form} in [{leaf.low.min():g}, {leaf.high.max():g}]"
        return f"{form} {'one-hot' if leaf.kind == 'one_hot' else 'discrete'}, n={self.n}"


class CompositeSpec(_Ours, Mapping[str, Any]):
    """Specs by nested key, shaped like the TensorDict that they describe.

    Attributes:
        shape: The batch size of that TensorDict.
        device: Its device.
    """

    __module__ = "marlenv.migrate"  # Where pickles look for it.

    def __init__(
        self, specs: dict[Key, Spec], shape: Sequence[int], group_sizes: Mapping[str, int], device: torch.device
    ) -> None:
        self._specs, self._group_sizes = specs, group_sizes
        self.shape = torch.Size(shape)
        self.device = device

    def __getitem__(self, key: Any) -> Any:
        """The `Spec` or `CompositeSpec` under a name or a tuple of names."""
        path = as_path(key)
        if path in self._specs:
            return self._specs[path]
        below = under(self._by_name.get(path[:1], {}), *path)
        if not below:
            raise SpecKeyError(f"No key {key!r} in this spec. It has {self.keys(True, True)}.")
        agents = (self._group_sizes[path[0]],) if path[0] in self._group_sizes else ()
        return CompositeSpec(below, (*self.shape, *agents), {}, self.device)

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self.keys())

    def keys(self, include_nested: bool = False, leaves_only: bool = False) -> list[Any]:  # type: ignore[override]
        """The keys, chosen as by `TensorDict.keys`."""
        paths = dict.fromkeys(key[:depth] for key in self._specs for depth in range(1, len(key) + 1))
        return [
            path[0] if len(path) == 1 else path
            for path in paths
            if (include_nested or len(path) == 1) and (path in self._specs or not leaves_only)
        ]

    def items(self, include_nested: bool = False, leaves_only: bool = False) -> list[tuple[Any, Any]]:  # type: ignore[override]
        """The keys with their specs."""
        return [(key, self[key]) for key in self.keys(include_nested, leaves_only)]

    def zero(self) -> TensorDict:
        """A TensorDict of zeros."""
        return self._nest({key: spec.zero() for key, spec in self._specs.items()})

    def rand(self) -> TensorDict:
        """A TensorDict of random values."""
        return self._nest({key: spec.rand() for key, spec in self._specs.items()})

    def is_in(self, value: TensorDictBase) -> bool:
        """Whether `value` has every key, each within its spec. It may have others."""
        return all(spec.is_in(value.get(key, None)) for key, spec in self._specs.items())

    def __repr__(self) -> str:
        return "\n".join(self._lines("")) or "(no keys)"

    @cached_property
    def _by_name(self) -> dict[Key, dict[Key, Spec]]:
        """The specs by the first name in their keys, so that looking up every group takes linear time."""
        by_name: dict[Key, dict[Key, Spec]] = {}
        for key, spec in self._specs.items():
            by_name.setdefault(key[:1], {})[key] = spec
        return by_name

    def _lines(self, indent: str) -> Iterator[str]:
        width = max(map(len, self), default=0)
        for name, child in self.items():
            if isinstance(child, Spec):
                yield f"{indent}{name:<{width}}  {child!r}"
            else:
                yield f"{indent}{name}"
                yield from child._lines(indent + "  ")

    def _nest(self, tensors: dict[Key, torch.Tensor]) -> TensorDict:
        return nest(tensors, self.shape, self._group_sizes, self.device)
