"""A game whose true values are known, for the tests of bias."""

from gymnasium.spaces import Discrete

from marlenv import BatchedEnv


class Gamble(BatchedEnv):
    """a_0's second move wins at once, or else loses after a_1's reply. So every true value is 0."""

    def __init__(self):
        super().__init__(["a_0", "a_1"], Discrete(9), Discrete(2), turn_based=True, arrays={"t": 0})

    def reset(self, ids, options):
        self.t[ids] = 0

    def step(self, ids):
        t = self.t[ids] = self.t[ids] + 1
        result = ((t == 3) & (self.random(ids) < 0.5)) * 1 - (t == 4)
        self.turn[ids], self.reward[ids, 0], self.terminated[ids] = t % 2, result, result[:, None] != 0
