"""A truncated agent that gets no last observation shows its latest one, since critics bootstrap there."""

import numpy as np
from envs import InTurn, Move, Together, in_api
from helpers import both_apis

from marlenv import PettingZooEnv


def seen(game, **options):
    """The first number that each agent sees after each step."""
    data = PettingZooEnv(game, **options).rollout(9)
    return data["next", "a", "observation"][..., 0].tolist()


def missing(*places):
    return lambda agent, t: None if t in places or (agent, t) in places else [t + 1, 0]


class Lenient(Together):
    def step(self, actions):
        return super().step(dict.fromkeys(self.agents, 0))


@both_apis
def test_a_time_limit_without_an_observation(parallel):
    assert seen(in_api(parallel, see=missing(4)))[-2:] == [[4, 4], [4, 4]]


def test_an_agent_that_is_truncated_early_shows_it_for_one_step():
    game = Together(events={2: {"a_1": "truncate"}}, see=missing(("a_1", 2)))
    assert seen(game) == [[2, 2], [3, 2], [4, 0], [5, 0]]


def test_an_agent_that_sits_out_as_the_episode_is_cut():
    assert seen(Lenient(see=missing(("a_1", 2), ("a_1", 3))), max_episode_steps=3) == [[2, 2], [3, 0], [4, 2]]


def test_a_waiting_agent_shows_its_own_last_turn_and_the_env_is_not_asked():
    buffer = np.zeros(2, np.float32)

    def see(agent, t):
        buffer[0] = t + 1
        return buffer

    assert seen(InTurn(see=see, private=True), observe="acting", max_episode_steps=3) == [[0, 2], [3, 0], [3, 4]]


def test_nothing_is_kept_from_an_earlier_episode():
    game = Lenient(length=1, see=lambda agent, t: None if agent == "a_1" and len(game.seeds) > 2 else [1, 1])
    data = PettingZooEnv(game).rollout(3, break_when_any_done=False)
    assert data["next", "a", "observation"][:, 1, 0].tolist() == [1, 0, 0]


@both_apis
def test_a_terminated_agent_without_an_observation_shows_zeros(parallel):
    ending = dict.fromkeys(("a_0", "a_1"), "terminate")
    script = {"events": {4: ending}} if parallel else {"moves": [Move()] * 3 + [Move(events=ending)]}
    assert seen(in_api(parallel, see=missing(4), **script))[-1] == [0, 0]
