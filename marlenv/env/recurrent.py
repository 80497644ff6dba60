"""Recurrent state: what a policy writes as `("next", k)` comes back to it as `k`."""

import torch

from marlenv._errors import ArgumentError
from marlenv.env.engine import Engine, Selection
from marlenv.env.tensors import Tensors, per_row


def advance(engine: Engine, selection: Selection, written: Tensors, before: Tensors) -> Tensors:
    """The state after a step that is yet to be taken. Agents that do not act keep theirs."""
    state = {}
    for full_key, value in written.items():
        key = full_key[1:]
        if full_key[0] != "next" or key in engine.layout.leaves:
            continue
        if key[0] in engine.group_sizes:
            acting = torch.tensor(engine.buffers.views[key[0], "mask"][selection.index])
            old = before[key].to(value.device) if key in before else torch.zeros_like(value)
            if value.shape[: acting.ndim] != acting.shape or old.shape != value.shape:
                raise ArgumentError(
                    f"{full_key} has shape {tuple(value.shape)}. State inside a group must start with "
                    f"{tuple(acting.shape)}, one entry for each agent, and keep its shape."
                )
            state[key] = torch.where(per_row(acting, value), value, old).to(engine.device)
        else:
            state[key] = value.to(engine.device, copy=True)
    return state


def forget(state: Tensors, selection: Selection, restarted: list[int]) -> Tensors:
    """A copy of `state` that is zero for the envs that were reset."""
    if not state or not restarted:
        return {key: value.clone() for key, value in state.items()}
    ended = set(restarted)
    fresh = torch.tensor([env_id in ended for env_id in selection.ids]).reshape(selection.batch_size)
    return {key: value.masked_fill(per_row(fresh, value), 0) for key, value in state.items()}
