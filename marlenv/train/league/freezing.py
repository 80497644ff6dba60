"""Copies of the learner that later training leaves alone, and how they are saved."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter

from marlenv._errors import ArgumentError, ArgumentTypeError, MarlEnvError
from marlenv.collect.play.copying import copy_of
from marlenv.collect.play.reach import is_users
from marlenv.train.league import loose
from marlenv.train.league.contents import Contents

MAKE_IT_A_PART = "Make the network a submodule of the learner, as in `self.network = network`, and use it through self."


def frozen_copy(policy: Any, modules_of: Callable[[Any], list[Module]]) -> Any:
    """A copy in eval mode, whose weights need no gradients. It is refused if it cannot own and save all of them."""
    try:
        frozen = copy_of(policy)
        theirs, own = Contents(policy), Contents(frozen)
    except MarlEnvError:
        raise
    except Exception as error:
        raise ArgumentTypeError(
            f"freeze copies the learner, with its closures and the globals that they name, but: {error}. Keep what "
            "cannot be pickled, such as a lock, a file or a logger's writer, out of the learner."
        ) from error
    learners = {*map(id, theirs.tensors)}
    if any(id(tensor) in learners for tensor in own.tensors):
        raise ArgumentError(f"A frozen copy would share a tensor with the learner, and follow it. {MAKE_IT_A_PART}")
    saved = {id(tensor) for module in modules_of(frozen) for tensor in loose.all_saved(module)}
    if any(_is_weight(tensor) and id(tensor) not in saved for tensor in own.tensors):
        raise ArgumentError(
            "The learner has weights in a place that a league cannot save, such as a set or an object with __slots__. "
            f"Once it is loaded, a frozen copy would have the learner's latest. {MAKE_IT_A_PART}"
        )
    settle(frozen, keep_modes=False)
    for name, parts in _shared_code(own):
        with contextlib.suppress(Exception):  # What names a thing that cannot be pickled is left to the trial.
            parts[:] = Contents(parts).tensors
        if any(isinstance(one, Tensor) and (one.requires_grad or id(one) in learners) for one in parts):
            raise ArgumentError(
                f"{name} has weights outside the learner, in a global, a closure or a class attribute. A frozen copy "
                f"would share them, and follow the training. {MAKE_IT_A_PART}"
            )
    return frozen


def settle(frozen: Any, *, keep_modes: bool) -> None:
    """Have a copy need no gradients, and be in eval mode unless it is to `keep_modes`."""
    contents = Contents(frozen)
    for tensor in contents.tensors:
        tensor.requires_grad = False
    for module in () if keep_modes else contents.modules:
        with contextlib.suppress(NotImplementedError):  # An exported program has one mode.
            module.eval()


def saved_weights(module: Module) -> dict[str, Any]:
    """A copy of its `state_dict` on the CPU, without the weights that have no values."""
    weights = module.state_dict()  # Changed in place, since it carries the versions of its layers.
    for key, value in list(weights.items()):
        if loose.is_blank(value):
            del weights[key]
        else:
            weights[key] = value.to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
    return weights


def load(module: Module, weights: Mapping[str, Any], attributes: Mapping[str, Any]) -> None:
    """Give a copy of the learner what `saved_weights` and `loose.save` gave, or raise `RuntimeError`."""
    blank = {key: value for key, value in module.state_dict().items() if loose.is_blank(value) and key not in weights}
    complete = copy.copy(weights)
    complete.update(blank)  # type: ignore[attr-defined]
    loose.fill(module, attributes)  # First, since a tensor may be a view of a weight now that was none then.
    module.load_state_dict(complete)
    loose.load(module, attributes)


def _is_weight(tensor: Tensor) -> bool:
    return not loose.is_blank(tensor) and (isinstance(tensor, Parameter) or tensor.requires_grad)


def _shared_code(contents: Contents) -> Iterator[tuple[str, list[Any]]]:
    """The user's functions and classes that a copy shares with the learner, by name, and what they would play with.

    Of a class's methods only `forward` is sure to play. What the others use shows in the copy's trial.
    """
    for function in contents.functions:
        if is_users(function) and not loose.is_copied(function):
            yield f"The function {function.__name__}", [_nameless(function)]
    for kind in {base for module in contents.modules for base in type(module).__mro__ if is_users(base)}:
        parts: list[Any] = [value for value in vars(kind).values() if isinstance(value, Module | Tensor)]
        if isinstance(forward := vars(kind).get("forward"), FunctionType):
            parts.append(_nameless(forward))
        yield f"The class {kind.__name__}", parts


def _nameless(function: FunctionType) -> FunctionType:
    """The same function as one that cannot be imported, and so is pickled with all that it names."""
    return FunctionType(function.__code__, function.__globals__, "", function.__defaults__, function.__closure__)
