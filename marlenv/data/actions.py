"""Checking the actions that users give, before any env moves."""

from typing import Any

import numpy as np

from marlenv._errors import ActionError
from marlenv.data.layout import Layout
from marlenv.data.leaves import Array, Key
from marlenv.data.values import dtype_range


def checked_action(layout: Layout, key: Key, given: Array | None, acting: Array, ids: Array, first: int = 0) -> Any:
    """What to store for one action leaf. Only the actions of `acting` agents have to be valid.

    `acting` is the group's mask: `[n]` for one env, or `[len(ids), n]`. Errors count the envs from `first`.
    """
    leaf = layout.actions[key]
    shape = (*acting.shape[:-1], *leaf.shape)
    if given is None or given.shape != shape or given.dtype.kind not in "biuf":
        if not acting.any():
            return 0
        who = _who(layout, key, np.argwhere(acting)[0], ids + first)
        if given is None:
            raise ActionError(f"{who} acts now, but the input has no {key!r}. Set it, or call rand_action.")
        raise ActionError(
            f"{who} acts now, so {key!r} must be real numbers of shape {shape}, but it is {given.dtype} of "
            f"shape {given.shape}.{_encoding_hint(layout, key)}"
        )

    if (
        leaf.kind == "discrete"
        and given.dtype == np.int64
        and not np.count_nonzero(given.view(np.uint64) > leaf.unsigned_high)
    ):
        return given  # As an unsigned number, a negative one is too large.
    if leaf.dtype.kind == "f":
        wrong, wanted = np.isnan(given), "free of NaN"
    else:
        limits = dtype_range(leaf.dtype) if leaf.kind == "box" else (0, leaf.high)
        wrong, wanted = (given < limits[0]) | (given > limits[1]), "whole numbers in its range"
        if given.dtype.kind == "f":
            wrong |= given != np.floor(given)
        if leaf.kind == "one_hot":
            with np.errstate(invalid="ignore"):
                wrong, wanted = wrong.any(-1) | (given.sum(-1) != 1), "one-hot over the agent's own actions"
    if not np.count_nonzero(wrong):
        return given
    culprits = np.argwhere(wrong.reshape(*acting.shape, -1).any(-1) & acting)
    if len(culprits):
        place = tuple(culprits[0])
        if leaf.kind in ("discrete", "binary"):
            wanted = f"whole numbers from 0 to {np.broadcast_to(leaf.high, leaf.shape)[place[-1]].tolist()}"
        raise ActionError(
            f"{_who(layout, key, place, ids + first)} was given the action {given[place].tolist()}, "
            f"but {key!r} must be {wanted}."
        )
    # The faults lie where they are ignored. Keep them, unless the dtype cannot.
    return given if leaf.dtype.kind == "f" else np.where(np.abs(given) < 2.0**62, given, 0)


def _who(layout: Layout, key: Key, place: Any, ids: Array) -> str:
    agent = f"Agent {layout.groups[key[0]][place[-1]]!r}"
    return f"{agent} of env {ids[place[0]]}" if len(place) > 1 else agent


def _encoding_hint(layout: Layout, key: Key) -> str:
    if key not in layout.choices:
        return ""
    if layout.options.categorical_actions:
        return " Discrete actions are indices; for one-hot ones pass categorical_actions=False."
    return " Discrete actions are one-hot, since categorical_actions=False."
