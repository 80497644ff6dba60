"""What an env pays an agent that has finished is in the data, and what it merely leaves in `rewards` is not."""

import pytest
from envs import InTurn, Move, Together
from helpers import both_apis, flat, returns
from pettingzoo.utils import BaseWrapper

from marlenv import PettingZooEnv

TRIO = ["a_0", "a_1", "a_2"]
OUT = Move({"a_2": 5}, {"a_2": "terminate"})


def paid_to_the_third(game, **options):
    return [step[2] for step in flat(PettingZooEnv(game, **options).rollout(9), "next", "a", "reward")]


class Posthumous(Together):
    def step(self, actions):
        observations, _, *rest = super().step(actions)
        return observations, {"a_0": 1, "a_1": 1}, *rest


class Untidy(InTurn):
    """Never clears a retired agent's entry, and writes it only where a move names that agent."""

    def step(self, action):
        kept = {agent: paid for agent, paid in self.rewards.items() if agent not in self.agents or action is None}
        super().step(action)
        written = {} if action is None else self.moves[self.t - 1].rewards
        self.rewards |= {agent: paid for agent, paid in (kept | written).items() if agent not in self.agents}


class Scaled(BaseWrapper):
    rewards = property(lambda self: {agent: 2.0 * paid for agent, paid in self.env.rewards.items()})
    _cumulative_rewards = property(lambda self: {a: 2.0 * paid for a, paid in self.env._cumulative_rewards.items()})


@both_apis
def test_a_parallel_env_pays_the_dead_in_either_api(parallel):
    data = PettingZooEnv(lambda: Posthumous(events={2: {"a_0": "terminate"}}), parallel).rollout(9)
    assert returns(data, "a") == [4, 4]


def test_an_entry_that_is_left_over_is_paid_once():
    assert paid_to_the_third(Untidy([OUT, Move(), Move(), Move()], TRIO)) == [5, 0, 0, 0]


def test_the_same_amount_written_again_is_paid_again():
    moves = [OUT, Move({"a_2": 5}), Move(), Move({"a_2": 5})]
    assert paid_to_the_third(Untidy(moves, TRIO)) == [5, 5, 0, 5]
    assert paid_to_the_third(Scaled(Untidy(moves, TRIO))) == [10, 10, 0, 10]


def test_a_retirement_may_pay_the_dead():
    class Bequest(InTurn):
        def step(self, action):
            super().step(action)
            if not self.agents:
                self.rewards["a_2"] = 7

    assert paid_to_the_third(Bequest([OUT, Move(), Move()], TRIO)) == [5, 0, 7]


@pytest.mark.filterwarnings("error")
def test_an_agent_that_comes_back_is_not_paid_twice():
    class Revival(InTurn):
        def step(self, action):
            if action is None:
                self._cumulative_rewards[self.agent_selection] = 0
            super().step(action)
            self.terminations["a_2"] &= self.t < 4

    moves = [OUT, Move(), Move({"a_2": 3}), Move(), Move(), Move()]
    assert paid_to_the_third(Revival(moves, TRIO, retire="never")) == [5, 0, 3, 0, 0, 0]
