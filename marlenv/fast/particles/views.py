"""What the agents of the MPE tasks observe."""

from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from marlenv.data.leaves import Array
from marlenv.fast.particles.physics import BATCH
from marlenv.jit import kernel


class View:
    """The parts of one agent's observation. Each method appends some, and returns the view.

    Attributes:
        size: The length of the observation.
        columns: For each kind of part, the column at which that of each body starts.
        blanks: The columns of each blank.
    """

    def __init__(self, agent: int) -> None:
        self.agent, self.size = agent, 0
        self.blanks: list[slice] = []
        self.columns: dict[str, dict[int, int]] = {"velocity": {}, "position": {}, "offset": {}, "message": {}}

    def velocity(self) -> Self:
        """The agent's own velocity."""
        return self._append("velocity", [self.agent], 2)

    def position(self) -> Self:
        """The agent's own position."""
        return self._append("position", [self.agent], 2)

    def offsets(self, bodies: Iterable[int]) -> Self:
        """Where these bodies are, as seen from the agent, which is itself left out."""
        return self._append("offset", (body for body in bodies if body != self.agent), 2)

    def velocities(self, agents: Iterable[int]) -> Self:
        """The velocities of these agents, without the agent's own."""
        return self._append("velocity", (agent for agent in agents if agent != self.agent), 2)

    def message(self, speaker: int, words: int) -> Self:
        """What an agent last said."""
        return self._append("message", [speaker], words)

    def blank(self, size: int) -> Self:
        """Columns that are zero unless the task writes them."""
        self.blanks.append(slice(self.size, self.size + size))
        self.size += size
        return self

    def _append(self, kind: str, bodies: Iterable[int], size: int) -> Self:
        for body in bodies:
            self.columns[kind][body] = self.size
            self.size += size
        return self


def table_of(views: Sequence[View], *kinds: str) -> Array:
    """The observer, the body and the column of every part of these kinds."""
    parts = [(view.agent, *part) for kind in kinds for view in views for part in view.columns[kind].items()]
    return np.array(parts, (np.record, [("observer", np.uint32), ("body", np.uint32), ("column", np.uint32)]))


@kernel
def _show_vectors(ids: Array, observation: Array, vectors: Array, parts: Array) -> None:
    for part in parts:
        observer, body, x, y = part.observer, part.body, part.column, part.column + np.uint32(1)
        for env in ids:
            vector = vectors[env, body]
            observation[env, observer, x], observation[env, observer, y] = vector.real, vector.imag


@kernel
def show_motion(
    all_ids: Array,
    observation: Array,
    position: Array,
    velocity: Array,
    positions: Array,
    velocities: Array,
    offsets: Array,
) -> None:
    """Write the parts that the last three tables list."""
    for start in range(0, len(all_ids), BATCH):
        ids = all_ids[start : start + BATCH]
        _show_vectors(ids, observation, position, positions)
        _show_vectors(ids, observation, velocity, velocities)
        for part in offsets:
            observer, body, x, y = part.observer, part.body, part.column, part.column + np.uint32(1)
            for env in ids:
                offset = position[env, body] - position[env, observer]
                observation[env, observer, x], observation[env, observer, y] = offset.real, offset.imag


@kernel
def show_messages(ids: Array, observation: Array, message: Array, messages: Array) -> None:
    """Write the parts that the table `messages` lists."""
    for env in ids:
        for part in messages:
            for word in range(message.shape[2]):
                observation[env, part.observer, part.column + word] = message[env, part.body, word]


@kernel
def show_state(ids: Array, state: Array, observation: Array, sizes: Array) -> None:
    """Write the global state, which is all observations end to end."""
    for env in ids:
        start = 0
        for agent in range(len(sizes)):
            for column in range(sizes[agent]):
                state[env, np.uint64(start + column)] = observation[env, agent, column]
            start += sizes[agent]
