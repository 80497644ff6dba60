"""Tables of tensors whose keys are not known in advance."""

import functools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from marlenv._errors import ArgumentError
from marlenv.data.leaves import Key
from marlenv.data.tensors import Tensors, assign
from marlenv.data.transfer import CPU, index_on, move


class TensorTable:
    """Tensors that share their first dimensions. What was never written is zero."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = tuple(shape)
        self.tensors: Tensors = {}

    def put(self, index: Any, values: Tensors, batch_dims: int) -> None:
        """Copy `values`, whose first `batch_dims` dimensions are those that `index` selects."""
        for key, value in values.items():
            tensor = self._tensor(key, value, value.shape[batch_dims:])
            assign(tensor, index, value.to(tensor.device))

    def replace(self, index: Any, values: Tensors, batch_dims: int) -> None:
        """`put`, and zero the keys that `values` lacks."""
        for key in self.tensors.keys() - values.keys():
            assign(self.tensors[key], index, 0)
        self.put(index, values, batch_dims)

    def make_room(self, values: Tensors, batch_dims: int) -> None:
        """Add the keys of `values` and check their shapes and dtypes, so that `put` cannot refuse them."""
        for key, value in values.items():
            self._tensor(key, value, value.shape[batch_dims:])

    def sharing_tensors(self) -> "TensorTable":
        """Another table with the same tensors. Resizing it, moving it or adding keys leaves this one as it is."""
        table = TensorTable(self.shape)
        table.tensors = dict(self.tensors)
        return table

    def get(self, index: Any) -> Tensors:
        """The entries at `index`. They are copies if it holds a list or a tensor."""
        return {key: tensor[index] for key, tensor in self.tensors.items()}

    def copy(self, index: Any) -> Tensors:
        """`get`, with copies for any index."""
        is_view = not isinstance(index[0] if isinstance(index, tuple) else index, torch.Tensor | np.ndarray)
        return {key: value.clone() if is_view else value for key, value in self.get(index).items()}

    def clear(self, ids_on: Callable[[torch.device], torch.Tensor]) -> None:
        """Zero some rows. `ids_on` gives their ids on a device."""
        for tensor in self.tensors.values():
            assign(tensor, ids_on(tensor.device), tensor.new_zeros(()))

    def resize(self, dim: int, size: int) -> None:
        """Cut one of the shared dimensions, or lengthen it with zeros."""
        more = size - self.shape[dim]
        self.shape = (*self.shape[:dim], size, *self.shape[dim + 1 :])
        for key, tensor in self.tensors.items():
            if more > 0:
                zeros = tensor.new_zeros((*tensor.shape[:dim], more, *tensor.shape[dim + 1 :]))
                self.tensors[key] = torch.cat([tensor, zeros], dim)
            elif more < 0:
                self.tensors[key] = tensor.narrow(dim, 0, size).clone(memory_format=torch.contiguous_format)

    def move_to(self, device: torch.device) -> None:
        """Put every tensor on `device`."""
        self.tensors = move(self.tensors, device)

    def state_dict(self) -> dict[str, Any]:
        """A copy on the CPU, as plain dicts of tensors."""
        tensors = {json.dumps(key): tensor.to("cpu", copy=True) for key, tensor in self.tensors.items()}
        return {"shape": torch.tensor(self.shape, device=CPU), "tensors": tensors}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "TensorTable":
        """A table with a copy of what `state_dict` returned."""
        table = cls(state["shape"].tolist())
        table.tensors = {tuple(json.loads(key)): tensor.clone() for key, tensor in state["tensors"].items()}
        return table

    def _tensor(self, key: Key, value: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        tensor = self.tensors.get(key)
        if tensor is None:
            tensor = self.tensors[key] = value.new_zeros((*self.shape, *shape))
        elif (before := tensor.shape[len(self.shape) :]) != shape:
            raise ArgumentError(
                f"The key {key} had shape {tuple(before)} for each env and now has {tuple(shape)}. "
                "A key must keep its shape from step to step."
            )
        elif tensor.dtype != value.dtype:
            raise ArgumentError(
                f"The key {key} was {tensor.dtype} and is now {value.dtype}. "
                "A key must keep its dtype from step to step."
            )
        return tensor


class ArrivalTable:
    """A `TensorTable` of `[envs, steps]` that is written in any order and read once.

    It keeps rows in the order of their arrival, so that writing them sends no index to their device.
    """

    def __init__(self, shape: Sequence[int]) -> None:
        self._rows = TensorTable((1 + math.prod(shape),))  # The first stands for what was never written.
        self._places, self._end = np.zeros(shape, np.int64), 1

    def put(self, index: tuple[Any, Any], values: Tensors, batch_dims: int) -> None:
        """Copy `values`, which have a row for each env and step in `index`. Each place is written once."""
        start, self._end = self._end, self._end + len(index[0])
        self._places[index] = np.arange(start, self._end)
        self._rows.put(slice(start, self._end), values, batch_dims)

    def resize(self, dim: int, size: int) -> None:
        """Do nothing: it has its whole size from the start."""

    def get(self, index: Any) -> Tensors:
        """Give up the entries at `index`. Each key is freed as soon as it is in order."""
        rows, places_on = self._rows.tensors, functools.cache(functools.partial(index_on, self._places[index]))
        return {key: (tensor := rows.pop(key))[places_on(tensor.device)] for key in list(rows)}
