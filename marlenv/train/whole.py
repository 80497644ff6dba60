"""`WholeEpisodes`: finished episodes, each from its first step, and the store of those under way."""

import copy
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from marlenv._errors import ArgumentError, require_count
from marlenv._limits import require_room
from marlenv.data.leaves import MASK, Array, Key
from marlenv.data.memory import Lender
from marlenv.data.table import TensorTable
from marlenv.data.tensors import Tensors, flatten, nest
from marlenv.data.transfer import CPU, download, upload
from marlenv.train.boundary import BatchBoundary, load_boundary_table
from marlenv.train.copier import Copier, runs
from marlenv.train.steps import Steps, pick
from marlenv.train.tool import BatchTool, Writes

_FILLED = ("filled",)
_LARGE = 1 << 18  # Bytes from which fresh memory is slow.
_PLACE_BYTES = 48  # What the indices take for each step of the result, while it is made.


class _Parts(NamedTuple):
    """Some episodes' parts of a batch. `first` counts through its rows, and `earlier` steps lie in the store."""

    env: Array
    first: Array
    size: Array
    earlier: Array

    def where(self, chosen: Array) -> "_Parts":
        return _Parts(*(column[chosen] for column in self))


class StepStore:
    """The steps of the episodes under way. Keeping or reading some costs nothing for the others.

    Steps lie in slots, which are used again once their episode is over.
    """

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

    def fitted(self, steps: Tensors) -> "StepStore":
        """A store that shares this one's steps, with the device and keys of `steps`. Refuses a key of another type."""
        store = copy.copy(self)
        table = store._table = self._table.sharing_tensors()
        for key, kept in self._table.tensors.items():
            if key in steps and _row_type(kept) == _row_type(steps[key]):
                continue
            if not self._used:
                del table.tensors[key]
            elif key in steps:
                raise ArgumentError(
                    f"Earlier batches had {_row_type(kept)} for a step's {key}, and this one has "
                    f"{_row_type(steps[key])}. For the batches of another task, call reset() first."
                )
        table.move_to(next(iter(steps.values())).device)
        for key, tensor in steps.items():
            if key not in table.tensors:
                table.tensors[key] = tensor.new_zeros((len(self._free), *tensor.shape[1:]))
        return store

    def update(self, dropped: Array, envs: Array, firsts: Array, counts: Array, steps: Tensors) -> Writes:
        """Free the steps of `dropped`, and add to each of `envs` so many of `steps`, from its entry of `firsts` on.

        It fills only slots that were free before, and returns the rest as writes. Until those are done, the store that
        this one was `fitted` from holds what it held.
        """
        freed = np.sort(self.places(dropped, self.lengths(dropped)))  # So that later steps lie together again.
        self._lengths = self._lengths.copy()
        self._lengths[dropped] = 0
        before, count = self.lengths(envs), int(counts.sum())
        if (longest := int((before + counts).max(initial=0))) > self._slots.shape[1]:
            self._slots = np.pad(self._slots, ((0, 0), (0, max(longest - self._slots.shape[1], self._slots.shape[1]))))
        if (needed := self._used + count) > len(self._free):
            self._free = np.append(self._free, np.arange(len(self._free), max(needed, 3 * len(self._free) // 2)))
            self._table.resize(0, len(self._free))
        slots = self._free[self._used : needed].copy()
        some = next(iter(steps.values()))
        copier = Copier(slots, runs(firsts, counts), some.device)
        for key, kept in self._table.tensors.items():
            copier(kept, steps[key] if key in steps else kept.new_zeros((len(some), *kept.shape[1:])))
        self._lengths[envs], self._used = before + counts, needed - len(freed)
        return [
            functools.partial(self._slots.put, runs(envs * self._slots.shape[1] + before, counts), slots),
            functools.partial(np.copyto, self._free[self._used : needed], freed),
        ]

    def state_dict(self) -> dict[str, Any]:
        """A copy of the steps alone, env after env."""
        places = self.places(np.arange(len(self._lengths)), self._lengths)
        table, index = TensorTable(places.shape), torch.from_numpy(places)
        table.tensors = {key: pick(tensor.to(CPU), index, 1) for key, tensor in self._table.tensors.items()}
        return {"lengths": self._lengths.tolist(), "table": table.state_dict()}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "StepStore":
        """A store with a copy of what `state_dict` returned."""
        store, lengths = cls(), np.array(state["lengths"], np.intp)
        if lengths.any():
            steps = TensorTable.from_state_dict(state["table"]).tensors
            store, envs = store.fitted(steps), np.arange(len(lengths))
            for write in store.update(envs[:0], envs, lengths.cumsum() - lengths, lengths, steps):
                write()
        return store


def _row_type(rows: Tensor) -> str:
    return f"{rows.dtype} of shape {tuple(rows.shape[1:])}"


class _UnderWay(NamedTuple):
    """The state of `WholeEpisodes`: where each env stopped, its episode's steps, and the memory of earlier results."""

    stops: TensorTable
    store: StepStore
    lender: Lender


class WholeEpisodes(BatchTool[_UnderWay]):
    """Turns consecutive batches into the episodes that ended in each, as `[episodes, longest]`.

    The result has every key of the batch, and `"filled"`, which is False on the padding at an episode's end. Padding is
    zeros, except that `"action_mask"` is True. The episodes are those of `EpisodeStats`, in its order. Only the steps
    of episodes under way are kept.

    Args:
        length: Pad every result to so many steps, as a replay buffer needs. A longer episode is an error.
    """

    _KIND, _FIELDS = "WholeEpisodes", ("seams", "steps")

    def __init__(self, length: int | None = None) -> None:
        self._length = None if length is None else require_count("length", length)
        super().__init__()

    def _empty_state(self) -> _UnderWay:
        return _UnderWay(TensorTable((0,)), StepStore(), Lender())

    def _to_fields(self, state: _UnderWay) -> dict[str, Any]:
        return {"seams": state.stops.state_dict(), "steps": state.store.state_dict()}

    def _from_fields(self, fields: Mapping[str, Any]) -> _UnderWay:
        return _UnderWay(load_boundary_table(fields["seams"]), StepStore.from_state_dict(fields["steps"]), Lender())

    def _process(self, state: _UnderWay, steps: Steps) -> tuple[TensorDict, _UnderWay, Writes]:
        boundary = BatchBoundary.find(state.stops, steps)
        tensors = {key: steps.by_time(value).flatten(0, 1) for key, value in flatten(steps.batch).items()}
        if any(key[:1] == _FILLED for key in tensors):
            raise ArgumentError("The result has 'filled' of its own. Rename that in the batch.")
        store = state.store.fitted(tensors)
        ended, under_way, envs = self._parts(steps, boundary, store)
        episodes = self._episodes(ended, tensors, steps, store, state.lender)
        result = nest(episodes, episodes[_FILLED].shape, steps.sizes, steps.batch.device, [None, "time"])
        if boundary.rows is None:
            return result, state, ()
        dropped = np.setdiff1d(envs, under_way.env[under_way.earlier > 0], assume_unique=True)
        writes = store.update(dropped, under_way.env, under_way.first, under_way.size, tensors)
        return result, _UnderWay(boundary.next_table({}), store, state.lender), writes

    def _parts(self, steps: Steps, boundary: BatchBoundary, store: StepStore) -> tuple[_Parts, _Parts, Array]:
        """The parts of episodes that end whole, those of episodes under way, and the batch's envs."""
        starts, time = steps.starts()[..., 0], steps.shape[1]
        flags = {
            "starts": starts,
            "begins": boundary.beginnings(steps, starts),
            "envs": boundary.ids,
            "goes on": boundary.goes_on,
        }
        seen = download(flags | {name: steps.flag("next", name) for name in ("done", "failed")})
        first = np.flatnonzero(seen["starts"] | (np.arange(time) == 0))
        size, (row, step) = np.diff(first, append=seen["starts"].size), np.divmod(first, time)
        env, last = seen["envs"][row], first + size - 1
        earlier = store.lengths(env) * (seen["goes on"][row] & (step == 0))
        parts, is_whole = _Parts(env, first, size, earlier), seen["begins"].ravel()[first] | (earlier > 0)
        done, failed = seen["done"].ravel()[last], seen["failed"].ravel()[last]
        ended, under_way = (
            parts.where(is_whole & done & ~failed),
            parts.where(is_whole & ~done & (last % time == time - 1)),
        )
        for some, count in ((ended, "has"), (under_way, "already has")):
            if self._length is not None and (sizes := some.earlier + some.size).max(initial=0) > self._length:
                raise ArgumentError(
                    f"An episode of env {some.env[sizes.argmax()]} {count} {sizes.max()} steps, but "
                    f"length={self._length}. Pass a greater length, or cut episodes with the env's max_episode_steps=."
                )
        return ended, under_way, seen["envs"]

    def _episodes(self, parts: _Parts, tensors: Tensors, steps: Steps, store: StepStore, lender: Lender) -> Tensors:
        sizes = parts.earlier + parts.size
        shape = (len(sizes), self._length or int(sizes.max(initial=0)))
        step_size = sum(tensor[:1].nbytes for tensor in tensors.values())
        require_room(  # A length that leaves no room for one episode is refused before any has ended.
            max(shape[0], 1) * shape[1] * (step_size * (steps.device.type == "cpu") + _PLACE_BYTES),
            f"{shape[0]:,} episodes of {shape[1]:,} steps" if shape[0] else f"An episode of length={shape[1]:,}",
            "Pass a smaller length, or shorter batches.",
        )
        rows, padding, device = np.arange(shape[0]) * shape[1], shape[1] - sizes, steps.device
        earlier = Copier(runs(rows, parts.earlier), store.places(parts.env, parts.earlier), device)
        latest = Copier(runs(rows + parts.earlier, parts.size), runs(parts.first, parts.size), device)
        pad, episodes = Copier(runs(rows + sizes, padding), runs(sizes, padding), device), {}
        for key, tensor in tensors.items():
            result = _empty(lender, key, tensor, shape[0] * shape[1])
            earlier(result, store.column(key))
            latest(result, tensor)
            if padding.any():
                # A masked distribution with no legal action gives NaN, which would spread through the gradients.
                pad(result, tensor.new_full((shape[1], *tensor.shape[1:]), _is_action_mask(key, steps)))
            episodes[key] = result.view(*shape, *tensor.shape[1:])
        return episodes | upload({_FILLED: np.arange(shape[1]) < sizes[:, None]}, device)


def _empty(lender: Lender, key: Key, like: Tensor, rows: int) -> Tensor:
    """Room for so many rows. A large one gets the memory of an earlier result that was dropped."""
    shape = (rows, *like.shape[1:])
    if like.device != CPU or (size := math.prod(shape) * like.element_size()) < _LARGE:
        return like.new_empty(shape)
    return torch.from_numpy(lender.empty(key, (size,), np.dtype(np.uint8))).view(like.dtype).view(shape)


def _is_action_mask(key: Key, steps: Steps) -> bool:
    own = key[1:] if key[0] == "next" else key
    return own[0] in steps.sizes and own[1:2] == (MASK,)
