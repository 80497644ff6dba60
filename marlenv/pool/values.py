"""A value for each env, which many envs may share."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from marlenv.data.leaves import Array


class ValueByEnv:
    """Python objects by env id. An env that was given none has None."""

    def __init__(self, num_envs: int) -> None:
        self.values: Array = np.full(num_envs, None)
        self._identities = np.full(num_envs, id(None), np.uintp)

    def assign(self, ids: Array, values: Array) -> None:
        """Give each env its entry of `values`, an array of objects."""
        self.values[ids], self._identities[ids] = values, list(map(id, values))

    def fill(self, ids: Array, value: Any) -> None:
        """Give all these envs one value."""
        self.values[ids], self._identities[ids] = objects([value]), id(value)

    def mapped(self, ids: Array, function: Callable[[Any], Any]) -> Array:
        """What `function` gives for each env's value. It is called once for each value."""
        results = np.full(len(ids), None)
        for places, value in self.shared(ids):
            results[places] = objects([function(value)])
        return results

    def is_set(self, ids: Array) -> Array:
        """Whether each env has a value."""
        return self._identities[ids] != id(None)  # type: ignore[no-any-return]

    def shared(self, ids: Array) -> Iterator[tuple[Array, Any]]:
        """Each value that these envs have, with the places in `ids` of those that have it."""
        for places in places_by_label(self._identities[ids]):
            yield places, self.values[ids[places[0]]]


def objects(values: Iterable[Any]) -> Array:
    """A flat array of objects, whatever they are."""
    return np.fromiter(values, object)


def places_by_label(labels: Array) -> list[Array]:
    """For each label in rising order, the places that have it."""
    if len(labels) and (labels == labels[0]).all():
        return [np.arange(len(labels))]
    order = np.argsort(labels, kind="stable")
    ordered = labels[order]
    return np.split(order, np.flatnonzero(ordered[1:] != ordered[:-1]) + 1) if len(labels) else []


def places_in(ids: Array, some: Array) -> Array:
    """Where in `ids` each of `some` is."""
    places = np.empty(ids[ids.argmax()] + 1 if len(ids) else 0, np.intp)  # `max` takes five times as long.
    places[ids] = np.arange(len(ids))
    return places[some]


def places_by_identity(values: Array) -> list[Array]:
    """For each object in `values`, the places that have it."""
    return places_by_label(np.array(list(map(id, values))))
