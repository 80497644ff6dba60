"""Random actions: uniform over the legal ones, from one stream for each env."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from marlenv.data.chance.joint import JointDraw
from marlenv.data.chance.seeds import ACTIONS
from marlenv.data.chance.streams import Streams, UniformStreams
from marlenv.data.layout import Layout, mask_key
from marlenv.data.leaves import Array, Arrays, Key, Leaf

Draw = Callable[[Array, Any], Array]
"""Turns uniform noise and, for a discrete leaf, a mask of legal values into a value of a leaf."""

_HUGE = 2.0**53  # An integer Box with a bound beyond this is as good as unbounded.


class Sampler(Streams):
    """Draws actions for a number of envs. Each draw takes the same amount from an env's stream."""

    def draw(self, ids: Array, masks: Arrays, actions: Arrays) -> None:
        """Fill `actions` by what `masks` allows. Both have a row for each of `ids`."""
        raise NotImplementedError


class NumpySampler(UniformStreams, Sampler):
    """The `Sampler` that needs nothing but NumPy."""

    def __init__(self, layout: Layout, num_envs: int) -> None:
        shapes = noise_shapes(layout)
        ends = [0, *itertools.accumulate(map(math.prod, shapes.values()))]
        super().__init__(num_envs, ACTIONS, ends[-1])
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
