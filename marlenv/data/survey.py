"""What a layout is made from: an env's agents, their spaces and its info keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from marlenv._errors import ArgumentError
from marlenv.data import info_keys
from marlenv.data.info_keys import InfoTypes, Slots
from marlenv.data.leaves import Key, Space
from marlenv.data.options import Agent


@dataclass
class EnvSpec:
    """Everything about an env that must be the same across a batch of envs.

    Attributes:
        reward_sizes: How many numbers are in a reward, for the agents that get more than one.
        joint_masks: The agents whose mask is over combinations of action parts, and stays where the env put it.
        pays_in_last: The rewards of this AEC env can be read from `last()` alone.
        batched: The env is a `BatchedEnv`.
        compiled: It needs numba.
        arrays: The names of the arrays that it declared.
        restorable: Those hold all of its games.
    """

    parallel: bool
    agents: list[Agent]
    observation_spaces: dict[Agent, Space]
    action_spaces: dict[Agent, Space]
    state_space: Space | None
    reward_sizes: dict[Agent, int] = field(default_factory=dict)
    joint_masks: set[Agent] = field(default_factory=set)
    pays_in_last: bool = False
    batched: bool = False
    compiled: bool = False
    arrays: frozenset[str] = frozenset()
    restorable: bool = True

    def require_same(self, other: "EnvSpec", env_id: int) -> None:
        """Refuse `other`, the spec of env `env_id`, unless it equals this one."""
        for name, mine in vars(self).items():
            theirs = getattr(other, name)
            if (set(mine) != set(theirs)) if name == "agents" else (mine != theirs):
                raise ArgumentError(
                    f"Env {env_id} differs from the envs before it in `{name}`: {theirs} against {mine}. "
                    "All envs of a VectorEnv need the same API, agents and spaces."
                )


@dataclass
class Survey:
    """An env's spec, the agents that were given an action mask, the info keys seen so far, and those it declares.

    Attributes:
        info_types: The type in which the env gave each of its agents' infos.
    """

    env_spec: EnvSpec
    masked: set[Agent] = field(default_factory=set)
    seen: dict[Agent, InfoTypes] = field(default_factory=dict)
    seen_at_root: InfoTypes = field(default_factory=dict)
    declared: Slots = field(default_factory=dict)
    declared_at_root: Slots = field(default_factory=dict)
    info_types: dict[Key, type] = field(default_factory=dict)

    def learn(self, infos: Mapping[Any, Any]) -> None:
        """Add the keys of one `infos` dict."""
        for name, info in infos.items():
            if name in self.env_spec.action_spaces:
                info_keys.learn(self.seen.setdefault(name, {}), info)
                for key, value in info_keys.walk(info):
                    self._learn_type(key, info_keys.type_of(value))
            else:
                info_keys.learn(self.seen_at_root, {name: info})

    def merge(self, other: "Survey", env_id: int) -> None:
        """Add the keys that env `env_id` showed."""
        self.env_spec.require_same(other.env_spec, env_id)
        for agent, seen_types in other.seen.items():
            info_keys.merge(self.seen.setdefault(agent, {}), seen_types.items())
        info_keys.merge(self.seen_at_root, other.seen_at_root.items())
        for key, kind in other.info_types.items():
            self._learn_type(key, kind)

    def _learn_type(self, key: Key, kind: type) -> None:
        if self.info_types.get(key, int) is int:  # A float often starts as a plain 0.
            self.info_types[key] = kind
