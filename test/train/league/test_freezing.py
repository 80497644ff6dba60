"""A frozen copy does not follow the learner, before or after it is saved, and does not change as it plays."""

import copy
import functools
import pickle
import warnings
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from envs import Together
from helpers import refused, through_a_file
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

from marlenv import Collector, League, VectorEnv
from marlenv.train.league.members import Member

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


class Ensemble(nn.Module):
    """It has a Module on the meta device."""

    def __init__(self):
        from torchrl.modules import MultiAgentMLP

        super().__init__()
        self.network = MultiAgentMLP(3, 2, 1, centralized=False, share_params=True, depth=1, num_cells=2)

    def forward(self, seen):
        return self.network(seen)


class Viewing(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.features = torch.rand(1, 4)
        self.newest, self.settings = self.features[:, :3], SimpleNamespace(gain=float(torch.rand(())))

    def forward(self, seen):
        self.newest.copy_(seen)
        self.features.mul_(torch.tensor([2, 2, 2, 1]))
        return super().forward(self.features) * self.settings.gain


SOUND = {
    "MultiAgentMLP": Ensemble,
    "a view": Viewing,
    "scripted": lambda: torch.jit.trace(nn.Linear(3, 2), SEEN),
    "data parallel": lambda: nn.DataParallel(nn.Linear(3, 2)),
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
    for frozen in league["old"], resumed["old"]:
        assert torch.equal(frozen(SEEN), before)
        assert not frozen(SEEN).requires_grad


def test_a_lazy_learner_can_be_frozen_and_saved_before_it_has_run():
    league, resumed = League(nn.LazyLinear(2)), League(nn.LazyLinear(2))
    league.freeze("untrained")
    resumed.load_state_dict(through_a_file(league.state_dict()))
    assert resumed["untrained"](SEEN).shape == (1, 2)


def test_a_copy_is_in_eval_mode_and_keeps_a_mode_that_it_is_given_when_it_is_loaded():
    league, resumed = (League(nn.Sequential(nn.Linear(3, 2), nn.Dropout())) for _ in range(2))
    league.freeze("old")
    league["old"][1].train()
    resumed.load_state_dict(league.state_dict())
    assert [module.training for module in resumed["old"].modules()] == [False, False, True]
    assert all(module.training for module in league["learner"].modules())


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


def reading(function):
    return TensorDictModule(function, ["seen"], ["logits"])


@pytest.mark.parametrize(
    "wrap",
    [
        compiled_forward,
        hooked,
        lambda network: reading(network.forward),
        lambda network: reading(lambda seen: network(seen)),
        lambda network: reading(lambda seen, own=network: own(seen)),
        lambda network: reading(lambda seen: seen @ network.weight.T),
        lambda network: reading(functools.partial(nn.functional.linear, weight=network.weight)),
    ],
)
def test_weights_behind_a_function_are_copied_saved_and_pickled(wrap):
    league, resumed = League(wrap(network := nn.Linear(3, 2))), League(wrap(nn.Linear(3, 2)))
    before = league["learner"](SEEN).detach()
    league.freeze("old")
    network.weight.data += 1
    resumed.load_state_dict(through_a_file(league.state_dict()))
    assert not torch.equal(league["learner"](SEEN), before)
    pickled = pickle.loads(pickle.dumps(league._state.current.members[1])).policy  # The learner has a lambda.
    for frozen in league["old"], resumed["old"], copy.deepcopy(league)["old"], pickled:
        assert torch.equal(frozen(SEEN), before)
        assert not frozen(SEEN).requires_grad


def test_a_state_that_lacks_the_weights_behind_a_function_is_refused():
    network = nn.Linear(3, 2)
    (league := League(reading(lambda seen: network(seen)))).freeze("old")
    saved = league.state_dict()["pool"]["old"] | {"attributes": [{}]}  # As earlier releases saved it.
    with refused(ValueError, "'old'", "the learner's latest"):
        Member.restored("old", saved, league["learner"], {})


def test_a_state_with_values_that_the_learner_has_no_place_for_is_refused():
    league, resumed = League(nn.Linear(3, 2)), League(nn.Linear(3, 2))
    league["learner"].extras = [nn.Linear(1, 1)]
    league.freeze("old")
    with refused(ValueError, "extras", "run it once"):
        resumed.load_state_dict(league.state_dict())


NETWORK, SETTINGS = nn.Linear(3, 2), {"gain": 1.0}


def through_a_global(seen):
    return NETWORK(seen)


class ThroughAGlobal(nn.Module):
    def forward(self, seen):
        return NETWORK(seen)


def in_a_set(network):
    (outer := nn.Identity()).networks = {network}
    return outer


@pytest.mark.parametrize(
    "learner", [in_a_method(NETWORK), ThroughAGlobal(), reading(through_a_global), in_a_set(NETWORK)]
)
def test_weights_that_a_copy_would_share_or_not_save_are_refused(learner):
    league = League(learner)
    with refused(ValueError, "weights", "submodule"):
        league.freeze("old")
    assert league.names == ["learner"]


class Player(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gain = nn.BatchNorm1d(3), 1.0

    def forward(self, agents):
        self.last = self.score(self.norm(torch.rand(len(agents), 3))) * self.gain
        return agents.set("action", self.last.argmax(-1)).set("logits", self.last)

    def score(self, features):
        return features


class Borrowing(Player):
    def score(self, features):
        return NETWORK(features)


class Decaying(Player):
    def score(self, features):
        self.gain *= 0.9
        return features


class Scheduled(Player):
    def score(self, features):
        return features * SETTINGS["gain"]


def against_a_copy(learner, env=None, **options):
    (league := League(learner, learner_teams=[0])).freeze("old")
    return league, iter(Collector(env or VectorEnv(Together, 4, length=50), league, frames_per_batch=8, **options))


def test_a_copy_does_not_change_as_it_plays_but_its_user_may_change_it():
    league, batches = against_a_copy(Player())
    next(batches), next(batches)
    league["old"].gain = 2.0
    next(batches), next(batches)
    assert league["learner"].norm.running_mean.all()
    assert not league["old"].norm.running_mean.any()


def test_the_checks_of_a_copy_draw_none_of_the_programs_random_numbers():
    def actions(frozen):
        torch.manual_seed(0)
        league = League(Player(), learner_teams=[0])
        league.freeze("old") if frozen else league.add("old", Player().eval())
        batches = Collector(VectorEnv(Together, 4), league, frames_per_batch=8, total_frames=24)
        return torch.cat(list(batches), 1)["a", "action"]

    assert torch.equal(actions(True), actions(False))


@pytest.mark.parametrize(("learner", "words"), [(Borrowing, "not its own"), (Decaying, "changes itself")])
def test_a_copy_that_would_not_stay_as_it_is_is_refused_before_it_plays(learner, words):
    league, batches = against_a_copy(learner())
    with refused(ValueError, "'old'", words):
        next(batches)
    assert league["old"].gain == 1


def test_a_copy_that_follows_a_global_is_refused_once_that_changes(monkeypatch):
    _, batches = against_a_copy(Scheduled())
    next(batches), next(batches)
    monkeypatch.setitem(SETTINGS, "gain", 0.5)
    with refused(ValueError, "'old' no longer plays as it did", "self.epsilon"):
        next(batches)


@pytest.mark.slow
def test_a_copy_is_checked_when_it_plays_in_the_workers_too(monkeypatch):
    with VectorEnv(Together, 4, length=50, num_workers=1) as env:
        _, batches = against_a_copy(Scheduled().eval(), env, policy_in_workers=True)
        next(batches), next(batches)
        monkeypatch.setitem(SETTINGS, "gain", 0.5)
        with refused(ValueError, "'old' no longer plays as it did"):
            next(batches)
