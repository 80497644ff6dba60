"""A turn-based env of one's own, from an empty file to a rollout: Nim.

python examples/custom_env.py
marlenv check examples/custom_env.py:Nim
"""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv

from marlenv import EpisodeStats, PettingZooEnv


class Nim(AECEnv):
    """Two players take 1 to 3 sticks in turn. Whoever takes the last one wins."""

    def __init__(self, sticks=10):
        self.metadata = {"name": "nim_v0"}
        self.possible_agents = ["player_0", "player_1"]
        self.start = sticks
        self.seen, self.moves = spaces.Discrete(sticks + 1), spaces.Discrete(3, start=1)

    def observation_space(self, agent):
        return self.seen

    def action_space(self, agent):
        return self.moves

    def reset(self, seed=None, options=None):
        self.sticks = self.start
        self.agents = self.possible_agents[:]
        self.agent_selection = self.agents[0]
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.show_legal_moves()

    def observe(self, agent):
        return self.sticks

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            self._was_dead_step(action)
            return
        self._cumulative_rewards[mover] = 0
        self._clear_rewards()
        self.sticks -= action
        self.agent_selection = other = self.agents[1 - self.agents.index(mover)]
        if self.sticks == 0:
            self.rewards = {mover: 1, other: -1}
            self.terminations = dict.fromkeys(self.agents, True)
        self.show_legal_moves()
        self._accumulate_rewards()
        self._deads_step_first()

    def show_legal_moves(self):
        self.infos = {agent: {"action_mask": np.arange(1, 4) <= self.sticks} for agent in self.agents}


def expert(player):
    """Leaves a multiple of four. In tensors the actions count from 0, so 0 takes one stick."""
    return player.set("action", (player["observation"] % 4 - 1).clamp(min=0))


if __name__ == "__main__":
    env = PettingZooEnv(Nim, group_map={"first": ["player_0"], "second": ["player_1"]}, seed=0)
    print(env)
    for name, policy in (("at random", None), ("as an expert", {"first": expert})):
        games = EpisodeStats()(env.rollout(2000, policy, break_when_any_done=False))
        print(f"Playing {name}, the first player wins {(games['first', 'return'] > 0).float().mean():.0%} of games.")
