"""Teams, and the lineups that say which policy plays each agent."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from marlenv._errors import ArgumentError, ArgumentTypeError
from marlenv.collect.play.memory import Memory
from marlenv.data.chance import pcg
from marlenv.data.chance.seeds import LINEUPS
from marlenv.data.groups import Groups
from marlenv.data.leaves import Array

Teams = Sequence[Sequence[Any]]

LEARNER = 0
"""The learner's index in `League.names`."""


@dataclass(frozen=True)
class Rules:
    """How a league fills the teams."""

    __module__ = "marlenv.migrate"  # Where pickles look for it.

    teams: Teams | None
    learner_teams: Sequence[int] | None
    self_play: float


@dataclass(frozen=True)
class FixedRules(Rules):
    """Rules that draw nothing: `lineup` has the policy of each team."""

    lineup: Sequence[int]


class Lineups:
    """Who plays in each env. Each env draws from a stream of its own, so the others' pace does not matter.

    Its arrays are columns of an actor's `memory`, so they are only ever written in place.

    Attributes:
        policies: For each group, the `[num_envs, n]` indices into the league's names.
        waiting: The envs whose episode has no lineup yet.
        generators: The envs' streams.
    """

    def __init__(self, rules: Rules, groups: Groups, num_envs: int, memory: Memory) -> None:
        self._self_play = rules.self_play
        self._fixed = rules.lineup if isinstance(rules, FixedRules) else None
        self._count, self._team_of = assign_teams(rules.teams, groups)
        self._learner_teams = np.array(rules.learner_teams or range(self._count))
        if self._learner_teams.max() >= self._count:
            raise ArgumentError(
                f"learner_teams is {rules.learner_teams}, but this env has {self._count} teams, numbered from 0."
            )
        self.policies = {group: np.zeros((num_envs, len(agents)), np.int64) for group, agents in groups.items()}
        self.waiting = np.ones(num_envs, bool)
        self.generators = np.zeros((num_envs, pcg.WORDS), np.uint64)
        memory.arrays |= {("waiting",): self.waiting, ("generators",): self.generators}
        memory.arrays |= {("lineups", group): policies for group, policies in self.policies.items()}

    def seed(self, seed: int, run: int) -> None:
        """Start the streams for the `run`th rollout or `Collector` of a league."""
        source = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(LINEUPS, run)))
        self.generators[...] = pcg.seeded(source.integers(2**63, size=len(self.waiting)), (LINEUPS,))

    def draw(self, ids: Array, weights: Array) -> None:
        """Give these envs new lineups. `weights` has an entry for each of the league's names."""
        noise = pcg.uniform(self.generators, ids, self._count)
        chance, place = np.modf(noise[:, 0] * len(self._learner_teams))  # The two parts are independent.
        own = self._learner_teams[place.astype(np.intp)]
        lineups = np.full((len(ids), self._count), LEARNER)
        if self._fixed is not None:
            lineups[:] = self._fixed
        elif weights.any():
            bounds = (weights / weights.max()).cumsum()
            opponents = np.searchsorted(bounds / bounds[-1], noise[:, 1:], side="right")
            opponents[chance < self._self_play] = LEARNER
            lineups[np.arange(self._count) != own[:, None]] = opponents.ravel()
        for group, teams in self._team_of.items():
            self.policies[group][ids] = lineups[:, teams]
        self.waiting[ids] = False

    def learner_groups(self, weights: Array) -> list[str]:
        """The groups in which `draw` can give the learner an agent."""
        plays_all = self._self_play > 0 or not weights.any()
        own = set(self._learner_teams.tolist())
        return [group for group, teams in self._team_of.items() if plays_all or not own.isdisjoint(teams.tolist())]

    def envs_of(self, index: int) -> Array:
        """Whether a policy is in each env's lineup."""
        playing: Array = np.any([(policies == index).any(1) for policies in self.policies.values()], 0)
        return playing & ~self.waiting


def as_teams(teams: Teams | None) -> Teams | None:
    """A copy of what a user gave as `teams`."""
    if teams is None:
        return None
    listed = list(teams) if isinstance(teams, Iterable) else [teams]
    if any(isinstance(team, str) or not isinstance(team, Iterable) for team in listed):
        raise ArgumentTypeError(f"teams must be a list of lists of agents, such as [['a_0'], ['a_1']], not {teams!r}.")
    copied = [list(team) for team in listed]
    if not copied or not all(copied):
        raise ArgumentError(f"teams is {teams!r}, but there must be a team, and each needs an agent.")
    return copied


def assign_teams(teams: Teams | None, groups: Groups) -> tuple[int, dict[str, Array]]:
    """The number of teams, and the team of each agent of each group."""
    agents = [agent for members in groups.values() for agent in members]
    if teams is None:
        teams = list(groups.values()) if len(groups) > 1 else [[agent] for agent in agents]
    counts, known = Counter(agent for team in teams for agent in team), set(agents)
    if strangers := [agent for agent in counts if agent not in known]:
        raise ArgumentError(f"teams names {strangers}, but the env's agents are {agents}.")
    if misplaced := [agent for agent in agents if counts[agent] != 1]:
        raise ArgumentError(f"The agents {misplaced} are in no team, or in several. List each exactly once in teams.")
    team_of = {agent: number for number, team in enumerate(teams) for agent in team}
    return len(teams), {group: np.array([team_of[agent] for agent in members]) for group, members in groups.items()}
