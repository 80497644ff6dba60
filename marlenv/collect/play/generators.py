"""Seeding torch for a while, without disturbing what the rest of the program draws."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from marlenv.collect.play.reach import modules_in
from marlenv.data.transfer import CPU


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
