"""The tape: it records the envs' frames as they step, and turns them into one TensorDict at the end.

Each step records the frame that the policy saw. Its `"next"` is the frame of the step after, which is copied in one
piece at the end. Where an episode ended, its final frame is then written over that.
"""

import functools
from typing import Any

import numpy as np
from tensordict import TensorDict

from marlenv.collect.driver import Driver
from marlenv.collect.play.actor import Actor
from marlenv.data.frames import rows_as_bytes
from marlenv.data.leaves import Array, Arrays, Key, Leaves
from marlenv.data.memory import Lender, fresh
from marlenv.data.selection import Selection
from marlenv.data.table import ArrivalTable, TensorTable
from marlenv.data.tensors import Tensors
from marlenv.pool.settings import places_in

_FIRST_PIECE = 1 << 16  # Bytes to start with, when the tape grows.


class Tape:
    """`[num_envs, time, ...]` arrays of every key.

    Args:
        length: The most steps that there will be.
        grows: There may be far fewer, so memory is taken piece by piece. No env may be reset meanwhile.
        in_step: All envs are recorded together. Otherwise each call has a step for each env.
        into: Arrays to write the envs' own keys into, in place of new ones.
    """

    def __init__(
        self,
        driver: Driver,
        length: int,
        *,
        grows: bool = False,
        in_step: bool = True,
        into: Arrays | None = None,
    ) -> None:
        self._driver, self._length, self._in_step = driver, length, in_step
        layout, num_envs = driver.layout, driver.num_envs
        self._leaves, self._outcome_keys = self._recorded()
        self._current = {key: rows_as_bytes(driver.arrays[key]) for key, leaf in self._leaves.items() if leaf.nbytes}
        self._into = into or {}
        self._pieces: list[Arrays] = []
        # Some envs, the step on which they ended an episode, and the frames that it ended on.
        self._finals: list[tuple[Array, Any, Arrays]] = []
        self._start = self._end = 0  # The steps that the latest piece holds.
        self._extras = TensorTable((num_envs, 0)) if in_step else ArrivalTable((num_envs, length))
        self._borrows = not grows and num_envs * length * (layout.row_size + layout.frame_size) in Lender.SIZES
        first = min(length, max(1, _FIRST_PIECE // (num_envs * layout.row_size))) if grows else length
        self._add_piece(first)

    def play(self, actor: Actor, selection: Selection, step: Any) -> None:
        """Have the actor choose these envs' actions, and record their step."""
        self._record(selection, step, actor.act(selection))

    def record_finals(self, selection: Selection, step: Any, restarted: Array) -> None:
        """Record the final frames of the envs that a step `restarted`."""
        if not self._in_step:
            step = step[places_in(selection.ids, restarted)]
        self._finals.append((restarted, step, {key: final[restarted] for key, final in self._final.items()}))

    def finish(self, length: int) -> TensorDict:
        """The first `length` steps. The envs must be where those steps left them."""
        return self._driver.nest_steps(self._tensors(length), length)

    def _recorded(self) -> tuple[Leaves, list[Key]]:
        """The leaves to record, and those of them that go under `"next"`."""
        layout = self._driver.layout
        return layout.inputs | layout.actions | layout.rewards, self._driver.outcome_keys

    def _record(self, selection: Selection, step: Any, extras: Tensors) -> None:
        """Record what the envs show, their actions, and what else the policy wrote."""
        index = slice(None) if self._in_step else selection.ids
        if self._in_step:
            if step == self._end:
                self._add_piece(min(max(self._end - self._start, step // 4), self._length - step))
            column = step - self._start
            for target, current in self._copies:
                target[column] = current
        else:
            for target, current in self._copies:
                target[step, index] = current[index]
        if extras:
            self._extras.put((index if selection.batch_size else 0, step), extras, len(selection.batch_size))

    def _tensors(self, length: int) -> Tensors:
        driver, arrays = self._driver, self._join(length)
        for key in self._outcome_keys:
            is_reward = key in driver.layout.rewards  # It is only under "next", so it moves up in place.
            frames = arrays.pop(key) if is_reward else arrays[key]
            following = arrays[("next", *key)] = frames if is_reward else self._empty(("next", *key), key, length)
            size = following[0, 0].size
            following.reshape(-1)[: following.size - size] = frames.reshape(-1)[size:]
            following[:, -1] = driver.arrays[key]
        if self._finals:
            places = np.concatenate([envs * length + steps for envs, steps, _ in self._finals])
            for key in self._final:
                ended = np.concatenate([frames.pop(key) for _, _, frames in self._finals])
                rows_as_bytes(arrays[("next", *key)], 2).reshape(-1)[places] = ended
        self._extras.resize(1, length)
        env = driver.everyone.index
        return driver.to_tensors({key: array[env] for key, array in arrays.items()}) | self._extras.get(env)

    @functools.cached_property
    def _final(self) -> Arrays:
        """The envs' final frames, of the leaves that go under `"next"`."""
        final = self._driver.pool.buffers.final.arrays
        return {key: rows_as_bytes(final[key]) for key in self._outcome_keys if final[key].size}

    def _join(self, length: int) -> Arrays:
        """The frames of the first `length` steps, in one piece."""
        arrays = self._pieces[-1]
        del self._copies  # It would keep the last piece alive.
        if len(self._pieces) > 1 or length < self._end:
            for key in list(arrays):  # Key by key, so that the pieces are freed as they are joined.
                arrays[key] = arrays[key][:, : length - self._start]
                arrays[key] = np.ascontiguousarray(np.concatenate([piece.pop(key) for piece in self._pieces], 1))
        return arrays

    def _empty(self, place: Key, key: Key, length: int) -> Array:
        """Room for `length` steps of the leaf `key`, which go under `place`."""
        if place in self._into:
            return self._into[place]
        leaf = self._leaves[key]
        return self._room(place, (self._driver.num_envs, length, *leaf.shape), leaf.dtype)

    def _room(self, place: Key, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return self._driver.lender.empty(place, shape, dtype) if self._borrows else fresh(shape, dtype)

    def _add_piece(self, length: int) -> None:
        self._start, self._end = self._end, self._end + length
        self._extras.resize(1, self._end)
        rewards = self._driver.layout.rewards
        piece = {key: self._empty(("next", *key) if key in rewards else key, key, length) for key in self._leaves}
        self._pieces.append(piece)
        # Each leaf's place in the piece, as `[time, num_envs]`, and where the envs have it now.
        self._copies = [(rows_as_bytes(piece[key], 2).swapaxes(0, 1), now) for key, now in self._current.items()]
