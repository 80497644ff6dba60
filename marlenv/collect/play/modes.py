"""What is in force while policies play: the modes of the calling thread, and torch's generators."""

import contextlib
import contextvars
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from tensordict.nn import InteractionType, set_interaction_type
from tensordict.nn.probabilistic import interaction_type

from marlenv.collect.play.introspection import modules_in
from marlenv.data.transfer import CPU

# Older releases of tensordict, such as the 0.11 that BenchMARL needs, have one interaction type for all threads.
_THIS_THREAD = {"thread_local": True} if "thread_local" in inspect.signature(set_interaction_type).parameters else {}

is_scoring = contextvars.ContextVar("is_scoring", default=False)
call_hook = contextvars.ContextVar[Callable[..., None] | None]("call_hook", default=None)
"""A function that is called before each call of a policy, with it and the arguments of its `BoundPolicy`."""


def exploring(kind: InteractionType | None = None) -> contextlib.AbstractContextManager[Any]:
    """Run TorchRL's actors under `kind`. By default they sample, unless the caller has set an interaction type."""
    context: contextlib.AbstractContextManager[Any] = set_interaction_type(
        kind or interaction_type() or InteractionType.RANDOM, **_THIS_THREAD
    )
    return context


@contextlib.contextmanager
def before_each_call(note: Callable[..., None]) -> Iterator[None]:
    """Make `note` the `call_hook`."""
    token = call_hook.set(note)
    try:
        yield
    finally:
        call_hook.reset(token)


@contextlib.contextmanager
def scoring() -> Iterator[None]:
    """Say that games are played only for their results, so no loss will see their steps."""
    token = is_scoring.set(True)
    try:
        yield
    finally:
        is_scoring.reset(token)


class OwnGenerators:
    """States of torch's generators, on the CPU, torch's default device, and those of an env and its `policies`."""

    def __init__(self, seed: int, env_device: torch.device, policies: Iterable[Any]) -> None:
        modules = (module for policy in policies for module in modules_in(policy))
        weights = (tensor for module in modules for tensor in (*module.parameters(False), *module.buffers(False)))
        used = {env_device, torch.get_default_device(), *(tensor.device for tensor in weights)}
        self._devices = [device for device in used if device.type not in ("cpu", "meta")]
        self._seed = seed % 2**64
        self._states: list[torch.Tensor] | None = None

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Draw from these, going on from their last use, and then put the program's own back."""
        outer = self._read()
        try:
            self._start() if self._states is None else self._write(self._states)
            yield
            self._states = self._read()
        finally:
            self._write(outer)

    def _start(self) -> None:
        if self._devices and all(torch.get_device_module(device).device_count() == 1 for device in self._devices):
            torch.manual_seed(self._seed)  # With more devices, this would seed those that are not put back.
        else:
            self._write([torch.Generator(one).manual_seed(self._seed).get_state() for one in (CPU, *self._devices)])

    def _read(self) -> list[torch.Tensor]:
        return [torch.get_rng_state(), *(torch.get_device_module(one).get_rng_state(one) for one in self._devices)]

    def _write(self, states: list[torch.Tensor]) -> None:
        torch.set_rng_state(states[0])
        for device, state in zip(self._devices, states[1:], strict=True):
            torch.get_device_module(device).set_rng_state(state, device)
