"""The tape: it records the envs' frames as they step, and turns them into one TensorDict at the end."""

from typing import Any

import numpy as np
from tensordict import TensorDict

from marlenv.layout.frames import as_items
from marlenv.layout.leaves import Array, Arrays, Key
from marlenv.pool.base import Pool
from marlenv.pool.values import places_in
from marlenv.record.stage import Stage
from marlenv.tensors.driver import Driver
from marlenv.tensors.flat import Tensors, nest
from marlenv.tensors.memory import Lender, map_ahead
from marlenv.tensors.selection import Selection
from marlenv.tensors.table import TensorTable
from marlenv.tensors.transfer import move

_FIRST_PIECE = 1 << 16  # Bytes to start with, when the tape grows.
# A leaf is written straight to its place if it fills a cache line for one env, and a page for all.
_CACHE_LINE, _PAGE = 64, 4096


class Tape:
    """`[num_envs, time, ...]` arrays of every key. Large leaves go straight there, and small ones through a `Stage`.

    Args:
        length: The most steps that there will be.
        grows: There may be far fewer, so memory is taken piece by piece. No env may be reset meanwhile.
        in_step: All envs are recorded together. Otherwise each call has a step for each env.
    """

    def __init__(self, driver: Driver[Pool], length: int, *, grows: bool = False, in_step: bool = True) -> None:
        self._driver, self._length, self._in_step = driver, length, in_step
        layout, num_envs = driver.layout, driver.num_envs
        self._inputs = [*layout.inputs, *layout.actions]
        self._direct_inputs: list[tuple[Array, Array]]
        self._direct_outcomes: list[tuple[Array, Array, Array]]
        least = max(_CACHE_LINE, _PAGE / num_envs) if in_step else 0
        self._direct = {key for key, leaf in layout.leaves.items() if leaf.nbytes >= max(1, least)}
        # An input's "next" is the input that follows, so it can be copied in one piece at the end. That beats the
        # stage, and leaves a tape that grows the room to join its pieces.
        self._late = dict.fromkeys(key for key in layout.inputs if grows or key not in self._direct)
        self._outcomes = [key for key in driver.outcome_keys if key not in self._late]
        self._pieces: list[Arrays] = []
        self._start = self._end = 0  # The steps that the latest piece holds.
        self._extras = TensorTable((num_envs, 0))
        self._borrows = not grows and num_envs * length * (layout.row_size + layout.frame_size) in Lender.SIZES
        first = min(length, max(1, _FIRST_PIECE // (num_envs * layout.row_size))) if grows else length
        self._stage = Stage(driver.pool.buffers, layout.leaves.keys() - self._direct, first)
        self._add_piece(first)

    def record_inputs(self, selection: Selection, step: Any, extras: Tensors) -> None:
        """Record what the envs show, their actions, and what else the policy wrote."""
        index = slice(None) if self._in_step else selection.ids
        if self._in_step:
            if step == self._end:
                self._stage.empty(self._pieces[-1], step - self._start)
                self._add_piece(min(max(self._end - self._start, step // 4), self._length - step))
            elif self._stage.count == self._stage.room:
                self._stage.empty(self._pieces[-1], step - self._start)
            self._stage.add()
        for target, current in self._direct_inputs:
            target[index, step - self._start] = current[index]
        if extras:
            self._extras.put((index if selection.batch_size else 0, step), extras, len(selection.batch_size))

    def record_outcomes(self, selection: Selection, step: Any, restarted: Array) -> None:
        """Record what a step led to. For the envs that it `restarted`, that is their final frame."""
        index = slice(None) if self._in_step else selection.ids
        for target, current, _ in self._direct_outcomes:
            target[index, step - self._start] = current[index]
        if len(restarted):
            if self._in_step:
                self._stage.add_finals(restarted, step)
            else:
                step = step[places_in(selection.ids, restarted)]
            for target, _, final in self._direct_outcomes:
                target[restarted, step - self._start] = final[restarted]

    def finish(self, length: int) -> TensorDict:
        """The first `length` steps. The envs must be where those steps left them."""
        driver, arrays = self._driver, self._pieces[-1]
        self._stage.empty(arrays, length - self._start)
        self._direct_inputs, self._direct_outcomes = [], []
        if len(self._pieces) > 1 or length < self._end:
            for key in list(arrays):  # Key by key, so that the pieces are freed as they are joined.
                arrays[key] = arrays[key][:, : length - self._start]
                arrays[key] = np.ascontiguousarray(np.concatenate([piece.pop(key) for piece in self._pieces], 1))
        for key in self._late:
            following = arrays[("next", *key)] = self._empty(("next", *key), key, length)
            size = following[0, 0].size
            following.reshape(-1)[: following.size - size] = arrays[key].reshape(-1)[size:]
            following[:, -1] = driver.arrays[key]
        self._stage.write_finals(arrays, length)
        self._extras.resize(1, length)
        ordered = [*self._inputs, *(("next", *key) for key in driver.outcome_keys)]
        env, batch_size = driver.everyone.index, driver.everyone.batch_size
        tensors = driver.to_tensors({key: arrays[key][env] for key in ordered})
        tensors |= move(self._extras.get(env), driver.device)
        names = [*[None] * len(batch_size), "time"]
        return nest(tensors, (*batch_size, length), driver.group_sizes, driver.device, names)

    def _empty(self, place: Key, key: Key, length: int) -> Array:
        """Room for `length` steps of the leaf `key`, which go under `place`."""
        leaf = self._driver.layout.leaves[key]
        shape = (self._driver.num_envs, length, *leaf.shape)
        return self._driver.lender.empty(place, shape, leaf.dtype) if self._borrows else np.empty(shape, leaf.dtype)

    def _add_piece(self, length: int) -> None:
        self._start, self._end = self._end, self._end + length
        self._extras.resize(1, self._end)
        buffers = self._driver.pool.buffers
        keys = {key: key for key in self._inputs} | {("next", *key): key for key in self._outcomes}
        piece = {place: self._empty(place, key, length) for place, key in keys.items()}
        self._pieces.append(piece)
        map_ahead(list(piece.values()))
        self._direct_inputs = [
            (as_items(piece[key], 2), as_items(buffers.current.arrays[key]))
            for key in self._inputs
            if key in self._direct
        ]
        self._direct_outcomes = [
            (
                as_items(piece[("next", *key)], 2),
                as_items(buffers.current.arrays[key]),
                as_items(buffers.final.arrays[key]),
            )
            for key in self._outcomes
            if key in self._direct
        ]
