"""What each env must be given again: its `set_attr` values and its standing reset options.

This is their one record. Restarts, snapshots and states all read it, and an env only follows it.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from marlenv._errors import ArgumentError
from marlenv.data.leaves import Array
from marlenv.data.survey import EnvSpec
from marlenv.data.values import brief
from marlenv.envs.block import Entries, pickled
from marlenv.migrate import last_values

COLUMN = ("settings",)
"""Where the entries of a snapshot have each game's `set_attr` values."""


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


class AttrValues:
    """The `set_attr` values of some envs, in the order in which they were last set. It never changes."""

    def __init__(self, values: Mapping[str, Any], stored: bytes | None = None) -> None:
        self.values = values
        if stored is not None:
            self.stored = stored

    @cached_property
    def stored(self) -> bytes:
        """The values as a pickle."""
        return pickled(self.values)


class Settings:
    """The settings of each env. Envs that were given the same share one object.

    Attributes:
        options: The standing options.
        names: Every attribute that was ever set.
        stale: The envs that may differ from this record. They have no game, and are sent it before their next reset.
    """

    def __init__(self, num_envs: int, roster: EnvSpec) -> None:
        self.options, self.names, self.stale = ValueByEnv(num_envs), set[str](), np.zeros(num_envs, bool)
        self._roster, self._ids, self._attrs = roster, np.arange(num_envs), ValueByEnv(num_envs)
        self._attrs.fill(self._ids, AttrValues({}))

    def note(self, ids: Array, name: str, value: Any) -> None:
        """Record a `set_attr`."""
        for places, attrs in list(self._attrs.shared(ids)):
            others = {other: kept for other, kept in attrs.values.items() if other != name}
            self._attrs.fill(ids[places], AttrValues(others | {name: value}))

    def of_envs(self, ids: Array) -> dict[str, Array]:
        """The options and `set_attr` values of these envs, as `Host.tell` and `follow` take them."""
        return {"options": self.options.values[ids], "values": self._attrs.mapped(ids, lambda attrs: attrs.values)}

    def follow(self, settings: Mapping[str, Array]) -> None:
        """Become a copy of the record whose `of_envs` gave `settings` for all these envs."""
        self.options.assign(self._ids, settings["options"])
        values = settings["values"]
        self.adopt(self._ids, [(own, AttrValues(values[own[0]])) for own in places_by_identity(values)])

    def column(self, ids: Array) -> Array:
        """The `set_attr` values of these envs, as a snapshot holds them."""
        return self._attrs.mapped(ids, lambda attrs: attrs.stored)

    def read(self, entries: Entries) -> list[tuple[Any, AttrValues]]:
        """The `set_attr` values of saved games, each with the places of the games that have them."""
        column = with_column(entries).arrays[COLUMN]
        if ("episode",) in entries.arrays:
            pairs = zip(column, entries.arrays[("episode",)], strict=True)
            column = objects(stored or pickled(last_values(episode)) for stored, episode in pairs)
        if (column == column[:1]).all():
            return [(slice(None), self._unpickled(column[0]))]
        places: dict[bytes, list[int]] = {}
        for place, stored in enumerate(column.tolist()):
            places.setdefault(stored, []).append(place)
        return [(own, self._unpickled(stored)) for stored, own in places.items()]

    def adopt(self, ids: Array, read: list[tuple[Any, AttrValues]]) -> None:
        """Record that these envs have what `read` gave."""
        for places, attrs in read:
            self.names.update(attrs.values)
            self._attrs.fill(ids[places], attrs)

    def shared_change(self, read: list[tuple[Any, AttrValues]], for_all: bool) -> Mapping[str, Any] | None:
        """For a batched env, the attributes of the whole env in saved games, unless it has those already."""
        if not self._roster.batched:
            return None
        own, first, *others = (
            {name: value for name, value in attrs.values.items() if name not in self._roster.arrays}
            for attrs in (self._attrs.values[0], *(attrs for _, attrs in read))
        )
        if not all(_equal(first, other) for other in others):
            raise ArgumentError(
                "The games were saved with different set_attr values, which hold for all the envs of a batched env. "
                "Restore them into separate envs."
            )
        if _equal(own, first):
            return None
        if not for_all:
            raise ArgumentError(
                f"The snapshot was taken with the set_attr values {brief(first)}, which hold for all the envs of "
                "a batched env. Restore all of them, or set those values first."
            )
        return first

    def state_dict(self) -> dict[str, Any]:
        """All of it, as pickles."""
        return {"options": pickled(self.options.values.tolist()), "settings": self.column(self._ids).tolist()}

    def load_state_dict(self, state: Mapping[str, Any], games: tuple[Array, Entries] | None) -> None:
        """Go back to what `state_dict` gave. Format 1 has the `set_attr` values in its `games` alone."""
        options, ids, read = objects(pickle.loads(state["options"])), self._ids, []
        if "settings" in state:
            read = self.read(Entries({COLUMN: objects(state["settings"])}))
        elif games is not None and not self._roster.batched:
            ids, read = games[0], self.read(games[1])
        elif games is not None:  # It does not say which arrays were set, so the envs keep those of their own.
            shared = self.read(games[1])[0][1].values
            read = [
                (places, AttrValues({**self._array_values(own), **shared})) for places, own in self._attrs.shared(ids)
            ]
        self.stale[:] = True
        self.options.assign(self._ids, options)
        self.adopt(ids, read)

    def _array_values(self, attrs: AttrValues) -> dict[str, Any]:
        return {name: value for name, value in attrs.values.items() if name in self._roster.arrays}

    def _unpickled(self, stored: bytes) -> AttrValues:
        own: AttrValues = self._attrs.values[0]
        return own if vars(own).get("stored") == stored else AttrValues(pickle.loads(stored), stored)


def with_column(entries: Entries) -> Entries:
    """Saved games with their `COLUMN`. It has None for a PettingZoo game of format 1, whose episode has the values."""
    return entries if COLUMN in entries.arrays else Entries(entries.arrays | {COLUMN: np.full(len(entries), None)})


def _equal(one: Any, other: Any) -> bool:
    """Whether two settings are the same. Equal values can have different pickles, as dicts in another order do."""
    if one is other:
        return True
    if type(one) is type(other) and isinstance(one, Mapping):
        return one.keys() == other.keys() and all(_equal(one[key], other[key]) for key in one)
    if type(one) is type(other) and isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_equal, one, other))
    if isinstance(one, int | float | str | set | frozenset) and isinstance(other, int | float | str | set | frozenset):
        return one == other or (one != one and other != other)
    if type(one) is type(other) and hasattr(one, "tolist"):
        return one.dtype == other.dtype and _equal(one.tolist(), other.tolist())
    return pickled(pickle.loads(pickled(one))) == pickled(pickle.loads(pickled(other)))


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
