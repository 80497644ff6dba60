"""Who is in a league. The `League` changes this, and its actors read it, perhaps from another thread."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from marlenv._locks import Lock
from marlenv.collect.saving.format import stamp, unstamp
from marlenv.data.leaves import Array
from marlenv.train.league.lineups import Rules
from marlenv.train.league.members import LEARNER, Member


@dataclass(frozen=True, eq=False)
class Roll:
    """A league at one moment. A change makes a new one.

    Attributes:
        names: Every name that was given, removed ones too.
        members: Those that are in the league, by their index in `names`.
    """

    __module__ = "marlenv.migrate"  # Where pickles look for it.

    names: tuple[str, ...]
    members: Mapping[int, Member]

    @cached_property
    def weights(self) -> Array:
        """How likely each name is to be drawn as an opponent."""
        return np.array([self.members[at].weight if at in self.members else 0.0 for at in range(len(self.names))])

    @property
    def opponents(self) -> dict[str, Member]:
        """All members but the learner."""
        return {member.name: member for index, member in self.members.items() if index != LEARNER}

    def with_member(self, member: Member) -> "Roll":
        """This roll with one more name."""
        return Roll((*self.names, member.name), {**self.members, len(self.names): member})


class Register:
    """A league's rules, its roll, and the seed of its lineups."""

    __module__ = "marlenv.migrate"  # Where pickles look for it.

    def __init__(self, rules: Rules, roll: Roll, seed: int, runs: int = 0) -> None:
        self.rules, self.roll, self.seed, self.runs = rules, roll, seed, runs
        self.lock = Lock()  # Held by whoever makes a new roll from the old.
        self._followers: list[weakref.WeakMethod[Callable[[], None]]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Register, (self.rules, self.roll, self.seed, self.runs)

    def on_change(self, method: Callable[[], None]) -> None:
        """Call `method` after each change, for as long as its object lives."""
        with self.lock.claim():
            self._followers = [*(one for one in self._followers if one()), weakref.WeakMethod(method)]

    def change(self, roll: Roll) -> None:
        """Make `roll` the league's."""
        self.roll = roll
        for follow in filter(None, [follower() for follower in self._followers]):
            follow()

    def next_run(self) -> tuple[int, int]:
        """The seed, and a number that no earlier rollout or `Collector` had."""
        with self.lock.claim():
            self.runs += 1
            return self.seed, self.runs

    def state_dict(self, roll: Roll) -> dict[str, Any]:
        """What `League.state_dict` gives for a roll."""
        opponents = {name: member.state_dict() for name, member in roll.opponents.items()}
        return stamp("League", {"names": [*roll.names], "pool": opponents, "seed": str(self.seed), "runs": self.runs})

    def load_state_dict(self, state: Mapping[str, Any], added: Mapping[str, Member]) -> None:
        """Go back to a state. `added` has the policies that it does not hold."""
        fields = unstamp(state, "League", ["names", "pool", "seed", "runs"])
        names, learner = tuple(fields["names"]), self.roll.members[LEARNER]
        opponents = {
            names.index(name): Member.restored(name, saved, learner.policy, added)
            for name, saved in fields["pool"].items()
        }
        with self.lock.claim():
            self.seed, self.runs = int(fields["seed"]), fields["runs"]
            self.change(Roll(names, {LEARNER: learner} | opponents))
