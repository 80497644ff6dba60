"""Policies whose module a worker can import, and would then build its own globals."""

import functools

import torch

NETWORK = torch.nn.Linear(1, 1)
SHIFT = 0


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
        return agents.set("score", NETWORK(agents["observation"]))
