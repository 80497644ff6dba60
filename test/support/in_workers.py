"""Collectors with the policy in the workers, beside ones without. Both backends' tests use these."""

import itertools
import os
import signal

import torch
from helpers import assert_same

from marlenv import Collector, League, VectorEnv


class Marker(torch.nn.Module):
    """Plays by its mark and the turns that it has counted. Each row's result is exact, and depends on no other."""

    def __init__(self, mark=0):
        super().__init__()
        self.register_buffer("mark", torch.tensor(mark))

    def forward(self, agents):
        turns = agents.get("turns", torch.zeros(agents.shape, dtype=torch.int64))
        legal = agents["action_mask"]
        scores = (torch.arange(legal.shape[-1]) + (turns + self.mark)[..., None]) % legal.shape[-1] + 1
        agents["next", "turns"], agents["action"] = turns + 1, (scores * legal).argmax(-1)
        return agents.set("mark", self.mark.expand(agents.shape).to(torch.bfloat16))


def league():
    opponents = League(Marker(), self_play=0.2, seed=0)
    opponents.add("random", None), opponents.add("other", Marker(1))
    return opponents


def assert_as_without_workers(env, group, plain, batches=3, steps=7):
    """Random play, a group's policy and a league, one after the other in `env` and in its copy `plain`."""
    for make, lag in itertools.product([lambda: None, lambda: {group: Marker()}, league], [0, 1]):
        sizes = {"frames_per_batch": steps * env.num_envs, "total_frames": batches * steps * env.num_envs}
        ours = list(Collector(env, make(), policy_in_workers=True, lag=lag, **sizes))
        for batch, expected in zip(ours, Collector(plain, make(), **sizes), strict=True):
            assert_same(batch, expected)
            assert batch.names == [None, "time"]
        assert torch.cat(ours, 1)["next", "done"].any()
    assert_same(env.rollout(5), plain.rollout(5))


def assert_loss_is_as_before_the_batch(task, group, steps, **options):
    """A worker that a policy kills in mid-batch, against one that is killed between two batches."""
    with (
        VectorEnv(task, 4, num_workers=2, on_failure="restart", seed=0, **options) as env,
        VectorEnv(task, 4, num_workers=2, on_failure="restart", seed=0, reseed=options.get("reseed", True)) as plain,
    ):
        doomed, calls, marker = [], [], Marker()

        def policy(agents):
            if os.getpid() in doomed:
                calls.append(None)
                if len(calls) == steps:
                    os.kill(os.getpid(), signal.SIGKILL)
            return marker(agents)

        ours = iter(Collector(env, {group: policy}, frames_per_batch=4 * steps, policy_in_workers=True))
        theirs = iter(Collector(plain, {group: Marker()}, frames_per_batch=4 * steps))
        assert_same(next(ours), next(theirs))
        doomed.append(env.worker_pids[1])
        os.kill(plain.worker_pids[1], signal.SIGKILL)
        batch = next(ours)
        assert_same(batch, next(theirs))
        assert_same(next(ours), next(theirs))
        assert not batch["next", "failed"][:2].any()
        return batch
