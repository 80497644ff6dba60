"""Writers put a value of a space into the arrays that store it, and readers give it back.

A writer is made once, for one space and one set of views, so a step decides nothing.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from marlenv.data.leaves import Array, Arrays, Space, corner, graph_parts, parts, under
from marlenv.data.values import Misfit, brief, cast

Writer = Callable[[Any], None]


def make_writer(space: Space, views: Arrays, *, exact: bool = False) -> Writer:
    """A writer of `space` into `views`, which may be padded. It raises `Misfit`.

    With `exact`, a float that would be rounded is a misfit too.
    """
    if (entries := parts(space)) is not None:
        writers = [(name, key, make_writer(part, under(views, name))) for name, key, part in entries]
        return _write_parts(writers, len(entries) if isinstance(space, spaces.Tuple) else None)
    if isinstance(space, spaces.Text):
        return _write_text(space.max_length, views)
    if isinstance(space, spaces.Sequence):
        return (_write_stacked if space.stack else _write_items)(space.feature_space, views)
    if isinstance(space, spaces.Graph):
        return _write_graph(space, views)
    view = views[()][corner(space.shape or ())]
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return _write_discrete(view, np.asarray(space.start, np.int64))
    return _write_array(view, exact)


def _write_array(view: Array, exact: bool) -> Writer:
    shape, dtype = view.shape, view.dtype
    # What NumPy's own assignment handles correctly skips the careful cast.
    plain = {dtype} if exact or dtype.kind != "f" else {np.dtype(np.float32), np.dtype(np.float64)}
    scalar = {np.dtype(np.float64): float, np.dtype(bool): bool}.get(dtype) if shape == () else None

    def write(value: Any) -> None:
        if type(value) is np.ndarray:
            is_plain = value.shape == shape and (value.dtype is dtype or value.dtype in plain)
        else:
            is_plain = type(value) is scalar
        view[...] = value if is_plain else cast(value, shape, dtype, exact=exact)

    return write


def _write_discrete(view: Array, start: Array) -> Writer:
    write_array = _write_array(view, exact=True)
    if not start.any():
        return write_array

    def write(value: Any) -> None:
        write_array(value)
        np.subtract(view, start, out=view)

    return write


def _write_parts(writers: list[tuple[str, Any, Writer]], length: int | None) -> Writer:
    """A writer for a Dict, or for a Tuple of this `length`."""

    def write(value: Any) -> None:
        if length is None:
            if type(value) is not dict and not isinstance(value, Mapping):
                raise Misfit(f"a {type(value).__name__}", "its space is a Dict")
        elif len(_as_items(value)) != length:
            raise Misfit(f"{len(value)} items", f"its space is a Tuple of {length}")
        for name, key, write_part in writers:
            try:
                write_part(value[key])
            except KeyError:
                raise Misfit("nothing", "its space has that key").inside(name) from None
            except Misfit as misfit:
                raise misfit.inside(name) from None

    return write


def _write_text(limit: int, views: Arrays) -> Writer:
    values, length = views[("values",)], views[("length",)]

    def write(text: Any) -> None:
        if not isinstance(text, str):
            raise Misfit(brief(text), "its space is Text")
        if len(text) > limit:
            raise Misfit(f"{len(text)} characters", f"its space has max_length={limit}")
        values[: len(text)] = list(map(ord, text))
        values[len(text) :] = 0
        length[...] = len(text)

    return write


def _write_stacked(item: Space, views: Arrays) -> Writer:
    """A writer for values of `item` that Gymnasium has stacked: a Dict of arrays, not an array of dicts."""
    write_items = _write_items(item, views)
    if parts(item) is None:
        return write_items
    return lambda value: write_items(_unstack(item, value))


def _unstack(item: Space, value: Any) -> Any:
    entries = parts(item)
    if entries is None or not isinstance(value, tuple if isinstance(item, spaces.Tuple) else Mapping) or not value:
        return _as_items(value)
    try:
        columns = [_unstack(part, value[key]) for _, key, part in entries]
    except LookupError:
        raise Misfit(brief(value), f"it must hold an array for each part of {item}") from None
    if len(set(map(len, columns))) > 1 or (isinstance(value, tuple) and len(value) != len(entries)):
        raise Misfit(brief(value), f"it must hold one array for each part of {item}, all of one length")
    items = list(zip(*columns, strict=True))
    if isinstance(item, spaces.Tuple):
        return items
    return [{key: part for (_, key, _), part in zip(entries, one, strict=True)} for one in items]


def _write_graph(space: spaces.Graph, views: Arrays) -> Writer:
    writers = [(name, _write_stacked(item, under(views, name))) for name, item in graph_parts(space)]

    def write(graph: Any) -> None:
        if not isinstance(graph, tuple) or len(graph) != len(spaces.GraphInstance._fields):
            raise Misfit(brief(graph), "its space is a Graph, whose values are GraphInstances")
        fields = dict(zip(spaces.GraphInstance._fields, graph, strict=True))
        for name, write_items in writers:
            try:
                write_items(() if fields[name] is None else fields[name])
            except Misfit as misfit:
                raise misfit.inside(name) from None

    return write


def _write_items(item: Space, views: Arrays) -> Writer:
    """A writer for any number of values of `item`, up to the room in `views`."""
    values, length = under(views, "values"), views[("length",)]
    limit = min(map(len, values.values()), default=0)
    writers: list[Writer] = []  # Made as they are needed: max_length may be generous.

    def write(value: Any) -> None:
        items = _as_items(value)
        if len(items) > limit:
            raise Misfit(f"{len(items)} items", f"max_length is {limit}; pass a larger max_length")
        for index in range(len(writers), len(items)):
            writers.append(make_writer(item, {key: view[index, ...] for key, view in values.items()}))
        for write_item, element in zip(writers, items, strict=False):
            write_item(element)
        for view in values.values():
            view[len(items) :] = 0
        length[...] = len(items)

    return write


def _as_items(value: Any) -> Any:
    if isinstance(value, str | Mapping) or not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0:
        raise Misfit(brief(value), "its space holds a tuple or list")
    return value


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
