"""Who is in the game, who finishes and how, for many envs at once. These are the rules that a sim applies to one."""

from typing import NamedTuple

import numpy as np

from marlenv.data.leaves import Array
from marlenv.data.options import Options
from marlenv.envs.batched.arrays import PRESENT, TERMINATED, TRUNCATED
from marlenv.envs.batched.rows import any_last


class Standing(NamedTuple):
    """Some envs after a step. Each array is `[envs, agents]` bool, except the last two, which are `[envs]`.

    Attributes:
        playing: The agent is alive, or could have gone on if the options had not cut its episode on this step.
        left: The agent finished on this step, and was not cut off.
        just_truncated: The agent was truncated on this step.
    """

    playing: Array
    alive: Array
    terminated: Array
    truncated: Array
    left: Array
    just_truncated: Array
    env_done: Array
    env_truncated: Array


def start(flags: Array) -> Standing:
    """The standing after a reset. `flags` has these envs' rows of `EnvArrays.flags`."""
    alive, nobody = flags[PRESENT] & ~(flags[TERMINATED] | flags[TRUNCATED]), np.zeros(flags.shape[1:], bool)
    return Standing(alive, alive, nobody, nobody, nobody, nobody, ~any_last(alive), nobody[:, 0])


def advance(flags: Array, steps: Array, options: Options) -> Standing:
    """The standing after each episode has taken so many `steps`."""
    present, _, terminated, truncated, were_alive, were_terminated, were_truncated = flags
    alive = playing = present & ~(terminated | truncated)
    out = ~playing
    left = were_alive & out
    just_truncated = timed_out = left & truncated & ~terminated  # One with both flags, or that vanished, is terminated.
    if options.done_on_any or options.max_episode_steps is not None:
        ends = (any_last(left) & bool(options.done_on_any)) | (steps == options.max_episode_steps)
        cut = playing & ends[:, None]
        alive, just_truncated = playing ^ cut, timed_out | cut
    now_terminated = (were_terminated & out) | (left ^ timed_out)
    now_truncated = (were_truncated & out) | just_truncated
    env_done = ~any_last(alive)
    if np.count_nonzero(yet_to_join := ~(alive | now_terminated | now_truncated)):
        now_truncated |= yet_to_join & env_done[:, None]
    env_truncated = env_done & any_last(just_truncated)
    return Standing(playing, alive, now_terminated, now_truncated, left, just_truncated, env_done, env_truncated)
