"""Turning what a batched env wrote into its arrays into frames, by the rules that a sim applies to one env."""

from typing import NamedTuple, NoReturn

import numpy as np

from marlenv._errors import EnvDataError
from marlenv.data.frames import Buffers
from marlenv.data.layout import FLAGS
from marlenv.data.leaves import Array
from marlenv.data.options import Options
from marlenv.envs.batched.arrays import ACTS, ALIVE, PRESENT, TERMINATED, TRUNCATED, EnvArrays
from marlenv.envs.batched.copying import ALL, Index, RowAccessor, agent_spans, any_over_last_axis


class AgentStatus(NamedTuple):
    """Who is in the game after a step. Each array is `[envs, agents]` bool, except the last two, which are `[envs]`.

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


def _first_status(flags: Array) -> AgentStatus:
    """The status after a reset. `flags` has these envs' rows of `EnvArrays.flags`."""
    alive, nobody = flags[PRESENT] & ~(flags[TERMINATED] | flags[TRUNCATED]), np.zeros(flags.shape[1:], bool)
    return AgentStatus(alive, alive, nobody, nobody, nobody, nobody, ~any_over_last_axis(alive), nobody[:, 0])


def _next_status(flags: Array, steps: Array, options: Options) -> AgentStatus:
    """The status after each episode has taken so many `steps`."""
    present, _, terminated, truncated, were_alive, were_terminated, were_truncated = flags
    alive = playing = present & ~(terminated | truncated)
    out = ~playing
    left = were_alive & out
    just_truncated = timed_out = left & truncated & ~terminated  # One with both flags, or that vanished, is terminated.
    if options.done_on_any or options.max_episode_steps is not None:
        ends = (any_over_last_axis(left) & bool(options.done_on_any)) | (steps == options.max_episode_steps)
        cut = playing & ends[:, None]
        alive, just_truncated = playing ^ cut, timed_out | cut
    now_terminated = (were_terminated & out) | (left ^ timed_out)
    now_truncated = (were_truncated & out) | just_truncated
    env_done = ~any_over_last_axis(alive)
    if np.count_nonzero(yet_to_join := ~(alive | now_terminated | now_truncated)):
        now_truncated |= yet_to_join & env_done[:, None]
    env_truncated = env_done & any_over_last_axis(just_truncated)
    return AgentStatus(playing, alive, now_terminated, now_truncated, left, just_truncated, env_done, env_truncated)


_STILL = ("reward", *FLAGS)  # All of these are zero as an episode starts.


