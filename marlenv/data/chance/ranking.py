"""Random actions for one env with few of them, where NumPy would take longer to start than to choose."""

from typing import Any

import numpy as np

from marlenv.data.chance.sampling import NumpySampler
from marlenv.data.chance.streams import Table
from marlenv.data.layout import Layout
from marlenv.data.leaves import Array, Arrays

_FEW = 64  # Values in all. Ranking more would cost more than it saves.


class RankingSampler(NumpySampler):
    """Ranks the values by their noise as it is drawn ahead, so that a step only looks for the first legal one.

    Args:
        own: The env's own masks and actions. Draws for any others are made as usual.
    """

    def __init__(self, layout: Layout, own: Arrays, table: Table | None = None) -> None:
        super().__init__(layout, 1, table)
        self._own = own
        self._rankings: list[tuple[list[Any], Any, Any]] = []  # For each leaf: by draw and agent, its mask, its action.

    @staticmethod
    def suits(layout: Layout) -> bool:
        """Whether the actions are few, all indices, and masked part by part."""
        all_indices = all(leaf.kind == "discrete" for leaf in layout.actions.values())
        return (
            all_indices
            and not layout.joint_masks
            and 0 < sum(choices.size for choices in layout.choices.values()) <= _FEW
        )

    def draw(self, ids: Array, masks: Arrays, actions: Arrays) -> None:
        """See `Sampler.draw`."""
        if actions is not self._own:
            super().draw(ids, masks, actions)
            return
        self.take(ids)
        place = -1 - len(self._together[1])
        for rankings, legal, action in self._rankings:
            for agent, ranking in enumerate(rankings[place]):
                for value in ranking:
                    if legal[agent, value]:
                        action[agent] = value
                        break

    def _fill(self, generator: np.random.Generator, share: Array) -> None:
        super()._fill(generator, share)
        self._rankings = [
            (
                (-share[:, columns]).reshape(len(share), -1, shape[-1]).argsort(kind="stable").tolist(),
                self._own[mask].reshape(-1, shape[-1]).data,
                self._own[key].reshape(-1).data,
            )
            for key, mask, columns, shape, _ in self._parts
        ]
