"""Recurrent PPO on a turn-based game that cannot be won without memory, beside the same network without any.

python examples/recurrent_recall.py [--seed 0] [--frames 250000] [--out results]
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from gymnasium import spaces
from torch import nn
from tqdm import tqdm

from marlenv import AgentTransitions, BatchedEnv, Collector, EpisodeStats, VectorEnv, agent_sequences, evaluate

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--frames", type=int, default=250_000)
parser.add_argument("--out", type=Path, default=Path("results"))
args = parser.parse_args()
torch.manual_seed(args.seed)
torch.set_num_threads(1)

CARDS, TURNS, MEMORY = 4, 4, 32


class Recall(BatchedEnv):
    """Two players take turns, and see a random card on each. On its last, a player earns 1 for naming its first."""

    def __init__(self):
        seen = spaces.Box(0, 1, (CARDS + TURNS,))  # The card and the number of the turn, each one-hot.
        arrays = {"first_cards": np.zeros(2, int), "moves": 0}
        super().__init__(["player_0", "player_1"], seen, spaces.Discrete(CARDS), arrays=arrays, turn_based=True)

    def reset(self, ids, options):
        self.moves[ids] = 0
        self.deal(ids)

    def step(self, ids):
        mover, on_last_turn = self.turn[ids], self.moves[ids] // 2 == TURNS - 1
        self.reward[ids, mover] = on_last_turn & (self.action[ids, mover] == self.first_cards[ids, mover])
        self.moves[ids] += 1
        over = self.moves[ids] == 2 * TURNS
        self.terminated[ids[over]] = True
        self.deal(ids[~over])

    def deal(self, ids):
        turn, mover = np.divmod(self.moves[ids], 2)
        card = self.integers(ids, CARDS)
        self.first_cards[ids, mover] = np.where(turn == 0, card, self.first_cards[ids, mover])
        self.turn[ids], self.observation[ids] = mover, 0
        self.observation[ids, mover, card] = self.observation[ids, mover, CARDS + turn] = 1


class Player(nn.Module):
    def __init__(self, remembers):
        super().__init__()
        self.remembers = remembers
        self.cell, self.head = nn.GRUCell(CARDS + TURNS, MEMORY), nn.Linear(MEMORY, CARDS + 1)

    def think(self, seen, memory):
        """The choice of card, the value and the next memory, for any batch of players."""
        memory = self.cell(seen.flatten(0, -2), memory.flatten(0, -2) * self.remembers).reshape(memory.shape)
        logits, value = self.head(memory).split(CARDS, -1)
        return torch.distributions.Categorical(logits=logits, validate_args=False), value, memory

    def forward(self, players):
        # marlenv keeps the new memory only for the player that acts, and clears it at a reset.
        memory = players.get("memory", torch.zeros(*players.shape, MEMORY))
        choice, players["state_value"], players["next", "memory"] = self.think(players["observation"], memory)
        players["action"] = choice.sample()
        return players.set("log_prob", choice.log_prob(players["action"]))


def learn(player, optimizer, transitions, batch):
    after = batch["next", "player"]
    with torch.no_grad():
        after["state_value"] = player.think(after["observation"], after["memory"])[1]
    # Each sequence is consecutive turns of one player, so the cell can be run along it.
    sequences = agent_sequences(transitions(batch), length=TURNS)
    for _ in range(4):
        memory, losses = sequences["memory"][:, 0], []
        for turns in sequences.unbind(1):
            choice, value, memory = player.think(turns["observation"], memory)
            ratio, advantage = (choice.log_prob(turns["action"]) - turns["log_prob"]).exp(), turns["advantage"][:, 0]
            gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            loss = (value - turns["value_target"])[:, 0].square() - gain - 0.01 * choice.entropy()
            losses.append(loss[turns["filled"]])
        optimizer.zero_grad()
        torch.cat(losses).mean().backward()
        optimizer.step()


plt.figure(figsize=(5, 3.2), layout="constrained")
results = {}
for name, remembers in (("with memory", True), ("without", False)):
    player, env = Player(remembers), VectorEnv(Recall, 256, seed=args.seed)
    optimizer, stats, curve = torch.optim.Adam(player.parameters(), 0.01), EpisodeStats(), []
    transitions = AgentTransitions("player", gamma=1.0, lmbda=0.9)
    collector = Collector(env, {"player": player}, frames_per_batch=256 * 2 * TURNS, total_frames=args.frames)
    for index, batch in enumerate(tqdm(collector, desc=name, unit="batch"), start=1):
        learn(player, optimizer, transitions, batch)
        curve.append((index * batch.numel() / 1000, stats(batch)["player", "return"].mean().item()))
    plt.plot(*zip(*curve, strict=True), label=name)
    results[name] = evaluate(env, {"player": player}, episodes=2000)["player", "return"].mean().item()

args.out.mkdir(parents=True, exist_ok=True)
plt.axhline(1 / CARDS, color="grey", linestyle=":", label="chance")
plt.gca().set(xlabel="thousand moves", ylabel="share of cards named", title=f"Recall, seed {args.seed}")
plt.legend()
plt.savefig(args.out / f"recurrent_recall_{args.seed}.png")

print("Share of cards named: " + ", ".join(f"{name} {share:.3f}" for name, share in results.items()))
