"""Connect Four by AlphaZero: a tree search plays itself, and a network learns its choices and the games' outcomes.

python examples/alphazero_connect_four.py [--seed 0] [--frames 600000] [--out results]
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import torch
from judges import CONNECT_FOUR_JUDGES
from torch import nn
from torchrl.data import LazyTensorStorage, ReplayBuffer
from tqdm import tqdm

from marlenv import Collector, League, VectorEnv, WholeEpisodes, jit, tournament

TASK, GAMES, LEARNING_RATE = "fast/connect_four_v3", 512, 2e-3
CURIOSITY = 2.0  # How much a prior counts beside the values, which lie between -1 and 1.


class Network(nn.Module):
    """Sees the bare board, as the player to move does. It gives a logit for each column, and that player's value."""

    def __init__(self):
        super().__init__()
        self.windows = nn.Sequential(nn.Linear(32, 64), nn.ReLU(True), nn.Flatten())  # A 4 x 4 convolution.
        self.rest = nn.Sequential(nn.Linear(12 * 64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 8))
        squares = torch.arange(6 * 7 * 2).reshape(6, 7, 2)
        self.register_buffer("in_window", squares.unfold(0, 4, 1).unfold(1, 4, 1).flatten())

    def forward(self, board):
        output = self.rest(self.windows(board.flatten(1).float().index_select(1, self.in_window).view(-1, 12, 32)))
        return output[:, :-1], output[:, -1].tanh()


class Trees(NamedTuple):
    """The nodes of all trees. A tree has its root and the nodes after it. Values are for the player to move."""

    value: np.ndarray  # [nodes]: the network's guess, unless it is exact.
    exact: np.ndarray  # [nodes]: the game is over, or its outcome is proved.
    parent: np.ndarray  # [nodes, 2]: the node above, and the move from there.
    child: np.ndarray  # [nodes, moves]: 0 until the move is tried.
    prior: np.ndarray  # [nodes, moves]: 0 for an illegal move.
    visits: np.ndarray  # [nodes, moves]
    total: np.ndarray  # [nodes, moves]: the sum of the values that the visits found.


@jit.kernel
def descend(roots, simulation, value, exact, parent, child, prior, visits, total):
    """Follow each tree's most promising moves to an exact node, or to a new one. Returns those leaves."""
    leaves = roots.copy()
    for tree, root in enumerate(roots):
        node, new = root, root + simulation
        while node != new and not exact[node]:
            best, chosen, curiosity = -np.inf, 0, CURIOSITY * np.sqrt(1 + visits[node].sum())
            for move, tries in enumerate(visits[node]):
                mean = total[node, move] / tries if tries else value[node]
                score = mean + curiosity * prior[node, move] / (1 + tries)
                if tries and exact[child[node, move]]:
                    score = -value[child[node, move]]
                if prior[node, move] and score > best:
                    best, chosen = score, move
            if not child[node, chosen]:
                child[node, chosen], parent[new] = new, (node, chosen)
            node = leaves[tree] = child[node, chosen]
    return leaves


@jit.kernel
def back_up(roots, leaves, value, exact, parent, child, prior, visits, total):
    """Add each leaf's value to the moves that led to it. The players take turns, so its sign changes at each."""
    for tree, node in enumerate(leaves):
        gain = value[node]
        while node != roots[tree]:
            node, move, gain = parent[node, 0], parent[node, 1], -gain
            visits[node, move] += 1
            total[node, move] += gain
            best, is_open = -1.0, False  # A node is exact once a move is proved to win, or all moves are exact.
            for other, below in enumerate(child[node]):
                if below and exact[below]:
                    best = max(best, -value[below])
                elif prior[node, other]:
                    is_open = True
            if best == 1 or not is_open:
                exact[node], value[node], gain = True, best, best


class Search:
    """Tree search from many games at once. Two players must take turns, and a game must end with 1, 0 or -1 for each.

    Each node's game is held by the env of the same number in `nodes`.
    """

    def __init__(self, task, network, games, simulations):
        self.network, self.simulations = network, simulations
        self.nodes = VectorEnv(task, games * (simulations + 1), observe="acting")

    @torch.no_grad()
    def __call__(self, games):
        """For each game of a snapshot and each move: its prior, its visits, its value, and whether that is exact."""
        nodes, size, moves = self.nodes, self.nodes.num_envs, self.nodes.action_spec["player", "action"].n
        counts = np.zeros((size, 2), int), np.zeros((size, moves), int), *np.zeros((3, size, moves), np.float32)
        trees = Trees(np.zeros(size, np.float32), np.zeros(size, bool), *counts)
        roots = np.arange(len(games)) * (self.simulations + 1)
        prior = self.rate(trees, roots, nodes.restore(games, ids=roots)["player"])
        trees.prior[roots] = 0.7 * prior + 0.3 * (prior > 0) / moves  # So that every move at the root gets a look.
        for simulation in range(1, self.simulations + 1):
            leaves = descend(roots, simulation, *trees)
            if len(new := leaves[leaves == roots + simulation]):
                td = nodes.restore(nodes.snapshot(trees.parent[new, 0]), ids=new)
                td["player", "action"] = torch.from_numpy(trees.parent[new, 1:].repeat(2, 1))
                after = nodes.step(td)["next"]
                self.rate(trees, new, after["player"])
                trees.exact[new] = ended = after["done"].numpy()[:, 0]
                trees.value[new[ended]] = -after["player", "reward"].numpy()[td["player", "mask"].numpy()][ended, 0]
            back_up(roots, leaves, *trees)
        visits, child = trees.visits[roots], trees.child[roots]
        values = np.where(visits > 0, trees.total[roots] / visits.clip(1), trees.value[roots, None])
        exact = trees.exact[child] & (visits > 0)
        return prior, *map(torch.from_numpy, (visits, np.where(exact, -trees.value[child], values), exact))

    def rate(self, trees, ids, players):
        """Ask the network about new nodes. Only the player to move sees anything, so the two views can be added."""
        seen, legal = players["observation", "observation"], players["action_mask"] & players["mask"][..., None]
        logits, trees.value[ids] = self.network(seen[:, 0] + seen[:, 1])
        legal = legal[:, 0] | legal[:, 1]
        trees.prior[ids] = prior = logits.masked_fill(~legal, -1e4).softmax(-1).clamp(min=1e-4) * legal
        return prior


