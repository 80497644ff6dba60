"""An env that crashes after a run of actions, and names all that it was given."""

from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo import ParallelEnv


class Crashing(ParallelEnv):
    """Agent `a_1` leaves after a step, and `b` has no legal move. The third step raises, or else the reset."""

    possible_agents = ("a_0", "a_1", "b")
    render_mode = None

    def __init__(self, bad_seed=None):
        self.bad_seed, self.metadata = bad_seed, {}

    def observation_space(self, agent):
        return Discrete(1)

    def action_space(self, agent):
        return Discrete(5, start=2) if agent == "b" else Dict(move=Discrete(3, start=-1), push=Box(0, 1, (1,)))

    def reset(self, seed=None, options=None):
        if seed is not None and seed == self.bad_seed:
            raise ValueError("bad seed")
        self.agents, self.seed, self.sent = list(self.possible_agents), seed, []
        return dict.fromkeys(self.agents, 0), {"a_0": {}, "a_1": {}, "b": {"action_mask": [0] * 5}}

    def step(self, actions):
        self.sent.append(actions)
        if len(self.sent) == 3:
            raise ValueError(f"<{self.seed} {self.sent}>")
        self.agents = ["a_0", "b"]
        zeros, infos = dict.fromkeys(actions, 0), {agent: {} for agent in actions}
        return zeros, dict(zeros), {agent: agent == "a_1" for agent in actions}, dict.fromkeys(actions, False), infos
