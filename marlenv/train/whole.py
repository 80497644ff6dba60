"""`WholeEpisodes`: finished episodes, each from its first step."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from marlenv._errors import ArgumentError, require_count
from marlenv._limits import require_room
from marlenv.collect.saving.format import stamp, unstamp
from marlenv.data.leaves import MASK, Array, Key
from marlenv.data.memory import Lender
from marlenv.data.table import TensorTable
from marlenv.data.tensors import Tensors, flatten, nest
from marlenv.data.transfer import CPU, download, upload
from marlenv.train.backlog import Backlog
from marlenv.train.carry import Seam
from marlenv.train.copier import Copier, runs
from marlenv.train.guard import changes, reads
from marlenv.train.steps import Steps

_FILLED = ("filled",)
_LARGE = 1 << 18  # Bytes from which fresh memory is slow.
_PLACE_BYTES = 48  # What the indices take for each step of the result, while it is made.


class _Parts(NamedTuple):
    """Some episodes' parts of a batch. `first` counts through its rows, and `earlier` steps lie in the backlog."""

    env: Array
    first: Array
    size: Array
    earlier: Array

    def where(self, chosen: Array) -> "_Parts":
        return _Parts(*(column[chosen] for column in self))


class WholeEpisodes:
    """Turns consecutive batches into the episodes that ended in each, as `[episodes, longest]`.

    The result has every key of the batch, and `"filled"`, which is False on the padding at an episode's end. Padding is
    zeros, except that `"action_mask"` is True. The episodes are those of `EpisodeStats`, in its order. Only the steps
    of episodes under way are kept.

    Args:
        length: Pad every result to so many steps, as a replay buffer needs. A longer episode is an error.
    """

    def __init__(self, length: int | None = None) -> None:
        self._length = None if length is None else require_count("length", length)
        self._lender = Lender()
        self.reset()

    def reset(self) -> None:
        """Drop the episodes under way."""
        self._seams, self._backlog = TensorTable((0,)), Backlog()

    @reads
    def state_dict(self) -> dict[str, Any]:
        """A copy of the episodes under way, for `torch.save`."""
        return stamp("WholeEpisodes", {"seams": self._seams.state_dict(), "steps": self._backlog.state_dict()})

    @changes
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take up the episodes under way in a `state_dict`, in place of those held."""
        fields = unstamp(state, "WholeEpisodes", ["seams", "steps"])
        self._seams, self._backlog = (
            TensorTable.from_state_dict(fields["seams"]),
            Backlog.from_state_dict(fields["steps"]),
        )

    @changes
    def __call__(self, batch: TensorDictBase) -> TensorDict:
        """The episodes that end in `batch`, ordered by env and time. There may be none."""
        steps = Steps(batch)
        seam = Seam.find(self._seams, steps)
        tensors = {key: steps.by_time(value).flatten(0, 1) for key, value in flatten(batch).items()}
        if any(key[:1] == _FILLED for key in tensors):
            raise ArgumentError("The result has 'filled' of its own. Rename that in the batch.")
        self._backlog.fit(tensors)
        ended, under_way, envs = self._parts(steps, seam)
        episodes = self._episodes(ended, tensors, steps)
        if seam.rows is not None:
            self._backlog.drop(np.setdiff1d(envs, under_way.env[under_way.earlier > 0], assume_unique=True))
            self._backlog.extend(under_way.env, under_way.first, under_way.size, tensors)
        seam.leave(self._seams, {})
        return nest(episodes, episodes[_FILLED].shape, steps.sizes, batch.device, [None, "time"])

    def _parts(self, steps: Steps, seam: Seam) -> tuple[_Parts, _Parts, Array]:
        """The parts of episodes that end whole, those of episodes under way, and the batch's envs."""
        starts, time = steps.starts()[..., 0], steps.shape[1]
        flags = {"starts": starts, "begins": seam.beginnings(steps, starts), "envs": seam.ids, "goes on": seam.goes_on}
        seen = download(flags | {name: steps.flag("next", name) for name in ("done", "failed")})
        first = np.flatnonzero(seen["starts"] | (np.arange(time) == 0))
        size, (row, step) = np.diff(first, append=seen["starts"].size), np.divmod(first, time)
        env, last = seen["envs"][row], first + size - 1
        earlier = self._backlog.lengths(env) * (seen["goes on"][row] & (step == 0))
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

    def _episodes(self, parts: _Parts, tensors: Tensors, steps: Steps) -> Tensors:
        sizes = parts.earlier + parts.size
        shape = (len(sizes), self._length or int(sizes.max(initial=0)))
        step_size = sum(tensor[:1].nbytes for tensor in tensors.values())
        require_room(  # A length that leaves no room for one episode is refused before any has ended.
            max(shape[0], 1) * shape[1] * (step_size * (steps.device.type == "cpu") + _PLACE_BYTES),
            f"{shape[0]:,} episodes of {shape[1]:,} steps" if shape[0] else f"An episode of length={shape[1]:,}",
            "Pass a smaller length, or shorter batches.",
        )
        rows, padding, device = np.arange(shape[0]) * shape[1], shape[1] - sizes, steps.device
        earlier = Copier(runs(rows, parts.earlier), self._backlog.places(parts.env, parts.earlier), device)
        latest = Copier(runs(rows + parts.earlier, parts.size), runs(parts.first, parts.size), device)
        pad, episodes = Copier(runs(rows + sizes, padding), runs(sizes, padding), device), {}
        for key, tensor in tensors.items():
            result = self._empty(key, tensor, shape[0] * shape[1])
            earlier(result, self._backlog.column(key))
            latest(result, tensor)
            if padding.any():
                # A masked distribution with no legal action gives NaN, which would spread through the gradients.
                pad(result, tensor.new_full((shape[1], *tensor.shape[1:]), _is_action_mask(key, steps)))
            episodes[key] = result.view(*shape, *tensor.shape[1:])
        return episodes | upload({_FILLED: np.arange(shape[1]) < sizes[:, None]}, device)

    def _empty(self, key: Key, like: torch.Tensor, rows: int) -> torch.Tensor:
        """Room for so many rows. A large one gets the memory of an earlier result that was dropped."""
        shape = (rows, *like.shape[1:])
        if like.device != CPU or (size := math.prod(shape) * like.element_size()) < _LARGE:
            return like.new_empty(shape)
        return torch.from_numpy(self._lender.empty(key, (size,), np.dtype(np.uint8))).view(like.dtype).view(shape)


def _is_action_mask(key: Key, steps: Steps) -> bool:
    own = key[1:] if key[0] == "next" else key
    return own[0] in steps.sizes and own[1:2] == (MASK,)
