"""The seeds that follow from a user's seed, and the generators that a whole process shares.

Seeds travel as arrays with one for each env. They are int64, or Python's ints where one is too large for that.
"""

import random
import sys
from collections.abc import Iterable, Sequence

import numpy as np

from marlenv._errors import ArgumentError, require_count
from marlenv.data.chance import pcg
from marlenv.data.leaves import Array

SeedLike = int | Sequence[int | None] | None

NO_SEED = -1

# Streams that one seed feeds, each independent of the others and of the env's own.
ACTIONS, EPISODES, RESTARTS, OPPONENTS, LINEUPS = range(1, 6)

SEED_LIMIT = 2**31
"""Derived seeds stay below this: compiled envs such as Hanabi take 32-bit signed integers."""


def stream(seed: int | None, purpose: int) -> np.random.Generator:
    """The generator that `seed` gives for one purpose."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose,)))


def draw_seed(generator: np.random.Generator) -> int:
    """A seed for an env."""
    return int(generator.integers(SEED_LIMIT))


def fresh_seeds(count: int) -> Array:
    """Seeds from the system's entropy."""
    return np.random.default_rng().integers(2**63, size=count)


def seeds_for(seed: SeedLike, ids: Array, num_envs: int) -> Array:
    """The seed of each env in `ids`, or `NO_SEED`."""
    if seed is None:
        return np.full(len(ids), NO_SEED)
    if not isinstance(seed, Iterable) or isinstance(seed, str) or getattr(seed, "ndim", 1) == 0:
        return _derived(require_count("seed", seed, minimum=0), int(ids.max(initial=0)) + 1)[ids]
    seeds = as_seeds([NO_SEED if one is None else require_count("seed", one, minimum=0) for one in seed])
    if len(seeds) == len(ids):
        return seeds
    if len(seeds) == num_envs:
        return seeds[ids]
    raise ArgumentError(f"seed has {len(seeds)} entries for {len(ids)} envs. Give one for each, or one int.")


def as_seeds(seeds: list[int]) -> Array:
    """Python's ints as an array of seeds."""
    return np.array(seeds, np.int64 if max(seeds, default=0) < 2**63 else object)


def as_int64(seeds: Array) -> Array:
    """Seeds as the data shows them. One that is too large for that shows as `NO_SEED`."""
    return seeds if seeds.dtype != object else np.where(seeds < 2**63, seeds, NO_SEED).astype(np.int64)


def as_optional(seeds: Array | None, count: int) -> list[int | None]:
    """Seeds as PettingZoo takes them."""
    return [None] * count if seeds is None else [None if seed == NO_SEED else seed for seed in seeds.tolist()]


def replaced(seeds: Array, ids: Array | slice, new: Array) -> Array:
    """`seeds` with `new` ones for `ids`. It is changed in place, unless it cannot hold them."""
    seeds = seeds.astype(np.result_type(seeds, new), copy=False)
    seeds[ids] = new
    return seeds


def _derived(root: int, count: int) -> Array:
    """`root`, then for env `i` the first word of `SeedSequence([root, i])` that no earlier env has."""
    seeds = as_seeds([root]).repeat(count)
    entropy = [np.array([root >> shift & 0xFFFFFFFF]) for shift in range(0, max(root.bit_length(), 1), 32)]
    attempts, waiting = np.zeros(count, np.intp), np.arange(1, count)
    while len(waiting):
        words = np.stack(pcg.hashed([*entropy, waiting], attempts.max() + 1))
        seeds[waiting] = words[attempts[waiting], np.arange(len(waiting))] % SEED_LIMIT
        repeated = np.ones(count, bool)
        repeated[np.unique(seeds, return_index=True)[1]] = False
        waiting = np.flatnonzero(repeated)
        attempts[waiting] += 1
    return seeds


class GlobalGenerators:
    """The present states of Python's and NumPy's global generators, and of torch's if it is loaded."""

    def __init__(self) -> None:
        self._torch = sys.modules.get("torch")
        self._states = random.getstate(), np.random.get_state(), self._torch and self._torch.get_rng_state()

    def put_back(self) -> None:
        """Return the generators to those states."""
        random.setstate(self._states[0])
        np.random.set_state(self._states[1])
        if self._torch:
            self._torch.set_rng_state(self._states[2])


def seed_global_generators(entropy: list[int] | None) -> None:
    """Seed Python's and NumPy's global generators, from the system if `entropy` is None."""
    python, numpy = np.random.SeedSequence(entropy).generate_state(8).reshape(2, 4)
    random.seed(python.tobytes())
    np.random.seed(numpy)