class Framer:
    """Writes the frames of some envs, with NumPy. Each call takes their `ids`, and the `index` of their rows."""

    def __init__(self, arrays: EnvArrays, buffers: Buffers) -> None:
        self._arrays, self._buffers = arrays, buffers
        frames, layout = buffers.current.arrays, buffers.current.layout
        self._agents, self._options = layout.env_spec.agents, layout.options
        self._observe_all = layout.options.observe == "all" or not arrays.turn_based
        self._movers = np.eye(len(self._agents) + 2, len(self._agents), -1, bool) if arrays.turn_based else None
        self._root = {name: frames[(name,)][:, 0] for name in ("is_init", *FLAGS)}
        self._by_group = {
            name: [
                (RowAccessor(frames[span.group, name][:, span.in_group]), span.in_env) for span in agent_spans(layout)
            ]
            for name in ("alive", "mask", *_STILL)
        }
        self._clear_reward = RowAccessor(arrays.reward).filler(0)
        self._fillers = [RowAccessor(array).filler(first) for array, first in arrays.firsts]
        self._stillness = [leaf.filler(0) for name in _STILL for leaf, _ in self._by_group[name]]
        self._stillness += [RowAccessor(flag).filler(name == "is_init") for name, flag in self._root.items()]

    def clear(self, ids: Array, index: Index) -> None:
        """Give the env's arrays the values that they have as `reset` is called."""
        for fill in self._fillers:
            fill(index)

    def prepare(self, ids: Array, index: Index) -> None:
        """Give the env's arrays the actions, and no reward, as `step` is called."""
        self._arrays.actions.read(index)
        self._clear_reward(index)

    def keep_final(self, ids: Array) -> None:
        """Keep these envs' frames as the final ones of their episodes."""
        self._buffers.final.copy_from(self._buffers.current, ids)

    def show(self, ids: Array, index: Index, *, is_init: bool) -> Array:
        """Write the frames that follow a reset or a step. Returns the envs that have no agent left."""
        arrays = self._arrays
        flags = arrays.flags if index is ALL else arrays.flags.take(ids, 1)
        if is_init:
            arrays.steps[index] = 0
            status = _first_status(flags)
            for fill in self._stillness:
                fill(index)
        else:
            arrays.steps[index] += 1
            status = _next_status(flags, arrays.steps[index], self._options)
            self._pay(index)
            self._end(index, status)
        arrays.flags[ALIVE:, index] = status.alive, status.terminated, status.truncated

        asked = self._asked(index, flags[ACTS], status.playing)
        in_view = status.playing | status.left
        observed = in_view if self._observe_all else asked | status.left
        can_move = self._display(ids, index, observed, (asked | status.just_truncated) & observed, in_view)
        arrays.latest.follow(ids, observed, status.just_truncated)
        self._write("alive", index, status.alive)
        self._write("mask", index, asked & status.alive & can_move)
        return ids[status.env_done.nonzero()]

    def show_again(self, ids: Array) -> None:
        """Write what the live agents would be shown if the last step had left the env's arrays as they are now.

        The others are hidden. Rewards and endings stay as they are.
        """
        flags = self._arrays.flags.take(ids, 1)
        asked = self._asked(ids, flags[ACTS], alive := flags[ALIVE])
        self._write("mask", ids, asked & self._display(ids, ids, alive if self._observe_all else asked, asked, alive))

    def _display(self, ids: Array, index: Index, observed: Array, choosing: Array, in_view: Array) -> Array | bool:
        """Write the observations, action masks and infos of those agents. Says which have a legal action."""
        hidden = None if np.count_nonzero(observed) == observed.size else ~observed
        for copier in self._arrays.observations:
            copier.show(ids, index, hidden)
        self._arrays.extras.show(ids, index, in_view)
        return self._arrays.legal.show(ids, index, choosing)

    def _asked(self, index: Index, acts: Array, playing: Array) -> Array:
        """The agents that the env wants an action from."""
        if self._movers is None:
            return acts & playing
        turn = self._arrays.turn[index]
        movers = self._movers.take(turn + 1, 0, mode="clip") & playing
        if np.count_nonzero(movers) < np.count_nonzero(goes_on := any_over_last_axis(playing)):
            place = np.flatnonzero(goes_on & ~any_over_last_axis(movers))[0]
            self._refuse_turn(turn[place], playing[place])
        return movers  # type: ignore[no-any-return]

    def _pay(self, index: Index) -> None:
        reward = self._arrays.reward[index].astype(np.float32) + np.float32(0)  # Adding 0 turns -0 into 0.
        self._write("reward", index, reward)

    def _end(self, index: Index, status: AgentStatus) -> None:
        self._write("done", index, status.terminated | status.truncated)
        self._write("terminated", index, status.terminated)
        self._write("truncated", index, status.truncated)
        self._root["is_init"][index] = False
        self._root["done"][index] = status.env_done
        self._root["terminated"][index] = status.env_done ^ status.env_truncated
        self._root["truncated"][index] = status.env_truncated

    def _write(self, name: str, index: Index, values: Array) -> None:
        for leaf, agents in self._by_group[name]:
            leaf.put(index, values[:, agents].reshape(len(values), *leaf.array.shape[1:]))

    def _refuse_turn(self, turn: int, playing: Array) -> NoReturn:
        raise EnvDataError(
            f"The env set `turn` to {turn}, but the agents in that game are those at "
            f"{np.flatnonzero(playing).tolist()} in {self._agents}. Give the turn to one of them."
        )
