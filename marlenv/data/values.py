"""Turning the values that envs really return into arrays and numbers, without changing them."""

import math
import reprlib
from typing import Any

import numpy as np

from marlenv.data.leaves import Array

_MOST_NAMED = 16


class Misfit(Exception):
    """A value does not fit its place. Whoever catches it knows the agent, and words the error."""

    def __init__(self, given: str, expected: str) -> None:
        self.given, self.expected = given, expected
        self.path: tuple[str, ...] = ()

    def inside(self, name: str) -> "Misfit":
        """Note that the value lay under the key `name`."""
        self.path = (name, *self.path)
        return self

    def explain(self, *root: str) -> str:
        """The end of a sentence such as "Agent 'a' observed ..."."""
        key = (*root, *self.path)
        return f"{self.given} for {key[0] if len(key) == 1 else key!r}, but {self.expected}"


def brief(value: object) -> str:
    """A value as it should appear in a message."""
    return reprlib.repr(value)


def name_envs(ids: Array) -> str:
    """Some envs as the subject of a message. Of very many, only the first are listed."""
    ordered = np.sort(ids).tolist()
    more = f" and {len(ordered) - _MOST_NAMED:,} more" if len(ordered) > _MOST_NAMED else ""
    return f"Envs {ordered[:_MOST_NAMED]}{more}"


def as_array(value: Any) -> Array:
    """`value` as a numeric array. Lists, scalars and torch tensors are accepted."""
    try:
        array = np.asarray(_without_tensors(value))
        if array.dtype == object and all(isinstance(item, int | float | np.number) for item in array.flat):
            array = np.array(array.tolist())
    except (ValueError, TypeError):
        raise Misfit(brief(value), "it must be a rectangular array of numbers") from None
    if array.dtype.kind not in "biuf":
        raise Misfit(brief(value), "it must be a number or an array of numbers")
    return array


def cast(value: Any, shape: tuple[int, ...], dtype: np.dtype[Any], *, exact: bool = False) -> Array:
    """`value` with this shape and dtype. Only a float dtype may round it, and not if `exact`.

    One number fits any shape that holds one number.
    """
    array = as_array(value)
    if array.shape != shape:
        if array.size != 1 or math.prod(shape) != 1:
            raise Misfit(f"shape {array.shape}", f"its space has shape {shape}")
        array = array.reshape(shape)
    if array.dtype == dtype or (dtype.kind == "f" and not exact):
        return array.astype(dtype, copy=False)
    with np.errstate(invalid="ignore", over="ignore"):
        result = array.astype(dtype)
        # Either comparison alone can be fooled: the first by rounding, the second by wrapping.
        same = (result == array) & (result.astype(array.dtype) == array)
    if dtype.kind == "f":
        same |= np.isnan(result)
    if not same.all():
        raise Misfit(f"the value {array[~same].flat[0]}", f"its dtype {dtype} cannot hold that")
    return result


def as_number(value: Any) -> float:
    """Any one-element number as a float."""
    if isinstance(value, float | int | np.floating):
        return float(value)
    array = as_array(value)
    if array.size != 1:
        raise Misfit(f"shape {array.shape}", "it must be one number, unless the env has a reward_space(agent)")
    return float(array.item())


def as_vector(value: Any, size: int) -> Array:
    """`size` numbers as a new float64 array. A lone 0, as PettingZoo clears rewards with, is that many zeros."""
    array = as_array(value)
    if array.size == size:
        return array.astype(np.float64).reshape(size)
    if array.size != 1 or array.item():
        raise Misfit(f"shape {array.shape}", f"its reward_space holds {size} numbers")
    return np.zeros(size)


def is_nonzero(reward: Any) -> bool:
    """Whether a number, or any number of a vector, is other than 0."""
    return bool(reward if isinstance(reward, int | float | None) else as_array(reward).any())


def dtype_range(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """The least and the greatest value of a dtype."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)


def _without_tensors(value: Any) -> Any:
    if hasattr(value, "detach"):  # A torch tensor, told without importing torch.
        value = value.detach().cpu()
        return (value.float() if "bfloat" in str(value.dtype) else value).numpy()
    if isinstance(value, list | tuple) and value and hasattr(value[0], "detach"):
        return [_without_tensors(item) for item in value]
    return value
