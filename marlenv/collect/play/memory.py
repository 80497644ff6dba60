"""What an actor remembers of each env.

Most of it is recurrent state: what a policy writes as `("next", k)` comes back to it as `k`.
"""

import functools
import weakref
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import torch

from marlenv._errors import ArgumentError
from marlenv.collect.driver import Driver
from marlenv.data.frames import NO_IDS, rows_as_bytes
from marlenv.data.layout import EPISODE_SEED, EPISODE_STEP
from marlenv.data.leaves import Array, Arrays, Key, Role
from marlenv.data.table import TensorTable
from marlenv.data.tensors import Tensors, per_row
from marlenv.data.transfer import move
from marlenv.pool.pool import Pool


class Memory:
    """A table of all that an actor remembers, with a row for each env.

    `memory[envs]` gives views of a slice of its rows, as plain data, and `memory[envs] = rows` writes them.

    Attributes:
        arrays: The columns that an actor declares when it is built, such as a league's lineups.
        states: The recurrent state, by a policy's number and then by group, as `[num_envs, n, ...]`. The group None
            has the keys of the root. State stays on its policy's device, and what was never written is zero.
        blanks: An empty tensor like each key that must be recorded even on steps when no policy writes it, by group.
        restarted: The envs whose state is yet to be zeroed. That waits, so that their ids can travel with the inputs.
    """

    def __init__(self, driver: Driver) -> None:
        self._num_envs, self._sizes = driver.num_envs, driver.group_sizes
        self.arrays: Arrays = {}
        self.states: dict[int, dict[str | None, TensorTable]] = {}
        self.blanks: dict[str, Tensors] = {group: {} for group in self._sizes}
        self.restarted = NO_IDS

    def __getitem__(self, envs: slice) -> dict[str, Any]:
        return {
            "arrays": {key: array[envs] for key, array in self.arrays.items()},
            "states": {one: {key: value[envs] for key, value in self.state(one).items()} for one in self.states},
            "blanks": self.blanks,
        }

    def __setitem__(self, envs: slice, rows: Mapping[str, Any]) -> None:
        self.zero_restarted()
        for key, array in rows["arrays"].items():
            self.arrays[key][envs] = array
        for number, state in rows["states"].items():
            for full_key, value in state.items():
                group, key = self.split(full_key)
                self._table(number, group).put(envs, {key: value}, 1 + (group is not None))
        for group, blanks in rows["blanks"].items():
            self.blanks[group] |= blanks

    def state(self, number: int) -> Tensors:
        """All of one policy's state, by keys from the root."""
        self.zero_restarted()
        return {
            key if group is None else (group, *key): tensor
            for group, table in self.states.get(number, {}).items()
            for key, tensor in table.tensors.items()
        }

    def set_state(self, number: int, state: Tensors) -> None:
        """Replace one policy's state with a copy of `state`, which has keys from the root and a row for each env."""
        self.zero_restarted()
        tables: dict[str | None, TensorTable] = {}
        for full_key, tensor in state.items():
            group, key = self.split(full_key)
            tables.setdefault(group, self._new_table(group)).tensors[key] = tensor.clone()
        if tables:
            self.states[number] = tables
        else:
            self.states.pop(number, None)

    def read(self, number: int, group: str | None, index: Any, device: torch.device) -> Tensors:
        """A copy of one policy's state in a group, at `index`."""
        if number not in self.states or (table := self.states[number].get(group)) is None:
            return {}
        self.zero_restarted()
        table.move_to(device)
        return table.copy(index)

    def write(
        self, number: int, group: str | None, index: Any, state: Tensors, dims: int, device: torch.device
    ) -> None:
        """Write one policy's state in a group, at `index`, which selects its first `dims` dimensions."""
        self.zero_restarted()
        self._table(number, group).put(index, move(state, device), dims)

    def restart(self, ids: Array) -> None:
        """Note that these envs have started new episodes."""
        if self.states:
            self.restarted = np.concatenate([self.restarted, ids])

    def zero_restarted(self, sent: Mapping[torch.device, torch.Tensor] | None = None) -> None:
        """Zero the state of the `restarted` envs. `sent` has the copies of those ids that devices already hold."""
        if not len(self.restarted):
            return
        copies, copy_to = sent or {}, functools.cache(torch.from_numpy(self.restarted).to)
        for tables in self.states.values():
            for table in tables.values():
                table.clear(lambda device: copies[device] if device in copies else copy_to(device))
        self.restarted = NO_IDS

    def detach(self) -> None:
        """Cut all state off from whatever graph or autograd mode it was made in."""
        for tables in self.states.values():
            for table in tables.values():
                table.tensors = {key: tensor.detach().clone() for key, tensor in table.tensors.items()}

    def split(self, key: Key) -> tuple[str | None, Key]:
        """The group of a key from the root, and the key within it."""
        return (key[0], key[1:]) if key[0] in self._sizes else (None, key)

    def _table(self, number: int, group: str | None) -> TensorTable:
        tables = self.states.setdefault(number, {})
        if group not in tables:
            tables[group] = self._new_table(group)
        return tables[group]

    def _new_table(self, group: str | None) -> TensorTable:
        return TensorTable((self._num_envs, self._sizes[group]) if group else (self._num_envs,))


