"""Leaves, the arrays that a Gymnasium space is stored in, and how teammates' leaves are padded."""

import enum
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

import numpy as np
from gymnasium import spaces
from numpy.typing import DTypeLike, NDArray

from marlenv._errors import ArgumentError
from marlenv._limits import MAX_NESTING

Key = tuple[str, ...]
Array = NDArray[Any]
Arrays = dict[Key, Array]
Space = spaces.Space[Any]

Value = TypeVar("Value")
Kind = Literal["box", "discrete", "one_hot", "binary"]

MASK = "action_mask"
FIXED_SIZE = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
"""The spaces whose values are one array each."""


class Role(enum.Enum):
    """What a leaf of a layout is for."""

    __module__ = "marlenv.migrate"  # Where pickles look for it.

    OBSERVATION = enum.auto()
    STATE = enum.auto()
    INFO = enum.auto()
    INFO_MASK = enum.auto()
    ALIVE = enum.auto()
    ACTS = enum.auto()  # The key "mask".
    LEGAL = enum.auto()  # The key "action_mask".
    ENDING = enum.auto()  # The keys "done", "terminated" and "truncated".
    IS_INIT = enum.auto()
    FAILED = enum.auto()
    ENV_ID = enum.auto()
    ACTION = enum.auto()
    REWARD = enum.auto()
    EPISODE = enum.auto()  # The keys "episode_step" and "episode_seed". Pickled specs hold these numbers, so add last.


@dataclass(frozen=True, eq=False)
class Leaf:
    """The shape, dtype and range of one array.

    `low` and `high` broadcast to `shape`. The `high` of a discrete leaf is its last value, and
    that of a one-hot leaf is 1 for each value that exists and 0 for padding. A leaf gets its
    `role`, and its `group` unless it lies at the root, when it is placed in a layout.
    """

    __module__ = "marlenv.migrate"  # Where pickles look for it.

    kind: Kind
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    low: Array
    high: Array
    role: Role | None = None
    group: str | None = None

    @classmethod
    def of(cls, kind: Kind, shape: Sequence[int], dtype: DTypeLike, low: Any, high: Any) -> "Leaf":
        """A leaf whose bounds take no room where they are uniform, as those of images are."""
        bounds = (np.asarray(bound, dtype) for bound in (low, high))
        low, high = (np.array(b.flat[0]) if b.size and (b == b.flat[0]).all() else b for b in bounds)
        return cls(kind, tuple(map(int, shape)), np.dtype(dtype), low, high)

    @classmethod
    def flag(cls, *shape: int) -> "Leaf":
        """A bool leaf."""
        return cls.of("binary", shape, bool, False, True)

    @cached_property
    def nbytes(self) -> int:
        """The room that the array takes."""
        return math.prod(self.shape) * self.dtype.itemsize

    @cached_property
    def unsigned_high(self) -> Array:
        """The `high` of a discrete leaf, as uint64."""
        return self.high.astype(np.uint64)

    def repeated(self, count: int) -> "Leaf":
        """This leaf with a new first dimension."""
        return replace(self, shape=(count, *self.shape))

    def with_zero(self) -> "Leaf":
        """This leaf with a range that includes 0, which stands for what is absent."""
        return Leaf.of(self.kind, self.shape, self.dtype, np.minimum(self.low, 0), np.maximum(self.high, 0))

    def choices(self) -> Array:
        """For a discrete leaf, which values each element has, along a new last dimension."""
        last = np.broadcast_to(self.high, self.shape)
        return np.arange(last.max(initial=0) + 1) <= last[..., None]

    def one_hot(self) -> "Leaf":
        """The one-hot form of a discrete leaf."""
        choices = self.choices()
        return Leaf.of("one_hot", choices.shape, np.int64, 0, choices)


Leaves = dict[Key, Leaf]


def parts(space: Space) -> list[tuple[str, Any, Space]] | None:
    """The entries of a Dict or Tuple as (our key, the env's key, space). None for other spaces."""
    if isinstance(space, spaces.Dict):
        return [(str(name), name, part) for name, part in space.spaces.items()]
    if isinstance(space, spaces.Tuple):
        return [(str(index), index, part) for index, part in enumerate(space.spaces)]
    return None


def graph_parts(space: spaces.Graph) -> Iterator[tuple[str, Space]]:
    """The fields of a graph, each with the space of one of its items."""
    yield "nodes", space.node_space
    if space.edge_space is not None:
        yield "edges", space.edge_space
    yield "edge_links", spaces.Box(0, np.iinfo(np.int32).max, (2,), np.int64)


