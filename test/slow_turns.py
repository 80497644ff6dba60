"""Turns and advantages, worked out one agent and one row at a time."""

from dataclasses import dataclass

import torch

from marlenv import AgentTransitions, gae


@dataclass
class Turn:
    env: int
    agent: int
    first: int
    last: int
    reward: float
    done: bool
    terminated: bool


def closed_turns(batch, group):
    """Those of an `[envs, time]` batch."""
    mask, after, root = batch[group, "mask"], batch["next", group], batch["next"]
    rewards, masks, done, terminated = (
        after[name].flatten(2).tolist() for name in ("reward", "mask", "done", "terminated")
    )
    for env, first, agent in mask.nonzero().tolist():
        for last in range(first, batch.shape[1]):
            over = done[env][last][agent] or bool(root["done"][env, last])
            if over or masks[env][last][agent]:
                if "failed" not in root.keys() or not root["failed"][env, last]:
                    reward = sum(row[agent] for row in rewards[env][first : last + 1])
                    yield Turn(env, agent, first, last, reward, over, terminated[env][last][agent])
                break


def assert_gae(batch, group, gamma=0.9, lmbda=0.7):
    generator = torch.Generator().manual_seed(0)
    for step in (batch, batch["next"]):
        step[group, "state_value"] = torch.randn(step[group, "done"].shape, generator=generator)
    value, next_value = batch[group, "state_value"], batch["next", group, "state_value"]
    advantage, valid = torch.zeros_like(value), torch.zeros_like(value, dtype=torch.bool)
    for turn in sorted(closed_turns(batch, group), key=lambda turn: -turn.first):
        own = turn.env, turn.first, turn.agent
        future = 0 if turn.terminated else next_value[turn.env, turn.last, turn.agent]
        advantage[own], valid[own] = turn.reward + gamma * future - value[own], True
        if not turn.done and turn.last + 1 < batch.shape[1]:
            advantage[own] += gamma * lmbda * advantage[turn.env, turn.last + 1, turn.agent]
    result = gae(batch, group, gamma=gamma, lmbda=lmbda)[group]
    assert torch.equal(result["valid"], valid)
    torch.testing.assert_close(result["advantage"], advantage)
    torch.testing.assert_close(result["value_target"], (advantage + value) * valid)


def assert_transitions(batch, group, size):
    """Feed the batch in pieces of `size` rows. Every turn must come out once, whole."""
    place = torch.arange(batch[group].numel()).reshape(batch[group].shape)
    batch[group, "place"], batch["next", group, "place"] = place, place.clone()
    transitions = AgentTransitions(group)
    entries = torch.cat([transitions(piece) for piece in batch.split(size, 1)])
    keys = ["place", "agent", *(("next", name) for name in ("place", "reward", "done", "terminated"))]
    assert sorted(zip(*(entries[key].flatten().tolist() for key in keys), strict=True)) == sorted(
        (
            int(place[t.env, t.first, t.agent]),
            t.agent,
            int(place[t.env, t.last, t.agent]),
            t.reward,
            t.done,
            t.terminated,
        )
        for t in closed_turns(batch, group)
    )
    assert torch.equal(entries["action"], batch[group, "action"].flatten(0, 2)[entries["place"]])
