"""Which agents share a group."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from marlenv._errors import ArgumentError, ArgumentTypeError
from marlenv.data.options import Agent, GroupMapLike, MarlGroupMapType

ROOT_KEYS = frozenset(
    {"done", "terminated", "truncated", "is_init", "state", "info", "info_mask", "next", "env_id", "failed"}
    | {"episode_step", "episode_seed"}
)

_NUMBERED = re.compile(r"(.+)_\d+")

Groups = dict[str, list[Agent]]


def make_groups(agents: Sequence[Agent], wanted: GroupMapLike, fit_together: Callable[[list[Agent]], bool]) -> Groups:
    """Group `agents` as asked. A default group that does not `fit_together` is split."""
    groups: list[tuple[str, list[Agent]]]
    if isinstance(wanted, Mapping):
        groups = list(named_groups(wanted).items())
        _check_members(agents, groups)
    elif wanted is MarlGroupMapType.ALL_IN_ONE_GROUP:
        groups = [("agents", list(agents))]
    elif wanted is MarlGroupMapType.ONE_GROUP_PER_AGENT:
        groups = _alone(agents)
    else:
        groups = []
        for name, members in _by_name(agents):
            groups += [(name, members)] if fit_together(members) else _alone(members)
    _check_names([name for name, _ in groups])
    return dict(groups)


def named_groups(wanted: Mapping[str, Sequence[Agent]]) -> Groups:
    """A copy of the user's own groups."""
    for name, members in wanted.items():
        if isinstance(members, str) or not isinstance(members, Iterable):
            raise ArgumentTypeError(f"Group {name!r} must be a list of agents, not {members!r}.")
    return {name: list(members) for name, members in wanted.items()}


def _alone(agents: Sequence[Agent]) -> list[tuple[str, list[Agent]]]:
    return [(str(agent), [agent]) for agent in agents]


def _by_name(agents: Sequence[Agent]) -> list[tuple[str, list[Agent]]]:
    # Keyed by rule as well, so that "a" beside "a_0" is a clash of names and not one group.
    groups: dict[tuple[str, str], list[Agent]] = {}
    for agent in agents:
        if not isinstance(agent, str):
            key = ("agents", "not a string")
        elif match := _NUMBERED.fullmatch(agent):
            key = (match[1], "numbered")
        else:
            key = (str.__str__(agent), "alone")
        groups.setdefault(key, []).append(agent)
    return [(name, members) for (name, _), members in groups.items()]


def _check_members(agents: Sequence[Agent], groups: list[tuple[str, list[Agent]]]) -> None:
    known = set(agents)
    for name, members in groups:
        if not members:
            raise ArgumentError(f"Group {name!r} is empty. Remove it from group_map.")
        if strangers := [agent for agent in members if agent not in known]:
            raise ArgumentError(f"Group {name!r} names {strangers}, but the env's agents are {list(agents)}.")
    counts = Counter(agent for _, members in groups for agent in members)
    for agent in agents:
        if counts[agent] != 1:
            places = [name for name, members in groups for member in members if member == agent]
            raise ArgumentError(
                f"Agent {agent!r} is in {f'the groups {places}' if places else 'no group'}. "
                "List every agent exactly once in group_map."
            )


def _check_names(names: list[str]) -> None:
    for name, count in Counter(names).items():
        if not isinstance(name, str) or not name:
            problem = "is not a non-empty string"
        elif count > 1:
            problem = "is used twice"
        elif name.startswith("_"):
            problem = "starts with '_', and TorchRL's collectors drop such keys"
        elif name in ROOT_KEYS:
            problem = "is one of marlenv's own keys"
        else:
            continue
        raise ArgumentError(
            f"The group name {name!r} {problem}. Name the groups yourself: group_map={{name: [agents]}}."
        )
