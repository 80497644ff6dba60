"""Policies whose module a worker can import, and would then build its own globals."""

import functools
import types

import numpy as np
import torch
from importable_config import NETWORK

SHIFT = 0
NOISE = np.random.default_rng(0)


def _score():
    return NETWORK.bias.round().long() + SHIFT


@torch.no_grad()
def by_globals(agents):
    return agents.set("action", _score().expand(agents.shape).clone())


@functools.cache
def network():
    return torch.nn.Linear(1, 1)


def by_cache(agents):
    return by_zeros(agents).set("score", network()(agents["observation"].float()))


def by_zeros(agents):
    return agents.set("action", torch.zeros(agents.shape, dtype=torch.int64))


@functools.cache
def settings():
    return types.SimpleNamespace(epsilon=1.0)


class Shifted:
    def __init__(self):
        self.value = SHIFT


class ByGlobalInMethod(torch.nn.Module):
    def forward(self, agents):
        return by_globals(agents)


class ByPropertyAndClass:
    shift = 0

    @property
    def bias(self):
        return NETWORK.bias.round().long()

    def act(self, agents):
        return agents.set("action", (self.bias + self.shift).expand(agents.shape).clone())


class Noisy:
    def __call__(self, agents):
        return by_zeros(agents).set("noise", NOISE.random(agents.shape))
