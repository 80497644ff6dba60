"""Policies whose module a worker can import, and would then build its own globals."""

import functools

import numpy as np
import torch

NETWORK = torch.nn.Linear(1, 1)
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
    return agents.set("score", network()(agents["observation"]))


class ByGlobalInMethod(torch.nn.Module):
    def forward(self, agents):
        return by_globals(agents)


class ByPropertyAndClass:
    shift = 0

    def __init__(self):
        self.unused = NOISE.random()

    @property
    def bias(self):
        return NETWORK.bias.round().long()

    def act(self, agents):
        return agents.set("action", (self.bias + self.shift).expand(agents.shape).clone())


class Noisy:
    def __call__(self, agents):
        return agents.set("noise", NOISE.random(agents.shape))
