"""The seeds and random streams that follow from a user's seed. None touches global state."""

from collections.abc import Iterable, Sequence

import numpy as np

from marlenv._errors import ArgumentError, require_count

SeedLike = int | Sequence[int | None] | None

# Streams that one seed feeds, each independent of the others and of the env's own.
ACTIONS, EPISODES, RESTARTS, OPPONENTS = range(1, 5)

_LIMIT = 2**31  # Derived seeds stay below this: compiled envs such as Hanabi take 32-bit signed integers.


def stream(seed: int | None, purpose: int) -> np.random.Generator:
    """The generator that `seed` gives for one purpose."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose,)))


def draw_seed(generator: np.random.Generator) -> int:
    """A seed for an env."""
    return int(generator.integers(_LIMIT))


def seeds_for(seed: SeedLike, ids: Sequence[int], num_envs: int) -> list[int | None]:
    """The seed of each env in `ids`."""
    if seed is None:
        return [None] * len(ids)
    if not isinstance(seed, Iterable) or isinstance(seed, str) or getattr(seed, "ndim", 1) == 0:
        root = require_count("seed", seed, minimum=0)
        return [int(np.random.SeedSequence([root, i]).generate_state(1)[0]) % _LIMIT if i else root for i in ids]
    seeds = [None if one is None else require_count("seed", one, minimum=0) for one in seed]
    if len(seeds) == len(ids):
        return seeds
    if len(seeds) == num_envs:
        return [seeds[i] for i in ids]
    raise ArgumentError(f"seed has {len(seeds)} entries for {len(ids)} envs. Give one for each, or one int.")
