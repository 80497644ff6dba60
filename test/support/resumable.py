"""A small training script that saves after each batch: resumable.py TASK WORKERS CHECKPOINT [BATCH TO DIE IN]."""

import os
import signal
import sys
from pathlib import Path

import torch
from released import digest

from marlenv import AgentTransitions, Collector, EpisodeStats, VectorEnv

task, workers, checkpoint, *fatal = sys.argv[1:]
torch.manual_seed(0)
cell, head = torch.nn.GRUCell(18, 8), torch.nn.Linear(8, 9)
network = torch.nn.ModuleList([cell, head])
optimizer = torch.optim.Adam(network.parameters(), 0.01)


def choose(players):
    boards = players["observation", "observation"].reshape(-1, 18).float()
    memory = cell(boards, players.get("memory", torch.zeros(len(boards), 8)).reshape(-1, 8)).reshape(*players.shape, 8)
    return memory, torch.distributions.Categorical(logits=head(memory).masked_fill(~players["action_mask"], -1e9))


def policy(players):
    players["next", "memory"], choice = choose(players)
    return players.set("action", choice.sample())


seed = None if Path(checkpoint).exists() else 3
groups = {"x": ["player_1"], "o": ["player_2"]}
with VectorEnv(task, 6, num_workers=int(workers), group_map=groups, seed=seed, reseed=True) as env:
    collector = Collector(env, {"x": policy}, frames_per_batch=30, total_frames=240)
    transitions, stats = AgentTransitions("x"), EpisodeStats()
    parts = [network, optimizer, collector, transitions, stats]
    if Path(checkpoint).exists():
        *states, generator = torch.load(checkpoint)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
        torch.set_rng_state(generator)
    for index, batch in enumerate(collector):
        turns = transitions(batch)
        optimizer.zero_grad()
        (-choose(turns)[1].log_prob(turns["action"]) * turns["next", "reward"][:, 0]).mean().backward()
        optimizer.step()
        if [str(index)] == fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        print(digest(batch, turns, stats(batch)), head.weight.sum().item(), flush=True)
        torch.save([*(part.state_dict() for part in parts), torch.get_rng_state()], checkpoint)
