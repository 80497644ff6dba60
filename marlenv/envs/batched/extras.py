"""The infos and the global state of a batched env."""

from typing import Any

import numpy as np

from marlenv._errors import ArgumentError
from marlenv.data.frames import Frames
from marlenv.data.info_keys import Slot, Slots
from marlenv.data.leaves import Array, Arrays, Key, Space, as_dicts
from marlenv.envs.batched.copying import AgentArrays, FixedDict, LeafCopier, RowAccessor, agent_spans, as_tree, zeros
from marlenv.envs.batched.declaration import Declaration, arrays_of

_ONLY = slice(0, 1)  # What belongs to no agent is copied like the array of a single one.


class InfosAndState:
    """Makes the author's `info`, `info_mask` and `state`, and shows those that the layout has.

    Attributes:
        attributes: Those three, by name.
        values: The arrays of `info` and `state`, by their keys.
        masks: Those of `info_mask`.
        has_any: Whether there is anything to show.
    """

    def __init__(self, frames: Frames, num_envs: int, declaration: Declaration) -> None:
        self._frames, self._num_envs, layout = frames, num_envs, frames.layout
        self.values: Arrays = {}
        self.masks: Arrays = {}
        self._info: dict[tuple[Any, ...], Any] = {}
        self._info_mask: dict[tuple[Any, ...], Any] = {}
        self._shown: list[tuple[RowAccessor, list[LeafCopier], list[tuple[RowAccessor, slice]], bool]] = []
        for key, slot in declaration.infos.items():
            self._add_agents_info(key, slot)
        for key, slot in declaration.root_infos.items():
            self._add_root_info(key, slot)
        self.attributes = {"info": as_dicts(self._info, FixedDict), "info_mask": as_dicts(self._info_mask, FixedDict)}
        self._state: list[LeafCopier] = []
        if declaration.state_space is not None:
            self.attributes["state"] = None
        if layout.env_spec.state_space is not None:
            self.attributes["state"], self._state = self._at_root(layout.env_spec.state_space, ("state",), shown=True)
        self.has_any = bool(self._state or self._shown)

    def show(self, ids: Array, index: Any, in_view: Array) -> None:
        """Write the state, and the infos of the agents that are `in_view`."""
        for copier in self._state:
            copier.show(ids, index, None)
        for mask, copiers, mask_leaves, by_agent in self._shown:
            given = mask.get(index) & in_view if by_agent else mask.get(index)[:, None]
            for copier in copiers:
                copier.show(ids, index, ~given)
            for leaf, agents in mask_leaves:
                leaf.put(index, given[:, agents])

    def _add_agents_info(self, key: Key, slot: Slot) -> None:
        layout, arrays = self._frames.layout, self._frames.arrays
        own_spaces = dict.fromkeys(layout.env_spec.agents, slot.space)
        authors = AgentArrays(layout, self._num_envs, own_spaces, lambda agent: layout.describe(slot.space, ""))
        mask = self.masks[("info_mask", *key)] = np.ones((self._num_envs, len(own_spaces)), bool)
        self.values |= {("info", *key, *path): array for path, array in authors.arrays.items()}
        self._info[key], self._info_mask[key] = authors.tree, mask
        if self._is_kept(key, slot, next(iter(layout.info_slots.values()))):
            leaves = [
                (RowAccessor(arrays[(span.group, "info_mask", *key)][:, span.in_group]), span.in_env)
                for span in agent_spans(layout)
            ]
            self._shown.append((RowAccessor(mask), authors.copiers(arrays, "info", *key), leaves, True))

    def _add_root_info(self, key: Key, slot: Slot) -> None:
        shown = self._is_kept(key, slot, self._frames.layout.root_info_slots)
        mask = self.masks[("root info_mask", *key)] = np.ones(self._num_envs, bool)
        self._info[(None, *key)], copiers = self._at_root(slot.space, ("info", *key), shown=shown)
        self._info_mask[(None, *key)] = mask
        if shown:
            leaf = RowAccessor(self._frames.arrays[("info_mask", *key)][:, None])
            self._shown.append((RowAccessor(mask), copiers, [(leaf, _ONLY)], False))

    def _at_root(self, space: Space, name: Key, *, shown: bool) -> tuple[Any, list[LeafCopier]]:
        arrays = zeros(self._frames.layout.describe(space, ""), self._num_envs)
        self.values |= {("root", *name, *path): array for path, array in arrays.items()}
        copiers = [
            LeafCopier(
                arrays[path][:, None], self._frames.arrays[(*name, *path)][:, None], _ONLY, getattr(part, "start", 0)
            )
            for path, part in (arrays_of(space) if shown else ())
        ]
        return as_tree(space, arrays), copiers

    def _is_kept(self, key: Key, slot: Slot, slots: Slots) -> bool:
        """Whether the layout has a place for an info, which it has unless infos are off."""
        if self._frames.layout.options.info_spaces is False:
            return key in slots  # A joint mask is.
        if key not in slots or slots[key].space != slot.space:
            raise ArgumentError(
                f"The env declares the info {'.'.join(key)!r} as {slot.space}, and info_spaces= says otherwise. "
                "Leave that key out of info_spaces=."
            )
        return True
