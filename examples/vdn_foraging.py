"""VDN on level-based foraging: two agents must load each food together, and learn it from replayed episodes.

python examples/vdn_foraging.py [--seed 0] [--frames 100000] [--workers 1] [--out results]
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import nn
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.objectives.value.functional import td_lambda_return_estimate
from tqdm import tqdm

from marlenv import Collector, VectorEnv, WholeEpisodes, evaluate

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--frames", type=int, default=100_000)
parser.add_argument("--workers", type=int, default=1, help="that play the next batch during learning")
parser.add_argument("--episodes", type=int, default=500, help="to evaluate on")
parser.add_argument("--out", type=Path, default=Path("results"))
args = parser.parse_args()
torch.manual_seed(args.seed)
torch.set_num_threads(1)

TASK, LENGTH, ENVS = "gym/lbforaging:Foraging-8x8-2p-2f-coop-v3", 50, 64
GAMMA, LAMBDA, LEARNING_RATE = 0.9, 0.5, 2e-3
RANDOM_ACTION = torch.tensor([0.0, 1, 1, 1, 1, 2])  # The odds of waiting, of four moves, and of loading.

network = nn.Sequential(nn.Linear(14, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 6))
optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE, fused=True)


def features(observation):
    """For each food: whether it and the other are left, and where it lies from this agent and from its partner."""
    foods, players = observation.unflatten(-1, (2, 2, 3)).unbind(-3)  # Row, column and level. The agent comes first.
    offsets = foods[..., :, None, :2] - players[..., None, :, :2]
    distances = offsets.abs().sum(-1)
    left = foods[..., 2:] > 0
    offsets = offsets.flatten(-2)
    return torch.cat([left, left.flip(-2), offsets / 4, offsets.sign(), distances / 4, distances == 1], -1)


def q_values(seen):
    """An action is worth what it is worth for the best of the foods that are left."""
    return network(seen).masked_fill(seen[..., :1] == 0, -1).amax(-2)


def exploit(agents):
    return agents.set("action", q_values(features(agents["observation"])).argmax(-1))


def explore(agents):
    best = exploit(agents)["action"]
    random = RANDOM_ACTION.multinomial(best.numel(), replacement=True).view_as(best)
    return agents.set("action", torch.where(torch.rand(best.shape) < epsilon, random, best))


# Random play seldom finds a reward, so episodes that did are also kept apart, and make up half of each sample.
everything, rewarded = (ReplayBuffer(storage=LazyTensorStorage(2000), batch_size=128) for _ in range(2))


def remember(episodes):
    """Store what learning needs, and return the team's return in each episode."""
    reward = episodes["next", "agent", "reward"].sum(-2)
    kept = episodes.select("filled").update(
        {
            "seen": features(episodes["agent", "observation"]),
            "action": episodes["agent", "action"].unsqueeze(-1),
            "reward": reward,
            "done": episodes["next", "done"],
        }
    )
    team_return = reward.sum((1, 2))
    everything.extend(kept)
    if team_return.any():
        rewarded.extend(kept[team_return > 0])
    return team_return


def learn(episodes):
    """Fit the team's value, which is the sum of its agents' values, to TD(lambda) returns."""
    filled = episodes["filled"]
    seen, action = episodes["seen"][filled], episodes["action"][filled]
    with torch.no_grad():
        best = torch.zeros_like(episodes["reward"])
        best[filled] = q_values(seen).amax(-1).sum(-1, keepdim=True)
        # The score counts nothing after the time limit, so no value follows the last step, even a truncated one.
        target = td_lambda_return_estimate(GAMMA, LAMBDA, best.roll(-1, 1), episodes["reward"], episodes["done"])
        target = target[filled]
    for rows in torch.randperm(len(seen)).tensor_split(40):
        team_value = q_values(seen[rows]).gather(-1, action[rows]).sum(-2)
        optimizer.zero_grad()
        nn.functional.mse_loss(team_value, target[rows]).backward()
        optimizer.step()


def judge(policy):
    """The team's mean return, on episodes that training never saw."""
    with VectorEnv(TASK, 50, seed=10_000 + args.seed) as fresh:
        return evaluate(fresh, policy, episodes=args.episodes)["agent", "return"].sum().item() / args.episodes


whole, epsilon, thousands, returns = WholeEpisodes(length=LENGTH), 1.0, [], []
with VectorEnv(TASK, ENVS, num_workers=args.workers, seed=args.seed) as env:
    collector = Collector(
        env, {"agent": explore}, frames_per_batch=ENVS * LENGTH, total_frames=args.frames, policy_in_workers=True, lag=1
    )
    for index, batch in enumerate(progress := tqdm(collector, unit="batch"), start=1):
        thousands.append(index * batch.numel() / 1000)
        returns.append(remember(whole(batch)).mean().item())
        if len(rewarded):
            for _ in range(2):
                learn(torch.cat([everything.sample(), rewarded.sample()]))
        epsilon = max(0.1, 1 - len(rewarded) / 100)  # The workers' next copy of the policy has the new value.
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - index / len(collector))
        progress.set_postfix(team_return=f"{returns[-1]:.2f}", refresh=False)
trained, random = judge({"agent": exploit}), judge(None)

args.out.mkdir(parents=True, exist_ok=True)
plt.figure(figsize=(5, 3.2), layout="constrained")
plt.plot(thousands, returns, label="VDN, while exploring")
plt.axhline(random, color="grey", linestyle=":", label="random")
plt.gca().set(xlabel="thousand steps", ylabel="team return", title=f"Level-based foraging, seed {args.seed}")
plt.legend()
plt.savefig(args.out / f"vdn_foraging_{args.seed}.png")

print(f"Team return over {args.episodes} episodes: VDN {trained:.3f}, random {random:.3f}")
