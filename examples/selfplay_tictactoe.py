"""Self-play PPO on tic-tac-toe with one shared, masked policy, judged against the whole game tree.

python examples/selfplay_tictactoe.py [--seed 0] [--frames 1000000] [--out results]
"""

import argparse
import functools
from fractions import Fraction
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import nn
from tqdm import tqdm

from marlenv import AgentTransitions, Collector, VectorEnv

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--frames", type=int, default=1_000_000)
parser.add_argument("--out", type=Path, default=Path("results"))
args = parser.parse_args()
torch.manual_seed(args.seed)
torch.set_num_threads(1)

# A policy that never blunders never learns to answer a blunder, so some of its moves stay random.
RANDOM_MOVES = 0.3
LEARNING_RATE = 5e-3


def network(outputs):
    return nn.Sequential(nn.Linear(18, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, outputs))


# Each player sees the board from its own side, so one network can play both.
actor, critic = network(9), network(1)
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], LEARNING_RATE, fused=True)
# Credit goes by turns: the loser's -1 arrives on the winner's step, but belongs to its own last move.
transitions = AgentTransitions("player", gamma=1.0, lmbda=0.5)


def boards(players):
    return players["observation", "observation"].flatten(-3).float()


def distributions(players):
    """The network's own choice of move, and the one that is played."""
    legal = players["action_mask"]
    own = torch.distributions.Categorical(logits=actor(boards(players)).masked_fill(~legal, -1e9), validate_args=False)
    mixed = (1 - RANDOM_MOVES) * own.probs + RANDOM_MOVES * legal / legal.sum(-1, keepdim=True)
    return own, torch.distributions.Categorical(probs=mixed, validate_args=False)


def policy(players):
    _, played = distributions(players)
    players["action"] = played.sample()
    players["log_prob"] = played.log_prob(players["action"])
    return players


def learn(batch):
    with torch.no_grad():
        for players in (batch["player"], batch["next", "player"]):
            players["state_value"] = critic(boards(players))
    turns = transitions(batch).select("observation", "action_mask", "action", "log_prob", "advantage", "value_target")
    for _ in range(2):
        for sample in turns[torch.randperm(len(turns))].split(1024):
            own, played = distributions(sample)
            ratio = (played.log_prob(sample["action"]) - sample["log_prob"]).exp()
            advantage = sample["advantage"].squeeze(-1)
            gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
            value_error = (critic(boards(sample)) - sample["value_target"]).square().mean()
            optimizer.zero_grad()
            (value_error - gain - 0.05 * own.entropy().mean()).backward()
            optimizer.step()


LINES = [{0, 1, 2}, {3, 4, 5}, {6, 7, 8}, {0, 3, 6}, {1, 4, 7}, {2, 5, 8}, {0, 4, 8}, {2, 4, 6}]


@functools.cache
def greedy_move(mine, theirs):
    board = torch.tensor([[square in mine, square in theirs] for square in range(9)])
    with torch.no_grad():
        return int(actor(board.flatten().float()).masked_fill(board.any(-1), -torch.inf).argmax())


def judge(mine, theirs, my_move):
    """The greedy policy's worst result against any opponent, and its mean against a random one."""
    free = set(range(9)) - mine - theirs
    result = any(line <= mine for line in LINES) - any(line <= theirs for line in LINES)
    if result or not free:
        return result, Fraction(result)
    if my_move:
        return judge(mine | {greedy_move(mine, theirs)}, theirs, False)
    worst, means = zip(*(judge(mine, theirs | {square}, True) for square in free), strict=True)
    return min(worst), sum(means) / len(means)


def judge_both_seats():
    greedy_move.cache_clear()
    return {seat: judge(frozenset(), frozenset(), seat == "X") for seat in "XO"}


frames, curves = [0], [judge_both_seats()]
with VectorEnv("fast/tictactoe_v3", 1024, seed=args.seed) as env:
    collector = Collector(env, {"player": policy}, frames_per_batch=8192, total_frames=args.frames)
    for index, batch in enumerate(tqdm(collector, unit="batch"), start=1):
        learn(batch)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - index / len(collector))
        if index % 10 == 0 or index == len(collector):
            frames.append(index * batch.numel())
            curves.append(judge_both_seats())

BEST = {"X": Fraction(191, 192), "O": Fraction(874, 945)}
args.out.mkdir(parents=True, exist_ok=True)
torch.save(actor.state_dict(), args.out / f"selfplay_tictactoe_{args.seed}.pt")
plt.figure(figsize=(5, 3.2), layout="constrained")
for seat in "XO":
    (line,) = plt.plot(
        frames, [float(point[seat][1]) for point in curves], label=f"as {seat} (dotted: the best possible)"
    )
    plt.axhline(float(BEST[seat]), color=line.get_color(), linestyle=":")
plt.gca().set(xlabel="moves", ylabel="exact return against random play", title=f"Tic-tac-toe, seed {args.seed}")
plt.legend()
plt.savefig(args.out / f"selfplay_tictactoe_{args.seed}.png")

for seat, (worst, mean) in curves[-1].items():
    verdict = "can be beaten" if worst < 0 else "never loses"
    print(f"As {seat}: {verdict}; return against random play {float(mean):.4f} = {mean} (best {float(BEST[seat]):.4f})")
