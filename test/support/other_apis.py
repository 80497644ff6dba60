"""Small envs of Gymnasium's and RLlib's APIs, and each API's own loop to compare a rollout with."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete, Tuple

from marlenv import PettingZooEnv, VectorEnv


class Orchard(gymnasium.Env):
    """Agent `i` finishes on step `ends[i]`, and needs an action all the same. A reset recalls the episode before."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, ends=(2, 4), form=tuple, render_mode=None):
        self.ends, self.form, self.render_mode = ends, form, render_mode
        self.action_space = Tuple([Discrete(3)] * len(ends))
        self.observation_space = Tuple([Box(0, 99, (2,))] * len(ends))
        self.t, self.bonus, self.closed, self.sent = 0, 0, False, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.np_random.random(self.t)
        self.t = 1
        return self._observe(), {"time": 0, "speeds": (1.0, 2.0)}

    def step(self, actions):
        assert type(actions) is tuple
        assert self.action_space.contains(actions)
        self.sent.append(actions)
        rewards = [(action + self.bonus) * (self.t <= end) for action, end in zip(actions, self.ends, strict=True)]
        terminated = self.form([self.t >= end for end in self.ends])
        self.t += 1
        return self._observe(), self.form(rewards), terminated, False, {"time": self.t - 1, "speeds": (3.0, 4.0)}

    def _observe(self):
        return tuple(np.float32([self.t, self.np_random.random()]) for _ in self.ends)

    def render(self):
        return np.full((2, 2, 3), self.t, np.uint8) if self.render_mode else None

    def close(self):
        self.closed = True


gymnasium.register("Orchard-v1", Orchard, kwargs={"ends": (3, 5)}, max_episode_steps=4)


class Relay:
    """As RLlib's envs do, it never updates `agents`. a_0 and a_1 take turns until a_0 finishes, and b_0 comes late."""

    def __init__(self, config=None):
        self.possible_agents, self.agents = ["a_0", "a_1", "b_0"], ["a_0", "a_1"]
        self.stale = (config or {}).get("stale", False)
        self.rng = np.random.default_rng()

    def get_observation_space(self, agent):
        return Box(0, 9, (2,))

    def get_action_space(self, agent):
        return Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.t, self.rng = 0, self.rng if seed is None else np.random.default_rng(seed)
        return self._observe(["a_0"]), {"__common__": {"time": 0}, "a_0": {"lap": 1}}

    def step(self, actions):
        assert sorted(actions) == [["a_0"], ["a_1"], ["a_0"], ["a_1", "b_0"], ["b_0"]][self.t]
        self.t += 1
        seen = [["a_1"], ["a_0"], ["a_0", "a_1", "b_0"], ["b_0"], ["a_1", "b_0"]][self.t - 1]
        seen += ["a_0"] * (self.stale and self.t > 3)
        rewards = {"a_1": float(sum(actions.values()) + 1), "a_0": float(self.t <= 3)}
        terminateds = {"a_0": self.t == 3 or (self.stale and self.t > 3), "__all__": False}
        return self._observe(seen), rewards, terminateds, {"__all__": self.t == 5}, {"__common__": {"time": self.t}}

    def _observe(self, agents):
        return {agent: np.float32([self.t, self.rng.random()]) for agent in agents}


def assert_equals_own_loop(task, make, loop, steps, num_workers=None, **arguments):
    """Roll `task` out, and play the same seeds and actions on fresh envs from `make`. Returns the episodes ended."""
    if num_workers is None:
        env, seeds = PettingZooEnv(task, seed=3, **arguments), [3]
    else:
        env, seeds = VectorEnv(task, 2, num_workers=num_workers, seed=[3, 8], **arguments), [3, 8]
    with env:
        data = env.rollout(steps, break_when_any_done=False).reshape(len(seeds), steps)
        places = {agent: (group, at) for group, agents in env.group_map.items() for at, agent in enumerate(agents)}
    for row, seed in zip(data, seeds, strict=True):
        assert row["episode_seed"][0] == seed
        loop(row, places, make())
    return int(data["next", "done"].sum())


def tuple_loop(data, places, env):
    agents, live = [f"agent_{place}" for place in range(len(env.action_space))], set()
    assert list(places) == agents
    for step in data:
        if not live:
            observations, live = env.reset(seed=int(step["episode_seed"]))[0], set(agents)
            _assert_shows(step, places, dict(zip(agents, observations, strict=True)))
        assert _acting(step, places) == live
        actions = tuple(_own(step, places, agent, "action").tolist() if agent in live else 0 for agent in agents)
        observations, *results, _ = env.step(actions)
        rewards, terminated, truncated = (np.broadcast_to(np.ravel(one), len(agents)) for one in results)
        _assert_shows(step["next"], places, {a: o for a, o in zip(agents, observations, strict=True) if a in live})
        for at, agent in enumerate(agents):
            is_paid = agent in live or np.size(results[0]) > 1  # One number for all goes to the live agents.
            assert _own(step["next"], places, agent, "reward") == np.float32(rewards[at] * is_paid)
            if agent in live:
                _assert_flags(step["next"], places, agent, terminated[at], truncated[at])
                live -= {agent} if terminated[at] or truncated[at] else set()
        assert step["next", "done"] == (not live)


def rllib_loop(data, places, env):
    over = True
    for step in data:
        if over:
            observations, finished, latest = env.reset(seed=int(step["episode_seed"]))[0], set(), {}
            _assert_shows(step, places, observations)
        latest |= observations
        asked = [agent for agent in observations if agent not in finished]
        assert _acting(step, places) == set(asked)
        actions = {agent: _own(step, places, agent, "action")[()] for agent in asked}
        observations, rewards, terminated, truncated, _ = env.step(actions)
        over = terminated.get("__all__") or truncated.get("__all__")
        shown = {a: seen for a, seen in latest.items() if _own(step["next"], places, a, "truncated")} | observations
        _assert_shows(step["next"], places, {a: seen for a, seen in shown.items() if a not in finished})
        for agent in places:
            assert _own(step["next"], places, agent, "reward") == np.float32(rewards.get(agent, 0))
        for agent in places.keys() - finished:
            key = agent if terminated.get(agent) or truncated.get(agent) else "__all__"
            if _own(step, places, agent, "alive"):
                _assert_flags(step["next"], places, agent, terminated.get(key), truncated.get(key))
            finished |= {agent} if key == agent else set()
        assert step["next", "done"] == bool(over)


def _own(step, places, agent, key):
    group, at = places[agent]
    return step[group, key][at].numpy()


def _acting(step, places):
    return {agent for agent in places if _own(step, places, agent, "mask")}


def _assert_shows(step, places, observations):
    for agent in places:
        shown = _own(step, places, agent, "observation")
        assert (shown == np.asarray(observations.get(agent, 0), shown.dtype)).all(), agent


def _assert_flags(step, places, agent, terminated, truncated):
    assert _own(step, places, agent, "terminated") == bool(terminated)
    assert _own(step, places, agent, "truncated") == bool(truncated and not terminated)
