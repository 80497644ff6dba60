"""Copying rows between the author's arrays, which go by agent, and the leaves of the frames, which go by group."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from marlenv._errors import EnvDataError
from marlenv.data.frames import rows_as_bytes
from marlenv.data.layout import Layout
from marlenv.data.leaves import Array, Arrays, Key, Leaves, Space, pad_together, parts, under
from marlenv.data.options import Agent
from marlenv.envs.batched.declaration import arrays_of

ALL = slice(None)
"""The index of a call that is for every env. Any other index is an array of ids."""
Index = Array | slice

_FEW = 256  # So few flags are not worth more than one call.
_SHORT = 12  # Along a dimension this short, a call for each place beats NumPy's own reduction.


class RowAccessor:
    """Reads and writes some rows of an array with a row for each env, as fast as NumPy can."""

    def __init__(self, array: Array) -> None:
        self.array = array
        self._items = rows_as_bytes(array) if array.size and array[:1].flags.c_contiguous else None

    def get(self, index: Any) -> Array:
        """These rows. They are a copy, unless `index` is `ALL`."""
        if index is ALL or self._items is None:
            return self.array[index]  # type: ignore[no-any-return]
        return self._items[index].view(self.array.dtype).reshape(len(index), *self.array.shape[1:])  # type: ignore[no-any-return]

    def put(self, index: Any, values: Array) -> None:
        """Write these rows."""
        if index is ALL or self._items is None:
            self.array[index] = values
        else:
            self._items[index] = np.frombuffer(np.ascontiguousarray(values, self.array.dtype), self._items.dtype)

    def filler(self, value: Any) -> "functools.partial[None]":
        """A function of an index that sets those rows to `value`."""
        if self._items is None:
            return functools.partial(_fill, self.array, value)
        return functools.partial(_fill, self._items, rows_as_bytes(np.full_like(self.array[:1], value, order="C")))


def any_over_last_axis(flags: Array) -> Array:
    """`flags.any(-1)`, but quicker when the last axis is short."""
    size = flags.shape[-1]
    if flags.size < _FEW:
        return np.logical_or.reduce(flags, -1)  # type: ignore[no-any-return]
    if size in (2, 4, 8) and flags.strides[-1] == 1:
        return flags.view(f"u{size}")[..., 0] != 0  # type: ignore[no-any-return]
    if not 1 < size <= _SHORT:
        return flags.any(-1)  # type: ignore[return-value]
    columns = flags.reshape(-1, size).T
    found: Array = columns[0] | columns[1]
    for column in columns[2:]:
        found |= column
    return found.reshape(flags.shape[:-1])


def _fill(array: Array, value: Any, index: Any) -> None:
    array[index] = value


@dataclass(frozen=True)
class AgentSpan:
    """Teammates that follow each other in their group and among all agents, and have the same space."""

    first: Agent
    group: str
    in_group: slice
    in_env: slice


def agent_spans(
    layout: Layout, spaces: Mapping[Agent, Space] | None = None, *, single: bool = False
) -> Iterator[AgentSpan]:
    """All agents as spans. Without `spaces`, any teammates may share one. With `single`, none do."""
    places = {agent: place for place, agent in enumerate(layout.env_spec.agents)}
    for group, members in layout.groups.items():
        starts = [
            index
            for index, (before, agent) in enumerate(itertools.pairwise(members), 1)
            if single or places[agent] != places[before] + 1 or (spaces and not _same(spaces[agent], spaces[before]))
        ]
        for start, end in itertools.pairwise([0, *starts, len(members)]):
            place = places[members[start]]
            yield AgentSpan(members[start], group, slice(start, end), slice(place, place + end - start))


class LeafCopier:
    """Copies between an author's array and a leaf, which are both `[num_envs, span, ...]`.

    Args:
        agents: Where the span lies among all agents.
        start: What the space counts from. The leaf counts from 0.
        blank: What a hidden agent shows.
    """

    def __init__(self, authors: Array, leaf: Array, agents: slice, start: Any = 0, blank: Any = 0) -> None:
        self.authors, self.leaf, self.agents, self.blank = RowAccessor(authors), RowAccessor(leaf), agents, blank
        self.start = np.asarray(start) if np.any(start) else None
        self._by_agent, self._blank = leaf, blank
        if leaf.size and leaf[:1, :1].flags.c_contiguous:
            self._by_agent, self._blank = (
                rows_as_bytes(leaf, 2),
                rows_as_bytes(np.full_like(leaf[0, :1], blank, order="C")),
            )

    def show(self, ids: Array, index: Any, hidden: Array | None) -> None:
        """Copy the author's rows to the leaf. `hidden` is `[len(ids), all agents]`, or None if none is."""
        values = self.authors.get(index)
        self.leaf.put(index, values if self.start is None else values - self.start)
        if hidden is not None:
            self._hide(ids, index, hidden[:, self.agents])

    def _hide(self, ids: Array, index: Any, hidden: Array) -> None:
        if index is ALL and self._by_agent.ndim == 2 and self._by_agent.flags.c_contiguous:
            self._by_agent.reshape(-1)[hidden.reshape(-1).nonzero()] = self._blank  # Three times as fast.
        else:
            places, agents = hidden.nonzero()
            self._by_agent[ids[places], agents] = self._blank


