"""Random actions: uniform over the legal ones, from one stream for each env."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from marlenv.layout import seeds
from marlenv.layout.layout import Layout, mask_key
from marlenv.layout.leaves import Array, Arrays, Leaf

Draw = Callable[[Array, Any], Array]
"""Turns uniform noise and, for a discrete leaf, a mask of legal values into a value of a leaf."""

_HUGE = 2.0**53  # An integer Box with a bound beyond this is as good as unbounded.


class Sampler:
    """Draws actions for a number of envs.

    Every draw takes the same amount from an env's stream, so an env's actions do not depend on
    which other envs are drawn with it.
    """

    def __init__(self, layout: Layout, num_envs: int) -> None:
        shapes = {key: layout.choices.get(key, leaf).shape for key, leaf in layout.actions.items()}
        ends = np.cumsum([0, *(int(np.prod(shape)) for shape in shapes.values())])
        noise = np.empty((num_envs, ends[-1]))
        self._rows = list(noise)
        self._streams = [seeds.stream(None, seeds.ACTIONS) for _ in range(num_envs)]
        self._parts = [
            (key, mask_key(key), noise[:, start:end].reshape(num_envs, *shapes[key]), make_draw(leaf))
            for (key, leaf), start, end in zip(layout.actions.items(), ends, ends[1:], strict=False)
        ]

    def seed(self, env_id: int, seed: int) -> None:
        """Restart one env's stream."""
        self._streams[env_id] = seeds.stream(seed, seeds.ACTIONS)

    def bind(self, ids: Sequence[int], index: Any, masks: Arrays, actions: Arrays) -> Callable[[], None]:
        """A function that draws into `actions`, by what `masks` holds when it is called.

        Both have the rows of the envs `ids`, which `index` selects from those of all envs.
        """
        streams, rows = self._streams, [(env_id, self._rows[env_id]) for env_id in ids]
        parts = [(actions[key], draw, noise, masks.get(mask)) for key, mask, noise, draw in self._parts]

        def fill() -> None:
            for env_id, row in rows:
                streams[env_id].random(out=row)
            for action, draw, noise, legal in parts:
                action[...] = draw(noise[index], legal)

        return fill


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
    picked: Array = np.where(legal, noise, -1.0).argmax(-1)
    return picked
