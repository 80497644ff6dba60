"""Small envs whose every event is scripted. Nothing here imports torch, so workers stay light."""

import os
import signal
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv, ParallelEnv

PAIR = Box(-100, 100, (2,), np.float32)
THREE = Discrete(3)


class Stage:
    """What the envs of both APIs share. `see` and `tell` give an agent's observation and info at time t."""

    render_mode = None

    def set_up(self, agents, observation_space=PAIR, action_space=THREE, see=None, tell=None, announce=None):
        self.metadata = {"name": "scripted_v0"}
        self.possible_agents = list(agents)
        self.spaces = observation_space, action_space
        self.see = see or (lambda agent, t: np.full(self.observation_space(agent).shape, t, np.float32))
        self.tell = tell or (lambda agent, t: {})
        self.announce = announce or (lambda t: {})
        self.seeds, self.closed = [], False

    def observation_space(self, agent):
        return self.spaces[0][agent] if type(self.spaces[0]) is dict else self.spaces[0]

    def action_space(self, agent):
        return self.spaces[1][agent] if type(self.spaces[1]) is dict else self.spaces[1]

    def start(self, seed, options, absent):
        self.seeds.append(seed)
        self.t, self.received, self.options = 0, [], options
        self.agents = [agent for agent in self.possible_agents if agent not in absent]

    def infos_of(self, agents):
        return {agent: self.tell(agent, self.t) for agent in agents} | self.announce(self.t)

    def close(self):
        self.closed = True


class Together(Stage, ParallelEnv):
    """Pays each agent that acted `pay(agent, t)`, and truncates at step `length`.

    `events[t][agent]` is "join", "terminate", "truncate", "both" or "vanish".
    """

    def __init__(self, agents=("a_0", "a_1"), *, events=None, absent=(), length=4, pay=None, flag=bool, **stage):
        self.set_up(agents, **stage)
        self.events, self.absent, self.length, self.flag = events or {}, absent, length, flag
        self.pay = pay or (lambda agent, t: 1.0)

    def reset(self, seed=None, options=None):
        self.start(seed, options, self.absent)
        return {agent: self.see(agent, 0) for agent in self.agents}, self.infos_of(self.agents)

    def step(self, actions):
        assert set(actions) == set(self.agents), (actions, self.agents)
        self.received.append(actions)
        self.t += 1
        events = self.events.get(self.t, {})
        joining = [agent for agent, event in events.items() if event == "join" and agent not in self.agents]
        present = [agent for agent in self.agents if events.get(agent) != "vanish"] + joining
        terminated = {agent: agent in actions and events.get(agent) in ("terminate", "both") for agent in present}
        truncated = {
            agent: agent in actions and (events.get(agent) in ("truncate", "both") or self.t >= self.length)
            for agent in present
        }
        self.agents = [agent for agent in present if not (terminated[agent] or truncated[agent])]
        return (
            {agent: self.see(agent, self.t) for agent in present},
            {agent: self.pay(agent, self.t) if agent in actions else 0 for agent in present},
            {agent: self.flag(value) for agent, value in terminated.items()},
            {agent: self.flag(value) for agent, value in truncated.items()},
            self.infos_of(present),
        )


@dataclass
class Move:
    """What one move of `InTurn` does. With `again`, the mover keeps the turn."""

    rewards: dict = field(default_factory=dict)
    events: dict = field(default_factory=dict)
    again: bool = False


