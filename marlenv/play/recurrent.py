"""Recurrent state: what a policy writes as `("next", k)` comes back to it as `k`."""

import numpy as np
import torch

from marlenv._errors import ArgumentError
from marlenv.layout.leaves import Array, Key
from marlenv.pool.base import Pool
from marlenv.pool.values import places_in
from marlenv.tensors.driver import Driver
from marlenv.tensors.flat import Tensors, per_row
from marlenv.tensors.selection import Selection


def state_key(driver: Driver[Pool], key: Key) -> Key | None:
    """The state that a written key is the next value of, if any. `"next"` may come before its group or after."""
    if key[0] == "next":
        state = key[1:]
    elif key[1:2] == ("next",) and key[0] in driver.group_sizes:
        state = (key[0], *key[2:])
    else:
        return None
    return None if state in driver.layout.leaves else state


def advance(driver: Driver[Pool], selection: Selection, written: Tensors, before: Tensors) -> Tensors:
    """The state after a step that is yet to be taken. It stays as it was unless it is written and its agent acts."""
    state = {key: before[key].to(driver.device, copy=True) for key in before if key in driver.state_keys}
    for full_key, value in written.items():
        if (key := state_key(driver, full_key)) is None:
            continue
        driver.state_keys.add(key)
        if key[0] in driver.group_sizes:
            acting = torch.tensor(driver.arrays[key[0], "mask"][selection.index])
            old = before[key].to(value.device) if key in before else torch.zeros_like(value)
            if value.shape[: acting.ndim] != acting.shape or old.shape != value.shape:
                raise ArgumentError(
                    f"{full_key} has shape {tuple(value.shape)}. State inside a group must start with "
                    f"{tuple(acting.shape)}, one entry for each agent, and keep its shape."
                )
            state[key] = torch.where(per_row(acting, value), value, old).to(driver.device)
        else:
            state[key] = value.to(driver.device, copy=True)
    return state


def forget(state: Tensors, selection: Selection, restarted: Array) -> Tensors:
    """A copy of `state` that is zero for the envs that were reset."""
    if not state or not len(restarted):
        return {key: value.clone() for key, value in state.items()}
    fresh = np.zeros(len(selection.ids), bool)
    fresh[places_in(selection.ids, restarted)] = True
    flags = torch.from_numpy(fresh).reshape(selection.batch_size)
    return {key: value.masked_fill(per_row(flags, value), 0) for key, value in state.items()}
