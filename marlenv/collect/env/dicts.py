"""Between TensorDicts and PettingZoo's own dicts by agent."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from marlenv._errors import ActionError, ArgumentError, ArgumentTypeError
from marlenv.collect.driver import Driver
from marlenv.data.accessors import make_reader, make_writer
from marlenv.data.layout import Layout
from marlenv.data.leaves import Array, Arrays, Key, Space, as_dicts, corner, parts, under
from marlenv.data.options import Agent, ByAgent
from marlenv.data.tensors import Tensors, flatten, to_array
from marlenv.data.values import Misfit


def action_tensors(driver: Driver, ids: Array, actions: ByAgent | Sequence[ByAgent]) -> Tensors:
    """`[len(ids), n, ...]` tensors of one `{agent: action}` for each of these envs."""
    rows = [actions] if isinstance(actions, Mapping) else list(actions)
    if len(rows) != len(ids) or not all(isinstance(row, Mapping) for row in rows):
        raise ArgumentError(f"There must be one {{agent: action}} dict for each of the {len(ids)} envs.")
    acting = {group: driver.arrays[group, "mask"][ids] for group in driver.group_sizes}
    return driver.to_tensors(encode_actions(driver.layout, rows, acting))


def encode_actions(layout: Layout, actions: Sequence[ByAgent], acting: Mapping[str, Array]) -> Arrays:
    """`[len(actions), n, ...]` arrays of one `{agent: action}` for each env. `acting` holds each group's mask."""
    arrays = {
        key: np.zeros(
            (len(actions), *(layout.choices[key].shape[:-1] if key in layout.choices else leaf.shape)), leaf.dtype
        )
        for key, leaf in layout.actions.items()
    }
    by_group = {group: under(own, "action") for group, own in layout.by_group(arrays).items()}
    for row, chosen in enumerate(actions):
        if strangers := [agent for agent in chosen if agent not in layout.env_spec.action_spaces]:
            raise ActionError(f"There are actions for {strangers}, but the agents are {layout.env_spec.agents}.")
        for group, members in layout.groups.items():
            for index, agent in enumerate(members):
                if chosen.get(agent) is None:
                    if acting[group][row, index]:
                        raise ActionError(f"Agent {agent!r} acts now, but has no action in {dict(chosen)}.")
                    continue
                views = {key: array[row, index, ...] for key, array in by_group[group].items()}
                try:
                    make_writer(layout.env_spec.action_spaces[agent], views)(chosen[agent])
                except Misfit as misfit:
                    raise ActionError(f"Agent {agent!r} was given {misfit.explain('action')}.") from None
                if acting[group][row, index] and not _in_range(layout, agent, views):
                    space = layout.env_spec.action_spaces[agent]
                    raise ActionError(f"Agent {agent!r} was given {chosen[agent]!r}, which is not in {space}.")
    if not layout.options.categorical_actions:
        for key, choices in layout.choices.items():
            arrays[key] = (arrays[key][..., None] == np.arange(choices.shape[-1])).astype(np.int64)
    return arrays


def _in_range(layout: Layout, agent: Agent, views: Arrays) -> bool:
    """Whether each discrete part of an encoded action is one of the agent's own values."""
    own = ((views[key][corner(leaf.shape)], leaf) for key, leaf in layout.discrete_actions(agent).items())
    return all(((value >= 0) & (value <= leaf.high)).all() for value, leaf in own)


def decode(layout: Layout, tensordict: TensorDictBase, name: str | Key) -> Any:
    """One key of every group as `{agent: value}`, inside a list for each batch dimension."""
    key = _as_key(name)
    if key[0] == "next" and key[1:] and "next" in tensordict.keys():
        tensordict, key = tensordict["next"], key[1:]
    wanted = {key[0], {"info": "info_mask", "action": "mask"}.get(key[0])}
    arrays = {at: to_array(one) for at, one in flatten(tensordict, strict=False).items() if wanted & set(at[1:2])}
    groups = {group: own for group, own in layout.by_group(arrays).items() if under(own, *key)}
    if key == ("info",):  # The agents of a group with no place for infos have empty ones.
        groups = {g: groups.get(g, {}) for g in layout.groups if g in groups or not layout.info_slots[g]}
    if not groups:
        raise ArgumentError(
            f"No group in this TensorDict has {name!r}. Leave the group's name out of the key. "
            "Rewards are in td['next']."
        )

    def by_agent(place: tuple[int, ...]) -> Any:
        if len(place) < tensordict.ndim:
            return [by_agent((*place, index)) for index in range(tensordict.shape[len(place)])]
        values = {}
        for group, leaves in groups.items():
            for index, agent in enumerate(layout.groups[group]):
                views = {at: leaf[place][index, ...] for at, leaf in leaves.items()}
                value = _info(layout, group, views, key[1:]) if key[0] == "info" else _value(layout, agent, views, key)
                if value is not None:
                    values[agent] = value
        return values

    return by_agent(())


def _as_key(name: Any) -> Key:
    if isinstance(name, str):
        return (name,)
    if not isinstance(name, tuple) or not name:
        raise ArgumentTypeError(f"by_agent takes a key such as 'reward' or ('info', 'score'), not {name!r}.")
    return tuple(part for one in name for part in (_as_key(one) if isinstance(one, tuple) else (str(one),)))


def _value(layout: Layout, agent: Agent, views: Arrays, key: Key) -> Any:
    """What one agent has under `key`. None for the action of one that does not act."""
    if key[0] == "action" and not views.get(("mask",), True):
        return None
    spaces = {"observation": layout.observation_spaces, "action": layout.env_spec.action_spaces}.get(key[0])
    one_hot = key[0] == "action" and not layout.options.categorical_actions
    return _read(spaces[agent] if spaces else None, key[1:], under(views, *key), one_hot=one_hot)


def _read(space: Space | None, path: Key, views: Arrays, *, one_hot: bool = False) -> Any:
    """`views` as a value of the part of `space` at `path`, or as they are if that is no space of its own."""
    for name in path:
        entries = None if space is None else parts(space)
        space = next((part for own, _, part in entries or () if own == name), None)
    return _plain(views) if space is None else make_reader(space, views, one_hot=one_hot)()


def _info(layout: Layout, group: str, views: Arrays, path: Key) -> Any:
    """What the env gave one agent at `path` in its info. None if it gave nothing there."""
    given, slots = {}, layout.info_slots[group]
    for key, slot in slots.items():
        stored = under(views, "info", *max(key, path, key=len))
        if stored and key[: len(path)] == path[: len(key)] and views.get(("info_mask", *key), True):
            value = _read(slot.space, path[len(key) :], stored)
            given[key[len(path) :]] = _as_given(value, layout.info_types.get(key))
    for key, view in under(views, "info", *path).items():  # What the user has added.
        if not any((*path, *key)[: len(known)] == known for known in slots):
            given[key] = _plain({(): view})
    return as_dicts(given) if given or not path else None


def _as_given(value: Any, kind: type | None) -> Any:
    """A stored info in the type that the env was seen to use, where that holds its value."""
    if not isinstance(value, np.ndarray) or kind is np.ndarray:
        return value
    if value.ndim:
        return kind(value.tolist()) if kind in (list, tuple) else value
    number = value.item()
    if kind is not None:
        with contextlib.suppress(TypeError, ValueError, OverflowError), np.errstate(all="ignore"):
            if np.asarray(kind(number)).item() == number:
                return kind(number)
    return number


def _plain(views: Arrays) -> Any:
    """Arrays as nested dicts. One with a single element becomes a Python number."""
    return as_dicts({key: view.item() if view.size == 1 else view.copy() for key, view in views.items()})
