"""Random actions: uniform over the legal ones, from one stream for each env."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from marlenv._errors import EnvDataError
from marlenv.data.chance import softmax
from marlenv.data.chance.seeds import ACTIONS
from marlenv.data.chance.streams import Streams, Table, UniformStreams
from marlenv.data.layout import Layout, mask_key
from marlenv.data.leaves import Array, Arrays, Key, Leaf, corner
from marlenv.data.options import Agent

Draw = Callable[[Array, Any], Array]
"""Turns uniform noise and, for a discrete leaf, a mask of legal values into a value of a leaf."""

_HUGE = 2.0**53  # An integer Box with a bound beyond this is as good as unbounded.


class Sampler(Streams):
    """Draws actions for a number of envs. Each draw takes the same amount from an env's stream."""

    def draw(self, ids: Array, masks: Arrays, actions: Arrays) -> None:
        """Fill `actions` by what `masks` allows. Both have a row for each of `ids`."""
        raise NotImplementedError

    def take(self, ids: Array) -> Array:
        """The numbers that `draw` would use, with a row for each of `ids`. They hold until the next call."""
        raise NotImplementedError

    def choose(self, logits: Array, legal: Array, noise: Array) -> tuple[Array, Array]:
        """What `softmax.choose` gives."""
        return softmax.choose(logits, legal, noise)


class NumpySampler(UniformStreams, Sampler):
    """The `Sampler` that needs nothing but NumPy."""

    def __init__(self, layout: Layout, num_envs: int, table: Table | None = None) -> None:
        shapes = noise_shapes(layout)
        ends = [0, *itertools.accumulate(map(math.prod, shapes.values()))]
        super().__init__(num_envs, ACTIONS, ends[-1], table)
        self._parts = [
            (key, mask_key(key), slice(start, end), shapes[key], make_draw(leaf))
            for (key, leaf), (start, end) in zip(layout.actions.items(), itertools.pairwise(ends), strict=True)
        ]
        self._joint = [JointDraw(layout, agent) for agent in layout.joint_masks]

    def draw(self, ids: Array, masks: Arrays, actions: Arrays) -> None:
        """See `Sampler.draw`."""
        noise = self.take(ids)
        for key, mask, columns, shape, draw in self._parts:
            actions[key][...] = draw(noise[:, columns].reshape(len(ids), *shape), masks.get(mask))
        if self._joint:
            by_leaf = {key: noise[:, columns].reshape(len(ids), *shape) for key, _, columns, shape, _ in self._parts}
            for redraw in self._joint:
                redraw(by_leaf, masks, actions)


def noise_shapes(layout: Layout) -> dict[Key, tuple[int, ...]]:
    """The noise that each action leaf of one env takes, in the order in which it is drawn."""
    return {key: layout.choices.get(key, leaf).shape for key, leaf in layout.actions.items()}


def make_draw(leaf: Leaf) -> Draw:
    """The way to draw `leaf`. Noise has the shape of the mask where there is one."""
    if leaf.kind == "discrete":
        return _pick
    if leaf.kind == "one_hot":
        values = np.arange(leaf.shape[-1])
        return lambda noise, legal: (_pick(noise, legal)[..., None] == values).astype(np.int64)

    whole = leaf.dtype.kind != "f"
    low, high = leaf.low.astype(np.float64), leaf.high.astype(np.float64)
    has_low, has_high = (np.abs(bound) < (_HUGE if whole else np.inf) for bound in (low, high))
    start, end = np.where(has_low, low, 0), np.where(has_high, high + whole, 0)
    bounded = bool((has_low & has_high).all())

    def draw(noise: Array, _legal: Any) -> Array:
        value = start * (1 - noise) + end * noise
        if not bounded:  # An exponential tail beyond one bound, a logistic one between none.
            tail = -np.log1p(-noise)
            free = np.log(noise + 2.0**-54) + tail
            value = np.where(has_low, np.where(has_high, value, start + tail), np.where(has_high, end - tail, free))
        value = np.minimum(np.maximum(np.floor(value) if whole else value, low), high)
        return np.asarray(value, leaf.dtype)

    return draw


def _pick(noise: Array, legal: Array) -> Array:
    # Each legal value is as likely as any other to have the most noise.
    picked: Array = (noise * legal).argmax(-1)
    return picked


class JointDraw:
    """Draws one agent's action again, evenly from the combinations that its mask allows.

    It uses the noise of the action's parts, so a draw takes as much from the stream as one without such a mask.
    """

    def __init__(self, layout: Layout, agent: Agent) -> None:
        self._agent, self._layout = agent, layout
        self._key, self._shape = layout.joint_masks[agent]
        group = self._key[0]
        self._index = layout.groups[group].index(agent)
        discrete = layout.discrete_actions(agent)
        self._parts = [
            ((group, "action", *path), (self._index, *place), int(last) + 1)
            for path, leaf in discrete.items()
            for place, last in np.ndenumerate(np.broadcast_to(leaf.high, leaf.shape))
        ]
        self._sizes = [size for _, _, size in self._parts]
        self._axes = _parts_of_axes(self._shape, self._sizes)

    def __call__(self, noise: Arrays, masks: Arrays, actions: Arrays) -> None:
        """Change `actions` in the envs in which the mask allows anything. `noise` is by action leaf."""
        padded = self._by_env(masks, self._key)[:, self._index]
        given = padded[corner((len(padded), *self._shape))]
        legal = given.reshape(len(given), math.prod(self._shape)) != 0
        if self._axes is not None:
            self._draw(self._axes, legal, noise, actions)
        elif self._shape == (sum(self._sizes),):  # The masks of the parts, end to end.
            for part, own in enumerate(np.split(legal, np.cumsum(self._sizes)[:-1], 1)):
                self._draw([part], own, noise, actions)
        else:
            raise EnvDataError(
                f"No legal random action can be drawn for {self._agent!r}: its mask has shape {self._shape}, and its "
                f"action's parts have {self._sizes} values. Give the mask one dimension for each part, in that order."
            )

    def _draw(self, chosen: list[int], legal: Array, noise: Arrays, actions: Arrays) -> None:
        parts, envs = [self._parts[part] for part in chosen], np.flatnonzero(legal.any(1))
        counts = legal[envs].cumsum(1)
        key, place, _ = parts[0]
        combination = (counts > noise[key][envs, *place, :1] * counts[:, -1:]).argmax(1)
        values = np.unravel_index(combination, [size for _, _, size in parts])
        for (key, place, _), value in zip(parts, values, strict=True):
            action = self._by_env(actions, key)
            is_one_hot = self._layout.leaves[key].kind == "one_hot"
            action[envs, *place] = value[:, None] == np.arange(action.shape[-1]) if is_one_hot else value

    def _by_env(self, arrays: Arrays, key: Key) -> Array:
        """A leaf with a dimension for the envs, which the views of one row lack."""
        return arrays[key] if arrays[key].ndim > len(self._layout.leaves[key].shape) else arrays[key][None]


def _parts_of_axes(shape: tuple[int, ...], sizes: list[int]) -> list[int] | None:
    """The parts that a mask of this shape ranges over, slowest first. None if its shape does not tell."""
    if shape in (tuple(sizes), (math.prod(sizes),)):
        return list(range(len(sizes)))
    # Gymnasium sorts the keys of a Dict, and a mask may leave parts free.
    fitting = [[part for part, size in enumerate(sizes) if size == length] for length in shape]
    axes = list(itertools.chain(*fitting))
    return axes if axes and all(len(parts) == 1 for parts in fitting) and len(set(axes)) == len(axes) else None
