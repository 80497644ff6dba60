"""One game, as a Parallel, an AEC and a batched env, whose observations tell all that has happened to it.

Both agents see the fields of `plain_env.Frame`. The second may finish early, and is then paid when the game ends.
Workers import this file, so it must not import torch.
"""

import os

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv, ParallelEnv

from marlenv import BatchedEnv

AGENTS = ["a_0", "a_1"]
OBSERVATIONS, ACTIONS = Box(0, 2**31, (10,), np.float64), Discrete(500)
CRASH = 499
"""The env raises when an agent takes this action. It is masked, so that random play never does."""
LEGAL = np.arange(ACTIONS.n) != CRASH
INFO = {"action_mask": LEGAL.astype(np.int8)}


def first_view(deal, options, bonus, handicap, turns=False):
    return np.array([0, deal, (options or {}).get("level", 0), 0, bonus, handicap, 0, 0, 0, turns], np.float64)


def next_view(view, first, second, bonus, handicap):
    if CRASH in (first, second):
        raise RuntimeError("An agent asked for a crash.")
    time, deal, level, trail, *_, out, turns = view
    trail = (31 * trail + first + 2 * second + 5 * bonus + 7 * handicap) % 10_007
    out = out or (time + 1) * (trail % 5 == 1)
    return np.array([time + 1, deal, level, trail, bonus, handicap, first, second, out, turns], np.float64)


def is_over(view):
    """Chance has no say in this, since a sequence of calls must repeat even where marlenv takes fresh seeds."""
    return bool(view[0] == 5 or (view[0] >= 2 and view[3] % 4 == 0))


def is_out(view):
    """Whether the second agent has finished."""
    return bool(view[8])


def rewards(view):
    return view[0], 50.0 * is_over(view) if 0 < view[8] < view[0] else 10 + view[0]


def infos(view):
    """Only a spare that plays can find "time", and "note" has no place in the tensors."""
    own = {"note": f"{view[1]:.0f} at {view[0]:.0f}"} | ({"time": view[0]} if view[0] else {})
    return {"a_0": INFO | own, "a_1": INFO}


class PlainTelltale:
    """What the two PettingZoo envs share."""

    render_mode, possible_agents = None, AGENTS

    def __init__(self):
        self.metadata, self.pid, self.rng, self.view = {}, os.getpid(), np.random.default_rng(), None
        self.bonus = self.handicap = 0

    def observation_space(self, agent):
        return OBSERVATIONS

    def action_space(self, agent):
        return ACTIONS

    def start(self, seed, options):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents = list(AGENTS)
        self.view = first_view(self.rng.integers(2**31), options, self.bonus, self.handicap, isinstance(self, AECEnv))

    def advance(self, actions):
        """Returns the terminations and truncations."""
        self.view = next_view(self.view, *(int(actions.get(agent, 0)) for agent in AGENTS), self.bonus, self.handicap)
        terminations = {agent: agent == "a_1" and is_out(self.view) for agent in self.agents}
        return terminations, {agent: is_over(self.view) and not terminations[agent] for agent in self.agents}


class Telltale(PlainTelltale, ParallelEnv):
    def reset(self, seed=None, options=None):
        self.start(seed, options)
        return dict.fromkeys(AGENTS, self.view), infos(self.view)

    def step(self, actions):
        terminations, truncations = self.advance(actions)
        views, paid = dict.fromkeys(self.agents, self.view), dict(zip(AGENTS, rewards(self.view), strict=True))
        self.agents = [agent for agent in self.agents if not terminations[agent] and not truncations[agent]]
        return views, paid, terminations, truncations, infos(self.view)


class TurnTelltale(PlainTelltale, AECEnv):
    """The agents take turns until the second has finished."""

    def reset(self, seed=None, options=None):
        self.start(seed, options)
        self.rewards, self._cumulative_rewards = dict.fromkeys(AGENTS, 0.0), dict.fromkeys(AGENTS, 0.0)
        self.terminations, self.truncations = dict.fromkeys(AGENTS, False), dict.fromkeys(AGENTS, False)
        self.infos, self.agent_selection, self._skip_agent_selection = infos(self.view), "a_0", None

    def observe(self, agent):
        return self.view

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            self._was_dead_step(action)
            return
        self.terminations, self.truncations = self.advance({mover: action})
        self.rewards.update(zip(AGENTS, rewards(self.view), strict=True))
        self._cumulative_rewards[mover] = 0.0
        for agent in self.agents:
            self._cumulative_rewards[agent] += self.rewards[agent]
        self.infos, self.agent_selection = infos(self.view), AGENTS[0 if is_out(self.view) else int(self.view[0]) % 2]
        self._deads_step_first()


class BatchedTelltale(BatchedEnv):
    """`bonus` is one value for all the envs, and `handicap` has a row for each."""

    def __init__(self):
        self.pid, self.bonus = os.getpid(), 0
        super().__init__(
            AGENTS, OBSERVATIONS, ACTIONS, arrays={"view": np.zeros(10), "handicap": 0}, has_action_mask=True
        )

    def reset(self, ids, options):
        self.action_mask[ids] = LEGAL
        for env, deal in zip(ids, self.integers(ids, 2**31), strict=True):
            self.observation[env] = self.view[env] = first_view(deal, options, self.bonus, self.handicap[env])

    def step(self, ids):
        for env in ids:
            first, second = self.action[env] * [1, not is_out(self.view[env])]
            view = next_view(self.view[env], first, second, self.bonus, self.handicap[env])
            self.observation[env] = self.view[env] = view
            self.reward[env], self.terminated[env, 1] = rewards(view), is_out(view)
            self.truncated[env] = is_over(view), is_over(view) and not is_out(view)
