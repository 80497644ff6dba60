"""Small envs for `examples/ppo.py`, whose best returns are known."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Relay(ParallelEnv):
    """Two groups whose spaces and rewards have nothing in common.

    The scout has one move, in which it should name the sign and its parity. It then dies, and two steps later is paid
    0.001 for each that it named. The pilot loses 1000 for each unit between its action and its target, on three steps.
    """

    possible_agents = ("scout", "pilot")

    def observation_space(self, agent):
        nested = spaces.Dict({"radar": spaces.Dict({"target": spaces.Box(2000, 4000, (1,))}), "on": spaces.Discrete(2)})
        return spaces.Discrete(3, start=1) if agent == "scout" else nested

    def action_space(self, agent):
        return spaces.MultiDiscrete([3, 2]) if agent == "scout" else spaces.Box(2, 4, (1,))

    def reset(self, seed=None, options=None):
        self.agents, self.time, self.rng = list(self.possible_agents), 0, np.random.default_rng(seed)
        self.sign = int(self.rng.integers(3))
        return self.observe(), {agent: {} for agent in self.agents}

    def observe(self):
        self.target = self.rng.uniform(2, 4)
        pilot = {"radar": {"target": np.float32([1000 * self.target])}, "on": 1}
        return {agent: self.sign + 1 if agent == "scout" else pilot for agent in self.agents}

    def step(self, actions):
        self.time += 1
        if "scout" in actions:
            self.named = int((actions["scout"] == [self.sign, self.sign % 2]).sum())
        rewards = {"pilot": -1000 * abs(float(actions["pilot"][0]) - self.target)}
        if self.time == 3:
            rewards["scout"] = 0.001 * self.named
        seen, over = self.observe(), {agent: agent == "scout" or self.time == 3 for agent in self.agents}
        self.agents = [agent for agent in self.agents if not over[agent]]
        return seen, rewards, over, dict.fromkeys(over, False), {agent: {} for agent in over}


class Unbounded(Relay):
    def action_space(self, agent):
        return super().action_space(agent) if agent == "scout" else spaces.Box(-np.inf, np.inf, (1,))


class Switches(Relay):
    def action_space(self, agent):
        return spaces.MultiBinary(2) if agent == "scout" else super().action_space(agent)
