"""Evaluations and other collectors on the env that a `Collector` is using."""

import contextlib
import itertools
import os
import signal
from functools import partial

import numpy as np
import pytest
import torch
from batched_envs import Clock
from envs import Dice
from helpers import assert_same, refused

from marlenv import Collector, League, PettingZooEnv, VectorEnv, evaluate, tournament


class Player(torch.nn.Module):
    """Samples its moves, by how many turns it has had. In training mode it also counts its calls."""

    def __init__(self):
        super().__init__()
        self.dropout, self.fixed = torch.nn.Dropout(), torch.nn.Dropout().eval()
        self.register_buffer("fails", torch.tensor(False))

    def forward(self, players):
        if self.fails and not self.training:
            raise KeyboardInterrupt
        turns = players.get("turns", torch.zeros(*players.shape, 1))
        players["next", "turns"] = turns + 1
        likes = (torch.arange(9) + turns) % 9 + 1 + 4 * self.dropout(torch.rand(*players.shape, 9))
        return players.set("action", (players["action_mask"] * likes).argmax(-1))


def train(env, between, with_league=True, **options):
    torch.manual_seed(0)
    policy = {"player": (player := Player())}
    if with_league:
        policy = League(player, seed=0)
        policy.freeze("first"), policy.add("random", None)
    env.set_seed(0)
    collector, batches = Collector(env, policy, frames_per_batch=4 * env.batch_size.numel(), **options), []
    between(env, policy, player)
    for batch in itertools.islice(collector, 5):
        batches.append(batch)
        if with_league and len(batches) == 2:
            policy.remove("first")
        between(env, policy, player)
    joined = torch.cat(batches, -1)
    joined["collector", "traj_ids"] -= joined["collector", "traj_ids"].min()
    return joined


def disturb(env, policy, player):
    evaluate(env, policy, episodes=3, seed=0), evaluate(env, policy, episodes=3)
    tournament(env, {"player": player, "random": None}, episodes=2)
    player.fails.fill_(True)
    with pytest.raises(KeyboardInterrupt):
        evaluate(env, {"player": player}, episodes=3)
    player.fails.fill_(False)
    assert [module.training for module in player.modules()] == [True, True, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "with_league", "options"),
    [
        (partial(PettingZooEnv, "tictactoe_v3"), False, {}),
        (partial(VectorEnv, "tictactoe_v3", 2, on_failure="restart"), True, {}),
        (partial(VectorEnv, "fast/tictactoe_v3", 3, reseed=False), True, {}),
        (partial(VectorEnv, "tictactoe_v3", 2, num_workers=1), True, {"policy_in_workers": True, "lag": 1}),
    ],
)
def test_training_goes_on_exactly_as_without_evaluations(make, with_league, options):
    with make() as env:
        assert_same(train(env, disturb, with_league, **options), train(env, lambda *_: None, with_league, **options))


def test_a_worker_that_is_lost_in_an_evaluation_costs_training_nothing():
    with VectorEnv(Dice, 2, num_workers=1, on_failure="restart", seed=0) as env:
        batches, victims = iter(Collector(env, frames_per_batch=6)), env.worker_pids
        expected = iter(Collector(VectorEnv(Dice, 2, on_failure="restart", seed=0), frames_per_batch=6))

        def policy(agents):
            while victims:
                os.kill(victims.pop(), signal.SIGKILL)
            return env.rand_action(agents)

        for _ in range(3):
            assert_same(next(batches), next(expected))
            evaluate(env, policy, episodes=2)


def openings(data):
    return data["a", "observation"][data["is_init"][..., 0]][:, 0, 0].tolist()


@pytest.mark.parametrize("reseed", [True, False])
def test_play_after_a_seeded_evaluation_does_not_repeat_itself(reseed):
    env, seen = VectorEnv(Dice, 2, seed=1, reseed=reseed), []
    for _ in range(4):
        evaluate(env, episodes=2, seed=0)
        seen += openings(env.rollout(1))
    assert len(set(seen)) == 8


def test_evaluations_without_a_seed_play_other_games_than_each_other_and_than_training():
    env, seen = VectorEnv(Dice, 2, seed=1), []

    def policy(agents):
        seen.extend(openings(agents))
        return env.rand_action(agents)

    for _ in Collector(env, policy, frames_per_batch=6, total_frames=18):
        evaluate(env, policy, episodes=2), evaluate(env, policy, episodes=2)
    assert len(set(seen)) == len(seen) > 30


@pytest.mark.parametrize(("task", "reseed"), [(Dice, False), (partial(Clock, restorable=False), True)])
def test_games_that_cannot_be_saved_are_refused_until_training_is_over(task, reseed):
    envs = [VectorEnv(task, 2, seed=0, reseed=reseed) for _ in "12"]
    collectors = [Collector(env, frames_per_batch=50, total_frames=100) for env in envs]
    one, other = map(iter, collectors)
    next(one), next(other)
    with refused(RuntimeError, "second env"):
        evaluate(envs[0], episodes=2)
    assert_same(next(one), next(other))
    assert len(evaluate(envs[0], episodes=2)) == 2


def test_games_that_do_not_repeat_are_refused_before_the_evaluation_starts():
    class Noisy(Dice):
        noise = np.random.default_rng(0)

        def reset(self, seed=None, options=None):
            return super().reset(int(self.noise.integers(10**6)), options)

    next(iter(collector := Collector(env := VectorEnv(Noisy, 2), frames_per_batch=2)))
    with refused(RuntimeError, "second env"):
        evaluate(env, lambda _: pytest.fail("It was played."), episodes=2)
    assert next(iter(collector))["is_init"].all()


def test_a_state_taken_during_an_evaluation_has_the_seeds_of_training():
    env, states = VectorEnv(Dice, 2, seed=0), []
    next(iter(collector := Collector(env, frames_per_batch=2)))
    before = collector.state_dict(games=False)
    with contextlib.suppress(ZeroDivisionError):
        evaluate(env, lambda _: states.append(collector.state_dict()) or 1 / 0, episodes=2, seed=5)
    assert states[0]["streams"] == before["streams"]


def test_the_collectors_of_one_env_number_their_episodes_together():
    env = VectorEnv(Clock, 2)
    one, other = (iter(Collector(env, frames_per_batch=2)) for _ in "12")
    numbers = [next(batches)["collector", "traj_ids"][:, 0].tolist() for batches in (one, other, one)]
    assert numbers == [[0, 1], [2, 3], [4, 5]]