class AgentArrays:
    """The author's arrays for something that each agent has a space for.

    Args:
        leaves_of: The leaves of one agent.

    Attributes:
        tree: What the author gets.
        arrays: The arrays in it, by their keys.
    """

    def __init__(
        self, layout: Layout, num_envs: int, spaces: Mapping[Agent, Space], leaves_of: Callable[[Agent], Leaves]
    ) -> None:
        self._layout, self._spaces, self._leaves_of = layout, spaces, leaves_of
        agents = layout.env_spec.agents
        padded = pad_together([leaves_of(agent) for agent in agents], pad_boxes=True)
        self._together = padded is not None
        if padded is not None:
            self.arrays = zeros(padded, num_envs)
            self.tree = as_tree(spaces[agents[0]], self.arrays)
            return
        own = [zeros(leaves_of(agent), num_envs) for agent in agents]
        self.arrays = {(str(place), *key): array for place, one in enumerate(own) for key, array in one.items()}
        self.tree = FixedDict((agent, as_tree(spaces[agent], one)) for agent, one in zip(agents, own, strict=True))

    def pairs(self, frames: Arrays, *name: str) -> Iterator[tuple[Array, Array, AgentSpan, Space, Key]]:
        """For each span and leaf, its unpadded part in these arrays and under `name`, its space and its key."""
        for span in agent_spans(self._layout, self._spaces, single=not self._together):
            spaces = dict(arrays_of(self._spaces[span.first]))
            for key, leaf in self._leaves_of(span.first).items():
                own = tuple(map(slice, leaf.shape))
                if self._together:
                    authors = self.arrays[key][:, span.in_env]
                else:
                    authors = self.arrays[(str(span.in_env.start), *key)][:, None]
                theirs = frames[(span.group, *name, *key)][:, span.in_group]
                yield authors[:, :, *own], theirs[:, :, *own], span, spaces[key], key

    def copiers(self, frames: Arrays, *name: str) -> list[LeafCopier]:
        """The copiers to the leaves under `name` in each group."""
        return [
            LeafCopier(authors, leaf, span.in_env, getattr(space, "start", 0))
            for authors, leaf, span, space, _ in self.pairs(frames, *name)
        ]


def zeros(leaves: Leaves, num_envs: int) -> Arrays:
    """An array for each leaf, with a row for each env."""
    return {key: np.zeros((num_envs, *leaf.shape), leaf.dtype) for key, leaf in leaves.items()}


def as_tree(space: Space, arrays: Arrays) -> Any:
    """The arrays of a space as the author gets them: one array, or dicts by the space's own keys."""
    if (entries := parts(space)) is None:
        return arrays.get(())
    return FixedDict((key, as_tree(part, below)) for name, key, part in entries if (below := under(arrays, name)))


class FixedDict(dict[Any, Any]):
    """A dict of the author's arrays. Replacing one would cut it off from the frames, so that is refused."""

    def __setitem__(self, key: Any, value: Any) -> None:
        if key not in self or value is not self[key]:
            raise EnvDataError(
                f"The env assigns to [{key!r}] in a dict of arrays that marlenv provides, whose keys are {list(self)}. "
                f"Write into an array, as in [{key!r}][ids] = ..."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _same(one: Space, other: Space) -> bool:
    return one is other or one == other
