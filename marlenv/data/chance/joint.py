"""Random actions under a joint mask, which is one array over the combinations of an action's parts."""

import itertools
import math

import numpy as np

from marlenv._errors import EnvDataError
from marlenv.data.layout import Layout
from marlenv.data.leaves import Array, Arrays, Key, corner
from marlenv.data.options import Agent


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
