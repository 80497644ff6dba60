"""Warnings that are given once, however many steps, agents and workers run into their cause."""

import warnings
from collections.abc import Callable, Hashable


def show(_topic: Hashable, message: str) -> None:
    """Show a warning to the user."""
    warnings.warn(message, stacklevel=2)


class Warner:
    """Passes on the first warning about each topic."""

    def __init__(self, deliver: Callable[[Hashable, str], None] = show) -> None:
        self._deliver = deliver
        self._topics: set[Hashable] = set()

    def __contains__(self, topic: Hashable) -> bool:
        return topic in self._topics

    def dismiss(self, topic: Hashable) -> None:
        """Deliver nothing about this topic from now on."""
        self._topics.add(topic)

    def warn(self, topic: Hashable, message: str) -> None:
        """Deliver `message`, unless its topic has had one."""
        if topic not in self._topics:
            self._topics.add(topic)
            self._deliver(topic, message)
