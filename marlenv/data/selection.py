"""Choosing some of the envs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from marlenv._errors import ArgumentError, ArgumentTypeError
from marlenv.data.leaves import Array
from marlenv.data.tensors import to_array


@dataclass(frozen=True, eq=False)
class Selection:
    """Some of the envs.

    Attributes:
        ids: Their ids, in the order of their rows.
        index: Picks their rows from an array that has one for every env.
        batch_size: That of their data. It is empty for one env without a batch dimension.
    """

    ids: Array
    index: Any
    batch_size: tuple[int, ...]

    @classmethod
    def of(cls, ids: Array) -> "Selection":
        """Those envs, in that order."""
        return cls(ids, ids, (len(ids),))

    @classmethod
    def alone(cls, env_id: int) -> "Selection":
        """One env, without a batch dimension."""
        return cls(np.array([env_id]), (env_id, ...), ())


def as_ids(ids: Any) -> Array:
    """What a user gave as env ids, as an array of its own."""
    if isinstance(ids, torch.Tensor):
        ids = to_array(ids)
    if isinstance(ids, np.ndarray) and ids.ndim <= 1 and ids.dtype.kind in "iu":
        return ids.astype(np.intp).reshape(-1)
    plain = ids.tolist() if hasattr(ids, "tolist") else ids
    listed = list(plain) if hasattr(plain, "__iter__") else [plain]
    if set(map(type, listed)) - {int}:
        listed = [one.tolist() if hasattr(one, "tolist") else one for one in listed]
    if set(map(type, listed)) - {int}:
        raise ArgumentTypeError(f"Env ids must be an int or a flat sequence of ints, not {ids!r}.")
    try:
        return np.array(listed, np.intp)
    except OverflowError:
        raise ArgumentError(f"There are no envs {listed}.") from None


def same_ids(one: Array, other: Array) -> bool:
    """Whether two arrays of ids are equal. NumPy 1 on Windows makes some of them int32."""
    if one.dtype != other.dtype:
        return np.array_equal(one, other)
    return one is other or (len(one) == len(other) and one.tobytes() == other.tobytes())


def require_ids(ids: Array, num_envs: int, *, distinct: bool) -> None:
    """Refuse unknown ids, and repeated ones if they must be `distinct`."""
    ordered = np.sort(ids)
    if len(ids) and (ordered[0] < 0 or ordered[-1] >= num_envs):
        unknown = np.unique(ids[(ids < 0) | (ids >= num_envs)])
        raise ArgumentError(f"There are no envs {unknown.tolist()}. Ids go from 0 to {num_envs - 1}.")
    if distinct and len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
        raise ArgumentError(f"The ids {np.unique(repeated).tolist()} are repeated. Name each env once.")
