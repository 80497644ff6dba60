"""Tournaments of more than two teams, and where a league may be passed."""

import itertools
from collections import Counter

import pytest
import torch
from gymnasium.spaces import Discrete
from helpers import refused
from pettingzoo import ParallelEnv

from marlenv import League, PettingZooEnv, VectorEnv, tournament
from marlenv.train.league.schedule import schedule


class Auction(ParallelEnv):
    """Each of four players earns its bid, and `bonus` for each seat before its own."""

    possible_agents = ("p_0", "p_1", "p_2", "p_3")

    def __init__(self, bonus=0):
        self.bonus = bonus

    def observation_space(self, agent):
        return Discrete(1)

    def action_space(self, agent):
        return Discrete(9)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        self.agents = []
        rewards = {agent: bid + self.bonus * int(agent[-1]) for agent, bid in actions.items()}
        return dict.fromkeys(actions, 0), rewards, dict.fromkeys(actions, True), dict.fromkeys(actions, False), {}


def bidders(count):
    return {str(bid): lambda td, bid=bid: td.set("action", torch.full(td.shape, bid)) for bid in range(count)}


@pytest.mark.parametrize("episodes", [1, 25, 1000])
@pytest.mark.parametrize(("policies", "teams"), [*itertools.product((2, 3, 4, 5, 12), (3, 4, 6)), (40, 3), (3, 30)])
def test_every_pair_meets_often_enough_and_no_seat_favours_anyone(policies, teams, episodes):
    lineups, repeats = schedule(policies, teams, episodes)
    met = Counter(pair for lineup in lineups for pair in itertools.combinations(sorted(set(lineup)), 2))
    assert min(met[pair] for pair in itertools.combinations(range(policies), 2)) * repeats >= episodes
    seats = Counter(place for lineup in lineups for place in enumerate(lineup))
    assert (len(seats), len(set(seats.values()))) == (policies * teams, 1)
    facing = Counter((lineup[0], lineup[-1]) for lineup in lineups)
    assert all(facing[other, one] == count for (one, other), count in facing.items())


@pytest.mark.parametrize("count", [2, 3, 5])
def test_the_higher_bid_always_wins(count):
    result = tournament(VectorEnv(Auction, 3), bidders(count), episodes=3, seed=0)
    bids = torch.arange(count)
    assert torch.equal(result.score, ((bids[:, None] - bids).sign() + 1) / 2)
    assert torch.equal(result.returns, bids[:, None] * (1 - torch.eye(count)))
    assert sorted(result.elo, key=result.elo.get) == result.names
    assert all(0 < error < 1000 for error in result.elo_error.values())


@pytest.mark.parametrize("count", [2, 3, 5])
def test_all_are_equal_where_the_seat_decides(count):
    result = tournament(PettingZooEnv(Auction, bonus=100), bidders(count), episodes=1)
    torch.testing.assert_close(result.score, torch.full((count, count), 0.5))
    torch.testing.assert_close(result.returns, (150 + torch.arange(count)[:, None]) * (1 - torch.eye(count)))


def test_a_league_says_where_to_pass_it():
    env, league = PettingZooEnv(Auction), League(None)
    with refused(TypeError, "env.rollout(100, league)"):
        league(env.reset())
    for misuse in (lambda: env.rollout(1, {"p": league}), lambda: League(league)):
        with refused(TypeError, "league['learner']"):
            misuse()
