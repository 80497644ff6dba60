"""The slow, obvious version of the data layout: replay a rollout on bare PettingZoo and compare every step."""

import copy
import numbers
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


class Loop:
    """A bare env, and what it last showed that belongs to no agent."""

    def __init__(self, env, agents, with_state):
        self.env, self.agents, self.with_state = env, agents, with_state

    def look_around(self, infos):
        self.info = copy.deepcopy({name: info for name, info in infos.items() if name not in self.agents})
        self.state = copy.deepcopy(self.env.state()) if self.with_state else None


class ParallelLoop(Loop):
    def reset(self, seed):
        observations, infos = self.env.reset(seed=seed)
        self.returns = defaultdict(float)
        self.look_around(infos)
        return {agent: Seen(observations[agent], infos.get(agent), acts=True) for agent in self.env.agents}

    def step(self, actions):
        observations, rewards, terminations, truncations, infos = self.env.step(actions)
        self.look_around(infos)
        seen = {}
        for agent in [*actions, *self.env.agents]:
            flag = flag_of(terminations.get(agent), truncations.get(agent))
            flag = flag or (None if agent in self.env.agents else "terminated")
            seen[agent] = Seen(observations.get(agent), infos.get(agent), flag, acts=not flag)
        for agent, reward in rewards.items():
            self.returns[agent] += reward
        return seen, rewards


class AECLoop(Loop):
    def reset(self, seed):
        self.env.reset(seed=seed)
        self.returns = defaultdict(float)
        return self.next_turn({})

    def step(self, actions):
        before = list(self.env.agents)
        self.env.step(*actions.values())
        rewards = dict(self.env.rewards)
        vanished = [agent for agent in before if agent not in self.env.agents]
        seen = {agent: Seen(None, self.env.infos.get(agent), "terminated") for agent in vanished}
        return self.next_turn(seen), rewards

    def next_turn(self, seen):
        env = self.env
        self.look_around(env.infos)
        while env.agents:
            observation, reward, terminated, truncated, info = env.last()
            self.returns[env.agent_selection] += reward
            flag = flag_of(terminated, truncated)
            seen[env.agent_selection] = Seen(*copy.deepcopy((observation, info)), flag, acts=not flag)
            if not flag:
                break
            playing = not all(env.terminations[agent] or env.truncations[agent] for agent in env.agents)
            env.step(None)
            if playing:
                self.look_around(env.infos)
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


def masks_of(space, given, path=("action_mask",)):
    """Each discrete choice in an action space, as its key, its index there, and its mask. None allows all."""
    if isinstance(space, spaces.Dict):
        for key, part in space.items():
            yield from masks_of(part, None if given is None else given.get(key), (*path, str(key)))
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space):
            yield from masks_of(part, None if given is None else given[index], (*path, str(index)))
    elif isinstance(space, spaces.Discrete):
        yield path, (), [True] * space.n if given is None else [bool(flag) for flag in given]
    elif isinstance(space, spaces.MultiDiscrete):
        end_to_end = given is not None and all(np.isscalar(flag) for flag in given)
        flags = iter(given if end_to_end else ())
        for index, size in np.ndenumerate(space.nvec):
            part = [next(flags) for _ in range(size)] if end_to_end else given
            for position in () if end_to_end else index:
                part = None if part is None else part[position]
            yield path, index, [True] * size if part is None else [bool(flag) for flag in part[:size]]


def assert_masks(own, space, seen):
    """Compare an agent's action masks, and say whether it has a legal action."""
    holders = (seen.observation, seen.info) if seen.acts or seen.flag == "truncated" else ()
    given = next((one["action_mask"] for one in holders if isinstance(one, dict) and "action_mask" in one), None)
    choices = list(masks_of(space, given))
    has_move = any(any(mask) for _, _, mask in choices) or has_free_part(space)
    assert {key for key in own if key[0] == "action_mask"} == {key for key, _, _ in choices}
    for key, index, mask in choices:
        if not any(mask):
            mask = [True, *mask[1:]] if has_move else [True] * len(mask)
        stored = own[key][index].tolist()
        assert stored == mask + [False] * (len(stored) - len(mask)), (key, index)
    return has_move


