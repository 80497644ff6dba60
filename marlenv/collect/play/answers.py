"""Asking a policy about real inputs under fixed conditions, and comparing two policies' answers."""

import contextlib
import random
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict.nn import InteractionType
from torch import Tensor

from marlenv.collect.play.modes import OwnGenerators, exploring
from marlenv.collect.play.policy import BoundPolicy
from marlenv.data.tensors import Tensors
from marlenv.data.transfer import CPU, move

Answer = Tensors | str
"""What a policy wrote, or the error that it raised."""

_MOST_BYTES = 1 << 20  # Of one question.


class Question(NamedTuple):
    """The arguments of one call of a `BoundPolicy`."""

    inputs: Tensors
    state: Tensors
    batch_size: Sequence[int]
    group_sizes: Mapping[str, int]

    @property
    def rows(self) -> int:
        """The number of agents that it is about."""
        return torch.Size(self.batch_size).numel() * max(sum(self.group_sizes.values()), 1)

    def is_like(self, other: "Question") -> bool:
        """Whether the inputs of both have the same keys and widths, as those of one group have."""
        ours, theirs = ({key: one.shape[1:] for key, one in own.inputs.items()} for own in (self, other))
        return ours == theirs

    def copy(self, rows: slice = slice(None)) -> "Question":
        """A copy of these rows."""
        inputs, state = (
            {key: one[rows].clone(memory_format=torch.contiguous_format) for key, one in own.items()}
            for own in (self.inputs, self.state)
        )
        size = (len(range(self.batch_size[0])[rows]), *self.batch_size[1:])
        return Question(inputs, state, size, dict(self.group_sizes))

    def thinned(self, rows: int) -> "Question":
        """About so many of its agents' rows, from all over it."""
        size = sum(one.nbytes for one in (self.inputs | self.state).values())
        stride = max(self.rows // rows, size // _MOST_BYTES)
        return self.copy(slice(None, None, max(min(stride, self.batch_size[0] // 2), 1)))


def answers(policy: Any, questions: list[Question], seed: int, exploration: InteractionType) -> list[Answer]:
    """What a copy, which is on the CPU, answers."""
    with same_conditions(seed, exploration, CPU):
        return answer_all(policy, questions, CPU)


def difference(original: list[Answer], copy: list[Answer], same_device: bool) -> str | None:
    """How two lists of answers differ by more than rounding, if they do.

    Another number of threads rounds otherwise, and another device more so. That can also tip a close choice, so one
    row in a hundred may differ altogether, or across devices one in twenty and at least one.
    """
    rows = strays = 0
    for ours, theirs in zip(original, copy, strict=True):
        if isinstance(ours, str) or isinstance(theirs, str):
            if isinstance(ours, str) and isinstance(theirs, str):
                continue
            return f"only the original raises {ours}" if isinstance(ours, str) else f"only the copy raises {theirs}"
        if odd := [
            key for key in ours | theirs if key not in ours or key not in theirs or ours[key].shape != theirs[key].shape
        ]:
            return f"they differ in the presence or shape of {odd[0]}"
        count = max((len(one) for one in ours.values() if one.ndim), default=0)
        rows, far = rows + count, set[int]()
        for key, one in ours.items():
            if found := _far_rows(one, theirs[key], 1e-4 if same_device else 1e-2):
                far, where = far | found, key
        strays += len(far)
    return f"they differ in {where}" if strays > (rows // 100 if same_device else max(rows // 20, rows > 2)) else None


def _far_rows(ours: Tensor, theirs: Tensor, tolerance: float) -> set[int]:
    if ours.dtype == theirs.dtype and torch.equal(ours, theirs):
        return set()
    if ours.is_floating_point():
        tolerance = max(tolerance, 4 * torch.finfo(ours.dtype).eps)
        ours, theirs = ours.double(), theirs.double()
        # A sum is rounded at the size of its terms, for which the key's usual size stands. Masked logits are huge.
        usual = ours.abs().where(ours.abs() < 1e6, 0).mean().item()
        far = ~torch.isclose(ours, theirs, tolerance, tolerance * max(usual, 1e-2), equal_nan=True)
    else:
        far = ours != theirs
    return set((far if far.ndim else far[None]).nonzero()[:, 0].tolist())


def answer(policy: BoundPolicy, question: Question) -> Tensors:
    """What a policy writes for one question, on the CPU. It gets a copy of the inputs."""
    inputs, state, batch_size, group_sizes = question.copy()
    written = policy(move(inputs, policy.device), move(state, policy.device), batch_size, group_sizes)
    return move({key: one.detach().clone() for key, one in written.items() if not one.is_meta}, CPU)


@contextlib.contextmanager
def same_conditions(
    seed: int, exploration: InteractionType, device: torch.device, policies: Iterable[Any] = ()
) -> Iterator[None]:
    """Seed torch, NumPy and Python, compile nothing and cast nothing. Then put the program's own settings back."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        random.seed(seed)
        np.random.seed(seed % 2**32)
        stack.enter_context(OwnGenerators(seed, device, policies).in_use())
        stack.enter_context(torch.no_grad())
        stack.enter_context(exploring(exploration))
        for kind in {"cpu", device.type}:
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        if "torch._dynamo" in sys.modules:  # Otherwise nothing is compiled, and importing it takes seconds.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def answer_all(policy: Any, questions: list[Question], device: torch.device) -> list[Answer]:
    """The `answer` to each question, or its error."""
    bound, found = BoundPolicy(policy, device), list[Answer]()
    for question in questions:
        try:
            found.append(answer(bound, question))
        except Exception as error:
            found.append(repr(error))
    return found
