"""The options that decide how an env is laid out and stepped."""

import enum
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

from marlenv._errors import ArgumentError, ArgumentTypeError, require_count, require_flag
from marlenv._limits import MAX_LENGTH


class MarlGroupMapType(enum.Enum):
    """A standard way to group agents, for `group_map=`."""

    __module__ = "marlenv"  # Where pickles look for it.

    ALL_IN_ONE_GROUP = 1
    """One group, called `"agents"`."""

    ONE_GROUP_PER_AGENT = 2
    """A group for each agent, called `str(agent)`."""


Agent = Hashable
ByAgent = Mapping[Any, Any]
GroupMapLike = enum.Enum | Mapping[str, Sequence[Any]] | None
InfoSpacesLike = Mapping[Any, Any] | Literal[False] | None


@dataclass
class Options:
    """The arguments of `PettingZooEnv` that a sim needs, checked."""

    group_map: GroupMapLike = None
    categorical_actions: bool = True
    use_mask: bool = True
    use_action_mask: bool = True
    return_state: bool = False
    done_on_any: bool = False
    observe: str = "all"
    max_episode_steps: int | None = None
    info_spaces: InfoSpacesLike = None
    probe_steps: int | None = None
    max_length: int | None = None
    reseed: bool = True

    def __post_init__(self) -> None:
        if isinstance(self.group_map, enum.Enum) and self.group_map.name in MarlGroupMapType.__members__:
            # TorchRL's enum becomes ours, so that no worker has to import TorchRL to unpickle it.
            self.group_map = MarlGroupMapType[self.group_map.name]
        elif not isinstance(self.group_map, Mapping | None):
            raise ArgumentTypeError(
                f"group_map must be a MarlGroupMapType or {{group: [agents]}}, not {self.group_map!r}."
            )
        for field in fields(self):
            if field.type is bool:
                require_flag(field.name, getattr(self, field.name))
        if self.observe not in ("all", "acting"):
            raise ArgumentError(f"observe must be 'all' or 'acting', not {self.observe!r}.")
        if self.info_spaces is not False and not isinstance(self.info_spaces, Mapping | None):
            raise ArgumentTypeError(
                f"info_spaces must be False or a dict such as {{'won': bool}}, not {self.info_spaces!r}."
            )
        if self.probe_steps is not None:
            self.probe_steps = require_count("probe_steps", self.probe_steps, minimum=0)
        if self.max_episode_steps is not None:
            self.max_episode_steps = require_count("max_episode_steps", self.max_episode_steps)
        if self.max_length is not None:
            self.max_length = require_count("max_length", self.max_length, maximum=MAX_LENGTH)

    @classmethod
    def take_from(cls, keywords: dict[str, Any]) -> "Options":
        """The options among `keywords`, which are removed from it."""
        return cls(**{field.name: keywords.pop(field.name) for field in fields(cls) if field.name in keywords})
