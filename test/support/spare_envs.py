"""Envs that notice being made, reset or played more than they were asked to. Workers load them without torch."""

import os
import random
import time

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

SEEN = Box(0, 999, (1,), np.float32)


class Walk(ParallelEnv):
    """Two agents earn 1 a step, and get `flag` in the info of the last. `log` tells what was done to it."""

    def __init__(self, log=None, length=4, actions=3, flag="won", fails_at=None, exits_at=None):
        self.possible_agents, self.actions = ["a_0", "a_1"], Discrete(actions)
        self.length, self.flag, self.fails_at, self.exits_at = length, flag, fails_at, exits_at
        self.log = [] if log is None else log
        self.log.append("make")

    def observation_space(self, agent):
        return SEEN

    def action_space(self, agent):
        return self.actions

    def reset(self, seed=None, options=None):
        self.log.append(f"reset {seed}")
        self.agents, self.time = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, np.float32([0])), {}

    def step(self, actions):
        self.log.append("step")
        self.time += 1
        if self.time == self.fails_at:
            raise RuntimeError("It broke.")
        if self.time == self.exits_at:
            os._exit(1)
        over = self.time == self.length
        self.agents = [] if over else self.agents
        values = np.float32([self.time]), 1.0, False, over, {self.flag: True} if over else {}
        return tuple(dict.fromkeys(actions, value) for value in values)

    def close(self):
        self.log.append("close")


class Hanging(Walk):
    def step(self, actions):
        time.sleep(600)


class Lazy(Walk):
    def __init__(self):
        super().__init__()
        del self.possible_agents, self.actions

    def reset(self, seed=None, options=None):
        self.possible_agents, self.actions = ["a_0", "a_1"], Discrete(3)
        return super().reset(seed)


class Exclusive(Walk):
    """The lock stands for a simulator's port."""

    def __init__(self, lock):
        super().__init__()
        self.lock = lock
        lock.touch(exist_ok=False)
        with lock.with_suffix(".pids").open("a") as pids:
            print(os.getpid(), file=pids)

    def close(self):
        self.lock.unlink()


class Seeding(Walk):
    def __init__(self):
        super().__init__()
        random.seed(0), np.random.seed(0)

    def draw(self):
        return random.random(), np.random.random()


class Placed:
    """RLlib's API."""

    def __init__(self, config):
        self.place = config.worker_index, config.vector_index, config.num_workers
        self.possible_agents = ["a_0"]

    def get_observation_space(self, agent):
        return SEEN

    def get_action_space(self, agent):
        return Discrete(2)

    def reset(self, *, seed=None, options=None):
        return {"a_0": np.float32([0])}, {}

    def step(self, actions):
        return {"a_0": np.float32([1])}, {}, {"__all__": True}, {}, {}
