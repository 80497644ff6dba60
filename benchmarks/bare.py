"""The fastest plain PettingZoo loops, with random legal actions and nothing stored. No torch here."""

import contextlib
import itertools
import multiprocessing
import time

import mpe2  # noqa: F401 - registers its tasks
import numpy as np
import pettingzoo
from gymnasium.spaces import Box, Discrete

TASKS = {
    "tictactoe": ("aec", "classic/tictactoe_v3", {}),
    "connect_four": ("aec", "classic/connect_four_v3", {}),
    "chess": ("aec", "classic/chess_v6", {}),
    "go_9": ("aec", "classic/go_v6", {"board_size": 9}),
    "go_19": ("aec", "classic/go_v6", {"board_size": 19}),
    "rps": ("parallel", "classic/rps_v2", {}),
    "leduc_holdem": ("aec", "classic/leduc_holdem_v4", {}),
    "texas_holdem": ("aec", "classic/texas_holdem_v4", {}),
    "texas_holdem_no_limit": ("aec", "classic/texas_holdem_no_limit_v6", {}),
    "hanabi": ("aec", "classic/hanabi_v5", {}),
    "simple_spread": ("parallel", "mpe/simple_spread_v4", {}),
    "simple_tag": ("parallel", "mpe/simple_tag_v4", {}),
    "knights_archers_zombies": ("parallel", "butterfly/knights_archers_zombies_v11", {}),
    "pistonball": ("parallel", "butterfly/pistonball_v6", {"render_mode": "rgb_array"}),  # It is blind without one.
}
AHEAD = 256


def make(task):
    api, name, arguments = TASKS[task]
    return pettingzoo.make(api, name, **arguments)


def drawn_ahead(draw):
    return itertools.chain.from_iterable(draw() for _ in itertools.count())


def actions(space, rng):
    """Random actions without end. `space.sample()` would take longer than a cheap move."""
    if isinstance(space, Discrete):
        return drawn_ahead(lambda: rng.integers(space.n, size=AHEAD).tolist())
    return drawn_ahead(lambda: rng.uniform(space.low, space.high, (AHEAD, *space.shape)).astype(space.dtype))


def moves(env):
    """Yields after each move or joint step, for ever. A finished game is reset at once, without its dead steps."""
    rng = np.random.default_rng()
    if isinstance(env, pettingzoo.ParallelEnv):
        choices = {agent: actions(env.action_space(agent), rng) for agent in env.possible_agents}
        while True:
            env.reset()
            while env.agents:
                env.step({agent: next(choices[agent]) for agent in env.agents})
                yield
    noise = drawn_ahead(lambda: rng.random(AHEAD).tolist())
    game = env.unwrapped  # Each wrapper slows a read of the flags, so marlenv reads them here too.
    while True:
        env.reset()
        while not (game.terminations[agent := game.agent_selection] or game.truncations[agent]):
            legal = env.observe(agent)["action_mask"].nonzero()[0]
            env.step(int(legal[int(next(noise) * len(legal))]))
            yield


@contextlib.contextmanager
def in_process(task, num_envs=1):
    games = [moves(make(task)) for _ in range(num_envs)]

    def run(steps):
        for _ in range(steps):
            for game in games:
                next(game)
        return steps * num_envs

    yield run


def _serve(pipe, task, num_envs):
    with in_process(task, num_envs) as run:
        while pipe.recv():
            pipe.send(run(1))


@contextlib.contextmanager
def two_processes(task, num_envs):
    """Two processes in lock-step, each with half the envs."""
    context = multiprocessing.get_context("fork")
    pipes = [context.Pipe() for _ in range(2)]
    workers = [context.Process(target=_serve, args=(theirs, task, num_envs // 2), daemon=True) for _, theirs in pipes]
    for worker in workers:
        worker.start()

    def run(steps):
        for _ in range(steps):
            for pipe, _ in pipes:
                pipe.send(True)
            for pipe, _ in pipes:
                pipe.recv()
        return steps * num_envs

    yield run
    for (pipe, _), worker in zip(pipes, workers, strict=True):
        pipe.send(False)
        worker.join()


class Crowd(pettingzoo.ParallelEnv):
    """Any number of agents that do next to nothing. With `stall`, one step in ten sleeps that long."""

    def __init__(self, agents=2, stall=0.0, name="agent_{}"):
        self.metadata, self.render_mode = {"name": "crowd"}, None
        self.possible_agents = [name.format(index) for index in range(agents)]
        self._spaces, self._stall, self._rng = (Box(0, 1, (4,)), Discrete(5)), stall, np.random.default_rng()

    def observation_space(self, agent):
        return self._spaces[0]

    def action_space(self, agent):
        return self._spaces[1]

    def reset(self, seed=None, options=None):
        self.agents = self.possible_agents[:]
        return dict.fromkeys(self.agents, np.ones(4, np.float32)), {}

    def step(self, actions):
        if self._stall:
            time.sleep(self._stall if self._rng.random() < 0.1 else self._stall / 20)
        flags = dict.fromkeys(actions, False)
        return dict.fromkeys(actions, np.ones(4, np.float32)), dict.fromkeys(actions, 1.0), flags, flags, {}