def state_key(driver: Driver, key: Key) -> Key | None:
    """The state that a written key is the next value of, if any. `"next"` may come before its group or after."""
    if key[0] == "next":
        state = key[1:]
    elif key[1:2] == ("next",) and key[0] in driver.group_sizes:
        state = (key[0], *key[2:])
    else:
        return None
    return None if state in driver.layout.leaves else state


def advance(driver: Driver, written: Tensors, before: Tensors, masks: Tensors, for_all: Container[Key] = ()) -> Tensors:
    """The state after a step that is yet to be taken. It stays as it was unless it is written and its agent acts.

    `masks` says who acts, under `(group, "mask")`. The keys in `for_all` change for waiting agents too.
    """
    state = {key: value for key, value in before.items() if key in driver.state_keys}
    for full_key, value in written.items():
        if (key := state_key(driver, full_key)) is None:
            continue
        driver.state_keys.add(key)
        if key[0] in driver.group_sizes and key not in for_all:
            acting = masks[key[0], "mask"]
            old = before[key].to(value.device) if key in before else torch.zeros_like(value)
            if value.shape[: acting.ndim] != acting.shape or old.shape != value.shape:
                raise ArgumentError(
                    f"{full_key} has shape {tuple(value.shape)}. State inside a group must start with "
                    f"{tuple(acting.shape)}, one entry for each agent, and keep its shape."
                )
            value = torch.where(per_row(acting, value), value, old)
        state[key] = value
    return state


def forget(state: Tensors, is_init: torch.Tensor) -> Tensors:
    """A copy of `state` that is zero for the envs that were reset."""
    return {key: value.masked_fill(per_row(is_init[..., 0], value), 0) for key, value in state.items()}


class Position:
    """The episode and step that each env of a pool is at now. It tells whether state that is not in the data holds."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self._moves = weakref.ref(pool), pool.moves
        keys = EPISODE_SEED, EPISODE_STEP, *pool.layout.with_role(Role.OBSERVATION)
        self._shown = {key: pool.buffers.current.arrays[key].copy() for key in keys}

    def matches(self, pool: Pool) -> Array:
        """Whether each env of `pool` is at this position: nothing has moved it, or it was restored to it."""
        if self._pool() is not pool:
            return np.zeros(pool.num_envs, bool)
        same: Array = (self._shown[EPISODE_SEED] != -1) | (pool.moves == self._moves)  # Many episodes have seed -1.
        for key, shown in self._shown.items():  # Only observations tell apart two ways to play from one seed.
            if shown.size:
                same &= rows_as_bytes(shown) == rows_as_bytes(pool.buffers.current.arrays[key])
        return same


def in_mid_episode(pool: Pool) -> Array:
    """Whether each env has taken a step of an episode that goes on."""
    under_way: Array = pool.ready & ~pool.buffers.current.arrays[("is_init",)][:, 0]
    return under_way
