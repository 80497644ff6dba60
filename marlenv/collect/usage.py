"""What the collectors and evaluations of one env share."""

import weakref
from dataclasses import dataclass, field
from typing import Any

from marlenv.collect.driver import Driver
from marlenv.pool.base import Pool


@dataclass
class Usage:
    """How an env has been used.

    Attributes:
        collectors: Those that exist.
        episodes: The next of the `"traj_ids"`.
        evaluations: How many have put the env's streams back.
        replays: Its games were seen to come back from a snapshot.
        streams: While an evaluation has the env, the `Pool.state_dict` that it will put back.
    """

    collectors: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    episodes: int = 0
    evaluations: int = 0
    replays: bool = False
    streams: dict[str, Any] | None = None


_USAGES: weakref.WeakKeyDictionary[Driver[Pool], Usage] = weakref.WeakKeyDictionary()


def usage_of(driver: Driver[Pool]) -> Usage:
    """The env's one `Usage`."""
    return _USAGES.setdefault(driver, Usage())
