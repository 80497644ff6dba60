"""What every pool offers: rows of arrays, and calls that move the envs behind them."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from marlenv.layout.layout import Layout
from marlenv.layout.leaves import Array


class Buffers:
    """Two rows for each env: its current one, and the last frame of the episode before an autoreset.

    Args:
        memory: Zeroed bytes to live in, `size` of them. By default they are allocated.
    """

    def __init__(self, layout: Layout, num_envs: int, memory: Any = None) -> None:
        shape = (2, num_envs, layout.row_size)
        both: Array = np.zeros(shape, np.uint8) if memory is None else np.ndarray(shape, np.uint8, memory)
        self.rows, self.final_rows = both[0], both[1]
        self.views, self.final_views = layout.views(self.rows), layout.views(self.final_rows)
        if ("env_id",) in self.views:
            self.views[("env_id",)][...] = np.arange(num_envs)

    @staticmethod
    def size(layout: Layout, num_envs: int) -> int:
        """The bytes that the buffers take."""
        return 2 * num_envs * layout.row_size


class Pool(Protocol):
    """Envs that read their actions from `buffers` and write their frames there."""

    buffers: Buffers

    def reset(self, ids: Sequence[int], seeds: Sequence[int | None], options: Any) -> None:
        """Start a new episode in each of `ids`."""

    def step(self, ids: Sequence[int], autoreset: bool) -> list[int]:
        """Step each of `ids`, and return those whose episode ended.

        With `autoreset`, their last frame moves to `buffers.final_rows` and they start again.
        """

    def call(self, ids: Sequence[int], method: str, *args: Any) -> list[Any]:
        """The result of `LocalPool.<method>(env_id, *args)` for each of `ids`."""

    def close(self) -> None:
        """Close every env."""
