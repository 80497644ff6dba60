"""TorchRL's actors sample wherever they play, unless the caller says otherwise."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tensordict.nn import TensorDictModule, set_interaction_type
from tensordict.nn.probabilistic import interaction_type
from torchrl.modules import MaskedCategorical, ProbabilisticActor

from marlenv import League, PettingZooEnv
from marlenv.interop.gymnasium import AgentEnv


def even_actor():
    logits = TensorDictModule(lambda mask: torch.zeros(mask.shape), ["action_mask"], ["logits"])
    keys = {"logits": "logits", "mask": "action_mask"}
    return ProbabilisticActor(logits, in_keys=keys, distribution_class=MaskedCategorical, return_log_prob=True)


def in_a_rollout(policy):
    return set(
        PettingZooEnv("rps_v2", max_cycles=40).rollout(40, {"player": policy})["player", "action"][:, 1].tolist()
    )


def in_a_league(policy):
    return set(PettingZooEnv("rps_v2", max_cycles=40).rollout(40, League(policy))["player", "action"][:, 1].tolist())


def as_an_opponent(policy):
    env = AgentEnv("rps_v2", "player_0", policy, max_cycles=40)
    env.reset(seed=0)
    return {int(env.step(0)[0]) for _ in range(40)}  # A player observes the other's last move.


@pytest.mark.parametrize("moves", [in_a_rollout, in_a_league, as_an_opponent])
def test_an_actor_samples_unless_the_caller_has_set_an_interaction_type(moves):
    torch.manual_seed(0)
    assert moves(even_actor()) == {0, 1, 2}
    assert interaction_type() is None
    with set_interaction_type("deterministic"):
        assert moves(even_actor()) == {0}


def test_a_rollout_sets_no_interaction_type_for_other_threads():
    playing, looked = threading.Event(), threading.Event()

    def waiting(agents):
        playing.set()
        looked.wait(30)
        return even_actor()(agents)

    with ThreadPoolExecutor(1) as threads:
        moves = threads.submit(in_a_rollout, waiting)
        playing.wait(30)
        seen = interaction_type()
        with set_interaction_type("deterministic"):
            looked.set()
            assert len(moves.result()) > 1
    assert seen is None
