"""The modes that policies play in. Each holds for the thread that sets it."""

import contextlib
import contextvars
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from tensordict.nn import InteractionType, set_interaction_type
from tensordict.nn.probabilistic import interaction_type

# Older releases of tensordict, such as the 0.11 that BenchMARL needs, have one interaction type for all threads.
_THIS_THREAD = {"thread_local": True} if "thread_local" in inspect.signature(set_interaction_type).parameters else {}

is_scoring = contextvars.ContextVar("is_scoring", default=False)
witness = contextvars.ContextVar[Callable[..., None] | None]("witness", default=None)
"""What is shown each call of a policy beforehand: the policy, and the arguments of its `BoundPolicy`."""


def exploring(kind: InteractionType | None = None) -> contextlib.AbstractContextManager[Any]:
    """Run TorchRL's actors under `kind`. By default they sample, unless the caller has set an interaction type."""
    context: contextlib.AbstractContextManager[Any] = set_interaction_type(
        kind or interaction_type() or InteractionType.RANDOM, **_THIS_THREAD
    )
    return context


@contextlib.contextmanager
def witnessed(note: Callable[..., None]) -> Iterator[None]:
    """Make `note` the `witness`."""
    token = witness.set(note)
    try:
        yield
    finally:
        witness.reset(token)


@contextlib.contextmanager
def scoring() -> Iterator[None]:
    """Say that games are played only for their results, so no loss will see their steps."""
    token = is_scoring.set(True)
    try:
        yield
    finally:
        is_scoring.reset(token)
