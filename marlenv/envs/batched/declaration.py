"""What the author of a batched env declares, checked."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from marlenv._errors import ArgumentError, ArgumentTypeError, require_flag
from marlenv.data.info_keys import declared_slots
from marlenv.data.leaves import FIXED_SIZE, MASK, Array, Key, Space, parts
from marlenv.data.options import Agent, Options
from marlenv.data.survey import EnvSpec, Survey
from marlenv.data.values import brief
from marlenv.envs.pettingzoo.masks import is_end_to_end, is_joint

UNDECLARED = {
    "action_mask": "Declare it with has_action_mask=True. Only discrete actions have one.",
    "turn": "Declare it with turn_based=True.",
    "acts": "A turn-based env says who acts with `turn`.",
    "state": "Declare it with state_space=.",
}
"""What to tell an author who uses an array that their declaration does not give."""


class Declaration:
    """The arguments of `BatchedEnv.__init__`. `taken` holds the names that an array cannot have."""

    __module__ = "marlenv.migrate"  # Where pickles look for it.

    restorable = True  # For envs that version 0.2 pickled.
    joint_masks: frozenset[Agent] = frozenset()

    def __init__(
        self,
        agents: Iterable[Agent],
        observation_space: Any,
        action_space: Any,
        arrays: Mapping[str, Any] | None,
        *,
        taken: set[str],
        turn_based: bool,
        has_action_mask: bool,
        info_spaces: Mapping[Any, Any] | None,
        state_space: Space | None,
        reward_space: Space | None,
        compiled: bool,
        restorable: bool,
    ) -> None:
        self.agents = list(agents) if isinstance(agents, Iterable) and not isinstance(agents, str) else []
        if not self.agents or len({agent for agent in self.agents if isinstance(agent, Hashable)}) < len(self.agents):
            raise ArgumentError(f"agents must list each agent once, as in ['a_0', 'a_1'], not {brief(agents)}.")
        self.observation_spaces = self._by_agent("observation_space", observation_space)
        self.action_spaces = self._by_agent("action_space", action_space)
        self.state_space = None if state_space is None else _fixed("state_space", state_space)
        self.turn_based, self.compiled = require_flag("turn_based", turn_based), require_flag("compiled", compiled)
        self.restorable = require_flag("restorable", restorable)
        arrays, info_spaces = _by_name("arrays", arrays), _by_name("info_spaces", info_spaces)
        self.arrays = {name: _first_value(name, value, taken) for name, value in arrays.items()}
        self.infos = declared_slots({name: kind for name, kind in info_spaces.items() if name is not None})
        self.has_action_mask = require_flag("has_action_mask", has_action_mask)
        if not has_action_mask:
            self.joint_masks = frozenset(filter(self._has_joint_mask, self.agents))
            self.has_action_mask = any(
                self._observed_mask(agent) is not None for agent in self.agents if agent not in self.joint_masks
            )
        self.root_infos = declared_slots(_by_name("info_spaces[None]", info_spaces.get(None)))
        for key, slot in (*self.infos.items(), *self.root_infos.items()):
            _fixed(f"info {'.'.join(key)!r}", slot.space)
        is_vector = isinstance(reward_space, spaces.Box) and len(reward_space.shape) == 1 and reward_space.shape[0]
        if reward_space is not None and not is_vector:
            raise ArgumentError(f"reward_space must be a Box of shape (k,), not {reward_space!r}.")
        self.reward_shape: tuple[int, ...] = getattr(reward_space, "shape", ())

    def survey(self, options: Options) -> Survey:
        """What the layout is made from. Options that make no sense here are refused."""
        if options.probe_steps or options.max_length is not None:
            raise ArgumentError(
                "A batched env declares its infos, and its spaces have a fixed size, so it takes neither probe_steps "
                "nor max_length. Leave them out."
            )
        if options.return_state and self.state_space is None:
            raise ArgumentError("return_state=True, but the env declares no state_space. Pass return_state=False.")
        env_spec = EnvSpec(
            not self.turn_based,
            self.agents,
            self.observation_spaces,
            self.action_spaces,
            self.state_space if options.return_state else None,
            reward_sizes={agent: size for agent in self.agents for size in self.reward_shape if size > 1},
            joint_masks=set(self.joint_masks),
            batched=True,
            compiled=self.compiled,
            arrays=frozenset(self.arrays),
            restorable=self.restorable,
        )
        survey = Survey(env_spec, set(self.agents) - self.joint_masks if self.has_action_mask else set())
        if options.info_spaces is not False:
            survey.declared, survey.declared_at_root = self.infos, self.root_infos
        elif self.joint_masks and (MASK,) in self.infos:
            survey.declared = {(MASK,): self.infos[(MASK,)]}
        return survey

    def _observed_mask(self, agent: Agent) -> Space | None:
        space = self.observation_spaces[agent]
        return space.spaces.get(MASK) if isinstance(space, spaces.Dict) else None

    def _has_joint_mask(self, agent: Agent) -> bool:
        mask = self._observed_mask(agent)
        if mask is None and (MASK,) in self.infos:
            mask = self.infos[(MASK,)].space
        if mask is None or mask.shape is None:
            return False
        # Nothing splits what a batched env writes, so masks that lie end to end stay where they are too.
        return any(fits(mask.shape, self.action_spaces[agent]) for fits in (is_joint, is_end_to_end))

    def _by_agent(self, name: str, given: Any) -> dict[Agent, Space]:
        if isinstance(given, spaces.Space) or not isinstance(given, Mapping):
            return dict.fromkeys(self.agents, _fixed(name, given))
        if given.keys() != set(self.agents):
            raise ArgumentError(
                f"{name} has spaces for {brief(list(given))}, but the agents are {brief(self.agents)}. "
                "Give one for each agent, or one space for all."
            )
        return {agent: _fixed(f"{name} of {agent!r}", given[agent]) for agent in self.agents}


def arrays_of(space: Space, path: Key = ()) -> Iterator[tuple[Key, Space]]:
    """The spaces within a space that are neither Dict nor Tuple, each with its key."""
    if (entries := parts(space)) is None:
        yield path, space
    for name, _, part in entries or ():
        yield from arrays_of(part, (*path, name))


def _by_name(what: str, given: Any) -> Mapping[Any, Any]:
    if not isinstance(given, Mapping | None):
        raise ArgumentTypeError(f"{what} must be a dict by name, not {brief(given)}.")
    return given or {}


def _fixed(what: str, space: Any) -> Space:
    if not isinstance(space, spaces.Space):
        raise ArgumentTypeError(f"The {what} must be a gymnasium space, not {brief(space)}.")
    for _, part in arrays_of(space):
        if not isinstance(part, FIXED_SIZE):
            raise ArgumentError(
                f"The {what} holds a {type(part).__name__}. A batched env takes Box, Discrete, MultiDiscrete and "
                "MultiBinary, alone or in a Dict or Tuple."
            )
    return space


def _first_value(name: Any, value: Any, taken: set[str]) -> Array:
    if not isinstance(name, str) or not name.isidentifier() or name in taken:
        raise ArgumentError(f"An array cannot be called {name!r}. It needs a Python name that the env does not use.")
    try:
        array = np.array(value)
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise ArgumentTypeError(
            f"arrays gives {brief(value)} for {name!r}. Give one env's first value as a number or an array of "
            "numbers, such as np.zeros((3, 3), np.int8)."
        )
    return array
