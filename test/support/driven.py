"""A `BatchedEnv` that plays a PettingZoo env in each row, so that it must give the data of those envs."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from marlenv import BatchedEnv


def parts(space):
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return list(space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces))
    return None


def write(tree, index, space, value):
    """Put a value of `space` into the author's arrays. None stands for the value that is stored as zeros."""
    for key, part in parts(space) or ():
        if key != "action_mask":
            write(tree[key], index, part, None if value is None else value[key])
    if not parts(space):
        tree[*index, *map(slice, space.shape)] = getattr(space, "start", 0) if value is None else value


def read(tree, index, space):
    if not parts(space):
        return tree[*index, *map(slice, space.shape)].copy()
    values = {key: read(tree[key], index, part) for key, part in parts(space)}
    return values if isinstance(space, spaces.Dict) else tuple(values.values())


def write_mask(tree, index, space, mask):
    if isinstance(space, spaces.Discrete):
        tree[*index, : space.n] = mask
    elif isinstance(space, spaces.MultiDiscrete):
        for place, part in enumerate(mask):
            tree[*index, place, : len(part)] = part
    for key, part in parts(space) or ():
        if key in tree:  # Only discrete parts have a mask.
            write_mask(tree[key], index, part, mask[key])


class Driven(BatchedEnv):
    """`infos` and `root_infos` give a space for each info key."""

    def __init__(self, make, masked=False, infos=None, root_infos=None, compiled=False):
        self.make, self.envs, self.infos, self.root_infos = make, {}, infos or {}, root_infos or {}
        self.sample = sample = make()
        self.names = sample.possible_agents
        super().__init__(
            self.names,
            {agent: sample.observation_space(agent) for agent in self.names},
            {agent: sample.action_space(agent) for agent in self.names},
            compiled=compiled,
            turn_based=not isinstance(sample, ParallelEnv),
            has_action_mask=masked,
            info_spaces=self.infos | {None: self.root_infos},
            state_space=getattr(sample, "state_space", None),
            reward_space=sample.reward_space(self.names[0]) if hasattr(sample, "reward_space") else None,
        )

    def reset(self, ids, options):
        for row in ids:
            env = self.envs[row] = self.make()
            result = env.reset(options=options)
            if isinstance(env, ParallelEnv):
                self.show_together(row, *result)
            else:
                self.show_turn(row)

    def step(self, ids):
        for row in ids:
            (self.step_together if isinstance(self.sample, ParallelEnv) else self.step_turn)(row, self.envs[row])

    def step_together(self, row, env):
        actions = {agent: self.action_of(row, agent) for agent in env.agents if self.acts[row, self.names.index(agent)]}
        observations, rewards, terminated, truncated, infos = env.step(actions)
        for place, agent in enumerate(self.names):
            self.reward[row, place] = rewards.get(agent, 0)
            self.terminated[row, place], self.truncated[row, place] = terminated.get(agent), truncated.get(agent)
        self.show_together(row, observations, infos)

    def show_together(self, row, observations, infos):
        for place, agent in enumerate(self.names):
            self.present[row, place] = agent in self.envs[row].agents
            self.acts[row, place] = agent in observations
            self.show(row, agent, observations.get(agent), infos.get(agent, {}))
        self.show_root(row, infos)

    def step_turn(self, row, env):
        env.step(self.action_of(row, env.agent_selection))
        for place, agent in enumerate(self.names):
            self.reward[row, place] = env.rewards.get(agent, 0)
        self.show_turn(row)

    def show_turn(self, row):
        env = self.envs[row]
        for agent in self.names:
            there = agent in env.agents
            self.show(row, agent, env.observe(agent) if there else None, env.infos[agent] if there else {})
        self.show_root(row, env.infos)
        self.terminated[row] = self.truncated[row] = False
        while env.agents and (env.terminations[env.agent_selection] or env.truncations[env.agent_selection]):
            agent = env.agent_selection
            self.terminated[row, self.names.index(agent)] = env.terminations[agent]
            self.truncated[row, self.names.index(agent)] = env.truncations[agent]
            env.step(None)
        self.present[row] = [agent in env.agents for agent in self.names]
        self.turn[row] = self.names.index(env.agent_selection)

    def action_of(self, row, agent):
        return read(*self.share(self.action, row, agent), self.sample.action_space(agent))

    def share(self, tree, row, agent):
        """The arrays that hold an agent's values, and its index in them."""
        by_agent = isinstance(tree, dict) and agent in tree
        return (tree[agent], (row,)) if by_agent else (tree, (row, self.names.index(agent)))

    def show(self, row, agent, observation, info):
        write(*self.share(self.observation, row, agent), self.sample.observation_space(agent), observation)
        mask = (observation if isinstance(observation, dict) else {}).get("action_mask", info.get("action_mask"))
        if mask is not None:
            write_mask(*self.share(self.action_mask, row, agent), self.sample.action_space(agent), mask)
        self.show_infos(self.info, self.info_mask, (row, self.names.index(agent)), self.infos, info)

    def show_root(self, row, infos):
        if self.root_infos:
            self.show_infos(self.info[None], self.info_mask[None], (row,), self.root_infos, infos)
        if getattr(self, "state", None) is not None:
            write(self.state, (row,), self.sample.state_space, self.envs[row].state())

    def show_infos(self, values, masks, index, declared, info):
        for key, space in declared.items():
            if isinstance(space, dict):
                self.show_infos(values[key], masks[key], index, space, info.get(key, {}))
                continue
            masks[key][index] = key in info
            if key in info:  # Otherwise the old value stays, for marlenv to hide.
                write(values[key], index, space, np.asarray(info[key]))
