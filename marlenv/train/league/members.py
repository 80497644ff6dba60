"""The members of a league, and how they are saved. The `League` changes them, and its actors read them."""

import math
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch.nn import Module

from marlenv import migrate
from marlenv._errors import ArgumentError, ArgumentTypeError
from marlenv._locks import Lock
from marlenv.collect.play.copying import packed, seal, unpacked
from marlenv.collect.play.policy import Policy, parts_of
from marlenv.collect.saving.format import stamp, unstamp
from marlenv.data.leaves import Array
from marlenv.train.league import freezing, module_state
from marlenv.train.league.freezing import Contents
from marlenv.train.league.lineups import LEARNER, Rules

MemberPolicy = Policy | Mapping[str, Policy | None] | None


@dataclass(eq=False)
class Member:
    """A named policy. The league saves the weights of those that it has `frozen`."""

    __module__ = "marlenv.migrate"  # Where pickles look for it.

    name: str
    policy: Any
    weight: float = 0.0
    frozen: bool = False

    def __post_init__(self) -> None:
        parts_of(self.policy, f"The policy of {self.name!r}")

    def __getstate__(self) -> dict[str, Any]:
        if self.frozen and any(map(module_state.is_copied, Contents(self.policy).functions)):
            return vars(self) | {"policy": _Packed(self.policy)}
        return vars(self)

    @classmethod
    def copy_of(cls, learner: Any, name: str, weight: float) -> "Member":
        """A member that plays as the learner does now, whatever training follows."""
        modules = _modules(learner)
        if not modules or not all(isinstance(module, Module) for module in modules):
            raise ArgumentTypeError(
                "Only a learner made of torch.nn.Modules can be frozen: the copy of a function would go on using the "
                "weights that you train. Make the learner a Module, or copy it yourself and call league.add."
            )
        policy = freezing.frozen_copy(dict(learner) if isinstance(learner, Mapping) else learner, _modules)
        seal(policy)
        return cls(name, policy, weight, frozen=True)

    def state_dict(self) -> dict[str, Any]:
        """Its weight as an opponent and, if it is frozen, a copy of its networks' values on the CPU."""
        state = {"weight": self.weight, "groups": list(playing_parts(self.policy)), "modules": None}
        if self.frozen:
            state["modules"] = list(map(module_state.saved_weights, _modules(self.policy)))
            state["attributes"] = list(map(module_state.saved_attributes, _modules(self.policy)))
            state["has_own_mode"] = True  # So its attributes say whether it is in eval mode.
        return state

    @classmethod
    def restored(cls, name: str, state: Mapping[str, Any], learner: Any, added: Mapping[str, "Member"]) -> "Member":
        """The member that `state_dict` saved. Unless it was frozen or random, its policy comes from `added`."""
        if state["modules"] is None:
            if name not in added and state["groups"]:
                raise ArgumentError(
                    f"The state has the policy {name!r}, which was added and so is not saved. "
                    f"Call league.add({name!r}, policy) before loading."
                )
            return cls(name, added[name].policy if state["groups"] else None, state["weight"])
        member = cls.copy_of(learner, name, state["weight"])
        modules, fix = playing_parts(member.policy), "Build the league with a learner like the one that was saved."
        if set(modules) != set(state["groups"]):
            raise ArgumentError(f"{name!r} is a copy of a learner for other groups. {fix}")
        state = migrate.frozen_member_state(state)
        try:
            for group, weights, own in zip(state["groups"], state["modules"], state["attributes"], strict=True):
                module_state.load(modules[group], weights, own)
        except RuntimeError as error:
            raise ArgumentError(f"The weights of {name!r} do not fit the learner. {fix} {error}") from error
        freezing.stop_training(member.policy, keep_modes=state["has_own_mode"])
        return member


class _Packed:
    """Pickles as a frozen copy that has its own copies of functions, which `pickle` would not find by their names."""

    def __init__(self, policy: Any) -> None:
        self._policy = policy

    def __reduce__(self) -> tuple[Any, ...]:
        return unpacked, packed(self._policy)


def playing_parts(policy: Any) -> dict[str | None, Any]:
    """The parts of a policy that do not play at random. The key None stands for every group."""
    return {group: part for group, part in parts_of(policy).items() if part is not None}


def _modules(policy: Any) -> list[Module]:
    return list(playing_parts(policy).values())


def checked_weight(name: str, weight: Any) -> float:
    """An opponent's weight, as a float."""
    try:
        finite = math.isfinite(weight)
    except (TypeError, ValueError, RuntimeError):
        raise ArgumentTypeError(f"The weight of {name!r} must be a number, not {weight!r}.") from None
    if not finite or weight < 0:
        raise ArgumentError(f"The weight of {name!r} must be finite and at least 0, not {weight}.")
    return float(weight)


@dataclass(frozen=True, eq=False)
class LeagueMembers:
    """The members of a league at one moment. A change makes a new object, since another thread may be playing.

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

    def with_member(self, member: Member) -> "LeagueMembers":
        """These members and one more."""
        return LeagueMembers((*self.names, member.name), {**self.members, len(self.names): member})


class LeagueState:
    """A league's rules, its `current` members, and the seed of its lineups."""

    __module__ = "marlenv.migrate"  # Where pickles look for it.

    def __init__(self, rules: Rules, current: LeagueMembers, seed: int, runs: int = 0) -> None:
        self.rules, self.current, self.seed, self.runs = rules, current, seed, runs
        self.lock = Lock()  # Held by whoever makes new members from the current ones.
        self._listeners: list[weakref.WeakMethod[Callable[[], None]]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return LeagueState, (self.rules, self.current, self.seed, self.runs)

    def on_change(self, method: Callable[[], None]) -> None:
        """Call `method` after each change, for as long as its object lives."""
        with self.lock.claim():
            self._listeners = [*(one for one in self._listeners if one()), weakref.WeakMethod(method)]

    def change(self, current: LeagueMembers) -> None:
        """Make these the league's members."""
        self.current = current
        for listener in filter(None, [one() for one in self._listeners]):
            listener()

    def next_run(self) -> tuple[int, int]:
        """The seed, and a number that no earlier rollout or `Collector` had."""
        with self.lock.claim():
            self.runs += 1
            return self.seed, self.runs

    def state_dict(self, current: LeagueMembers) -> dict[str, Any]:
        """What `League.state_dict` gives for these members."""
        opponents = {name: member.state_dict() for name, member in current.opponents.items()}
        return stamp(
            "League", {"names": [*current.names], "pool": opponents, "seed": str(self.seed), "runs": self.runs}
        )

    def load_state_dict(self, state: Mapping[str, Any], added: Mapping[str, Member]) -> None:
        """Go back to a state. `added` has the policies that it does not hold."""
        fields = unstamp(state, "League", ["names", "pool", "seed", "runs"])
        names, learner = tuple(fields["names"]), self.current.members[LEARNER]
        opponents = {
            names.index(name): Member.restored(name, saved, learner.policy, added)
            for name, saved in fields["pool"].items()
        }
        with self.lock.claim():
            self.seed, self.runs = int(fields["seed"]), fields["runs"]
            self.change(LeagueMembers(names, {LEARNER: learner} | opponents))
