"""The steps of the episodes under way. Keeping or reading some costs nothing for the others."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marlenv._errors import ArgumentError
from marlenv.data.leaves import Array, Key
from marlenv.data.table import TensorTable
from marlenv.data.tensors import Tensors
from marlenv.data.transfer import CPU
from marlenv.train.copier import Copier, runs
from marlenv.train.steps import pick


class Backlog:
    """Steps in slots, which are used again once their episode is over."""

    def __init__(self) -> None:
        self._table = TensorTable((0,))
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

    def column(self, key: Key) -> Tensor:
        """One key in all slots."""
        return self._table.tensors[key]

    def fit(self, steps: Tensors) -> None:
        """Take on the device and the keys of these steps. Refuse a key that it has in another form."""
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
        for key, tensor in steps.items():
            if key not in self._table.tensors:
                self._table.tensors[key] = tensor.new_zeros((len(self._free), *tensor.shape[1:]))

    def drop(self, envs: Array) -> None:
        """Free the steps of these envs."""
        freed = np.sort(self.places(envs, self.lengths(envs)))  # So that later steps lie together again.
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
        some = next(iter(steps.values()))
        copy = Copier(slots, runs(firsts, counts), some.device)
        for key, kept in self._table.tensors.items():
            copy(kept, steps[key] if key in steps else kept.new_zeros((len(some), *kept.shape[1:])))
        self._slots.reshape(-1)[runs(envs * self._slots.shape[1] + before, counts)] = slots
        self._lengths[envs], self._used = before + counts, needed

    def state_dict(self) -> dict[str, Any]:
        """A copy of the steps alone, env after env."""
        places = self.places(np.arange(len(self._lengths)), self._lengths)
        table, index = TensorTable(places.shape), torch.from_numpy(places)
        table.tensors = {key: pick(tensor.to(CPU), index, 1) for key, tensor in self._table.tensors.items()}
        return {"lengths": self._lengths.tolist(), "table": table.state_dict()}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "Backlog":
        """A backlog with a copy of what `state_dict` returned."""
        backlog, lengths = cls(), np.array(state["lengths"], np.intp)
        if lengths.any():
            steps = TensorTable.from_state_dict(state["table"]).tensors
            backlog.fit(steps)
            backlog.extend(np.arange(len(lengths)), lengths.cumsum() - lengths, lengths, steps)
        return backlog


def _form(rows: Tensor) -> str:
    return f"{rows.dtype} of shape {tuple(rows.shape[1:])}"
