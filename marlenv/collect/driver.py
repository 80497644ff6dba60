"""The driver: the boundary between a pool's arrays and the tensors that users see."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np
import torch
from tensordict import TensorDict

from marlenv._errors import ArgumentError, EnvStateError
from marlenv.data.actions import checked_action
from marlenv.data.frames import take_rows
from marlenv.data.leaves import Array, Arrays, Key, Role
from marlenv.data.memory import Lender
from marlenv.data.selection import Selection
from marlenv.data.tensors import Tensors, nest, to_array
from marlenv.data.transfer import download, move, upload
from marlenv.envs.tasks.recipes import Task
from marlenv.pool.dispatch import CLOSED
from marlenv.pool.pool import Pool
from marlenv.pool.settings import places_in


class Driver:
    """Copies a pool's frames to tensors, and actions from tensors to the pool. The pool itself moves the envs.

    Attributes:
        everyone: All the envs. For a `PettingZooEnv`, the one env without a batch dimension.
        group_inputs: The input leaves of each group, by their keys within it. `group_actions` has its actions.
        agent_rows: For each group whose inputs lie without gaps, views of them as `[num_envs * n, ...]`.
        state_keys: The keys that a policy has used as recurrent state in this env.
        lender: The memory of this env's rollouts.
    """

    def __init__(self, pool: Pool, tasks: Sequence[Task], device: torch.device) -> None:
        self.tasks, self.device = tasks, device
        self.layout, self.num_envs, self.warner = pool.layout, pool.num_envs, pool.warner
        ids = np.arange(self.num_envs)
        self.everyone = Selection.alone(0) if pool.is_single else Selection(ids, slice(None), (len(ids),))
        self.group_sizes = {group: len(members) for group, members in self.layout.groups.items()}
        self.group_inputs = self.layout.by_group(self.layout.inputs)
        self.group_actions = self.layout.by_group(self.layout.actions)
        self.mask_keys = self.layout.mask_keys()
        self.acting_keys = list(self.layout.with_role(Role.ACTS))
        self.outcome_keys = [*self.layout.inputs, *self.layout.rewards]
        self.state_keys: set[Key] = set()
        self.lender = Lender()
        self._pool: Pool | None = pool
        self._everyones = {key: array[self.everyone.index] for key, array in self.arrays.items()}
        self.agent_rows = {
            group: {key: array.reshape(self.num_envs * array.shape[1], *array.shape[2:]) for key, array in own.items()}
            for group, own in self.layout.by_group({key: self.arrays[key] for key in self.layout.inputs}).items()
            if all(array.flags.c_contiguous for array in own.values())
        }

    @property
    def is_open(self) -> bool:
        """Whether `close` is yet to be called."""
        return self._pool is not None

    @property
    def pool(self) -> Pool:
        """The pool, while it is open."""
        if self._pool is None:
            raise EnvStateError(CLOSED)
        return self._pool

    @property
    def arrays(self) -> Arrays:
        """Every leaf of the envs' current frames and actions, as `[num_envs, ...]`. They change as the envs move."""
        return self.pool.buffers.current.arrays

    def close(self) -> None:
        """Close the pool, once."""
        pool, self._pool, self._everyones = self._pool, None, {}  # The arrays hold on to the pool's memory.
        self.agent_rows, self.lender = {}, Lender()
        if pool is not None:
            pool.close()

    def load_actions(self, given: Tensors, selection: Selection, keys: Collection[Key] | None = None) -> None:
        """Check the actions in `given` and put them in the buffers."""
        arrays, index, keys = self.arrays, selection.index, self.layout.actions if keys is None else keys
        actions = download({key: tensor for key in keys if (tensor := given.get(key)) is not None})
        for key in keys:
            acting = arrays[key[0], "mask"][index]
            arrays[key][index] = checked_action(
                self.layout, key, actions.get(key), acting, selection.ids, self.pool.first_id
            )

    def random_actions(self, selection: Selection, given: Tensors) -> Arrays:
        """Legal actions, by the masks in `given` or else by the envs' current ones."""
        masks, count = {}, len(selection.ids)
        for key in self.mask_keys:
            shape = self.layout.leaves[key].shape
            mask = to_array(given[key]).astype(bool, copy=False) if key in given else self.arrays[key][selection.index]
            if mask.shape != selection.batch_size + shape:
                raise ArgumentError(f"{key} must have shape {selection.batch_size + shape}, but it has {mask.shape}.")
            masks[key] = mask.reshape(count, *shape)
        actions = {key: np.empty((count, *leaf.shape), leaf.dtype) for key, leaf in self.layout.actions.items()}
        self.pool.sampler.draw(selection.ids, masks, actions)
        return actions if selection.batch_size else {key: action[0] for key, action in actions.items()}

    def load_random_actions(self, selection: Selection) -> None:
        """Put legal random actions in the buffers."""
        arrays = self.arrays
        if selection is self.everyone:
            self.pool.sampler.draw(selection.ids, arrays, arrays)
            return
        for key, action in self.random_actions(selection, {}).items():
            arrays[key][selection.index] = action

    def inputs(self, selection: Selection) -> Tensors:
        """What the envs show now."""
        return self.read(self.layout.inputs, selection)

    def read(self, keys: Iterable[Key], selection: Selection) -> Tensors:
        """Some leaves of the envs' current frames."""
        return self.to_tensors(self.copy(keys, selection))

    def outcomes(self, selection: Selection, restarted: Array) -> Arrays:
        """A copy of what the last step led to. For envs that it `restarted`, that is their final frame."""
        if not len(restarted):
            return self.copy(self.outcome_keys, selection)
        final = self.pool.buffers.final.arrays
        if len(restarted) == len(selection.ids):
            return {key: np.array(final[key][selection.index], order="C") for key in self.outcome_keys}
        arrays, places = self.copy(self.outcome_keys, selection), places_in(selection.ids, restarted)
        for key, array in arrays.items():
            array[places] = final[key][restarted]
        return arrays

    def to_tensors(self, arrays: Arrays) -> Tensors:
        """Arrays that nothing else uses as tensors on the env's device."""
        return upload(arrays, self.device)

    def nest(self, tensors: Tensors, batch_size: Sequence[int]) -> TensorDict:
        """Tensors on the env's device as a TensorDict."""
        return nest(tensors, batch_size, self.group_sizes, self.device)

    def nest_steps(self, tensors: Tensors, length: int) -> TensorDict:
        """So many steps of all envs, from any device, as a TensorDict on the env's."""
        envs = self.everyone.batch_size
        names = [*[None] * len(envs), "time"]
        return nest(move(tensors, self.device), (*envs, length), self.group_sizes, self.device, names)

    def copy(self, keys: Iterable[Key], selection: Selection) -> Arrays:
        """`read`, as arrays."""
        arrays, index = self.arrays, selection.index
        if selection is self.everyone:
            return {key: self._everyones[key].copy() for key in keys}
        if isinstance(index, np.ndarray):
            return {key: take_rows(arrays[key], index) for key in keys}
        return {key: arrays[key][index].copy() for key in keys}
