"""Telling what an AEC env pays a finished agent from an entry that it merely left in its `rewards`."""

import itertools
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from marlenv.data.options import Agent
from marlenv.data.values import as_array, is_nonzero
from marlenv.envs.pettingzoo.api import is_parallel
from marlenv.envs.pettingzoo.wrappers import layers


def left_unwritten(env: Any, agents: Collection[Agent], move: Callable[[], None]) -> set[Agent]:
    """Make a move, and return those of `agents` whose reward it did not write.

    An env may pay the same amount twice running, so values cannot tell. For the length of the move, each entry is
    an equal object of our own, which is still there afterwards only if the env wrote nothing.
    """
    turn_based = itertools.takewhile(lambda layer: not is_parallel(layer), layers(env))
    holder = [env, *(layer for layer in turn_based if "rewards" in getattr(layer, "__dict__", ()))][-1]
    before = {agent: holder.rewards[agent] for agent in agents if is_nonzero(holder.rewards.get(agent))}
    marks = {agent: (as_array(paid) + 0.0)[()] for agent, paid in before.items()}
    holder.rewards.update(marks)
    move()
    unwritten = {
        agent
        for agent, mark in marks.items()
        if holder.rewards.get(agent) is mark and np.array_equal(mark, as_array(before[agent]), equal_nan=True)
    }
    holder.rewards.update({agent: before[agent] for agent in unwritten})
    return unwritten