def choose(players, chances, ratings, opening):
    """Draw a move while fewer than `opening` pieces are down, so that games differ. After that, take the best."""
    early = players["observation", "observation"].flatten(1).sum(-1) < opening
    return players.set("action", torch.where(early, chances.multinomial(1)[:, 0], ratings.argmax(-1)))


def searching(search, env, opening):
    """A policy for a league in `env`. It leaves what the network should learn under "target"."""

    def policy(players):
        prior, visits, values, exact = search(env.snapshot(players["env_id"]))
        # A few visits say little, so the target is the prior, moved by the values. A proof outweighs any prior.
        players["target"] = target = (prior.log() + values * torch.where(exact, 20, 5)).softmax(-1)
        return choose(players, target.sqrt(), target * (1 + visits), opening)

    return policy


def unaided(network):
    def policy(players):
        logits, _ = network(players["observation", "observation"])
        chances = logits.masked_fill(~players["action_mask"], -torch.inf).softmax(-1)
        return choose(players, chances, chances, opening=4)

    return policy


def positions(episodes):
    """The board, the search's target and the outcome for the player to move, on each step of these whole games."""
    players, outcome = episodes["player"], episodes["next", "player", "reward"].sum(1, keepdim=True)[..., 0]
    players["board"], players["outcome"] = players["observation", "observation"], outcome.expand(players.shape)
    return players.select("board", "target", "outcome")[players["mask"]]


def learn(network, optimizer, sample):
    board, target = sample["board"], sample["target"]
    if torch.rand(()) < 0.5:  # The rules are the same in a mirror.
        board, target = board.flip(2), target.flip(1)
    logits, value = network(board)
    optimizer.zero_grad()
    (nn.functional.cross_entropy(logits, target) + (value - sample["outcome"]).square().mean()).backward()
    optimizer.step()


def main(args):
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Tiny numbers are slow.
    network, whole = Network(), WholeEpisodes()
    optimizer = torch.optim.AdamW(network.parameters(), LEARNING_RATE, weight_decay=0.05, fused=True)
    buffer = ReplayBuffer(storage=LazyTensorStorage(100_000), batch_size=512)
    env, arena = (VectorEnv(TASK, size, observe="acting", seed=args.seed) for size in (GAMES, args.episodes // 2))
    self_play = League(searching(Search(TASK, network, GAMES, args.simulations), env, opening=10))
    collector = Collector(env, self_play, frames_per_batch=GAMES * 8, total_frames=args.frames)
    players = {
        "search": searching(Search(TASK, network, arena.num_envs, args.final_simulations), arena, opening=2),
        "network": unaided(network),
        "depth 4": CONNECT_FOUR_JUDGES["depth 4"],
    }

    def play(*names):
        return tournament(arena, {name: players[name] for name in names}, episodes=args.episodes, seed=args.seed)

    curve = []
    for index, batch in enumerate(tqdm(collector, unit="batch"), start=1):
        if len(episodes := whole(batch)):
            buffer.extend(positions(episodes))
        for _ in range(24 * (len(buffer) > 0)):
            learn(network, optimizer, buffer.sample())
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(1, 2 - 2 * index / len(collector))
        if index % 15 == 0 or index == len(collector):
            curve.append((index * batch.numel() / 1e6, play("network", "depth 4").score[0, 1].item()))

    args.out.mkdir(parents=True, exist_ok=True)
    plt.figure(figsize=(5, 3.2), layout="constrained")
    plt.plot(*zip(*curve, strict=True))
    plt.gca().set(xlabel="million moves", ylabel="score against depth 4", title=f"The network alone, seed {args.seed}")
    plt.savefig(args.out / f"alphazero_connect_four_{args.seed}.png")
    print(result := play(*players))
    print(f"Score against depth 4: search {result.score[0, 2]:.3f}, network {result.score[1, 2]:.3f}")
    print(f"Score of the search against its network: {result.score[0, 1]:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--frames", type=int, default=600_000, help="moves of self-play")
    parser.add_argument("--simulations", type=int, default=16, help="for each move of self-play")
    parser.add_argument("--final-simulations", type=int, default=200, help="for each move of the final tournament")
    parser.add_argument("--episodes", type=int, default=400, help="games for each pair in a tournament")
    parser.add_argument("--out", type=Path, default=Path("results"))
    main(parser.parse_args())
