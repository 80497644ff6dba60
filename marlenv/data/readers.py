"""Readers: functions that give back the value of a space that some arrays hold."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from marlenv.data.leaves import Array, Arrays, Space, corner, graph_parts, parts, under

Reader = Callable[[], Any]


def make_reader(space: Space, views: Arrays, *, one_hot: bool = False) -> Reader:
    """A reader of `space` from `views`. What it returns shares no memory with them."""
    if (entries := parts(space)) is not None:
        readers = {key: make_reader(part, under(views, name), one_hot=one_hot) for name, key, part in entries}
        if isinstance(space, spaces.Tuple):
            return lambda: tuple(read() for read in readers.values())
        return lambda: {key: read() for key, read in readers.items()}
    if isinstance(space, spaces.Text):
        return lambda: "".join(map(chr, views[("values",)][: int(views[("length",)])]))
    if isinstance(space, spaces.Sequence):
        return lambda: _read_items(space.feature_space, views, stack=space.stack)
    if isinstance(space, spaces.Graph):
        return lambda: _read_graph(space, views)
    view: Array = views[()][corner(space.shape or ())]
    if isinstance(space, spaces.Discrete):
        return _read_discrete(view, int(space.start), one_hot)
    if isinstance(space, spaces.MultiDiscrete):
        return lambda: np.add(view.argmax(-1) if one_hot else view, space.start).astype(space.dtype)
    return view.copy


def _read_discrete(view: Array, start: int, one_hot: bool) -> Reader:
    if one_hot:
        return lambda: int(view.argmax()) + start
    return (lambda: view.item() + start) if start else view.item


def _read_items(item: Space, views: Arrays, *, stack: bool) -> Any:
    values = under(views, "values")
    items = tuple(
        make_reader(item, {key: view[index, ...] for key, view in values.items()})()
        for index in range(int(views[("length",)]))
    )
    if not stack:
        return items
    stacked: Any = create_empty_array(item, len(items))
    return concatenate(item, items, stacked) if items else stacked


def _read_graph(space: spaces.Graph, views: Arrays) -> spaces.GraphInstance:
    fields = {name: _read_items(item, under(views, name), stack=True) for name, item in graph_parts(space)}
    if not len(fields["edge_links"]):
        return spaces.GraphInstance(fields["nodes"], None, None)
    return spaces.GraphInstance(fields["nodes"], fields.get("edges"), fields["edge_links"])