def describe(space: Space, max_length: int | None, what: str, depth: int = 0) -> Leaves:
    """The leaves that hold one value of `space`. `what` names the space in errors."""
    if depth > MAX_NESTING:
        raise ArgumentError(f"The {what} nests spaces more than {MAX_NESTING} deep. Make it flatter.")
    if (entries := parts(space)) is not None:
        return nested({name: describe(part, max_length, what, depth + 1) for name, _, part in entries})
    if isinstance(space, spaces.Box):
        return {(): Leaf.of("box", space.shape, space.dtype, space.low, space.high)}
    if isinstance(space, spaces.MultiBinary):
        return {(): Leaf.of("binary", space.shape, np.int8, 0, 1)}
    if isinstance(space, spaces.Discrete):
        return {(): Leaf.of("discrete", (), np.int64, 0, int(space.n) - 1)}
    if isinstance(space, spaces.MultiDiscrete):
        return {(): Leaf.of("discrete", space.shape, np.int64, 0, space.nvec - 1)}
    if isinstance(space, spaces.Text):
        return _sequence({(): Leaf.of("box", (), np.int64, 0, sys.maxunicode)}, space.max_length)
    if not isinstance(space, spaces.Sequence | spaces.Graph):
        raise ArgumentError(
            f"The {what} holds {space!r} ({type(space).__name__}), which marlenv cannot store. Use Box, "
            "Discrete, MultiDiscrete, MultiBinary, Dict, Tuple, Text, Sequence or Graph."
        )
    if max_length is None:
        raise ArgumentError(
            f"The {what} holds a {type(space).__name__}, which has no fixed size. "
            "Pass max_length=, the most items that it can have."
        )
    if isinstance(space, spaces.Sequence):
        return _sequence(describe(space.feature_space, max_length, what, depth + 1), max_length)
    return nested(
        {name: _sequence(describe(item, max_length, what, depth + 1), max_length) for name, item in graph_parts(space)}
    )


def nested(children: Mapping[str, Leaves]) -> Leaves:
    """Several sets of leaves as one, each under its name."""
    return {(name, *key): leaf for name, leaves in children.items() for key, leaf in leaves.items()}


def under(views: Mapping[Key, Value], *prefix: str) -> dict[Key, Value]:
    """The entries below `prefix`, by the rest of their keys."""
    size = len(prefix)
    return {key[size:]: view for key, view in views.items() if key[:size] == prefix}


def as_dicts(flat: Mapping[tuple[Any, ...], Any], kind: Callable[[Any], Any] = dict) -> Any:
    """Values by their keys as dicts within dicts. One under the empty key stands alone."""
    if () in flat:
        return flat[()]
    below: dict[Any, dict[tuple[Any, ...], Any]] = {}
    for key, value in flat.items():
        below.setdefault(key[0], {})[key[1:]] = value
    return kind((name, as_dicts(own, kind)) for name, own in below.items())


def pad_together(members: Sequence[Leaves], *, pad_boxes: bool) -> Leaves | None:
    """Leaves that hold every member along a new first dimension, or None if there are none."""
    if any(member.keys() != members[0].keys() for member in members):
        return None
    stacked = {}
    for key, first in members[0].items():
        leaves = [member[key] for member in members]
        if len({(leaf.kind, leaf.dtype, len(leaf.shape)) for leaf in leaves}) > 1:
            return None
        shapes = {leaf.shape for leaf in leaves}
        if len(shapes) > 1 and first.kind == "box" and not pad_boxes:
            return None
        shape = (len(leaves), *map(max, zip(*shapes, strict=True)))
        low = _stack_bounds([leaf.low for leaf in leaves], leaves, shape)
        high = _stack_bounds([leaf.high for leaf in leaves], leaves, shape)
        stacked[key] = Leaf.of(first.kind, shape, first.dtype, low, high)
    return stacked


def corner(shape: Sequence[int]) -> tuple[Any, ...]:
    """The index of the unpadded part of an array. It gives a view even of a scalar."""
    return (*map(slice, shape), ...)


def _stack_bounds(bounds: list[Array], leaves: list[Leaf], shape: tuple[int, ...]) -> Array:
    if all(leaf.shape == shape[1:] for leaf in leaves) and all(np.array_equal(b, bounds[0]) for b in bounds):
        return bounds[0]
    stacked = np.zeros(shape, leaves[0].dtype)
    for index, (bound, leaf) in enumerate(zip(bounds, leaves, strict=True)):
        stacked[(index, *corner(leaf.shape))] = bound
    return stacked


def _sequence(item: Leaves, limit: int) -> Leaves:
    values = nested({"values": {key: leaf.repeated(limit) for key, leaf in item.items()}})
    return {**values, ("length",): Leaf.of("box", (), np.int64, 0, limit)}
