"""Who is in the game, who finishes and how, for many envs at once. These are the rules that a sim applies to one."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from marlenv.batched.rows import Rows, any_last
from marlenv.layout.leaves import Array
from marlenv.layout.options import Options


@dataclass(frozen=True)
class Standing:
    """Some envs after a step. Each array is `[envs, agents]` bool, except the last two, which are `[envs]`.

    Attributes:
        left: The agent finished on this step, and was not cut off.
        cut: The agent could have gone on, but the options ended its episode on this step.
        gone: The agent finished on an earlier step, and has not come back.
        just_truncated: The agent was truncated on this step.
    """

    alive: Array
    terminated: Array
    truncated: Array
    left: Array
    cut: Array
    gone: Array
    just_truncated: Array
    env_done: Array
    env_truncated: Array


class Lives:
    """Follows the agents from step to step.

    Attributes:
        arrays: All that it remembers, by name.
    """

    def __init__(self, num_envs: int, num_agents: int, options: Options) -> None:
        self._options = options
        self._kept = [Rows(np.zeros((num_envs, num_agents), bool)) for _ in range(3)]
        self._steps = np.zeros(num_envs, np.int64)
        self.arrays = dict(zip(("alive", "terminated", "truncated"), (rows.array for rows in self._kept), strict=True))
        self.arrays["steps"] = self._steps

    def start(self, index: Any, present: Array, terminated: Array, truncated: Array) -> Standing:
        """The standing after a reset."""
        alive, nobody = present & ~(terminated | truncated), np.zeros_like(present)
        self._steps[index] = 0
        standing = Standing(alive, nobody, nobody, nobody, nobody, nobody, nobody, ~any_last(alive), nobody[:, 0])
        return self._keep(index, standing)

    def advance(self, index: Any, present: Array, terminated: Array, truncated: Array) -> Standing:
        """The standing after a step, on which the env gave these flags."""
        were_alive, were_terminated, were_truncated = (rows.get(index) for rows in self._kept)
        self._steps[index] += 1
        alive = present & ~(terminated | truncated)
        out = ~alive
        left = were_alive & out
        timed_out = left & truncated & ~terminated  # One with both flags, or that vanished, is terminated.
        cut = self._cut(index, alive, left)
        alive ^= cut
        just_truncated = timed_out | cut
        now_terminated = (were_terminated & out) | (left ^ timed_out)
        now_truncated = (were_truncated & out) | just_truncated
        env_done = ~any_last(alive)
        if np.count_nonzero(yet_to_join := ~(alive | now_terminated | now_truncated)):
            now_truncated |= yet_to_join & env_done[:, None]
        gone = (were_terminated | were_truncated) & out
        env_truncated = env_done & any_last(just_truncated)
        return self._keep(
            index,
            Standing(alive, now_terminated, now_truncated, left, cut, gone, just_truncated, env_done, env_truncated),
        )

    def _cut(self, index: Any, alive: Array, left: Array) -> Array:
        ends = any_last(left) if self._options.done_on_any else np.False_
        if self._options.max_episode_steps is not None:
            ends = ends | (self._steps[index] == self._options.max_episode_steps)
        return alive & ends[:, None] if np.count_nonzero(ends) else np.zeros_like(alive)  # type: ignore[index]

    def _keep(self, index: Any, standing: Standing) -> Standing:
        for rows, values in zip(self._kept, (standing.alive, standing.terminated, standing.truncated), strict=True):
            rows.put(index, values)
        return standing
