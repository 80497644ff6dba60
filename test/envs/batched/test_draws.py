"""The draws of a `BatchedEnv` and of `jit`, against NumPy's own generators."""

import numpy as np
import pytest
from gymnasium import spaces
from helpers import refused

from marlenv import BatchedEnv, MarlEnvError, VectorEnv, jit

SEEDS = [3, 4, 5]


class Dealer(BatchedEnv):
    def __init__(self):
        super().__init__(["a_0", "a_1"], spaces.Discrete(2), spaces.Discrete(2))

    def reset(self, ids, options):
        pass

    def step(self, ids):
        pass


@pytest.fixture
def env():
    made = []
    with VectorEnv(lambda: made.append(Dealer()) or made[-1], len(SEEDS), seed=SEEDS) as vector:
        vector.reset()
        yield made[-1]


@pytest.fixture
def numpys():
    return [np.random.default_rng(seed) for seed in SEEDS]


@pytest.mark.parametrize("shape", [(), (3,), (2, 2)])
@pytest.mark.parametrize("ids", [[2, 0, 2, 1, 2, 0], [2, -1], [1, 0], []])
def test_each_mention_of_an_env_gets_its_next_draws(env, numpys, ids, shape):
    limits = 50 + np.arange(len(ids))
    wanted = [numpys[one].integers(limit, size=shape).tolist() for one, limit in zip(ids, limits, strict=True)]
    assert env.integers(ids, limits, *shape).tolist() == wanted
    assert env.random(ids, *shape).tolist() == [numpys[one].random(shape).tolist() for one in ids]


@pytest.mark.parametrize("shape", [(), (2,)])
@pytest.mark.parametrize("limits", [[[6, 1000], [1, 2**32], [52, 7]], [[6, 1000]]])
def test_each_agent_can_have_a_limit_of_its_own(env, numpys, limits, shape):
    wanted = [one.integers(row).tolist() for one, row in zip(numpys, np.broadcast_to(limits, (3, 2)), strict=True)]
    assert env.integers(np.arange(3), limits, *shape).tolist() == wanted


def test_limits_that_fit_no_draws_are_refused(env):
    with refused(ValueError, "[len(ids), n]"):
        env.integers(np.arange(3), [6, 1000], 2)


@pytest.mark.parametrize(
    ("ids", "words"), [([True, False, True], "ids[mask]"), ([[0], [1]], "flat"), ([0.5], "whole"), ([3], "below 3")]
)
def test_what_is_not_ids_is_refused(env, ids, words):
    with refused(ValueError, words):
        env.random(ids)
    with refused(ValueError, words):
        env.integers(ids, 6)
    with refused(ValueError, words):
        env.permutation(ids, 6)


@pytest.mark.parametrize("limit", [0, -1, 2**32 + 1, 2.5])
def test_a_kernel_refuses_a_limit_out_of_range(env, limit):
    with refused(ValueError, "from 1 to 2**32"):
        jit.integers(env.rng[0], limit)


@pytest.mark.parametrize("ids", [[2, 0, 2, 1, 2, 0], [2, -1], [0, 1, 2], []])
def test_permutations_equal_numpys_among_other_draws(env, numpys, ids):
    for n in (0, 1, 2, 5, 16, 17, 52):
        drawn = env.permutation(ids, n)
        assert drawn.shape == (len(ids), n)
        assert drawn.tolist() == [numpys[one].permutation(n).tolist() for one in ids]
        assert env.integers(ids, 6).tolist() == [numpys[one].integers(6) for one in ids]
        assert env.random(ids).tolist() == [numpys[one].random() for one in ids]


@pytest.mark.slow
def test_a_kernel_shuffles_as_numpy_does_among_other_draws(env, numpys):
    for shape in (0, 1, 2, 5, 16, 17, 300, (9, 2)):
        ours, theirs = (np.arange(np.prod(shape)).reshape(shape) for _ in range(2))
        jit.shuffle(env.rng[1], ours)
        numpys[1].shuffle(theirs)
        assert ours.tolist() == theirs.tolist()
        assert jit.integers(env.rng[1], 6) == numpys[1].integers(6)


@pytest.mark.parametrize("n", [-1, 2.5, [3], np.arange(3)])
def test_a_permutation_of_no_whole_number_is_refused(env, n):
    with pytest.raises(MarlEnvError, match="n must"):
        env.permutation([0], n)


@pytest.mark.parametrize("name", ["permutation", "on_seed"])
def test_an_array_cannot_have_the_name_of_a_method(name):
    class Clashing(Dealer):
        def __init__(self):
            BatchedEnv.__init__(self, ["a_0"], spaces.Discrete(2), spaces.Discrete(2), arrays={name: 7})

    with pytest.raises(MarlEnvError, match=name):
        Clashing()
