"""The steps of the episodes under way. Keeping or reading some costs nothing for the others."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marlenv._errors import ArgumentError
from marlenv.layout.frames import as_items
from marlenv.layout.leaves import Array, Key
from marlenv.learn.steps import pick
from marlenv.tensors.flat import Tensors, as_bytes, assign
from marlenv.tensors.memory import Lender
from marlenv.tensors.table import TensorTable
from marlenv.tensors.transfer import CPU, upload


class Copier:
    """Copies rows of tensors by named indices. On the CPU it has NumPy do so, which is several times as fast."""

    def __init__(self) -> None:
        self._lender, self._device = Lender(), CPU
        self._indices: dict[str, Tensor] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Copier, ()

    def on(self, device: torch.device, indices: Mapping[str, Array]) -> "Copier":
        """Use these indices from now on, for tensors on `device`."""
        self._device, self._indices = device, upload(indices, device)
        return self

    def tensor(self, name: str) -> Tensor:
        """One of the indices."""
        return self._indices[name]

    def take(self, source: Tensor, name: str, lend_as: Key | None = None) -> Tensor:
        """`source[index]`. With `lend_as`, a large result gets the memory of an earlier one that was dropped."""
        index = self._indices[name]
        if self._device != CPU or not source.numel() or not len(index):
            return pick(source, index, 1)
        items = _items(source)
        is_lent = lend_as is not None and len(index) * items.itemsize > 1 << 18
        rows = (
            self._lender.empty(lend_as or (), (len(index),), items.dtype)
            if is_lent
            else np.empty(len(index), items.dtype)
        )
        items.take(index.numpy(), out=rows, mode="clip")
        return torch.from_numpy(rows.view(np.uint8)).view(source.dtype).view(len(index), *source.shape[1:])

    def put(self, target: Tensor, name: str, rows: Tensor | int) -> None:
        """`target[index] = rows`, for a contiguous `target`."""
        index = self._indices[name]
        if not len(index) or not target.numel():
            return
        rows = target.new_full((1, *target.shape[1:]), rows) if isinstance(rows, int) else rows
        if self._device == CPU:
            _items(target)[index.numpy()] = _items(rows)
        else:
            assign(target, index, rows)


class Backlog:
    """Steps in slots, which are used again once their episode is over."""

    def __init__(self) -> None:
        self._table, self._copier = TensorTable((0,)), Copier()
        self._slots = np.zeros((0, 0), np.intp)  # By env, the slot of each step of its episode.
        self._lengths = np.zeros(0, np.intp)
        self._free, self._used = np.zeros(0, np.intp), 0  # A stack of all slots. The free ones lie past `_used`.

    def lengths(self, envs: Array) -> Array:
        """How many steps it has of each env."""
        if (more := int(envs.max(initial=-1)) + 1 - len(self._lengths)) > 0:
            self._lengths, self._slots = np.pad(self._lengths, (0, more)), np.pad(self._slots, ((0, more), (0, 0)))
        return self._lengths[envs]

    def places(self, envs: Array, counts: Array) -> Array:
        """The slots of so many first steps of each env, end to end."""
        return self._slots.reshape(-1)[runs(envs * self._slots.shape[1], counts)]

    def take(self, copier: Copier, key: Key, name: str) -> Tensor | int:
        """One key in some slots. It is 0 if earlier batches lacked it."""
        return copier.take(self._table.tensors[key], name) if key in self._table.tensors else 0

    def require_fit(self, steps: Tensors) -> None:
        """Refuse steps whose keys differ in form from those that it has, and move to their device."""
        if not self._used:
            fitting = {
                key: one for key, one in self._table.tensors.items() if key in steps and _form(one) == _form(steps[key])
            }
            self._table.tensors = fitting
        for key, kept in self._table.tensors.items():
            if key in steps and _form(kept) != _form(steps[key]):
                raise ArgumentError(
                    f"Earlier batches had {_form(kept)} for a step's {key}, and this one has {_form(steps[key])}. "
                    "For the batches of another task, call reset() first."
                )
        self._table.move_to(next(iter(steps.values())).device)

    def drop(self, envs: Array) -> None:
        """Free the steps of these envs."""
        freed = self.places(envs, self.lengths(envs))
        self._free[self._used - len(freed) : self._used] = freed
        self._lengths[envs], self._used = 0, self._used - len(freed)

    def extend(self, envs: Array, firsts: Array, counts: Array, steps: Tensors) -> None:
        """Add to each env so many of `steps`, from its entry of `firsts` on."""
        before, count = self.lengths(envs), int(counts.sum())
        if (longest := int((before + counts).max(initial=0))) > self._slots.shape[1]:
            self._slots = np.pad(self._slots, ((0, 0), (0, max(longest - self._slots.shape[1], self._slots.shape[1]))))
        if (needed := self._used + count) > len(self._free):
            self._free = np.append(self._free, np.arange(len(self._free), max(needed, 3 * len(self._free) // 2)))
            self._table.resize(0, len(self._free))
        slots = self._free[self._used : needed]
        copier = self._copier.on(next(iter(steps.values())).device, {"from": runs(firsts, counts), "to": slots.copy()})
        for key, tensor in steps.items():
            if key not in self._table.tensors:
                self._table.tensors[key] = tensor.new_zeros((len(self._free), *tensor.shape[1:]))
        for key, kept in self._table.tensors.items():
            copier.put(kept, "to", copier.take(steps[key], "from") if key in steps else 0)
        self._slots.reshape(-1)[runs(envs * self._slots.shape[1] + before, counts)] = slots
        self._lengths[envs], self._used = before + counts, needed

    def state_dict(self) -> dict[str, Any]:
        """A copy of the steps alone, env after env."""
        places = self.places(np.arange(len(self._lengths)), self._lengths)
        device = next((tensor.device for tensor in self._table.tensors.values()), CPU)
        copier, table = self._copier.on(device, {"all": places}), TensorTable(places.shape)
        table.tensors = {key: copier.take(tensor, "all") for key, tensor in self._table.tensors.items()}
        return {"lengths": self._lengths.tolist(), "table": table.state_dict()}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "Backlog":
        """A backlog with a copy of what `state_dict` returned."""
        backlog, lengths = cls(), np.array(state["lengths"], np.intp)
        if lengths.any():
            steps = TensorTable.from_state_dict(state["table"]).tensors
            backlog.extend(np.arange(len(lengths)), lengths.cumsum() - lengths, lengths, steps)
        return backlog


def runs(starts: Array, counts: Array) -> Array:
    """So many consecutive numbers from each start, end to end."""
    numbers: Array = np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)
    return numbers


def _form(rows: Tensor) -> str:
    return f"{rows.dtype} of shape {tuple(rows.shape[1:])}"


def _items(rows: Tensor) -> Array:
    return as_items(as_bytes(rows.detach()).numpy().reshape(len(rows), -1))
