"""The slow, obvious version of the data layout: replay a rollout on bare PettingZoo and compare every row."""

import copy
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv


@dataclass
class Seen:
    """What the bare env shows of one agent. `flag` is None, "terminated" or "truncated"."""

    observation: object = None
    info: object = None
    flag: str | None = None
    acts: bool = False


def flag_of(terminated, truncated):
    return "terminated" if terminated else "truncated" if truncated else None


class ParallelLoop:
    def __init__(self, env):
        self.env = env

    def reset(self, seed):
        observations, infos = self.env.reset(seed=seed)
        self.returns = defaultdict(float)
        return {agent: Seen(observations[agent], infos.get(agent), acts=True) for agent in self.env.agents}

    def step(self, actions):
        observations, rewards, terminations, truncations, infos = self.env.step(actions)
        seen = {}
        for agent in [*actions, *self.env.agents]:
            flag = flag_of(terminations.get(agent), truncations.get(agent))
            flag = flag or (None if agent in self.env.agents else "terminated")
            seen[agent] = Seen(observations.get(agent), infos.get(agent), flag, acts=not flag)
        for agent, reward in rewards.items():
            self.returns[agent] += reward
        return seen, rewards


class AECLoop:
    def __init__(self, env):
        self.env = env

    def reset(self, seed):
        self.env.reset(seed=seed)
        self.returns = defaultdict(float)
        return self.next_turn({})

    def step(self, actions):
        before = list(self.env.agents)
        self.env.step(*actions.values())
        rewards = dict(self.env.rewards)
        return self.next_turn(
            {agent: Seen(flag="terminated") for agent in before if agent not in self.env.agents}
        ), rewards

    def next_turn(self, seen):
        env = self.env
        while env.agents:
            observation, reward, terminated, truncated, info = env.last()
            self.returns[env.agent_selection] += reward
            flag = flag_of(terminated, truncated)
            seen[env.agent_selection] = Seen(copy.deepcopy(observation), info, flag, acts=not flag)
            if not flag:
                break
            env.step(None)
        for agent in [agent for agent in env.agents if agent not in seen]:
            seen[agent] = Seen(copy.deepcopy(env.observe(agent)), env.infos.get(agent))
        return seen


def leaves_of(space, value, path=()):
    """The arrays that a value should be stored as, before padding."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            if (*path, key) != ("observation", "action_mask"):
                yield from leaves_of(part, value[key], (*path, str(key)))
    elif isinstance(space, spaces.Text):
        yield (*path, "values"), np.array([ord(character) for character in value])
        yield (*path, "length"), np.array(len(value))
    elif isinstance(space, spaces.Sequence):
        columns = defaultdict(list)
        for item in value:
            for key, array in leaves_of(space.feature_space, item, (*path, "values")):
                columns[key].append(array)
        yield from ((key, np.stack(column)) for key, column in columns.items())
        yield (*path, "length"), np.array(len(value))
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        yield path, np.asarray(value - space.start)
    else:
        yield path, np.asarray(value, space.dtype)


def native_action(space, stored, one_hot):
    if isinstance(space, spaces.Dict):
        return {key: native_action(part, stored[key], one_hot) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(native_action(part, stored[str(index)], one_hot) for index, part in enumerate(space))
    array = stored.numpy()
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        array = array.argmax(-1) if one_hot else array
        return array[: len(space.nvec)] + space.start if space.shape else int(array + space.start)
    return array[tuple(map(slice, space.shape))].copy() if space.shape else array.copy()


def expected_mask(space, seen):
    """A Discrete agent's mask, and whether it has a legal action."""
    for holder in (seen.observation, seen.info):
        if (seen.acts or seen.flag == "truncated") and isinstance(holder, dict) and "action_mask" in holder:
            given = np.asarray(holder["action_mask"], bool)
            return (given, True) if given.any() else (np.ones(space.n, bool), False)
    return np.ones(space.n, bool), True


def assert_frame(frame, groups, bare, seen, flags):
    for group, members in groups.items():
        arrays = {
            key if isinstance(key, tuple) else (key,): value.numpy() for key, value in frame[group].items(True, True)
        }
        for index, agent in enumerate(members):
            now, own = seen.get(agent, Seen()), {key: array[index] for key, array in arrays.items()}
            expected = {}
            if now.observation is not None:
                expected = dict(leaves_of(bare.observation_space(agent), now.observation, ("observation",)))
            for key in (key for key in own if key[0] == "observation"):
                padded = np.zeros_like(own[key])
                if key in expected:
                    value = expected.pop(key)
                    padded[tuple(map(slice, value.shape))] = value
                assert np.array_equal(own[key], padded), (agent, key)
            assert not expected
            has_move, space = True, bare.action_space(agent)
            if isinstance(space, spaces.Discrete):
                mask, has_move = expected_mask(space, now)
                assert own[("action_mask",)].tolist() == [*mask, *[False] * (len(own[("action_mask",)]) - space.n)]
            assert own[("mask",)] == (now.acts and has_move), agent
            assert own[("alive",)] == (agent in seen and not now.flag), agent
            for name in ("terminated", "truncated"):
                assert own[(name,)].item() == (flags.get(agent) == name), (agent, name)
            assert own[("done",)].item() == bool(flags.get(agent)), agent


def assert_replays(data, groups, bare, seed, *, one_hot=False, limit=None, done_on_any=False):
    """Check a rollout of any number of episodes. Returns how many of them ended."""
    loop = ParallelLoop(bare) if isinstance(bare, ParallelEnv) else AECLoop(bare)
    places = {agent: (group, index) for group, members in groups.items() for index, agent in enumerate(members)}
    episodes, over = 0, True
    for row in data.unbind(0):
        assert row["is_init"].item() == over
        if over:
            seen, flags, steps, paid = loop.reset(None if episodes else seed), {}, 0, defaultdict(float)
            interrupted = False
        assert_frame(row, groups, bare, seen, flags)
        actions = {}
        for agent, (group, index) in places.items():
            if agent in seen and seen[agent].acts:
                stored = row[group, "action"][index]
                actions[agent] = native_action(bare.action_space(agent), stored * row[group, "mask"][index], one_hot)
        seen, rewards = loop.step(actions)
        steps += 1

        finished = [now for now in seen.values() if now.flag]
        cut = len(finished) < len(seen) and (steps == limit or (done_on_any and bool(finished)))
        for now in seen.values() if cut else ():
            now.flag, now.acts = now.flag or "truncated", False
        interrupted |= cut or any(now.observation is None for now in finished)
        flags |= {agent: now.flag for agent, now in seen.items()}
        over = all(now.flag for now in seen.values())
        if over:
            flags = {agent: flags.get(agent) or "truncated" for agent in places}
        after = row["next"]
        assert_frame(after, groups, bare, seen, flags)
        truncated = over and any(now.flag == "truncated" for now in seen.values())
        assert [after[name].item() for name in ("done", "terminated", "truncated")] == [
            over,
            over and not truncated,
            truncated,
        ]
        for agent, (group, index) in places.items():
            assert after[group, "reward"][index].item() == np.float32(rewards.get(agent, 0)), agent
            paid[agent] += after[group, "reward"][index].item()
        if over and not interrupted:
            assert paid == pytest.approx({agent: loop.returns[agent] for agent in places}, rel=1e-4, abs=1e-3)
        episodes += over
    return episodes