def has_free_part(space):
    """Whether some part of an action cannot be masked."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return any(map(has_free_part, space.values() if isinstance(space, spaces.Dict) else space))
    return not isinstance(space, spaces.Discrete | spaces.MultiDiscrete)


def flattened(info, path=()):
    for name, value in info.items() if isinstance(info, dict) else ():
        if isinstance(value, dict):
            yield from flattened(value, (*path, str(name)))
        elif value is not None and not (isinstance(value, list | tuple | np.ndarray) and len(value) == 0):
            yield (*path, str(name)), value


def assert_info(own, info, *, complete):
    """Compare the stored info keys. If `complete`, every number in `info` must be among them."""
    given = dict(flattened(info))
    stored = [key[1:] for key in own if key[0] == "info_mask"]
    for key in stored:
        assert own[("info_mask", *key)] == (key in given), key
        value = given.get(key, 0)
        space = spaces.Text(len(value)) if isinstance(value, str) else spaces.Box(0, 0, np.shape(value), np.float64)
        assert_leaves(own, ("info", *key), dict(leaves_of(space, value, ("info", *key))) if key in given else {})
    if complete:
        assert {key for key, value in given.items() if isinstance(value, numbers.Real)} <= set(stored)


def assert_leaves(own, prefix, expected):
    """The arrays under `prefix` hold `expected`, and zeros everywhere else."""
    keys = [key for key in own if key[: len(prefix)] == prefix]
    assert expected.keys() <= set(keys)
    for key in keys:
        padded = np.zeros_like(own[key])
        if key in expected:
            padded[tuple(map(slice, expected[key].shape))] = expected[key]
        assert np.array_equal(own[key], padded), key


def arrays_of(frame):
    return {key if isinstance(key, tuple) else (key,): value.numpy() for key, value in frame.items(True, True)}


def assert_frame(frame, groups, loop, seen, flags, *, first=False):
    bare, root = loop.env, arrays_of(frame)
    assert_info(root, loop.info, complete=first)
    if loop.with_state:
        assert_leaves(root, ("state",), dict(leaves_of(bare.state_space, loop.state, ("state",))))
    for group, members in groups.items():
        for index, agent in enumerate(members):
            now, own = seen.get(agent, Seen()), {key[1:]: root[key][index] for key in root if key[0] == group}
            expected = {}
            if now.observation is not None:
                expected = dict(leaves_of(bare.observation_space(agent), now.observation, ("observation",)))
            assert_leaves(own, ("observation",), expected)
            assert_info(own, now.info, complete=first)
            has_move = assert_masks(own, bare.action_space(agent), now)
            assert own[("mask",)] == (now.acts and has_move), agent
            assert own[("alive",)] == (agent in seen and not now.flag), agent
            for name in ("terminated", "truncated"):
                assert own[(name,)].item() == (flags.get(agent) == name), (agent, name)
            assert own[("done",)].item() == bool(flags.get(agent)), agent


def assert_replays(data, groups, bare, seed, *, one_hot=False, limit=None, done_on_any=False):
    """Check a rollout of any number of episodes. Returns how many of them ended."""
    places = {agent: (group, index) for group, members in groups.items() for index, agent in enumerate(members)}
    loop = (ParallelLoop if isinstance(bare, ParallelEnv) else AECLoop)(bare, places, "state" in data.keys())
    episodes, over = 0, True
    for row in data.unbind(0):
        assert row["is_init"].item() == over
        if over:
            seed = row["episode_seed"].item() if episodes else seed
            seen, flags, steps, paid = loop.reset(None if seed == -1 else seed), {}, 0, defaultdict(float)
            interrupted = False
        assert_frame(row, groups, loop, seen, flags, first=not (episodes or steps))
        for frame, count in (row, steps), (row["next"], steps + 1):
            assert (frame["episode_seed"].item(), frame["episode_step"].item()) == (seed, count)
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
        assert_frame(after, groups, loop, seen, flags)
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
