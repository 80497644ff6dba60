"""The draws that a batched env asks for, from the generators of the envs that it names."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from marlenv._errors import ArgumentError, require_count
from marlenv.data.chance import pcg
from marlenv.data.leaves import Array
from marlenv.data.values import brief


def random(generators: Array, ids: Array, shape: tuple[int, ...]) -> Array:
    """What `BatchedEnv.random` gives."""
    ids = _checked(ids, len(generators))
    drawn = np.empty((len(ids), math.prod(shape)))
    for places in _rounds(ids):
        drawn[places] = pcg.uniform(generators, ids[places], drawn.shape[1])
    return drawn.reshape(len(ids), *shape)


def integers(generators: Array, ids: Array, limit: int | Array, shape: tuple[int, ...]) -> Array:
    """What `BatchedEnv.integers` gives."""
    ids = _checked(ids, len(generators))
    limits = _limit_of_each_draw(limit, len(ids), shape)
    flat = limits.reshape(len(ids), math.prod(limits.shape[1:]))
    drawn = np.empty(flat.shape, np.int64)
    for places in _rounds(ids):
        for column in range(flat.shape[1]):
            drawn[places, column] = pcg.below(generators, ids[places], flat[places, column])
    return drawn.reshape(limits.shape)


def permutation(generators: Array, ids: Array, n: int) -> Array:
    """What `BatchedEnv.permutation` gives."""
    ids = _checked(ids, len(generators))
    drawn = np.tile(np.arange(require_count("n", n, minimum=0, maximum=2**32), dtype=np.int64), (len(ids), 1))
    for places in _rounds(ids):
        rows = np.arange(len(ids))[places]
        for last in range(drawn.shape[1] - 1, 0, -1):
            other = pcg.up_to(generators, ids[places], last)
            drawn[rows, last], drawn[rows, other] = drawn[rows, other], drawn[rows, last]
    return drawn


def _checked(given: Array, num_envs: int) -> Array:
    ids = np.asarray(given)
    if ids.dtype == bool:
        raise ArgumentError("A draw takes the ids of envs, not a bool mask. Pass ids[mask].")
    if ids.ndim != 1 or (len(ids) and (ids.dtype.kind not in "iu" or ids.min() < -num_envs or ids.max() >= num_envs)):
        raise ArgumentError(f"A draw takes a flat array of ids, whole numbers below {num_envs}, not {brief(given)}.")
    return ids.astype(np.intp) % num_envs


def _limit_of_each_draw(limit: int | Array, count: int, shape: tuple[int, ...]) -> Array:
    limits = np.asarray(limit)
    if limits.size and (limits.dtype.kind not in "iu" or limits.min() < 1 or limits.max() > 2**32):
        raise ArgumentError(f"The limit of integers must be a whole number from 1 to 2**32, not {limit}.")
    wanted = (count, *(shape or limits.shape[1:]))
    try:
        return np.broadcast_to(limits.reshape(limits.shape + (1,) * (len(wanted) - limits.ndim)), wanted)
    except ValueError:
        raise ArgumentError(
            f"integers was given limits of shape {limits.shape} for draws of shape {wanted}. Their first dimension is "
            "that of ids, so give a limit for each agent as [len(ids), n], or as [1, n] for all envs."
        ) from None


def _rounds(ids: Array) -> Iterator[Any]:
    """The places in `ids` of each env's first mention, then those of its second, and so on."""
    if (ids[1:] > ids[:-1]).all() or np.diff(np.sort(ids)).all():
        yield slice(None)
        return
    order = np.argsort(ids, kind="stable")
    mention = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
    for number in range(mention.max() + 1):
        yield order[mention == number]
