"""Envs with a `reward_space`, whose rewards are vectors."""

import numpy as np
from envs import InTurn, Move, Together
from gymnasium.spaces import Box
from helpers import refused
from pettingzoo.utils import parallel_to_aec

from marlenv import PettingZooEnv


def with_goals(game, **sizes):
    game.reward_space = lambda agent: Box(-9, 9, (sizes.get(agent, 2),))
    return game


def paid(game, **options):
    return PettingZooEnv(game, **options).rollout(9)["next", "a", "reward"].tolist()


def test_parallel_rewards_keep_each_objective():
    game = with_goals(Together(length=2, pay=lambda agent, t: np.array([t, -int(agent[-1])])))
    assert paid(game) == [[[1, 0], [1, -1]], [[2, 0], [2, -1]]]


def test_aec_rewards_arrive_on_the_move_that_paid_them():
    moves = [Move({"a_1": np.array([1.0, 2.0])}), Move(), Move({"a_0": np.array([0, 3.0]), "a_1": np.array([4.0, 0])})]
    assert paid(with_goals(InTurn(moves))) == [[[0, 0], [1, 2]], [[0, 0], [0, 0]], [[0, 3], [4, 0]]]


def test_reward_space_is_found_beneath_a_converter():
    game = parallel_to_aec(with_goals(Together(length=2, pay=lambda agent, t: np.array([t, -1.0]))))
    assert np.sum(paid(game), 0).tolist() == [[3, -2], [3, -2]]


def test_teammates_with_fewer_objectives_are_padded():
    game = Together(("a_0", "a_1", "a_2"), length=1, pay=lambda agent, t: [5.0] * (1 + int(agent[-1])))
    assert paid(with_goals(game, a_0=1, a_2=3)) == [[[5, 0, 0], [5, 5, 0], [5, 5, 5]]]


def test_reward_that_does_not_fit_its_space_is_refused():
    for reward in 1.0, np.ones(3):
        with refused(ValueError, "'a_0'", "reward_space holds 2"):
            paid(with_goals(Together(pay=lambda agent, t, reward=reward: reward)))
    with refused(ValueError, "'a_0'", "reward_space(agent)"):
        paid(Together(pay=lambda agent, t: np.ones(2)))
