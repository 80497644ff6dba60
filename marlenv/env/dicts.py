"""Between TensorDicts and PettingZoo's own dicts by agent."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from marlenv._errors import ActionError, ArgumentError
from marlenv.layout.layout import Layout
from marlenv.layout.leaves import Array, Arrays, as_dicts, corner, under
from marlenv.layout.options import Agent, ByAgent
from marlenv.layout.readers import make_reader
from marlenv.layout.values import Misfit
from marlenv.layout.writers import make_writer
from marlenv.pool.base import Pool
from marlenv.tensors.driver import Driver
from marlenv.tensors.flat import Tensors, flatten, to_array


def action_tensors(driver: Driver[Pool], ids: Array, actions: ByAgent | Sequence[ByAgent]) -> Tensors:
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
        if strangers := [agent for agent in chosen if agent not in layout.roster.action_spaces]:
            raise ActionError(f"There are actions for {strangers}, but the agents are {layout.roster.agents}.")
        for group, members in layout.groups.items():
            for index, agent in enumerate(members):
                if chosen.get(agent) is None:
                    if acting[group][row, index]:
                        raise ActionError(f"Agent {agent!r} acts now, but has no action in {dict(chosen)}.")
                    continue
                views = {key: array[row, index, ...] for key, array in by_group[group].items()}
                try:
                    make_writer(layout.roster.action_spaces[agent], views)(chosen[agent])
                except Misfit as misfit:
                    raise ActionError(f"Agent {agent!r} was given {misfit.explain('action')}.") from None
                if acting[group][row, index] and not _in_range(layout, agent, views):
                    space = layout.roster.action_spaces[agent]
                    raise ActionError(f"Agent {agent!r} was given {chosen[agent]!r}, which is not in {space}.")
    if not layout.options.categorical_actions:
        for key, choices in layout.choices.items():
            arrays[key] = (arrays[key][..., None] == np.arange(choices.shape[-1])).astype(np.int64)
    return arrays


def _in_range(layout: Layout, agent: Agent, views: Arrays) -> bool:
    """Whether each discrete part of an encoded action is one of the agent's own values."""
    own = ((views[key][corner(leaf.shape)], leaf) for key, leaf in layout.discrete_actions(agent).items())
    return all(((value >= 0) & (value <= leaf.high)).all() for value, leaf in own)


def decode(layout: Layout, tensordict: TensorDictBase, name: str) -> Any:
    """One key of every group as `{agent: value}`, inside a list for each batch dimension."""
    arrays = {key: to_array(value) for key, value in flatten(tensordict, strict=False).items() if key[1:2] == (name,)}
    groups = {group: under(own, name) for group, own in layout.by_group(arrays).items() if own}
    if not groups:
        raise ArgumentError(f"No group in this TensorDict has {name!r}. Rewards are in td['next'].")
    spaces = {"observation": layout.observation_spaces, "action": layout.roster.action_spaces}.get(name)
    one_hot = name == "action" and not layout.options.categorical_actions

    def by_agent(place: tuple[int, ...]) -> Any:
        if len(place) < tensordict.ndim:
            return [by_agent((*place, index)) for index in range(tensordict.shape[len(place)])]
        values = {}
        for group, views in groups.items():
            acting = tensordict.get((group, "mask"), None) if name == "action" else None
            for index, agent in enumerate(layout.groups[group]):
                if acting is None or acting[(*place, index)]:
                    own = {key: view[place][index, ...] for key, view in views.items()}
                    values[agent] = make_reader(spaces[agent], own, one_hot=one_hot)() if spaces else _plain(own)
        return values

    return by_agent(())


def _plain(views: Arrays) -> Any:
    """Arrays as nested dicts. One with a single element becomes a Python number."""
    return as_dicts({key: view.item() if view.size == 1 else view.copy() for key, view in views.items()})
