"""Another library's simulator, which steps many games at once, as a `BatchedEnv`. A small one stands in for it.

marlenv rollout examples/batched_simulator.py:Carts --envs 256
"""

import numpy as np
from gymnasium import spaces

from marlenv import BatchedEnv


class Simulator:
    """In each game, two carts roll along a line until one is 3 from the start."""

    def __init__(self, size):
        self.positions = np.zeros((size, 2))

    def reset_at(self, game, seed):
        self.positions[game] = np.random.default_rng(seed).uniform(-1, 1, 2)

    def step(self, games, pushes):
        self.positions[games] += pushes
        distances = abs(self.positions[games])
        return -distances, (distances > 3).any(1)


class Carts(BatchedEnv):
    def __init__(self):
        super().__init__(["cart_0", "cart_1"], spaces.Box(-4, 4, (1,)), spaces.Box(-1, 1, (1,)), restorable=False)
        self.simulator = None

    def reset(self, ids, options):
        self.simulator = self.simulator or Simulator(self.num_envs)
        for game, seed in zip(ids, self.integers(ids, 2**32), strict=True):
            self.simulator.reset_at(game, seed)
        self.observation[ids, :, 0] = self.simulator.positions[ids]

    def step(self, ids):
        rewards, over = self.simulator.step(ids, self.action[ids, :, 0])
        self.observation[ids, :, 0] = self.simulator.positions[ids]
        self.reward[ids], self.terminated[ids] = rewards, over[:, None]
