"""`tournament`: every policy against every other."""

import hashlib
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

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
from marlenv.train.steps import Steps

_ELO = 400 / math.log(10)
_MOST_ROUNDS = 200


@dataclass(frozen=True, eq=False, repr=False)
class TournamentResult:
    """What `tournament` returns. It prints as a table.

    Attributes:
        names: The policies, in the order of the rows and columns.
        returns: `[k, k]`: the mean return of the row's agents against the column. The diagonal is not played, and is 0.
        score: `[k, k]`: the row's share of the games against the column, where a draw counts a half. The diagonal
            is 0.5.
        elo: Bradley-Terry ratings on the Elo scale, with mean 0.
        elo_error: The standard error of each rating. A pair counts for it as two games if it played the same game
            every time from each side, or if one side won all its games.
        returns_error: `[k, k]`: the standard error of each of `returns`. It is NaN after one game from each side.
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
    """Have every two policies play `episodes` games, half from each side. The higher mean return wins a game.

    `score` and `elo` count wins, whatever their size. Where the size matters, as in poker, read `returns`.

    Args:
        env: A `PettingZooEnv` or a `VectorEnv`.
        policies: `{name: policy}`, with policies as for `League`.
        episodes: The games of each pair. It must be even.
        teams: The two sides, as for `League`.
        exploration_type: As for `Collector`.
        seed: Seeds the env, and torch for the length of the tournament.
    """
    driver, teams = driver_of(env), as_teams(teams)
    half, (count, team_of) = _half(episodes), assign_teams(teams, driver.layout.groups)
    _require_contest(policies, count, driver.layout)
    members = [Member(name, policy) for name, policy in policies.items()]
    for member in members:  # Refuse a bad policy before any game is played.
        AgentPolicy(playing_parts(member.policy), repr(member.name), driver).bind()
    names, sides = list(policies), np.concatenate(list(team_of.values()))
    # By the policy on the first side, that on the second, the game and the side.
    returns, varied = np.zeros((len(names), len(names), half, 2)), np.zeros((len(names), len(names)), bool)
    matches = list(itertools.permutations(range(len(names)), 2))
    with seeded(env, list(policies.values()), seed), progress_bar(half * len(matches)) as bar:
        for first, second in matches:
            league = League._between(members[first], members[second], teams)
            variety, played = _Variety(driver.layout), []
            for batch, table in play_shares(env, league, half, exploration_type):
                variety.see(batch)
                played.append(np.concatenate([to_array(table[group, "return"]) for group in team_of], 1))
                bar.update(len(table))
            games = np.concatenate(played).astype(np.float64)
            returns[first, second] = np.stack([games[:, sides == side].mean(1) for side in range(2)], 1)
            varied[first, second] = variety.found
    return _result(names, returns, varied)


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


def _half(episodes: int) -> int:
    half, odd = divmod(require_count("episodes", episodes), 2)
    if odd:
        raise ArgumentError(f"episodes must be even, since half are played from each side. Try {episodes + 1}.")
    return half


def _require_contest(policies: Mapping[str, MemberPolicy], teams: int, layout: Layout) -> None:
    if not isinstance(policies, Mapping):
        raise ArgumentTypeError(f"policies must be a dict of {{name: policy}}, not {type(policies).__name__}.")
    if len(policies) < 2:
        raise ArgumentError(f"A tournament needs at least two policies, but there are {len(policies)}.")
    if teams != 2:
        raise ArgumentError(f"A tournament needs two teams, but there are {teams}. Pass teams=[[agents], [agents]].")
    if any(leaf.shape[-1] > 1 for leaf in layout.rewards.values()):
        raise ArgumentError("Vector rewards name no winner. Wrap the env so that it pays one number, or use evaluate.")


def _result(names: list[str], returns: Array, varied: Array) -> TournamentResult:
    half, first = returns.shape[2], _points(returns)
    # If a pair repeats itself, or the side decides, further games tell nothing new. Its score is then as unsure as
    # that of two tosses of a coin, each of which counts `half` times.
    side_decides = np.isin(first.mean(2) + first.mean(2).T, (0, 2))
    tells_nothing_new = (~(varied | varied.T) | side_decides) & (half > 1)
    variances = np.where(tells_nothing_new, half**2 / 2, half * (first.var(2) + first.var(2).T))
    elo, errors = ratings(2 * half * _score(returns), variances)
    means, mean_errors = _over_both_sides(returns[..., 0], returns[..., 1])
    tables = [torch.from_numpy(table).float() for table in (means, _score(returns), mean_errors)]
    elo_by_name, errors_by_name = (dict(zip(names, values.tolist(), strict=True)) for values in (elo, errors))
    return TournamentResult(names, tables[0], tables[1], elo_by_name, errors_by_name, tables[2])


def _points(returns: Array) -> Array:
    """The first side's points in each game."""
    points: Array = (np.sign(returns[..., 0] - returns[..., 1]) + 1) / 2
    return points


def _score(returns: Array) -> Array:
    return _over_both_sides(_points(returns), 1 - _points(returns))[0]


def _over_both_sides(first: Array, second: Array) -> tuple[Array, Array]:
    """The row's mean against the column, and its standard error, from each game's value for each side."""
    half = first.shape[2]
    errors = np.sqrt((first.var(2) + second.var(2).T) / (half - 1 or np.nan)) / 2
    np.fill_diagonal(errors, 0)
    return (first.mean(2) + second.mean(2).T) / 2, errors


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
