"""The layout: the key, shape and dtype of every array in a step, and its place in a row of bytes.

Specs, buffers and shared memory all derive from it.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from gymnasium import spaces

from marlenv._errors import ArgumentError
from marlenv._limits import MAX_CHOICES, MAX_NESTING, require_room
from marlenv.data import info_keys
from marlenv.data.groups import make_groups
from marlenv.data.info_keys import InfoTypes, Slots
from marlenv.data.leaves import (
    FIXED_SIZE,
    MASK,
    Array,
    Arrays,
    Key,
    Leaf,
    Leaves,
    Role,
    Space,
    Value,
    describe,
    nested,
    pad_together,
    parts,
)
from marlenv.data.options import Agent, Options
from marlenv.data.survey import Survey

FLAGS = ("done", "terminated", "truncated")

EPISODE_STEP, EPISODE_SEED = ("episode_step",), ("episode_seed",)

PASSING = (Role.IS_INIT, Role.FAILED, Role.ACTS, Role.LEGAL, Role.INFO, Role.INFO_MASK)
"""The roles of the inputs that hold for one step only."""

_LASTING = (Role.ENDING, Role.OBSERVATION, Role.ALIVE, Role.STATE)
_ALIGNMENT = 8
_FRAMES = 4  # That a step needs: two in the buffers, and two returned.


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
        joint_masks: For each agent that has one, the leaf that holds it and its unpadded shape.
        blank: The first bytes of a row as each step starts.
        frame_size: The bytes of a row that a sim writes.
    """

    def __init__(self, survey: Survey, options: Options, *, env_id: bool = False, failed: bool = False) -> None:
        self.options = options
        self.env_spec = env_spec = survey.env_spec
        self.masked_agents = survey.masked
        self._described: dict[int, tuple[Space, Leaves]] = {}
        self._own_actions = {agent: self._describe_action(agent) for agent in env_spec.agents}
        self.observation_spaces = {agent: self._observed_space(agent) for agent in env_spec.agents}
        self.groups = make_groups(env_spec.agents, options.group_map, lambda members: bool(self._pad(members)))
        self.info_slots, self.root_info_slots = self._assign_info_slots(survey)
        self.info_types = survey.info_types
        self.joint_masks = self._place_joint_masks()
        self.choices: Arrays = {}

        self._unplaced: Leaves = {}
        self._add(Role.IS_INIT, {("is_init",): Leaf.flag(1)})
        if failed:
            self._add(Role.FAILED, {("failed",): Leaf.flag(1)})
        self._add(Role.ENDING, {(flag,): Leaf.flag(1) for flag in FLAGS})
        for group, members in self.groups.items():
            self._add_group(group, members)
        for group, slots in self.info_slots.items():
            self._add_infos(slots, group)
        self._add_infos(self.root_info_slots, None)
        if env_spec.state_space is not None:
            self._add(Role.STATE, _with_zero(nested({"state": self.describe(env_spec.state_space, "state space")})))
        self._add(Role.EPISODE, {EPISODE_STEP: _whole_number(0), EPISODE_SEED: _whole_number(-1)})
        if env_id:
            self._add(Role.ENV_ID, {("env_id",): _whole_number(0)})

        self.leaves: Leaves = {}
        self.offsets: dict[Key, int] = {}
        self.row_size = 0
        self._place(*PASSING)
        passing_size = self._place(Role.REWARD)
        self.frame_size = self._place(*_LASTING)
        self._place(Role.ACTION)
        self._place(Role.EPISODE, Role.ENV_ID)
        self.actions, self.rewards = self.with_role(Role.ACTION), self.with_role(Role.REWARD)
        shown = {Role.ACTS: options.use_mask, Role.LEGAL: options.use_action_mask}
        passing = self.with_role(*(role for role in PASSING if shown.get(role, True)))
        self.inputs = self.with_role(*_LASTING) | passing | self.with_role(Role.EPISODE, Role.ENV_ID)

        advice = "Make its spaces smaller, or pass a smaller max_length."
        require_room(_FRAMES * self.row_size, "Stepping one env", advice)
        row = np.zeros(self.row_size, np.uint8)
        views = self.views(row)
        for key, choices in self.choices.items():
            views[mask_key(key)][...] = choices
        self.blank = row[:passing_size].tobytes()

    def with_role(self, *roles: Role) -> Leaves:
        """The leaves that have one of these roles."""
        return {key: leaf for key, leaf in self.leaves.items() if leaf.role in roles}

    def mask_keys(self) -> list[Key]:
        """The leaves that say which actions are legal."""
        return [*self.with_role(Role.LEGAL), *dict.fromkeys(key for key, _ in self.joint_masks.values())]

    def by_group(self, values: Mapping[Key, Value]) -> dict[str, dict[Key, Value]]:
        """The entries of each group, by the rest of their keys."""
        groups: dict[str, dict[Key, Value]] = {group: {} for group in self.groups}
        for key, value in values.items():
            if key[0] in groups:
                groups[key[0]][key[1:]] = value
        return groups

    def views(self, rows: Array) -> Arrays:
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

    def reads_mask(self, agent: Agent) -> bool:
        """Whether a mask that the env gives this agent becomes its `action_mask`."""
        return bool(self.discrete_actions(agent)) and agent not in self.env_spec.joint_masks

    def _add_group(self, group: str, members: list[Agent]) -> None:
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
        self._add(Role.OBSERVATION, _with_zero(nested({"observation": observations})), group)
        self._add(Role.ALIVE, {("alive",): Leaf.flag(size)}, group)
        self._add(Role.ENDING, {(flag,): Leaf.flag(size, 1) for flag in FLAGS}, group)
        self._add(Role.ACTS, {("mask",): Leaf.flag(size)}, group)
        objectives = max(self.env_spec.reward_sizes.get(agent, 1) for agent in members)
        self._add(Role.REWARD, {("reward",): Leaf.of("box", (size, objectives), np.float32, -np.inf, np.inf)}, group)
        for path, leaf in actions.items():
            if leaf.kind == "discrete":
                flags = math.prod(leaf.shape) * (int(leaf.high.max(initial=0)) + 1)
                require_room(_FRAMES * flags, f"The action_mask of {group!r}", "Make its action space smaller.")
                choices = self.choices[(group, "action", *path)] = leaf.choices()
                self._add(Role.LEGAL, {(MASK, *path): Leaf.flag(*choices.shape)}, group)
                leaf = leaf if self.options.categorical_actions else leaf.one_hot()
            self._add(Role.ACTION, {("action", *path): leaf}, group)

    def _pad(self, members: list[Agent]) -> tuple[Leaves, Leaves] | None:
        observed = [
            self.describe(self.observation_spaces[agent], f"observation space of {agent!r}") for agent in members
        ]
        observations = pad_together(observed, pad_boxes=True)
        actions = pad_together([self._own_actions[agent] for agent in members], pad_boxes=False)
        return None if observations is None or actions is None else (observations, actions)

    def _describe_action(self, agent: Agent) -> Leaves:
        space = self.env_spec.action_spaces[agent]
        leaves = self.describe(space, f"action space of {agent!r}") if _has_fixed_size(space) else None
        if leaves is None:
            raise ArgumentError(
                f"The action space of {agent!r} is {space!r} ({type(space).__name__}). Actions must be Box, "
                "Discrete, MultiDiscrete or MultiBinary, alone or in a Dict or Tuple."
            )
        if any(leaf.kind == "discrete" and leaf.high.max(initial=0) >= MAX_CHOICES for leaf in leaves.values()):
            raise ArgumentError(
                f"The action space of {agent!r} is {space}, but a discrete action can have at most {MAX_CHOICES:,} "
                "values, since each gets a flag in action_mask. Split it into the parts of a MultiDiscrete."
            )
        return leaves

    def _observed_space(self, agent: Agent) -> Space:
        space = self.env_spec.observation_spaces[agent]
        if isinstance(space, spaces.Dict) and MASK in space.spaces and self.reads_mask(agent):
            return spaces.Dict([(name, part) for name, part in space.spaces.items() if name != MASK])
        return space

    def _place_joint_masks(self) -> dict[Agent, tuple[Key, tuple[int, ...]]]:
        found: dict[Agent, tuple[Key, tuple[int, ...]]] = {}
        for group, members in self.groups.items():
            for agent in filter(self.discrete_actions, self.env_spec.joint_masks.intersection(members)):
                space = self.observation_spaces[agent]
                if isinstance(space, spaces.Dict) and MASK in space.spaces:
                    found[agent] = (group, "observation", MASK), space[MASK].shape or ()
                elif slot := self.info_slots[group].get((MASK,)):
                    found[agent] = (group, "info", MASK), slot.space.shape or ()
        return found

    def _spaces_of(self, agent: Agent) -> str:
        return f"{agent!r} (observes {self.observation_spaces[agent]}, acts in {self.env_spec.action_spaces[agent]})"

    def _assign_info_slots(self, survey: Survey) -> tuple[dict[str, Slots], Slots]:
        seen: dict[str, InfoTypes] = {group: {} for group in self.groups}
        for group, members in self.groups.items():
            for agent in members:
                info_keys.merge(seen[group], survey.seen.get(agent, {}).items())
        masked = {group for group, members in self.groups.items() if self.reads_mask(members[0])}
        declared = self.options.info_spaces if isinstance(self.options.info_spaces, Mapping) else {}
        groups, root = info_keys.assign_slots(seen, survey.seen_at_root, declared, masked)
        return {group: survey.declared | slots for group, slots in groups.items()}, survey.declared_at_root | root

    def _add_infos(self, slots: Slots, group: str | None) -> None:
        def for_all(leaf: Leaf) -> Leaf:
            return leaf if group is None else leaf.repeated(len(self.groups[group]))

        for key, slot in slots.items():
            described = _with_zero(self.describe(slot.space, f"info {'.'.join(key)!r}"))
            self._add(Role.INFO, {("info", *key, *path): for_all(leaf) for path, leaf in described.items()}, group)
            self._add(Role.INFO_MASK, {("info_mask", *key): for_all(Leaf.flag())}, group)

    def _add(self, role: Role, leaves: Leaves, group: str | None = None) -> None:
        for key, leaf in leaves.items():
            self._unplaced[key if group is None else (group, *key)] = replace(leaf, role=role, group=group)

    def _place(self, *roles: Role) -> int:
        """Append the leaves with these roles to the row, and return where they end."""
        for key in [key for key, leaf in self._unplaced.items() if leaf.role in roles]:
            leaf = self.leaves[key] = self._unplaced.pop(key)
            self.offsets[key] = self.row_size
            self.row_size += aligned(leaf.nbytes)
        return self.row_size


def mask_key(action_key: Key) -> Key:
    """The key of the mask of a discrete action leaf."""
    return (action_key[0], MASK, *action_key[2:])


def aligned(size: int, alignment: int = _ALIGNMENT) -> int:
    """The room that so many bytes take, if what follows must suit any dtype."""
    return -(-size // alignment) * alignment


def _whole_number(least: int) -> Leaf:
    return Leaf.of("box", (), np.int64, least, np.iinfo(np.int64).max)


def _with_zero(leaves: Leaves) -> Leaves:
    return {key: leaf.with_zero() for key, leaf in leaves.items()}


def _has_fixed_size(space: Space, depth: int = 0) -> bool:
    if (entries := parts(space)) is not None:
        return depth > MAX_NESTING or all(_has_fixed_size(part, depth + 1) for _, _, part in entries)
    return isinstance(space, FIXED_SIZE)
