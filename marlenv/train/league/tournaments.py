"""`tournament`: every policy against every other."""

import hashlib
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType

from marlenv._errors import ArgumentError, ArgumentTypeError, require_count
from marlenv.collect.env.base import EnvBase, driver_of
from marlenv.collect.play.agents import AgentPolicy
from marlenv.data.layout import Layout
from marlenv.data.leaves import Array, Role
from marlenv.data.tensors import to_array
from marlenv.train.evaluation import play_shares, progress_bar, seeded
from marlenv.train.league.league import League
from marlenv.train.league.lineups import Teams, as_teams, assign_teams
from marlenv.train.league.members import Member, MemberPolicy, playing_parts
from marlenv.train.league.schedule import Lineup, schedule
from marlenv.train.steps import Steps

_ELO = 400 / math.log(10)
_MOST_ROUNDS = 200


@dataclass(frozen=True, eq=False, repr=False)
class TournamentResult:
    """What `tournament` returns. It prints as a table.

    Attributes:
        names: The policies, in the order of the rows and columns.
        returns: `[k, k]`: the mean return of the row's agents against the column. The diagonal is not played, and is 0.
        score: `[k, k]`: how often the row's team earned more than the column's in the same game, where a draw counts
            a half. The diagonal is 0.5.
        elo: Bradley-Terry ratings on the Elo scale, with mean 0.
        elo_error: The standard error of each rating. A pair counts for it as two games if it played the same game
            every time from each side, or if one side won all its games.
        returns_error: `[k, k]`: the standard error of each of `returns`. With two teams, it is NaN after one game from
            each side.
    """

    __module__ = "marlenv.migrate"  # Where pickles look for it.

    names: list[str]
    returns: torch.Tensor
    score: torch.Tensor
    elo: dict[str, float]
    elo_error: dict[str, float]
    returns_error: torch.Tensor = None  # type: ignore[assignment]  # Results pickled by version 0.2 have none.

    def __repr__(self) -> str:
        rows = [["score (return)", "elo", *map(str, self.names)]]
        for row, name in enumerate(self.names):
            cells = [f"{one:.2f} ({other:+.2f})" for one, other in zip(self.score[row], self.returns[row], strict=True)]
            cells[row] = "-"
            rows.append([str(name), f"{round(self.elo[name])} +/- {self.elo_error[name]:.0f}", *cells])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)


def tournament(
    env: EnvBase,
    policies: Mapping[str, MemberPolicy],
    *,
    episodes: int,
    teams: Teams | None = None,
    exploration_type: InteractionType | str = "random",
    seed: int | None = None,
) -> TournamentResult:
    """Have every two policies meet in at least `episodes` games. Of two teams, the higher mean return wins.

    Every policy plays each team equally often. With fewer policies than teams, a policy plays several in one game.
    `score` and `elo` count wins, whatever their size. Where the size matters, as in poker, read `returns`.

    Args:
        env: A `PettingZooEnv` or a `VectorEnv`.
        policies: `{name: policy}`, with policies as for `League`.
        episodes: The games of each pair. With two teams it is exact, and must be even.
        teams: Two or more, as for `League`.
        exploration_type: As for `Collector`.
        seed: Seeds the env, and torch for the length of the tournament.
    """
    driver, teams = driver_of(env), as_teams(teams)
    episodes, (count, team_of) = require_count("episodes", episodes), assign_teams(teams, driver.layout.groups)
    _require_contest(policies, count, episodes, driver.layout)
    members = [Member(name, policy) for name, policy in policies.items()]
    for member in members:  # Refuse a bad policy before any game is played.
        AgentPolicy(playing_parts(member.policy), repr(member.name), driver).bind()
    sides, matches = np.concatenate(list(team_of.values())), []
    lineups, repeats = schedule(len(members), count, episodes)
    with seeded(env, list(policies.values()), seed), progress_bar(repeats * len(lineups)) as bar:
        for lineup in lineups:
            league = League._seating([members[index] for index in lineup], teams)
            variety, played = _Variety(driver.layout), []
            for batch, table in play_shares(env, league, repeats, exploration_type):
                variety.see(batch)
                played.append(np.concatenate([to_array(table[group, "return"]) for group in team_of], 1))
                bar.update(len(table))
            games = np.concatenate(played).astype(np.float64)
            returns = np.stack([games[:, sides == side].mean(1) for side in range(count)], 1)
            matches.append(_Match(lineup, returns.reshape(repeats, count), variety.found))
    return _result(list(policies), matches)


class _Match(NamedTuple):
    """The games of one lineup: the `[games, teams]` returns, and whether any two games differed."""

    lineup: Lineup
    returns: Array
    varied: bool

    def returns_of(self, policy: int) -> Array:
        """The `[games, its teams]` returns of one policy."""
        return self.returns[:, np.equal(self.lineup, policy)]

    def points(self, policy: int, other: int) -> Array:
        """For each game, the share of the pairs of their teams in which `policy` earned more. A draw is a half."""
        leads = self.returns_of(policy)[:, :, None] - self.returns_of(other)[:, None]
        points: Array = (np.sign(leads).mean((1, 2)) + 1) / 2
        return points


