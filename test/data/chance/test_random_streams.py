"""Seeds and random streams for many envs at once, against NumPy's own, one env at a time."""

import numpy as np
import pytest

from marlenv import jit
from marlenv.data.chance import pcg
from marlenv.data.chance.seeds import as_seeds, seeds_for
from marlenv.data.chance.streams import SeedStreams, UniformStreams
from marlenv.envs.batched.compiled.seeding import seed_generators

SEEDS = [0, 1, 2**31, 2**32, 2**63 - 1, *range(1000, 1020)]
LIMITS = [1, 2, 3, 3 * 2**30, 2**32]  # The fourth rejects a quarter of its draws.


def numpys(seed, *spawn_key):
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=spawn_key))


@pytest.mark.parametrize("spawn_key", [(), (3,)])
@pytest.mark.parametrize("seeds", [SEEDS, SEEDS[:2], [*SEEDS, 2**200]])
def test_rows_draw_what_numpys_generators_do(seeds, spawn_key):
    rows, ids = pcg.seeded(as_seeds(seeds), spawn_key), np.arange(len(seeds))[::-1]
    generators = [numpys(seeds[env_id], *spawn_key) for env_id in ids]
    for limit in LIMITS * 3:
        assert pcg.below(rows, ids, np.full(len(ids), limit)).tolist() == [one.integers(limit) for one in generators]
        assert pcg.uniform(rows, ids, 2).tolist() == [one.random(2).tolist() for one in generators]


def test_compiled_draws_are_numpys_too():
    for seed, row in zip(SEEDS, pcg.seeded(as_seeds(SEEDS)), strict=True):
        generator = numpys(seed)
        for limit in LIMITS * 3:
            assert (jit.integers(row, limit), jit.random(row)) == (generator.integers(limit), generator.random())


@pytest.mark.parametrize("root", [0, 39, 2**40, 2**130])
def test_only_the_later_of_two_equal_derived_seeds_is_drawn_again(root):
    expected = {root: None}
    for env_id in range(1, 4096):
        words = np.random.SeedSequence([root, env_id]).generate_state(3) % 2**31
        expected[next(word for word in words.tolist() if word not in expected)] = None
    assert seeds_for(root, np.arange(4096), 4096).tolist() == list(expected)
    assert seeds_for(root, np.array([3645, 0]), 4096).tolist() == [list(expected)[3645], root]


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (lambda: UniformStreams(3, 7, 2), lambda one: one.random(2)),
        (lambda: SeedStreams(3, 7), lambda one: one.integers(2**31)),
    ],
)
def test_drawing_ahead_changes_no_number_across_seeds_and_checkpoints(make, draw):
    streams, generators, chance = make(), [numpys(seed, 7) for seed in (5, 6, 7)], np.random.default_rng(0)
    streams.seed(np.arange(3), np.array([5, 6, 7]))
    everyone = np.arange(3)
    for step in range(400):
        if step == 150:
            streams.seed(np.array([1]), np.array([9]))
            generators[1] = numpys(9, 7)
        if step % 101 == 100:
            state, streams = streams.state_dict(), make()
            streams.load_state_dict(state)
        ids = everyone if step < 95 or 140 < step < 310 else chance.permutation(3)[: chance.integers(1, 4)]
        assert streams.take(ids).tolist() == [draw(generators[env_id]).tolist() for env_id in ids]


def test_compiled_seeding_is_numpys_and_skips_envs_without_a_seed():
    rows, ids = np.ones((len(SEEDS) + 1, pcg.WORDS), np.uint64), np.arange(len(SEEDS) + 1)[::-1].copy()
    seed_generators(rows, ids, np.array([*SEEDS, -1]))
    assert rows[ids].tolist() == [*(pcg.row_of(np.random.PCG64(seed)) for seed in SEEDS), [1] * pcg.WORDS]


def test_skipping_draws_is_numpys():
    counts = np.array([0, 1, 2, 3, 2**40 + 5, *range(100, 120)])
    expected = [
        pcg.row_of(np.random.PCG64(seed).advance(int(count))) for seed, count in zip(SEEDS, counts, strict=True)
    ]
    assert pcg.skipped(pcg.seeded(as_seeds(SEEDS)), counts).tolist() == expected


def test_many_envs_that_draw_seeds_at_their_own_pace_get_numpys():
    streams, generators, chance = SeedStreams(len(SEEDS), 7), [numpys(seed, 7) for seed in SEEDS], numpys(0)
    streams.seed(np.arange(len(SEEDS)), as_seeds(SEEDS))
    for step in range(400):
        if step == 211:
            streams.load_state_dict(streams.state_dict())
        ids = np.flatnonzero(chance.random(len(SEEDS)) < np.linspace(0.1, 1, len(SEEDS)))
        assert streams.take(ids).tolist() == [generators[env_id].integers(2**31) for env_id in ids]
