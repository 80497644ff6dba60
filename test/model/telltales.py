"""One game, as a PettingZoo env and as a batched env, whose observations tell all that has happened to it.

Both agents see the fields of `plain_env.Frame`. Workers import this file, so it must not import torch.
"""

import os

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

from marlenv import BatchedEnv

AGENTS = ["a_0", "a_1"]
OBSERVATIONS, ACTIONS = Box(0, 2**31, (8,), np.float64), Discrete(500)
CRASH = 499
"""The env raises when both agents take this action. It is masked, so that random play never does."""
LEGAL = np.arange(ACTIONS.n) != CRASH
INFO = {"action_mask": LEGAL.astype(np.int8)}


def first_view(deal, options, bonus, handicap):
    return np.array([0, deal, (options or {}).get("level", 0), 0, bonus, handicap, 0, 0], np.float64)


def next_view(view, first, second, bonus, handicap):
    if first == second == CRASH:
        raise RuntimeError("The agents asked for a crash.")
    time, deal, level, trail = view[:4]
    trail = (31 * trail + first + 2 * second + 5 * bonus + 7 * handicap) % 10_007
    return np.array([time + 1, deal, level, trail, bonus, handicap, first, second], np.float64)


def is_over(view):
    """Chance has no say in this, since a sequence of calls must repeat even where marlenv takes fresh seeds."""
    return bool(view[0] == 5 or (view[0] >= 2 and view[3] % 4 == 0))


class Telltale(ParallelEnv):
    render_mode, possible_agents = None, AGENTS

    def __init__(self):
        self.metadata, self.pid, self.rng = {}, os.getpid(), np.random.default_rng()
        self.bonus = self.handicap = 0

    def observation_space(self, agent):
        return OBSERVATIONS

    def action_space(self, agent):
        return ACTIONS

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.view = list(AGENTS), first_view(self.rng.integers(2**31), options, self.bonus, self.handicap)
        return dict.fromkeys(AGENTS, self.view), dict.fromkeys(AGENTS, INFO)

    def step(self, actions):
        self.view = next_view(self.view, *(int(actions[agent]) for agent in AGENTS), self.bonus, self.handicap)
        self.agents = [] if is_over(self.view) else self.agents
        return tuple(dict.fromkeys(AGENTS, value) for value in (self.view, self.view[0], False, not self.agents, INFO))


class BatchedTelltale(BatchedEnv):
    """`bonus` is one value for all the envs, and `handicap` has a row for each."""

    def __init__(self):
        self.pid, self.bonus = os.getpid(), 0
        super().__init__(
            AGENTS, OBSERVATIONS, ACTIONS, arrays={"view": np.zeros(8), "handicap": 0}, has_action_mask=True
        )

    def reset(self, ids, options):
        self.action_mask[ids] = LEGAL
        for env, deal in zip(ids, self.integers(ids, 2**31), strict=True):
            self.observation[env] = self.view[env] = first_view(deal, options, self.bonus, self.handicap[env])

    def step(self, ids):
        for env in ids:
            view = next_view(self.view[env], *self.action[env], self.bonus, self.handicap[env])
            self.observation[env] = self.view[env] = view
            self.reward[env], self.truncated[env] = view[0], is_over(view)
