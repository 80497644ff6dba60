"""The engine behind an env: a pool, seen as tensors, with the bookkeeping of seeds and resets."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from marlenv._errors import ArgumentError, EnvStateError
from marlenv.env.tensors import Tensors, nest, to_array
from marlenv.layout.actions import checked_action
from marlenv.layout.layout import Layout, mask_key
from marlenv.layout.leaves import Array, Arrays, Key
from marlenv.layout.sampling import Sampler
from marlenv.layout.seeds import SeedLike, seeds_for
from marlenv.pool.base import Buffers, Pool


class Selection:
    """Some of the envs: their ids, the index of their rows, and the batch size of their data."""

    def __init__(self, ids: list[int], index: Any, batch_size: tuple[int, ...]) -> None:
        self.ids, self.index, self.batch_size = ids, index, batch_size

    @classmethod
    def of(cls, ids: list[int]) -> "Selection":
        """Those envs, in that order."""
        return cls(ids, np.array(ids, np.intp), (len(ids),))


class Engine:
    """Moves a pool's envs, and copies their rows to and from tensors.

    Attributes:
        everyone: All the envs. With an empty batch size, the one env without a batch dimension.
        unready: The envs that need a reset before they can step.
        moves: Counts resets and steps, so that a collector can tell whether others used the env.
    """

    def __init__(self, pool: Pool, layout: Layout, batch_size: tuple[int, ...], device: torch.device) -> None:
        self.layout, self.device = layout, device
        self.num_envs = batch_size[0] if batch_size else 1
        self.everyone = Selection(list(range(self.num_envs)), slice(None) if batch_size else (0, ...), batch_size)
        self.group_sizes = {group: len(members) for group, members in layout.groups.items()}
        self.unready = set(self.everyone.ids)
        self.moves = 0
        self._pool: Pool | None = pool
        self._sampler = Sampler(layout, self.num_envs)
        self._next_seeds: dict[int, int] = {}
        self.mask_keys = [mask_key(key) for key in layout.choices]
        self._outcome_keys = [*layout.inputs, *layout.rewards]
        self._views = {key: view[self.everyone.index] for key, view in pool.buffers.views.items()}
        self._draw_for_everyone = self._sampler.bind(self.everyone.ids, self.everyone.index, self._views, self._views)

    @property
    def is_open(self) -> bool:
        """Whether `close` is yet to be called."""
        return self._pool is not None

    @property
    def pool(self) -> Pool:
        """The pool, while it is open."""
        if self._pool is None:
            raise EnvStateError("The env is closed. Make a new one.")
        return self._pool

    @property
    def buffers(self) -> Buffers:
        """The pool's rows."""
        return self.pool.buffers

    def close(self) -> None:
        """Close the pool, once."""
        pool, self._pool = self._pool, None
        self._views, self._draw_for_everyone = {}, lambda: None  # They hold on to the pool's memory.
        if pool is not None:
            pool.close()

    def seed(self, seed: SeedLike, ids: Sequence[int]) -> None:
        """Seed the random actions of these envs now, and the envs at their next reset."""
        for env_id, one in zip(ids, seeds_for(seed, ids, self.num_envs), strict=True):
            if one is not None:
                self._next_seeds[env_id] = one
                self._sampler.seed(env_id, one)

    def reset(self, ids: Sequence[int], options: Any = None) -> None:
        """Start new episodes."""
        self.moves += 1
        self.unready.update(ids)
        self.pool.reset(ids, [self._next_seeds.get(env_id) for env_id in ids], options)
        self.unready.difference_update(ids)
        for env_id in ids:
            self._next_seeds.pop(env_id, None)

    def require_ready(self, ids: Sequence[int]) -> None:
        """Refuse envs that cannot step."""
        if self.pool and not self.unready.isdisjoint(ids):
            who = f"Envs {sorted(self.unready.intersection(ids))}" if self.everyone.batch_size else "The env"
            raise EnvStateError(
                f"{who} cannot step: the episode is done, has not started or was broken off by an error. "
                "Call reset() first, or use step_and_maybe_reset."
            )

    def step(self, ids: Sequence[int], autoreset: bool) -> list[int]:
        """Step on the actions in the rows. Returns the envs that were reset."""
        self.moves += 1
        try:
            ended = self.pool.step(ids, autoreset)
        except BaseException:  # Envs may have moved without anyone seeing how.
            self.unready.update(ids)
            raise
        if autoreset:
            return ended
        self.unready.update(ended)
        return []

    def load_actions(self, given: Tensors, selection: Selection, keys: Iterable[Key] | None = None) -> None:
        """Check the actions in `given` and put them in the rows."""
        views, index = self.buffers.views, selection.index
        for key in self.layout.actions if keys is None else keys:
            tensor = given.get(key)
            array = None if tensor is None else to_array(tensor)
            views[key][index] = checked_action(self.layout, key, array, views[key[0], "mask"][index], selection.ids)

    def random_actions(self, selection: Selection, given: Tensors) -> Arrays:
        """Legal actions, by the masks in `given` or else by the envs' current ones."""
        masks = {}
        for key in self.mask_keys:
            mask = masks[key] = self.buffers.views[key][selection.index]
            if key in given:
                masks[key] = to_array(given[key]).astype(bool, copy=False)
                if masks[key].shape != mask.shape:
                    raise ArgumentError(f"{key} must have shape {mask.shape}, but it has {masks[key].shape}.")
        actions = {
            key: np.empty(selection.batch_size + leaf.shape, leaf.dtype) for key, leaf in self.layout.actions.items()
        }
        self._sampler.bind(selection.ids, selection.index, masks, actions)()
        return actions

    def load_random_actions(self, selection: Selection) -> None:
        """Put legal random actions in the rows."""
        if selection is self.everyone:
            self._draw_for_everyone()
            return
        for key, action in self.random_actions(selection, {}).items():
            self.buffers.views[key][selection.index] = action

    def inputs(self, selection: Selection) -> Tensors:
        """What the envs show now."""
        return self.read(self.layout.inputs, selection)

    def read(self, keys: Iterable[Key], selection: Selection) -> Tensors:
        """Some leaves of the envs' rows."""
        return self.to_tensors(self._copy(keys, selection))

    def outcomes(self, selection: Selection, restarted: list[int]) -> Tensors:
        """What the last step led to. For envs that it `restarted`, that is their final frame."""
        if len(restarted) == len(selection.ids):
            return self.to_tensors(self._copy(self._outcome_keys, selection, self.buffers.final_views))
        arrays = self._copy(self._outcome_keys, selection)
        if restarted:
            places = np.isin(selection.ids, restarted)
            ids = np.array(selection.ids)[places]
            for key, array in arrays.items():
                array[places] = self.buffers.final_views[key][ids]
        return self.to_tensors(arrays)

    def to_tensors(self, arrays: dict[Key, Array]) -> Tensors:
        """Arrays that nothing else uses as tensors on the env's device."""
        if self.device.type == "cpu":
            return {key: torch.from_numpy(array) for key, array in arrays.items()}
        return {key: torch.from_numpy(array).to(self.device) for key, array in arrays.items()}

    def nest(self, tensors: Tensors, batch_size: Sequence[int]) -> TensorDict:
        """Tensors on the env's device as a TensorDict."""
        return nest(tensors, batch_size, self.group_sizes, self.device)

    def _copy(self, keys: Iterable[Key], selection: Selection, views: Arrays | None = None) -> Arrays:
        if views is None and selection is self.everyone:
            return {key: self._views[key].copy() for key in keys}
        views, index = views or self.buffers.views, selection.index
        if isinstance(index, np.ndarray):
            return {key: np.ascontiguousarray(views[key][index]) for key in keys}
        return {key: views[key][index].copy() for key in keys}
