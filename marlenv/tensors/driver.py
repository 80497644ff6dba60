"""The driver: a pool of envs, seen as tensors. It is all that `learn` and `interop` know of an env's insides."""

import pickle
import threading
from collections.abc import Iterable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from tensordict import TensorDict

from marlenv._errors import ArgumentError, EnvStateError
from marlenv.block.entries import pickled
from marlenv.chance.ranking import RankingSampler
from marlenv.chance.sampling import NumpySampler, Sampler
from marlenv.chance.seeds import NO_SEED, SeedLike, seeds_for
from marlenv.layout.actions import checked_action
from marlenv.layout.frames import Buffers
from marlenv.layout.leaves import Array, Arrays, Key, Role
from marlenv.layout.values import name_envs
from marlenv.pool.base import Pool
from marlenv.pool.values import objects, places_in
from marlenv.tasks.recipes import Task
from marlenv.tensors.flat import Tensors, nest, to_array
from marlenv.tensors.memory import Lender
from marlenv.tensors.selection import Selection

PoolType = TypeVar("PoolType", bound=Pool, covariant=True)


class Driver(Generic[PoolType]):
    """Moves a pool's envs, and copies their frames and actions to and from tensors.

    Attributes:
        everyone: All the envs. For a `PettingZooEnv`, the one env without a batch dimension.
        state_keys: The keys that a policy has used as recurrent state in this env.
        lender: The memory of this env's rollouts.
    """

    def __init__(self, pool: PoolType, task: Task, batched: bool, device: torch.device) -> None:
        self.task, self.device = task, device
        self.layout, self.num_envs, self.warner = pool.layout, pool.num_envs, pool.warner
        ids = np.arange(self.num_envs)
        self.everyone = Selection(ids, slice(None), (len(ids),)) if batched else Selection.alone(0)
        self.group_sizes = {group: len(members) for group, members in self.layout.groups.items()}
        self.mask_keys = list(self.layout.with_role(Role.LEGAL))
        self.outcome_keys = [*self.layout.inputs, *self.layout.rewards]
        self.sampler = _sampler(pool, batched)
        self.state_keys: set[Key] = set()
        self.lender = Lender()
        self._pool: PoolType | None = pool
        self._everyones = {key: array[self.everyone.index] for key, array in self.arrays.items()}
        self._lock = threading.RLock()

    @property
    def is_open(self) -> bool:
        """Whether `close` is yet to be called."""
        return self._pool is not None

    @property
    def pool(self) -> PoolType:
        """The pool, while it is open."""
        if self._pool is None:
            raise EnvStateError("The env is closed. Make a new one.")
        return self._pool

    @property
    def buffers(self) -> Buffers:
        """The pool's frames."""
        return self.pool.buffers

    @property
    def arrays(self) -> Arrays:
        """Every leaf of the envs' current frames and actions, as `[num_envs, ...]`. They change as the envs move."""
        return self.pool.buffers.current.arrays

    @property
    def moves(self) -> int:
        """A count that grows whenever an env moves."""
        return self.pool.moves

    def claim(self) -> threading.RLock:
        """The lock to hold while using the envs, so that threads take turns. A process that may not is refused."""
        self.pool.require_usable()
        return self._lock

    def close(self) -> None:
        """Close the pool, once."""
        pool, self._pool, self._everyones = self._pool, None, {}  # The arrays hold on to the pool's memory.
        self.lender = Lender()
        if pool is not None:
            pool.close()

    def seed(self, seed: SeedLike, ids: Array, *, first: bool = False) -> None:
        """Seed the random actions of these envs now, and the envs at their next reset."""
        if seed is not None:
            seeds = seeds_for(seed, ids, self.num_envs)
            given = seeds != NO_SEED
            self.sampler.seed(ids[given], seeds[given])
            self.pool.starts.give(ids[given], seeds[given], first=first)

    def set_options(self, ids: Array, options: Any) -> None:
        """Give these envs standing reset options: the same for all, or a list with one for each."""
        each = objects(options) if isinstance(options, list | tuple) else objects([options]).repeat(len(ids))
        if len(each) != len(ids):
            raise ArgumentError(
                f"options lists {len(each)} entries for {len(ids)} envs. Give one for each, or one dict."
            )
        self.pool.set_options(ids, each)

    def reset(self, ids: Array, options: Any = None, *, automatic: bool = False) -> None:
        """See `Pool.reset`."""
        self.pool.reset(ids, options, automatic=automatic)

    def step(self, ids: Array, autoreset: bool) -> Array:
        """See `Pool.step`."""
        return self.pool.step(ids, autoreset)

    def state_dict(self) -> dict[str, Any]:
        """All that shapes the envs' later steps, except their games."""
        starts = self.pool.starts
        options = pickled(starts.options.values.tolist())
        return {"actions": self.sampler.state_dict(), "starts": starts.state_dict(), "options": options}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go back to what `state_dict` gave."""
        self.sampler.load_state_dict(state["actions"])
        self.pool.starts.load_state_dict(state["starts"])
        options, ids = pickle.loads(state["options"]), self.everyone.ids
        if any(one is not None for one in options) or self.pool.starts.options.is_set(ids).any():
            self.set_options(ids, options)

    def all_ready(self) -> bool:
        """Whether every env can step."""
        return self.pool.all_ready()

    def unready(self, ids: Array) -> Array:
        """Those of these envs that need a reset before they can step."""
        unready: Array = ids[~self.pool.ready[ids]]
        return unready

    def require_ready(self, ids: Array) -> None:
        """Refuse envs that cannot step."""
        if not self.all_ready() and len(unready := self.unready(ids)):
            who = name_envs(unready) if self.everyone.batch_size else "The env"
            raise EnvStateError(
                f"{who} cannot step: the episode is done, has not started or was broken off by an error. "
                "Call reset() first. To have finished episodes reset for you, use step_and_maybe_reset."
            )

    def require_idle(self, ids: Array) -> None:
        """Refuse envs that were sent and not yet received."""
        if len(sent := self.pool.in_flight) and len(self.unready(ids)) and len(busy := np.intersect1d(sent, ids)):
            raise EnvStateError(f"{name_envs(busy)} are in flight. Call recv for them first.")

    def load_actions(self, given: Tensors, selection: Selection, keys: Iterable[Key] | None = None) -> None:
        """Check the actions in `given` and put them in the buffers."""
        arrays, index = self.arrays, selection.index
        for key in self.layout.actions if keys is None else keys:
            tensor = given.get(key)
            array = None if tensor is None else to_array(tensor)
            arrays[key][index] = checked_action(self.layout, key, array, arrays[key[0], "mask"][index], selection.ids)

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
        self.sampler.draw(selection.ids, masks, actions)
        return actions if selection.batch_size else {key: action[0] for key, action in actions.items()}

    def load_random_actions(self, selection: Selection) -> None:
        """Put legal random actions in the buffers."""
        arrays = self.arrays
        if selection is self.everyone:
            self.sampler.draw(selection.ids, arrays, arrays)
            return
        for key, action in self.random_actions(selection, {}).items():
            arrays[key][selection.index] = action

    def inputs(self, selection: Selection) -> Tensors:
        """What the envs show now."""
        return self.read(self.layout.inputs, selection)

    def read(self, keys: Iterable[Key], selection: Selection) -> Tensors:
        """Some leaves of the envs' current frames."""
        return self.to_tensors(self._copy(keys, selection))

    def outcomes(self, selection: Selection, restarted: Array) -> Tensors:
        """What the last step led to. For envs that it `restarted`, that is their final frame."""
        if not len(restarted):
            return self.read(self.outcome_keys, selection)
        final = self.buffers.final.arrays
        if len(restarted) == len(selection.ids):
            return self.to_tensors({key: np.array(final[key][selection.index], order="C") for key in self.outcome_keys})
        arrays, places = self._copy(self.outcome_keys, selection), places_in(selection.ids, restarted)
        for key, array in arrays.items():
            array[places] = final[key][restarted]
        return self.to_tensors(arrays)

    def to_tensors(self, arrays: Arrays) -> Tensors:
        """Arrays that nothing else uses as tensors on the env's device."""
        if self.device.type == "cpu":
            return {key: torch.from_numpy(array) for key, array in arrays.items()}
        return {key: torch.from_numpy(array).to(self.device) for key, array in arrays.items()}

    def nest(self, tensors: Tensors, batch_size: Sequence[int]) -> TensorDict:
        """Tensors on the env's device as a TensorDict."""
        return nest(tensors, batch_size, self.group_sizes, self.device)

    def _copy(self, keys: Iterable[Key], selection: Selection) -> Arrays:
        arrays, index = self.arrays, selection.index
        if selection is self.everyone:
            return {key: self._everyones[key].copy() for key in keys}
        if isinstance(index, np.ndarray):
            return {key: np.ascontiguousarray(arrays[key][index]) for key in keys}
        return {key: arrays[key][index].copy() for key in keys}


def _sampler(pool: Pool, batched: bool) -> Sampler:
    """The quickest way to draw random actions here. All give the same ones."""
    layout, num_envs = pool.layout, pool.num_envs
    if not batched and RankingSampler.suits(layout):
        return RankingSampler(layout, pool.buffers.current.arrays)
    if not layout.roster.compiled:
        return NumpySampler(layout, num_envs)
    from marlenv.batched.sampling import CompiledSampler

    return CompiledSampler(layout, num_envs)
