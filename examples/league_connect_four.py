"""Connect Four by PPO in a league of its own checkpoints. Stop it at any time; the same command goes on from there.

python examples/league_connect_four.py [--seed 0] [--frames 2000000] [--out results]
"""

import argparse
import itertools
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from connect_four_judges import JUDGES
from torch import nn
from tqdm import tqdm

from marlenv import AgentTransitions, Collector, League, VectorEnv, tournament

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--frames", type=int, default=2_000_000)
parser.add_argument("--episodes", type=int, default=400, help="games for each pair in the final tables")
parser.add_argument("--out", type=Path, default=Path("results"))
args = parser.parse_args()
torch.manual_seed(args.seed)
torch.set_num_threads(1)

TASK, ROWS, COLUMNS, CHECKPOINTS, LEARNING_RATE = "fast/connect_four_v3", 6, 7, 6, 3e-3

# The 69 lines of four squares, as a matrix of which squares each holds. Row 0 is the top of the board.
lines = [
    [(row + down * step) * COLUMNS + column + right * step for step in range(4)]
    for row, column, (down, right) in itertools.product(range(ROWS), range(COLUMNS), [(0, 1), (1, 0), (1, 1), (1, -1)])
    if row + 3 * down < ROWS and 0 <= column + 3 * right < COLUMNS
]
LINES = torch.zeros(len(lines), ROWS * COLUMNS).scatter_(1, torch.tensor(lines), 1)


def features(players):
    """For each empty square, how many lines through it hold 1, 2 or 3 pieces of one side and none of the other.

    Returns those of the whole board, and those of the two lowest empty squares of each column.
    """
    mine, theirs = players["observation", "observation"].reshape(-1, ROWS * COLUMNS, 2).float().unbind(-1)
    kinds = ((mine + 5 * theirs) @ LINES.T)[:, None] == torch.tensor([1.0, 2, 3, 5, 10, 15])[:, None]
    empty = (1 - mine - theirs)[:, None]
    squares = torch.cat([kinds.float() @ LINES * empty / 2, empty], 1)
    free = empty.unflatten(-1, (ROWS, COLUMNS)).sum(2, keepdim=True).long()
    padded = nn.functional.pad(squares.unflatten(-1, (ROWS, COLUMNS)), (0, 0, 2, 0))
    lowest = padded.gather(2, torch.cat([free + 1, free], 2).expand(-1, 7, -1, -1))
    return squares.flatten(1), lowest.flatten(1, 2).transpose(1, 2)


class Player(nn.Module):
    """Rates each column by the whole board and by its own lowest squares."""

    def __init__(self):
        super().__init__()
        self.board = nn.Sequential(nn.Linear(7 * 42, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 8))
        self.column = nn.Sequential(nn.Linear(14, 32), nn.ReLU(), nn.Linear(32, 2))

    def rate(self, squares, lowest, legal):
        """The log-probability of each column, and the value of the position."""
        whole, (logits, values) = self.board(squares), self.column(lowest).unbind(-1)
        logits = (whole[:, :COLUMNS] + 3 * logits).masked_fill(~legal, -1e4)
        return logits.log_softmax(-1), whole[:, COLUMNS:] + values.mean(-1, keepdim=True)

    def forward(self, players):
        log_probs, players["state_value"] = self.rate(*features(players), players["action_mask"])
        action = (log_probs - (-torch.rand_like(log_probs).log()).log()).argmax(-1, keepdim=True)  # A Gumbel sample.
        return players.update({"action": action[:, 0], "log_prob": log_probs.gather(-1, action)})


def learn(batch, entropy_weight):
    # A turn closes where the learner is to move again, so only those positions need a value under "next".
    after = batch["next", "player"]
    to_move = after["mask"] & after["league", "learner"]
    with torch.no_grad():
        positions, after["state_value"] = (
            after.select("observation", "action_mask")[to_move],
            torch.zeros(*after.shape, 1),
        )
        after["state_value"][to_move] = learner.rate(*features(positions), positions["action_mask"])[1]
    turns = transitions(batch)
    names = ("action_mask", "action", "log_prob", "advantage", "value_target")
    columns = [*features(turns), *(turns[name] for name in names)]
    for _ in range(2):
        for chosen in torch.randperm(len(turns)).split(2048):
            *position, action, old_log_prob, advantage, target = (one.index_select(0, chosen) for one in columns)
            log_probs, value = learner.rate(*position)
            ratio = (log_probs.gather(-1, action[:, None]) - old_log_prob).exp()
            gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
            entropy = -(log_probs.exp() * log_probs).sum(-1).mean()
            optimizer.zero_grad()
            ((value - target).square().mean() / 2 - gain - entropy_weight * entropy).backward()
            optimizer.step()


def score(judge, episodes):
    """The learner's share of the points, where a draw gives a half."""
    players = {"learner": learner, judge: JUDGES[judge]}
    return tournament(arena, players, episodes=episodes, seed=args.seed).score[0, 1].item()


learner = Player()
optimizer = torch.optim.Adam(learner.parameters(), LEARNING_RATE, fused=True)
league = League(learner, self_play=0.6, seed=args.seed)
transitions = AgentTransitions("player", gamma=0.99, lmbda=0.7)
env, arena = VectorEnv(TASK, 2048, observe="acting", seed=args.seed), VectorEnv(TASK, 200)
collector = Collector(env, league, frames_per_batch=2048 * 8, total_frames=args.frames)

args.out.mkdir(parents=True, exist_ok=True)
file = args.out / f"league_connect_four_{args.seed}.pt"
parts = {"learner": learner, "optimizer": optimizer, "collector": collector, "transitions": transitions}
done, curve = 0, []
if file.exists():
    saved = torch.load(file)
    for name, part in parts.items():
        part.load_state_dict(saved[name])  # The collector's holds the league's.
    torch.set_rng_state(saved["generator"])
    done, curve = saved["done"], saved["curve"]
    print(f"Going on from batch {done} of {len(collector)}, saved in {file}.")

for index, batch in enumerate(tqdm(collector, unit="batch", initial=done), start=done + 1):
    left = 1 - index / len(collector)
    learn(batch, entropy_weight=0.005 + 0.03 * left)
    optimizer.param_groups[0]["lr"] = LEARNING_RATE * left
    if index % -(-len(collector) // CHECKPOINTS) == 0 and left:
        league.freeze(f"batch {index}", weight=index)
    if index % 10 == 0 or not left:
        curve.append((index * batch.numel() / 1e6, score("win or block", 200)))
        state = {name: part.state_dict() for name, part in parts.items()}
        state |= {"generator": torch.get_rng_state(), "done": index, "curve": curve}
        torch.save(state, file.with_suffix(".part"))
        file.with_suffix(".part").replace(file)  # So that a kill while saving leaves the last one whole.

plt.figure(figsize=(5, 3.2), layout="constrained")
plt.plot(*zip(*curve, strict=True))
plt.gca().set(xlabel="million moves", ylabel="score against win or block", title=f"Connect Four, seed {args.seed}")
plt.savefig(file.with_suffix(".png"))

print(tournament(arena, {name: league[name] for name in league.names}, episodes=args.episodes, seed=args.seed))
for judge in JUDGES:
    print(f"Score against {judge} over {args.episodes} games: {score(judge, args.episodes):.3f}")
