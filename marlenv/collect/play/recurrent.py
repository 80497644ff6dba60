"""Recurrent state: what a policy writes as `("next", k)` comes back to it as `k`."""

import functools
from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from marlenv._errors import ArgumentError
from marlenv.collect.driver import Driver
from marlenv.data.frames import NO_IDS
from marlenv.data.leaves import Array, Key
from marlenv.data.table import TensorTable
from marlenv.data.tensors import Tensors, per_row
from marlenv.data.transfer import move
from marlenv.pool.base import Pool


class Memory:
    """The state of one policy in one env. It stays on the policy's device, and what was never written is zero.

    Attributes:
        tables: For each group, `[num_envs, n, ...]` by the keys within it. Under None are those of the root.
        restarted: The envs whose state `catch_up` has yet to zero. It waits so that they can travel with the inputs.
    """

    def __init__(self, driver: Driver[Pool]) -> None:
        self._num_envs, self._sizes = driver.num_envs, driver.group_sizes
        self.tables: dict[str | None, TensorTable] = {}
        self.restarted = NO_IDS

    @property
    def tensors(self) -> Tensors:
        """All of it, by keys from the root."""
        if len(self.restarted):
            self.catch_up({})
        return {
            key if group is None else (group, *key): tensor
            for group, table in self.tables.items()
            for key, tensor in table.tensors.items()
        }

    def restart(self, ids: Array) -> None:
        """Note that these envs have started new episodes."""
        if self.tables:
            self.restarted = np.concatenate([self.restarted, ids])

    def catch_up(self, sent: Mapping[torch.device, torch.Tensor]) -> None:
        """Zero the state of the `restarted` envs. `sent` has the copies of those ids that devices already hold."""
        for table in self.tables.values():
            table.clear(lambda device: sent[device] if device in sent else torch.from_numpy(self.restarted).to(device))
        self.restarted = NO_IDS

    def recall(self, group: str | None, index: Any, device: torch.device) -> Tensors:
        """A copy of the state at `index`."""
        if (table := self.tables.get(group)) is None:
            return {}
        table.move_to(device)
        return table.copy(index)

    def keep(self, group: str | None, index: Any, state: Tensors, dims: int, device: torch.device) -> None:
        """Write the state at `index`, which selects its first `dims` dimensions."""
        self._table(group).put(index, move(state, device), dims)

    def replace(self, tensors: Tensors) -> None:
        """Hold copies of `tensors`, which have keys from the root and a row for each env, and nothing else."""
        tables: dict[str | None, TensorTable] = {}
        for key, tensor in tensors.items():
            group, rest = self.split(key)
            tables.setdefault(group, self._new_table(group)).tensors[rest] = tensor.clone()
        self.tables, self.restarted = tables, NO_IDS  # All at once, so that Ctrl-C loses nothing.

    def rows(self, envs: slice) -> Tensors:
        """The state of a run of envs, by keys from the root."""
        return {key: tensor[envs] for key, tensor in self.tensors.items()}

    def set_rows(self, envs: slice, rows: Tensors) -> None:
        """Take up what `rows` gave."""
        for key, tensor in rows.items():
            group, rest = self.split(key)
            self._table(group).put(envs, {rest: tensor}, 1 + (group is not None))

    def renew(self) -> None:
        """Cut the state off from whatever graph or autograd mode it was made in."""
        self.replace({key: tensor.detach() for key, tensor in self.tensors.items()})

    def split(self, key: Key) -> tuple[str | None, Key]:
        """The group of a key from the root, and the key within it."""
        return (key[0], key[1:]) if key[0] in self._sizes else (None, key)

    def _table(self, group: str | None) -> TensorTable:
        if group not in self.tables:
            self.tables[group] = self._new_table(group)
        return self.tables[group]

    def _new_table(self, group: str | None) -> TensorTable:
        return TensorTable((self._num_envs, self._sizes[group]) if group else (self._num_envs,))


def wipe(memories: Iterable[Memory], ids: Array) -> None:
    """Zero the state of these envs, with one copy of the ids to each device."""
    if tables := [table for memory in memories for table in memory.tables.values()]:
        ids_on = functools.cache(torch.from_numpy(ids).to)
        for table in tables:
            table.clear(ids_on)


def state_key(driver: Driver[Pool], key: Key) -> Key | None:
    """The state that a written key is the next value of, if any. `"next"` may come before its group or after."""
    if key[0] == "next":
        state = key[1:]
    elif key[1:2] == ("next",) and key[0] in driver.group_sizes:
        state = (key[0], *key[2:])
    else:
        return None
    return None if state in driver.layout.leaves else state


def advance(
    driver: Driver[Pool], written: Tensors, before: Tensors, masks: Tensors, for_all: Container[Key] = ()
) -> Tensors:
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
