"""The members of a league, and how they are saved."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.nn import Module

from marlenv._errors import ArgumentError, ArgumentTypeError
from marlenv.collect.play.copying import packed, seal, unpacked
from marlenv.collect.play.policy import Policy, parts_of
from marlenv.train.league import freezing, loose
from marlenv.train.league.contents import Contents

MemberPolicy = Policy | Mapping[str, Policy | None] | None

LEARNER = 0
"""The learner's index in `League.names`."""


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
        if self.frozen and any(map(loose.is_copied, Contents(self.policy).functions)):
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
            state["modules"] = list(map(freezing.saved_weights, _modules(self.policy)))
            state["attributes"] = list(map(loose.save, _modules(self.policy)))
            state["has_own_mode"] = True  # Up to version 0.3, a copy was in whatever mode the learner had.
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
        attributes = state.get("attributes", [{}] * len(modules))  # Format 1 has none.
        try:
            for group, weights, own in zip(state["groups"], state["modules"], attributes, strict=True):
                freezing.load(modules[group], weights, own)
        except RuntimeError as error:
            raise ArgumentError(f"The weights of {name!r} do not fit the learner. {fix} {error}") from error
        freezing.settle(member.policy, keep_modes="has_own_mode" in state)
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
