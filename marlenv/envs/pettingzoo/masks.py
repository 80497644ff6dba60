"""Action masks: where envs put them, the forms that they come in, and their writers."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from marlenv.data.leaves import MASK, Array, Arrays, Space, corner, parts, under
from marlenv.data.values import Misfit, as_array, brief, cast

MaskWriter = Callable[[Any], bool]
"""Writes a mask over views that show every action as legal, and says whether any action is."""

_BOOL = np.dtype(bool)
_PLAIN = {np.dtype(np.int8), _BOOL}


def mask_in(holder: Any) -> Any:
    """The mask in an observation or an info, or None."""
    if type(holder) is dict or (not hasattr(holder, "dtype") and isinstance(holder, Mapping)):
        return holder.get(MASK)
    return None


def is_packed(observation: Any) -> bool:
    """Whether an observation is just `{"observation": ..., "action_mask": ...}`."""
    return isinstance(observation, Mapping) and observation.keys() == {"observation", MASK}


def is_joint(shape: tuple[int, ...], actions: Space) -> bool:
    """Whether one array of this shape marks combinations of an action's parts, and not each part's values."""
    if isinstance(actions, spaces.MultiDiscrete):
        nvec = actions.nvec
        by_part = shape in ((*nvec.shape, nvec.max()), (nvec.sum(),))
        return not by_part and (len(shape) > 1 or shape == (math.prod(nvec.ravel().tolist()),))
    if is_end_to_end(shape, actions):
        return False
    if isinstance(actions, spaces.Tuple):
        return len(shape) != 2 or len(actions) != shape[0] or any(getattr(p, "n", 0) != shape[1] for p in actions)
    return isinstance(actions, spaces.Dict)


def is_end_to_end(shape: tuple[int, ...], actions: Space) -> bool:
    """Whether this shape fits the masks of a Tuple's or Dict's parts in a row, and not their combinations too."""
    sizes = _sizes(actions)
    return parts(actions) is not None and shape == (sum(sizes),) and (len(sizes) == 1 or sum(sizes) != math.prod(sizes))


def count_flags(space: Space) -> int:
    """The length of an action's mask, with its parts end to end."""
    return sum(_sizes(space))


def is_flat(mask: Any) -> bool:
    """Whether `mask` is one row of flags."""
    if isinstance(mask, tuple | list):
        return all(isinstance(flag, int | float | np.generic) for flag in mask)
    return getattr(mask, "ndim", 0) == 1 and mask.dtype != object


def split_flat(mask: Any, sizes: list[int]) -> list[Array]:
    """The masks of these lengths that lie end to end in `mask`."""
    return np.split(np.asarray(mask), np.cumsum(sizes)[:-1])


def _sizes(space: Space) -> list[int]:
    """The number of values of each discrete part of an action."""
    if (entries := parts(space)) is not None:
        return [size for _, _, part in entries for size in _sizes(part)]
    if isinstance(space, spaces.MultiDiscrete):
        return [int(size) for size in space.nvec.flat]
    return [int(space.n)] if isinstance(space, spaces.Discrete) else []


def make_mask_writer(space: Space, views: Arrays) -> MaskWriter:
    """A mask writer for an action space. A discrete part with no legal value offers its first."""
    if (entries := parts(space)) is not None:
        writers = {key: (name, make_mask_writer(part, under(views, name))) for name, key, part in entries}
        return _mask_parts(writers, [count_flags(part) for _, _, part in entries])
    if isinstance(space, spaces.Discrete):
        return _mask_discrete(views[()][: int(space.n)])
    if isinstance(space, spaces.MultiDiscrete):
        return _mask_multi_discrete(space.nvec, views[()][corner((*space.shape, int(space.nvec.max())))])
    return lambda mask: True


def _mask_discrete(view: Array) -> MaskWriter:
    shape = view.shape

    def write(mask: Any) -> bool:
        if type(mask) is not np.ndarray or mask.shape != shape or mask.dtype not in _PLAIN:
            mask = cast(mask, shape, _BOOL)
        view[...] = mask
        if 1 in view.tobytes():  # Ten times as fast as `view.any()` on a short mask.
            return True
        view[0] = True
        return False

    return write


def _mask_multi_discrete(nvec: Array, view: Array) -> MaskWriter:
    own = np.arange(view.shape[-1]) < nvec[..., None]
    total = int(nvec.sum())

    def flatten(mask: Any, sizes: Any) -> list[Array]:
        if np.ndim(sizes) == 0:
            return [np.ones(sizes, bool) if mask is None else cast(mask, (int(sizes),), _BOOL)]
        if not hasattr(mask, "__len__") or len(mask) != len(sizes):
            raise Misfit(brief(mask), f"it must hold one mask for each of {len(sizes)} parts, or {total} flags")
        return [flat for part, size in zip(mask, sizes, strict=True) for flat in flatten(part, size)]

    def write(mask: Any) -> bool:
        try:
            shape = as_array(mask).shape
        except Misfit:  # Parts of several sizes.
            shape = None
        if shape == own.shape:
            view[...] = cast(mask, own.shape, _BOOL) & own
        elif shape == (total,):
            view[own] = cast(mask, (total,), _BOOL)
        else:
            view[own] = np.concatenate(flatten(mask, nvec))
        has_legal = view.any(-1)
        view[..., 0] |= ~has_legal
        return bool(has_legal.any())

    return write


def _mask_parts(writers: dict[Any, tuple[str, MaskWriter]], sizes: list[int]) -> MaskWriter:
    total = sum(sizes)

    def write(mask: Any) -> bool:
        if is_flat(mask) and len(mask) == total:
            mask = dict(zip(writers, split_flat(mask, sizes), strict=True))
        elif (isinstance(mask, tuple | list) or getattr(mask, "ndim", 0) > 1) and len(mask) == len(writers):
            mask = dict(enumerate(mask))
        if not isinstance(mask, Mapping) or not mask.keys() <= writers.keys():
            raise Misfit(
                brief(mask), f"it must mirror the action space, whose parts are {list(writers)}, or be {total} flags"
            )
        any_legal = False
        for key, (name, write_part) in writers.items():
            try:
                any_legal |= mask.get(key) is None or write_part(mask[key])
            except Misfit as misfit:
                raise misfit.inside(name) from None
        return any_legal

    return write
