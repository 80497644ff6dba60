"""A turn-based game that cannot be won without memory. Chance earns 0.25.

python examples/ppo.py examples/recall.py:Recall --recurrent
"""

import numpy as np
from gymnasium import spaces

from marlenv import BatchedEnv

CARDS, TURNS = 4, 4


class Recall(BatchedEnv):
    """Two players take turns, and see a random card on each. On its last, a player earns 1 for naming its first."""

    def __init__(self):
        seen = spaces.Box(0, 1, (CARDS + TURNS,))  # The card and the number of the turn, each one-hot.
        arrays = {"first_cards": np.zeros(2, int), "moves": 0}
        super().__init__(["player_0", "player_1"], seen, spaces.Discrete(CARDS), arrays=arrays, turn_based=True)

    def reset(self, ids, options):
        self.moves[ids] = 0
        self.deal(ids)

    def step(self, ids):
        mover, on_last_turn = self.turn[ids], self.moves[ids] // 2 == TURNS - 1
        self.reward[ids, mover] = on_last_turn & (self.action[ids, mover] == self.first_cards[ids, mover])
        self.moves[ids] += 1
        over = self.moves[ids] == 2 * TURNS
        self.terminated[ids[over]] = True
        self.deal(ids[~over])

    def deal(self, ids):
        turn, mover = np.divmod(self.moves[ids], 2)
        card = self.integers(ids, CARDS)
        self.first_cards[ids, mover] = np.where(turn == 0, card, self.first_cards[ids, mover])
        self.turn[ids], self.observation[ids] = mover, 0
        self.observation[ids, mover, card] = self.observation[ids, mover, CARDS + turn] = 1
