"""Batched envs, each with the PettingZoo env that it must equal. Nothing here imports torch."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from marlenv import BatchedEnv

GOAL = 5
RUNNERS = ["runner_0", "runner_1"]
SQUARE = spaces.Dict(square=spaces.Box(0, GOAL, (1,)), action_mask=spaces.MultiBinary(3))


class PlainRace(ParallelEnv):
    """Runners leave one by one. The option "start" sets their first square, and a gust may push one on."""

    def __init__(self):
        self.metadata, self.possible_agents, self.rng = {"name": "race"}, RUNNERS, np.random.default_rng()

    def observation_space(self, agent):
        return SQUARE

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents = RUNNERS[:]
        self.squares = {agent: int(self.rng.integers(2)) + (options or {}).get("start", 0) for agent in RUNNERS}
        return {agent: self.observe(agent, False) for agent in RUNNERS}, {}

    def step(self, actions):
        gust = self.rng.random() < 0.2
        for agent, stride in actions.items():
            self.squares[agent] = min(GOAL, self.squares[agent] + stride + gust)
        arrived = {agent: self.squares[agent] == GOAL for agent in actions}
        self.agents = [agent for agent in actions if not arrived[agent]]
        observations = {agent: self.observe(agent, stride == 2) for agent, stride in actions.items()}
        infos = {agent: {"sprinted_home": actions[agent] == 2} for agent in actions if arrived[agent]}
        return observations, dict.fromkeys(actions, -1), arrived, dict.fromkeys(actions, False), infos

    def observe(self, agent, tired):
        return {"square": [self.squares[agent]], "action_mask": [1, 1, not tired]}


class Race(BatchedEnv):
    def __init__(self, compiled=False):
        super().__init__(
            RUNNERS,
            SQUARE,
            spaces.Discrete(3),
            arrays={"squares": np.zeros(2, int)},
            info_spaces={"sprinted_home": bool},
            compiled=compiled,
        )

    def reset(self, ids, options):
        self.squares[ids] = self.integers(ids, 2, 2) + (options or {}).get("start", 0)
        self.observation["square"][ids, :, 0] = self.squares[ids]
        self.info_mask["sprinted_home"][ids] = False

    def step(self, ids):
        stride, running = self.action[ids], ~self.terminated[ids]
        self.squares[ids] = np.minimum(GOAL, self.squares[ids] + stride + (self.random(ids, 1) < 0.2))
        self.observation["square"][ids, :, 0] = self.squares[ids]
        self.action_mask[ids, :, 2] = stride != 2
        self.reward[ids] = -1 * running
        self.terminated[ids] = self.info_mask["sprinted_home"][ids] = self.squares[ids] == GOAL
        self.info["sprinted_home"][ids] = stride == 2


class Frail(Race):
    """A race with a method, a picture, and a fault for the envs that are `doomed`."""

    def __init__(self):
        BatchedEnv.__init__(
            self,
            RUNNERS,
            SQUARE,
            spaces.Discrete(3),
            arrays={"squares": np.zeros(2, int), "doomed": False, "handicap": 0.0},
            info_spaces={"sprinted_home": bool},
        )
        self.label = "frail"

    def step(self, ids):
        if self.doomed[ids].any():
            raise ZeroDivisionError("a runner fell")
        super().step(ids)
        self.reward[ids] -= self.handicap[ids, None]

    def doom(self, ids):
        self.doomed[ids] = True

    def lead(self, ids, times=1):
        return self.squares[ids].max(-1) * times

    def render(self, ids):
        return [np.full((2, 2, 3), self.squares[row].sum(), np.uint8) for row in ids]


class Sticks(BatchedEnv):
    """The Nim of examples/custom_env.py."""

    def __init__(self, sticks=10):
        players, seen, moves = ["player_0", "player_1"], spaces.Discrete(sticks + 1), spaces.Discrete(3, start=1)
        super().__init__(players, seen, moves, arrays={"sticks": 0}, turn_based=True, has_action_mask=True)
        self.start = sticks

    def reset(self, ids, options):
        self.sticks[ids] = self.start
        self.show(ids)

    def step(self, ids):
        mover = self.turn[ids]
        self.sticks[ids] -= self.action[ids, mover]
        over = self.sticks[ids] == 0
        self.reward[ids, mover], self.reward[ids, 1 - mover] = over, -1 * over
        self.terminated[ids], self.turn[ids] = over[:, None], 1 - mover
        self.show(ids)

    def show(self, ids):
        self.observation[ids] = self.sticks[ids, None]
        self.action_mask[ids] = np.arange(1, 4) <= self.sticks[ids, None, None]


class Clock(BatchedEnv):
    """Two agents see the step, and earn `bonus` (one for all envs), `level` (one for each) and the options' gift."""

    def __init__(self, length=4, restorable=True):
        self.length, self.bonus, self.notes = length, 0.0, None
        arrays = {"t": 0, "level": 0.0, "gift": 0.0}
        super().__init__(
            ["a_0", "a_1"], spaces.Box(0, 1e6, (1,)), spaces.Discrete(3), arrays=arrays, restorable=restorable
        )

    def reset(self, ids, options):
        self.t[ids], self.gift[ids] = 0, (options or {}).get("gift", 0)

    def step(self, ids):
        self.t[ids] += 1
        self.observation[ids] = self.t[ids, None, None]
        self.reward[ids] = (self.bonus + self.level[ids] + self.gift[ids])[:, None]
        self.truncated[ids] = self.t[ids, None] >= self.length
