"""A frozen copy does not follow the learner, before or after it is saved, unless it says so."""

import warnings
from collections import deque

import numpy as np
import pytest
import torch
from helpers import through_a_file
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

from marlenv import League

SEEN = torch.ones(1, 3)


class Loose(nn.Linear):
    """It has all kinds of values that a `state_dict` leaves out."""

    def __init__(self):
        super().__init__(3, 2)
        self.register_buffer("mean", torch.rand(3), persistent=False)
        self.heads, self.gain = [nn.Linear(2, 2)], torch.rand(2, requires_grad=True)
        self.shift, self.temperature = np.random.default_rng().random(2), float(torch.rand(()))

    def forward(self, seen):
        logits = self.heads[0](super().forward(seen - self.mean)) * self.gain + torch.from_numpy(self.shift)
        self.last = torch.distributions.Categorical(logits=logits / self.temperature)
        return self.last.logits


class Late(nn.Linear):
    """Its values appear or change shape only once it runs."""

    def __init__(self):
        super().__init__(3, 2)
        self.mean, self.history, self.table = None, [], TensorDict(shift=torch.rand(2))
        self.prior = torch.distributions.Normal(torch.rand(2), 1.0)

    def forward(self, seen):
        if self.mean is None:
            self.mean, self.pair = torch.rand(3), (1, np.float32(torch.rand(())))
            self.history.append(deque([float(torch.rand(()))], 3))
        return (
            self.prior.log_prob(super().forward(seen - self.mean))
            + self.table["shift"] * float(self.pair[1])
            + self.history[0][0]
        )


SOUND = {
    "late values": Late,
    "recurrent": lambda: TensorDictModule(nn.Sequential(nn.GRUCell(3, 2)), ["seen"], ["logits"]),
    "loose values": Loose,
    "lazy": lambda: nn.LazyLinear(2),
    "compiled": lambda: torch.compile(nn.Linear(3, 2), backend="eager"),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)),
    "in a TensorDictModule": lambda: TensorDictModule(Loose(), ["seen"], ["logits"]),
}


@pytest.mark.parametrize("kind", SOUND)
def test_a_copy_plays_the_same_after_training_and_in_a_league_with_another_learner(kind):
    league, resumed = League(SOUND[kind]()), League(SOUND[kind]())
    before = league["learner"](SEEN).detach()
    with warnings.catch_warnings(action="error", category=UserWarning):
        league.freeze("old")
        for weight in league["learner"].parameters():
            weight.data += torch.rand_like(weight)
        resumed.load_state_dict(through_a_file(league.state_dict()))
    assert not torch.equal(league["learner"](SEEN), before)
    for copy in league["old"], resumed["old"]:
        assert torch.equal(copy(SEEN), before)
        assert not copy(SEEN).requires_grad


def test_a_lazy_learner_can_be_frozen_and_saved_before_it_has_run():
    league, resumed = League(nn.LazyLinear(2)), League(nn.LazyLinear(2))
    league.freeze("untrained")
    resumed.load_state_dict(through_a_file(league.state_dict()))
    assert resumed["untrained"](SEEN).shape == (1, 2)


def test_a_copy_keeps_its_own_mode_when_it_is_loaded():
    league, resumed = (League(nn.Sequential(nn.Linear(3, 2), nn.Dropout())) for _ in range(2))
    league.freeze("old")
    league["old"].eval()
    resumed.load_state_dict(league.state_dict())
    assert [module.training for module in resumed["old"].modules()] == [False] * 3


def compiled_forward(network):
    network.forward = torch.compile(network.forward, backend="eager")
    return network


def hooked(network):
    outer = nn.Identity()
    outer.register_forward_hook(lambda module, seen, output: network(output))
    return outer


def in_a_method(network):
    class Outer(nn.Module):
        def forward(self, seen):
            return network(seen)

    return Outer()


@pytest.mark.parametrize(
    "wrap",
    [
        compiled_forward,
        hooked,
        in_a_method,
        lambda network: TensorDictModule(network.forward, ["seen"], ["logits"]),
        lambda network: TensorDictModule(lambda seen: seen @ network.weight.T, ["seen"], ["logits"]),
    ],
)
def test_weights_behind_a_function_get_a_warning(wrap):
    with pytest.warns(UserWarning, match="follows the training"):
        League(wrap(nn.Linear(3, 2))).freeze("old")
