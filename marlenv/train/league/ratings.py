"""Bradley-Terry ratings on the Elo scale."""

import math

import numpy as np

from marlenv.data.leaves import Array

_ELO = 400 / math.log(10)
_MOST_ROUNDS = 200


def ratings(points: Array, variances: Array) -> tuple[Array, Array]:
    """The most likely ratings, with mean 0, and their standard errors.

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
