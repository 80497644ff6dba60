"""The race of docs/custom_env.md twice: for PettingZoo, and as a `BatchedEnv` in plain NumPy.

python examples/batched_race.py
marlenv check examples/batched_race.py:BatchedRace --against examples/batched_race.py:Race
"""

import argparse
import time

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from marlenv import BatchedEnv, VectorEnv

GOAL = 5
RUNNERS = ["runner_0", "runner_1"]
SEEN = spaces.Dict(square=spaces.Box(0, GOAL, (1,)), action_mask=spaces.MultiBinary(3))
MOVES = spaces.Discrete(3)
INFOS = {"sprinted_home": bool}


class Race(ParallelEnv):
    """Two runners race to square 5. Each may rest, walk or sprint, but cannot sprint twice running."""

    def __init__(self):
        self.metadata = {"name": "race_v0"}
        self.possible_agents = RUNNERS
        self.rng = np.random.default_rng()

    def observation_space(self, agent):
        return SEEN

    def action_space(self, agent):
        return MOVES

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents = self.possible_agents[:]
        self.squares = {agent: int(self.rng.integers(2)) for agent in self.agents}
        return {agent: self.observe(agent, tired=False) for agent in self.agents}, {}

    def step(self, actions):
        for agent, stride in actions.items():
            self.squares[agent] = min(GOAL, self.squares[agent] + stride)
        arrived = {agent: self.squares[agent] == GOAL for agent in actions}
        self.agents = [agent for agent in actions if not arrived[agent]]
        observations = {agent: self.observe(agent, tired=stride == 2) for agent, stride in actions.items()}
        infos = {agent: {"sprinted_home": actions[agent] == 2} for agent in actions if arrived[agent]}
        return observations, dict.fromkeys(actions, -1), arrived, dict.fromkeys(actions, False), infos

    def observe(self, agent, tired):
        return {"square": [self.squares[agent]], "action_mask": [1, 1, not tired]}


class BatchedRace(BatchedEnv):
    """The same race. Each array has a row for each env, and then a place for each runner."""

    def __init__(self):
        super().__init__(RUNNERS, SEEN, MOVES, arrays={"squares": [0, 0]}, info_spaces=INFOS)

    def reset(self, ids, options):
        self.squares[ids] = self.observation["square"][ids, :, 0] = self.integers(ids, 2, len(RUNNERS))
        self.info_mask["sprinted_home"][ids] = False

    def step(self, ids):
        strides, running = self.action[ids], ~self.terminated[ids]
        squares = np.minimum(GOAL, self.squares[ids] + strides)
        self.squares[ids] = self.observation["square"][ids, :, 0] = squares
        self.action_mask[ids, :, 2] = strides != 2
        self.reward[ids] = np.where(running, -1, 0)
        self.terminated[ids] = self.info_mask["sprinted_home"][ids] = squares == GOAL
        self.info["sprinted_home"][ids] = strides == 2


def timed_rollout(task, num_envs, steps):
    """A seeded random rollout, and its steps a second of processor time, at the best of three."""
    with VectorEnv(task, num_envs, info_spaces=INFOS) as env:
        seconds = []
        for _ in range(3):
            env.set_seed(0)
            start = time.process_time()
            data = env.rollout(steps, break_when_any_done=False)
            seconds.append(time.process_time() - start)
    return data, data.numel() / min(seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    (plain, slow), (batched, fast) = (timed_rollout(task, args.envs, args.steps) for task in (Race, BatchedRace))
    print(f"The data is {'the same' if (plain == batched).all() else 'NOT the same'} in all {plain.numel():,} steps.")
    print(f"Race runs at {slow:,.0f} steps a second and BatchedRace at {fast:,.0f}, {fast / slow:.0f} times as fast.")