class InTurn(Stage, AECEnv):
    """Agents move in rotation, following `moves`. The last move truncates those still unflagged.

    Flagged agents retire "first", "late" (when the rotation reaches them) or "never".
    """

    def __init__(self, moves=None, agents=("a_0", "a_1"), *, absent=(), retire="first", private=False, **stage):
        self.set_up(agents, **stage)
        self.moves, self.absent, self.retire, self.private = moves or [Move()] * 4, absent, retire, private

    def reset(self, seed=None, options=None):
        self.start(seed, options, self.absent)
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = {}, {}, {}, {}
        for agent in self.agents:
            self.enter(agent)
        self.infos = self.infos_of(self.agents)
        self.agent_selection, self._skip_agent_selection = self.agents[0], None

    def observe(self, agent):
        assert not self.private or agent == self.agent_selection, "not this agent's turn"
        return self.see(agent, self.t)

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            assert action is None
            self._clear_rewards()
            if self.retire != "never":
                self.leave(mover)
            self.select(self.resume if self.retire == "first" else self.after(mover))
            return
        move = self.moves[min(self.t, len(self.moves) - 1)]
        self.received.append({mover: action})
        self.t += 1
        self._cumulative_rewards[mover] = 0
        for agent, event in move.events.items():
            if agent not in self.agents:
                if event == "join":
                    self.agents.append(agent)
                    self.enter(agent)
            elif event == "vanish":
                self.leave(agent)
            else:
                self.terminations[agent] |= event in ("terminate", "both")
                self.truncations[agent] |= event in ("truncate", "both")
        if self.t >= len(self.moves):
            self.truncations = {agent: self.truncations[agent] or not self.terminations[agent] for agent in self.agents}
        self.rewards = {agent: move.rewards.get(agent, 0) for agent in self.agents}
        self._accumulate_rewards()
        self.infos = self.infos_of(self.agents)
        self.select(mover if move.again else self.after(mover))

    def enter(self, agent):
        self.rewards[agent] = self._cumulative_rewards[agent] = 0
        self.terminations[agent] = self.truncations[agent] = False

    def leave(self, agent):
        self.agents.remove(agent)
        for table in (self.rewards, self._cumulative_rewards, self.terminations, self.truncations):
            del table[agent]

    def after(self, agent):
        return self.possible_agents[(self.possible_agents.index(agent) + 1) % len(self.possible_agents)]

    def select(self, agent):
        while self.agents and agent not in self.agents:
            agent = self.after(agent)
        flagged = [other for other in self.agents if self.terminations[other] or self.truncations[other]]
        self.resume = agent
        self.agent_selection = flagged[0] if flagged and self.retire == "first" else agent


def knockout(**options):
    """Three players. Move 2 knocks out p_2 with -5, and move 5 ends the game with 1 and -1."""
    out = Move({"p_2": -5.0}, {"p_2": "terminate"})
    end = Move({"p_0": 1.0, "p_1": -1.0}, {"p_0": "terminate", "p_1": "terminate"})
    return InTurn([Move(), out, Move(), Move(), end], ("p_0", "p_1", "p_2"), **options)


def in_api(parallel, **stage):
    """Four steps of two agents in either API."""
    return Together(**stage) if parallel else InTurn(**stage)


def is_being_surveyed():
    """Whether marlenv is resetting or playing the caller to learn its layout."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return any(name in ("marlenv.envs.pettingzoo.spares", "marlenv.envs.pettingzoo.survey") for name in modules)


class Dice(Together):
    """Observes its own random numbers, and does `fault` when told: "raise", "exit", "hang" or "spin".

    The fault comes `at` "init", "reset" or a step number. With `once`, a file there makes it come once only.
    A spare has it only at "init".
    """

    def __init__(self, fault=None, at=None, once=None, delay=0.0, length=5):
        super().__init__(length=length, see=lambda agent, t: self.rng.random(2, np.float32))
        self.fault, self.at, self.once, self.delay = fault, at, once, delay
        self.rng = np.random.default_rng()
        self.strike("init")

    def reset(self, seed=None, options=None):
        self.strike("reset")
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        return super().reset(seed, options)

    def step(self, actions):
        if self.delay and not is_being_surveyed():
            time.sleep(self.delay)
        self.strike(self.t + 1)
        return super().step(actions)

    def add(self, one, other=0):
        return one + other + self.length

    def strike(self, now):
        if now != self.at or (self.once and Path(self.once).exists()) or is_being_surveyed():
            return
        if self.once:
            Path(self.once).touch()
        if self.fault == "exit":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "hang":
            time.sleep(600)
        if self.fault == "spin":
            10**10**10
        raise ZeroDivisionError("the dice fell off the table")


class Counter(Together):
    """Never ends. Shows its step number and its last action, so that a shifted step cannot go unseen."""

    def __init__(self, delay=0.0):
        super().__init__(["a_0"], length=np.inf, observation_space=Box(0, 2**24, (2,)), action_space=Discrete(100))
        self.see = lambda agent, t: [t, self.received.pop()[agent] if t else 0]
        self.delay, self.blob = delay, None

    def step(self, actions):
        if self.delay:
            time.sleep(self.delay)
        return super().step(actions)


def levels(parallel=True):
    """Shows the level in its reset's options, which it takes out of them."""

    def see(agent, t):
        if not t and agent == "a_0":
            env.level = env.options.pop("level", env.level) if env.options is not None else 0
        return [env.level, t]

    env = in_api(parallel, see=see)
    env.level = 0
    return env


class Paid(Together):
    """Pays its `bonus`, its `level` and the options' gift on each step."""

    def __init__(self):
        super().__init__(pay=lambda agent, t: self.bonus + self.level + (self.options or {}).get("gift", 0))
        self.bonus = self.level = 0.0
