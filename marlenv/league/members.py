"""The members of a league: their policies, frozen copies of the learner, and how those are saved."""

import copy
import inspect
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module, ModuleDict

from marlenv._errors import ArgumentError, ArgumentTypeError
from marlenv.play.policy import Policy

MemberPolicy = Policy | Mapping[str, Policy | None] | None

LEARNER = 0
"""The learner's index in `League.names`."""


@dataclass(eq=False)
class Member:
    """A named policy. The league saves the weights of those that it has `frozen`."""

    name: str
    policy: Any
    weight: float = 0.0
    frozen: bool = False

    def __post_init__(self) -> None:
        for policy in by_group(self.policy).values():
            if not callable(policy):
                raise ArgumentTypeError(
                    f"The policy of {self.name!r} must be a function from TensorDict to TensorDict, "
                    f"{{group: policy}} or None, but it has {policy!r}."
                )

    def state_dict(self) -> dict[str, Any]:
        """Its weight in the pool and, if it is frozen, a copy of its networks' weights on the CPU."""
        modules = [_saved(module) for module in by_group(self.policy).values()] if self.frozen else None
        return {"weight": self.weight, "groups": list(by_group(self.policy)), "modules": modules}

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
        policy = frozen_copy(learner)
        modules, fix = by_group(policy), "Build the league with a learner like the one that was saved."
        if set(modules) != set(state["groups"]):
            raise ArgumentError(f"{name!r} is a copy of a learner for other groups. {fix}")
        try:
            for group, weights in zip(state["groups"], state["modules"], strict=True):
                modules[group].load_state_dict(weights)
        except RuntimeError as error:
            raise ArgumentError(f"The weights of {name!r} do not fit the learner. {fix} {error}") from error
        return cls(name, policy, state["weight"], frozen=True)


def by_group(policy: Any) -> dict[str | None, Any]:
    """The parts of a policy that do not play at random. The key None stands for every group."""
    parts = policy.items() if isinstance(policy, Mapping | ModuleDict) else [(None, policy)]
    return {group: part for group, part in parts if part is not None}


def checked_weight(name: str, weight: Any) -> float:
    """A weight in the pool, as a float."""
    try:
        finite = math.isfinite(weight)
    except (TypeError, ValueError, RuntimeError):
        raise ArgumentTypeError(f"The weight of {name!r} must be a number, not {weight!r}.") from None
    if not finite or weight < 0:
        raise ArgumentError(f"The weight of {name!r} must be finite and at least 0, not {weight}.")
    return float(weight)


def frozen_copy(learner: Any) -> Any:
    """A copy that later training leaves alone."""
    modules = by_group(learner).values()
    if not modules or not all(isinstance(module, Module) for module in modules):
        raise ArgumentTypeError(
            "Only a learner made of torch.nn.Modules can be frozen: the copy of a function would go on using the "
            "weights that you train. Make the learner a Module, or copy it yourself and call league.add."
        )
    if any(map(_has_outside_weights, modules)):
        warnings.warn(
            "The learner holds a function that refers to a Module with weights. A frozen copy shares that Module, "
            "and changes as it is trained. Use it as a submodule, as in TensorDictModule(network, ...).",
            stacklevel=3,
        )
    policy = copy.deepcopy(dict(learner) if isinstance(learner, Mapping) else learner)
    for module in by_group(policy).values():
        module.requires_grad_(False)
    return policy


def _has_outside_weights(root: Module) -> bool:
    functions = (value for module in root.modules() for value in vars(module).values() if inspect.isfunction(value))
    return any(
        isinstance(value, Module) and any(weight.requires_grad for weight in value.parameters())
        for seen in map(inspect.getclosurevars, functions)
        for value in (*seen.nonlocals.values(), *seen.globals.values())
    )


def _saved(module: Module) -> dict[str, Any]:
    weights = module.state_dict()  # Changed in place, since it carries the versions of its layers.
    for key, value in weights.items():
        weights[key] = value.to("cpu", copy=True) if isinstance(value, torch.Tensor) else copy.deepcopy(value)
    return weights