class _Variety:
    """Looks for two games that differ. If there are none, all envs move as the first does, and it repeats itself."""

    def __init__(self, layout: Layout) -> None:
        self._keys = [*layout.with_role(Role.OBSERVATION), *layout.actions, *(("next", *key) for key in layout.rewards)]
        self._game, self._games = hashlib.blake2b(), set[bytes]()
        self.found = False

    def see(self, batch: TensorDict) -> None:
        if self.found:
            return
        steps = Steps(batch)
        leaves = [to_array(steps.by_time(batch[key])) for key in self._keys]
        for step, done in enumerate(steps.flag("next", "done")[0, :, 0].tolist()):
            self._game.update(b"".join(leaf[0, step].tobytes() for leaf in leaves))
            if done:
                self._games.add(self._game.digest())
                self._game = hashlib.blake2b()
        self.found = len(self._games) > 1 or any(leaf[1:].tobytes() != leaf[:-1].tobytes() for leaf in leaves)


def _require_contest(policies: Mapping[str, MemberPolicy], teams: int, episodes: int, layout: Layout) -> None:
    if not isinstance(policies, Mapping):
        raise ArgumentTypeError(f"policies must be a dict of {{name: policy}}, not {type(policies).__name__}.")
    if len(policies) < 2:
        raise ArgumentError(f"A tournament needs at least two policies, but there are {len(policies)}.")
    if teams < 2:
        raise ArgumentError("A tournament needs at least two teams, but there is one. Pass teams=[[agents], [agents]].")
    if teams == 2 and episodes % 2:
        raise ArgumentError(f"episodes must be even, since half are played from each side. Try {episodes + 1}.")
    if any(leaf.shape[-1] > 1 for leaf in layout.rewards.values()):
        raise ArgumentError("Vector rewards name no winner. Wrap the env so that it pays one number, or use evaluate.")


def _result(names: list[str], matches: Sequence[_Match]) -> TournamentResult:
    games, variances, means, mean_errors = np.zeros((4, len(names), len(names)))
    score, teams = np.full_like(games, 0.5), len(matches[0].lineup)
    meetings: dict[tuple[int, int], list[_Match]] = {}
    for match in matches:
        for pair in itertools.permutations(set(match.lineup), 2):
            meetings.setdefault(pair, []).append(match)
    for pair, met in meetings.items():
        points = np.array([match.points(*pair) for match in met])
        returns = np.array([match.returns_of(pair[0]).mean(1) for match in met])
        games[pair], score[pair], means[pair] = points.size, points.mean(1).mean(), returns.mean(1).mean()
        # If a pair repeats itself, or the side decides, further games tell nothing new. Its score is then as unsure as
        # that of one toss of a coin for each lineup, which counts for all of that lineup's games.
        repeats, side_decides = points.shape[1], score[pair] == 0.5 and np.isin(points.mean(1), (0, 1)).all()
        tells_nothing_new = repeats > 1 and (side_decides or not any(match.varied for match in met))
        if teams > 2:  # A lineup may have too few games to show their spread.
            points, returns = points.reshape(1, -1), returns.reshape(1, -1)
        variances[pair] = len(met) * repeats**2 / 4 if tells_nothing_new else points.shape[1] * points.var(1).sum()
        mean_errors[pair] = np.sqrt(returns.var(1).sum() / (returns.shape[1] - 1 or np.nan)) / len(returns)
    # A policy's results against the others in one game go together, most of all where one winner takes all.
    elo, errors = ratings(games * score, variances * min(teams, len(names)) / 2)
    tables = [torch.from_numpy(table).float() for table in (means, score, mean_errors)]
    elo_by_name, errors_by_name = (dict(zip(names, values.tolist(), strict=True)) for values in (elo, errors))
    return TournamentResult(names, tables[0], tables[1], elo_by_name, errors_by_name, tables[2])


def ratings(points: Array, variances: Array) -> tuple[Array, Array]:
    """The most likely Bradley-Terry ratings, on the Elo scale and with mean 0, and their standard errors.

    Each pair is given one more game, half won by either. So one that never loses has a finite rating and error.

    Args:
        points: `[k, k]` wins of the row against the column, with a half for each draw.
        variances: The variance of each of those sums. Draws and a side's advantage make it less than a coin's.
    """
    pairs = 1 - np.eye(len(points))
    points, variances = (points + 0.5) * pairs, (variances + 0.25) * pairs
    games, strengths = points + points.T, np.zeros(len(points))
    for _ in range(_MOST_ROUNDS):  # Newton's method, in steps that are short enough not to overshoot.
        chances = 1 / (1 + np.exp(strengths - strengths[:, None]))
        inverse = _inverse(_laplacian(games * chances * chances.T))
        step = inverse @ (points - games * chances).sum(1)
        strengths += step / max(1, np.abs(step).max())
        if np.abs(step).max() < 1e-10:
            break
    covariance = inverse @ _laplacian(variances) @ inverse
    return _ELO * (strengths - strengths.mean()), _ELO * np.sqrt(covariance.diagonal())


def _laplacian(weights: Array) -> Array:
    laplacian: Array = np.diag(weights.sum(1)) - weights
    return laplacian


def _inverse(laplacian: Array) -> Array:
    """The inverse among vectors of mean 0. Adding to all ratings alike changes nothing."""
    inverse: Array = np.linalg.inv(laplacian + 1 / len(laplacian)) - 1 / len(laplacian)
    return inverse
