"""The layout: the key, shape and dtype of every array in a step, and its place in a row of bytes.

Specs, buffers and shared memory all derive from it.
"""

from collections.abc import Mapping

import numpy as np
from gymnasium import spaces

from marlenv._errors import ArgumentError
from marlenv.sim import info_keys
from marlenv.sim.groups import make_groups
from marlenv.sim.info_keys import Forms, Slots
from marlenv.sim.leaves import Array, Key, Leaf, Leaves, Space, Views, describe, nested, pad_together, parts
from marlenv.sim.masks import MASK
from marlenv.sim.options import Agent, Options
from marlenv.sim.survey import Survey

FLAGS = ("done", "terminated", "truncated")

_ALIGNMENT = 8


class Layout:
    """Where everything of one env lies.

    A row is the env's latest frame (what it shows now, and what its last step paid) and the
    actions to take next. The frame starts with the leaves that last for one step only.

    Attributes:
        leaves: Every leaf of a row.
        actions: The action leaves.
        rewards: The reward leaves.
        inputs: What a policy is shown: the frame without rewards and without hidden masks.
        choices: For each discrete action leaf, the values that each agent has.
        blank: The first bytes of a row as each step starts.
        frame_size: The bytes of a row that a sim writes.
    """

    def __init__(self, survey: Survey, options: Options, *, env_id: bool = False, failed: bool = False) -> None:
        self.options = options
        self.roster = roster = survey.roster
        self.masked_agents = survey.masked
        self._described: dict[int, tuple[Space, Leaves]] = {}
        self._own_actions = {agent: self._describe_action(agent) for agent in roster.agents}
        self.observation_spaces = {agent: self._observed_space(agent) for agent in roster.agents}
        self.groups = make_groups(roster.agents, options.group_map, lambda members: bool(self._pad(members)))
        self.actions: Leaves = {}
        self.rewards: Leaves = {}
        self.choices: Views = {}

        passing: Leaves = {("is_init",): Leaf.flag(1)} | ({("failed",): Leaf.flag(1)} if failed else {})
        lasting: Leaves = {(flag,): Leaf.flag(1) for flag in FLAGS}
        for group, members in self.groups.items():
            self._lay_out_group(group, members, passing, lasting)
        self.info_slots, self.root_info_slots = self._assign_info_slots(survey)
        for group, slots in self.info_slots.items():
            leaves = self._info_leaves(slots)
            passing |= {(group, *key): leaf.repeated(len(self.groups[group])) for key, leaf in leaves.items()}
        passing |= self._info_leaves(self.root_info_slots)
        if roster.state_space is not None:
            lasting |= _with_zero(nested({"state": self.describe(roster.state_space, "state space")}))
        constant: Leaves = {("env_id",): Leaf.of("box", (), np.int64, 0, np.iinfo(np.int64).max)} if env_id else {}

        self.leaves: Leaves = {}
        self.offsets: dict[Key, int] = {}
        self.row_size = 0
        passing_size = self._place(passing | self.rewards)
        self.frame_size = self._place(lasting)
        self._place(self.actions | constant)
        hidden = {(group, "mask") for group in self.groups if not options.use_mask}
        hidden |= {(group, MASK) for group in self.groups if not options.use_action_mask}
        self.inputs = {key: leaf for key, leaf in (lasting | passing | constant).items() if key[:2] not in hidden}

        row = np.zeros(self.row_size, np.uint8)
        views = self.views(row)
        for key, choices in self.choices.items():
            views[mask_key(key)][...] = choices
        self.blank = row[:passing_size].tobytes()

    def views(self, rows: Array) -> Views:
        """Every leaf as a view of `rows`, which is uint8 and `[..., row_size]`."""
        return {key: self.view(key, rows, self.offsets[key]) for key in self.leaves}

    def view(self, key: Key, rows: Array, offset: int) -> Array:
        """One leaf as a view of the bytes that start at `offset` in each of `rows`."""
        leaf = self.leaves[key]
        return rows[..., offset : offset + leaf.nbytes].view(leaf.dtype).reshape((*rows.shape[:-1], *leaf.shape))

    def describe(self, space: Space, what: str) -> Leaves:
        """The leaves of one of the env's spaces, unpadded. `what` names it in errors."""
        known = self._described.get(id(space))  # Hundreds of agents often share one space.
        if known is None or known[0] is not space:
            known = self._described[id(space)] = space, describe(space, self.options.max_length, what)
        return known[1]

    def discrete_actions(self, agent: Agent) -> Leaves:
        """The parts of the agent's own action that can be masked, unpadded."""
        return {path: leaf for path, leaf in self._own_actions[agent].items() if leaf.kind == "discrete"}

    def _lay_out_group(self, group: str, members: list[Agent], passing: Leaves, lasting: Leaves) -> None:
        padded = self._pad(members)
        if padded is None:
            odd = next(agent for agent in members if not self._pad([members[0], agent]))
            raise ArgumentError(
                f"Group {group!r} cannot hold both {self._spaces_of(members[0])} and {self._spaces_of(odd)}. "
                "Only observations and discrete actions that differ in size alone can be padded. "
                "Put these agents in different groups."
            )
        observations, actions = padded
        size = len(members)
        lasting |= _with_zero({(group, "observation", *key): leaf for key, leaf in observations.items()})
        lasting |= {(group, "alive"): Leaf.flag(size)} | {(group, flag): Leaf.flag(size, 1) for flag in FLAGS}
        passing[group, "mask"] = Leaf.flag(size)
        self.rewards[group, "reward"] = Leaf.of("box", (size, 1), np.float32, -np.inf, np.inf)
        for path, leaf in actions.items():
            key = (group, "action", *path)
            self.actions[key] = leaf
            if leaf.kind == "discrete":
                self.choices[key] = leaf.choices()
                passing[mask_key(key)] = Leaf.flag(*self.choices[key].shape)
                if not self.options.categorical_actions:
                    self.actions[key] = leaf.one_hot()

    def _pad(self, members: list[Agent]) -> tuple[Leaves, Leaves] | None:
        observed = [
            self.describe(self.observation_spaces[agent], f"observation space of {agent!r}") for agent in members
        ]
        observations = pad_together(observed, pad_boxes=True)
        actions = pad_together([self._own_actions[agent] for agent in members], pad_boxes=False)
        return None if observations is None or actions is None else (observations, actions)

    def _describe_action(self, agent: Agent) -> Leaves:
        space = self.roster.action_spaces[agent]
        if not _has_fixed_size(space):
            raise ArgumentError(
                f"The action space of {agent!r} is {space!r} ({type(space).__name__}). Actions must be Box, "
                "Discrete, MultiDiscrete or MultiBinary, alone or in a Dict or Tuple."
            )
        return self.describe(space, f"action space of {agent!r}")

    def _observed_space(self, agent: Agent) -> Space:
        space = self.roster.observation_spaces[agent]
        if isinstance(space, spaces.Dict) and MASK in space.spaces and self.discrete_actions(agent):
            return spaces.Dict([(name, part) for name, part in space.spaces.items() if name != MASK])
        return space

    def _spaces_of(self, agent: Agent) -> str:
        return f"{agent!r} (observes {self.observation_spaces[agent]}, acts in {self.roster.action_spaces[agent]})"

    def _assign_info_slots(self, survey: Survey) -> tuple[dict[str, Slots], Slots]:
        seen: dict[str, Forms] = {group: {} for group in self.groups}
        for group, members in self.groups.items():
            for agent in members:
                info_keys.merge(seen[group], survey.seen.get(agent, {}).items())
        masked = {group for group, members in self.groups.items() if self.discrete_actions(members[0])}
        declared = self.options.info_spaces if isinstance(self.options.info_spaces, Mapping) else {}
        return info_keys.assign_slots(seen, survey.seen_at_root, declared, masked)

    def _info_leaves(self, slots: Slots) -> Leaves:
        leaves: Leaves = {}
        for key, slot in slots.items():
            described = self.describe(slot.space, f"info {'.'.join(key)!r}")
            leaves |= _with_zero({("info", *key, *path): leaf for path, leaf in described.items()})
            leaves[("info_mask", *key)] = Leaf.flag()
        return leaves

    def _place(self, leaves: Leaves) -> int:
        """Append `leaves` to the row, and return where they end."""
        for key, leaf in leaves.items():
            self.leaves[key], self.offsets[key] = leaf, self.row_size
            self.row_size += -(-leaf.nbytes // _ALIGNMENT) * _ALIGNMENT
        return self.row_size


def mask_key(action_key: Key) -> Key:
    """The key of the mask of a discrete action leaf."""
    return (action_key[0], MASK, *action_key[2:])


def _with_zero(leaves: Leaves) -> Leaves:
    return {key: leaf.with_zero() for key, leaf in leaves.items()}


def _has_fixed_size(space: Space) -> bool:
    if (entries := parts(space)) is not None:
        return all(_has_fixed_size(part) for _, _, part in entries)
    return isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)
