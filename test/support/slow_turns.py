"""Turns and advantages, worked out one agent and one step at a time."""

from dataclasses import dataclass

import torch
from helpers import refused

from marlenv import AgentTransitions, agent_sequences, gae


@dataclass
class Turn:
    env: int
    agent: int
    first: int
    last: int
    reward: float
    done: bool
    terminated: bool
    failed: bool


def all_turns(batch, group):
    """Those of an `[envs, time]` batch. The last step of one that stays open lies past the batch."""
    mask, after, root = batch[group, "mask"], batch["next", group], batch["next"]
    rewards, masks, done, terminated = (
        after[name].flatten(2).tolist() for name in ("reward", "mask", "done", "terminated")
    )
    for env, first, agent in mask.nonzero().tolist():
        for last in range(first, batch.shape[1]):
            over = done[env][last][agent] or bool(root["done"][env, last])
            if over or masks[env][last][agent]:
                reward = sum(step[agent] for step in rewards[env][first : last + 1])
                failed = "failed" in root.keys() and bool(root["failed"][env, last])
                yield Turn(env, agent, first, last, reward, over, terminated[env][last][agent], failed)
                break
        else:
            yield Turn(env, agent, first, batch.shape[1], 0, False, False, False)


def closed_turns(batch, group):
    return [turn for turn in all_turns(batch, group) if turn.last < batch.shape[1] and not turn.failed]


def assert_gae(batch, group, gamma=0.9, lmbda=0.7):
    """A batch with open turns must be refused, and is taken once they are struck out."""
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
    settings, struck = {"gamma": gamma, "lmbda": lmbda, "after_death": "ignore"}, batch.clone()
    if still_open := [turn for turn in all_turns(batch, group) if turn.last == batch.shape[1]]:
        with refused(ValueError, "AgentTransitions", "team=True"):
            gae(batch, group, **settings)
    for turn in still_open:
        struck[group, "mask"][turn.env, turn.first, turn.agent] = False
    result = gae(struck, group, **settings)[group]
    batch[group, "valid"] = result["valid"]
    assert torch.equal(result["valid"], valid)
    torch.testing.assert_close(result["advantage"], advantage)
    torch.testing.assert_close(result["value_target"], (advantage + value) * valid)


def assert_transitions(batch, group, size):
    """Feed the batch in pieces of `size` steps. Every turn must come out once, whole."""
    place = torch.arange(batch[group].numel()).reshape(batch[group].shape)
    batch[group, "place"], batch["next", group, "place"] = place, place.clone()
    transitions = AgentTransitions(group, after_death="ignore")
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


def assert_transition_advantages(batch, group, size, gamma=0.9, lmbda=0.7):
    """As `assert_transitions`, after it and `assert_gae`. A chain takes in no turn that opens late in its piece."""
    value, next_value, place = batch[group, "state_value"], batch["next", group, "state_value"], batch[group, "place"]
    advantages, late, margin, turns = {}, {}, 0, list(all_turns(batch, group))
    for start in range(0, batch.shape[1], size):
        end = min(start + size, batch.shape[1])
        margin = max([margin] + [end - turn.first for turn in turns if start <= turn.first < end <= turn.last])
        late[start // size] = end - margin
    for turn in sorted(closed_turns(batch, group), key=lambda turn: -turn.first):
        own, following = (turn.env, turn.first, turn.agent), (turn.env, turn.last + 1, turn.agent)
        future = 0 if turn.terminated else next_value[turn.env, turn.last, turn.agent]
        advantages[own] = turn.reward + gamma * future - value[own]
        if not turn.done and turn.last + 1 < late[turn.last // size] and following in advantages:
            advantages[own] += gamma * lmbda * advantages[following]
    transitions = AgentTransitions(group, gamma=gamma, lmbda=lmbda, after_death="ignore")
    entries = torch.cat([transitions(part) for part in batch.split(size, 1)])
    torch.testing.assert_close(
        dict(zip(entries["place"].tolist(), entries["advantage"], strict=True)),
        {int(place[own]): advantage for own, advantage in advantages.items()},
    )
    torch.testing.assert_close(entries["value_target"], entries["advantage"] + entries["state_value"])


def assert_sequences(batch, group, length):
    """After `assert_transitions`, which numbers the places."""
    expected, place = [], batch[group, "place"]
    for env in range(batch.shape[0]):
        masks, starts = batch[group, "mask"][env].tolist(), batch["is_init"][env].flatten().tolist()
        for agent in range(place.shape[2]):
            room = 0
            for step, start in enumerate(starts):
                room = 0 if start else room
                if masks[step][agent]:
                    if not room:
                        expected.append([])
                    expected[-1].append((int(place[env, step, agent]), agent, start, True))
                    room = (room or length) - 1
    sequences = agent_sequences(batch, group, length)
    assert sequences.shape == (len(expected), length)
    columns = torch.stack([sequences[key].flatten(1) for key in ("place", "agent", "is_init", "filled")], -1)
    assert [[tuple(entry) for entry in sequence] for sequence in columns.tolist()] == [
        turns + [(0, turns[0][1], False, False)] * (length - len(turns)) for turns in expected
    ]
