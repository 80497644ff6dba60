"""The layer that shows an env of any other API as a Parallel env."""

from typing import Any

from pettingzoo import ParallelEnv


class Facade(ParallelEnv):  # type: ignore[misc]
    """A Parallel env that only translates. The user's attributes and methods are those of the layers behind it.

    Attributes:
        behind: The user's wrappers and env, outermost first.
    """

    behind: list[Any]

    def chance(self) -> bytes:
        """The state of the generator that this episode's seed made. It is empty if none is known."""
        raise NotImplementedError
