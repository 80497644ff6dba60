"""Checking by its behaviour that a frozen copy stays as it is.

A copy shares its classes with the learner, and through them whatever their methods read. So before it first plays, it
has a trial on real inputs. It then answers those again before later runs, and must answer alike.
"""

import contextlib
import hashlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from tensordict.nn import InteractionType
from torch import Tensor
from torch.nn import Module, Parameter
from torch.overrides import TorchFunctionMode

from marlenv._errors import ArgumentError
from marlenv.collect.play import answers
from marlenv.collect.play.agents import Call
from marlenv.collect.play.copying import copy_of
from marlenv.collect.play.policy import BoundPolicy
from marlenv.data.tensors import Tensors, as_bytes
from marlenv.train.league import freezing, module_state
from marlenv.train.league.members import Member, playing_parts

_ROWS = 32


@dataclass(frozen=True)
class _Trial:
    """What a part of a member was asked.

    Attributes:
        answer: None if it need not give the same twice, as with a generator of its own.
        outputs: The values that it writes anew as it plays, such as its last output.
        values: Digests of its other values.
    """

    question: answers.Question
    answer: Tensors | None = None
    outputs: frozenset[str] = frozenset()
    values: dict[str, bytes] | None = None


_TRIALS: weakref.WeakKeyDictionary[Module, _Trial] = weakref.WeakKeyDictionary()


def is_tried(member: Member) -> bool:
    """Whether each part of a frozen member has had its trial."""
    return all(part in _TRIALS for part in playing_parts(member.policy).values())


def has_answer(member: Member) -> bool:
    """Whether `repeat` has anything to ask."""
    return member.frozen and bool(_answered(member))


def first(member: Member, call: Call, learner: Any, device: torch.device) -> None:
    """Try the part of a member that is about to play `call`, in an env on `device`, unless that was done."""
    parts = playing_parts(member.policy)
    if (part := parts[call.group if call.group in parts else None]) in _TRIALS:
        return
    inputs, state = ({key: one[:_ROWS].detach().clone() for key, one in given.items()} for given in call.inputs())
    trial = _Trial(answers.Question(inputs, state, (len(inputs[("agent",)]),), {}))
    spare = copy_of(part)  # The member itself must not be the one to change.
    modules = playing_parts(learner).values()
    watch = _Watch({id(tensor) for module in modules for tensor in (*module.parameters(), *module.buffers())})
    before = _digests(spare)
    with _errors_of(member):
        _answer(spare, trial, device, watch)
        once = _digests(spare)
        _answer(spare, trial, device)
    if watch.saw_weights:
        raise ArgumentError(
            f"The frozen copy {member.name!r} computes with weights that are not its own, as those of a global "
            f"network, and so would follow the training. {freezing.MAKE_IT_A_PART}"
        )
    if _digests(spare) != once:  # One that only keeps its last output is the same after the same inputs.
        raise ArgumentError(
            f"The frozen copy {member.name!r} changes itself as it plays, although it is in eval mode. Have the "
            "learner update statistics, counters and schedules only `if self.training`, and write recurrent state "
            "under 'next'. For an opponent that is meant to change, copy it yourself and call league.add."
        )
    inputs.pop(("env_id",), None)
    with contextlib.suppress(Exception):  # It looks its game up by "env_id", and that game will be gone.
        if _agree(_answer(spare, trial, device), _answer(spare, trial, device)):
            outputs = frozenset(path for path, _ in once.items() ^ before.items())
            trial = replace(trial, answer=_answer(part, trial, device), outputs=outputs, values=_digests(part, outputs))
    _TRIALS[part] = trial


def repeat(member: Member, device: torch.device) -> None:
    """Refuse a member that holds what it did in its trial, but answers otherwise."""
    for part, trial in _answered(member).items():
        with _errors_of(member):
            answer = _answer(part, trial, device)
        if _agree(answer, trial.answer or {}):
            continue
        if (values := _digests(part, trial.outputs)) == trial.values:
            raise ArgumentError(
                f"The frozen copy {member.name!r} no longer plays as it did. It reads something outside itself that "
                "has changed, such as a global or a class attribute. Keep that in an attribute of the learner, as in "
                "`self.epsilon`, so that each copy has its own."
            )
        _TRIALS[part] = replace(trial, answer=answer, values=values)  # Its user has changed it.


class _Watch(TorchFunctionMode):
    """Notes the use of the `learners` tensors, or of any weight that is being trained."""

    def __init__(self, learners: set[int]) -> None:
        super().__init__()
        self._learners, self.saw_weights = learners, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor | tuple) and not isinstance(result, torch.Size):  # Not a look at a device or size.
            for given in (*args, *(kwargs or {}).values()):
                for one in given if isinstance(given, list | tuple) else (given,):
                    self.saw_weights |= id(one) in self._learners or (isinstance(one, Parameter) and one.requires_grad)
        return result


def _answered(member: Member) -> dict[Module, _Trial]:
    trials = {part: _TRIALS.get(part) for part in playing_parts(member.policy).values()}
    return {part: trial for part, trial in trials.items() if trial and trial.answer is not None}


def _answer(part: Module, trial: _Trial, device: torch.device, watch: _Watch | None = None) -> Tensors:
    policy = BoundPolicy(part, device)
    policy.rows_change_where = "in a league, a tournament or an AgentEnv"
    with answers.same_conditions(0, InteractionType.RANDOM, policy.device, [part]), watch or contextlib.nullcontext():
        return answers.answer(policy, trial.question)


@contextlib.contextmanager
def _errors_of(member: Member) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"Raised by the frozen copy {member.name!r}, in a check that it stays as it is.")
        raise


def _agree(one: Tensors, other: Tensors) -> bool:
    return answers.difference([one], [other], same_device=True) is None


def _digests(part: Module, without: frozenset[str] = frozenset()) -> dict[str, bytes]:
    """A digest of each value that a league saves of a part, and of where its weights are."""
    values = {
        f"{path}/{key}": one for path, held in module_state.saved_attributes(part).items() for key, one in held.items()
    }
    values |= module_state.saved_weights(part) | {"": [weight.device for weight in part.parameters()]}
    return {path: _digest(value) for path, value in values.items() if path not in without}


def _digest(value: Any) -> bytes:
    if isinstance(value, Tensor):
        return hashlib.sha256(
            as_bytes(value.dequantize() if value.is_quantized else value.to_dense()).numpy().data
        ).digest()
    if isinstance(value, dict):
        return _digest(list(value.items()))
    if not isinstance(value, list | tuple):
        return repr(value).encode()
    is_generator = value and isinstance(value[0], str) and value[0] == "generator"  # Drawing from it is no change.
    return b"" if is_generator else b",".join(map(_digest, value))
