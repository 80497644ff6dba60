"""MAPPO on simple_spread: one shared actor, and a critic that sees the global state.

python examples/mappo_spread.py [--seed 0] [--frames 400000] [--out results]
"""

import argparse
from pathlib import Path

import imageio.v3 as imageio
import matplotlib.pyplot as plt
import torch
from torchrl.modules import MLP
from tqdm import tqdm

from marlenv import Collector, EpisodeStats, PettingZooEnv, VectorEnv, gae, step_mdp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--frames", type=int, default=400_000)
parser.add_argument("--episodes", type=int, default=200, help="to evaluate on")
parser.add_argument("--out", type=Path, default=Path("results"))
args = parser.parse_args()
torch.manual_seed(args.seed)
torch.set_num_threads(1)

TASK = {"task": "simple_spread_v4", "N": 3, "local_ratio": 0.5, "max_cycles": 25}
RETURN_SCALE = 10  # About the size of a return, so that the critic's own outputs stay near 1.
env = VectorEnv(**TASK, num_envs=64, num_workers=2, return_state=True, seed=args.seed)
observed, moves = env.observation_spec["agent", "observation"].shape[-1], env.action_spec["agent", "action"].n
actor = MLP(observed, moves, num_cells=[128, 128])
critic = MLP(env.observation_spec["state"].shape[-1], TASK["N"], num_cells=[128, 128])  # A value for each agent.
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=1e-3)


def distribution(agents):
    return torch.distributions.Categorical(logits=actor(agents["observation"]), validate_args=False)


def values(step):
    return RETURN_SCALE * critic(step["state"]).unsqueeze(-1)


def explore(agents):
    choice = distribution(agents)
    agents["action"] = choice.sample()
    agents["log_prob"] = choice.log_prob(agents["action"])
    return agents


@torch.no_grad()
def exploit(agents):
    return agents.set("action", distribution(agents).mode)


def learn(batch):
    with torch.no_grad():
        for step in (batch, batch["next"]):
            step["agent", "state_value"] = values(step)
    # Every agent acts on every step here, so all rows are valid.
    steps = gae(batch, "agent", gamma=0.95, lmbda=0.8).select("agent", "state").reshape(-1)
    advantage = steps["agent", "advantage"].squeeze(-1)
    steps["agent", "advantage"] = (advantage - advantage.mean()) / advantage.std()
    for _ in range(6):
        for rows in torch.randperm(len(steps)).split(400):
            sample = steps[rows]
            agents = sample["agent"]
            choice = distribution(agents)
            ratio = (choice.log_prob(agents["action"]) - agents["log_prob"]).exp()
            gain = torch.minimum(ratio * agents["advantage"], ratio.clamp(0.8, 1.2) * agents["advantage"]).mean()
            value_error = ((values(sample) - agents["value_target"]) / RETURN_SCALE).square().mean()
            optimizer.zero_grad()
            (value_error - gain - 0.01 * choice.entropy().mean()).backward()
            optimizer.step()


def evaluate(policy):
    """The mean return per agent, on episodes that training never saw."""
    with PettingZooEnv(**TASK, seed=10_000 + args.seed) as test_env:
        data = test_env.rollout(args.episodes * TASK["max_cycles"], policy, break_when_any_done=False)
    return EpisodeStats()(data)["agent", "return"].mean().item()


stats, frames, returns = EpisodeStats(), [], []
with env:
    collector = Collector(env, {"agent": explore}, frames_per_batch=3200, total_frames=args.frames)
    for index, batch in enumerate(progress := tqdm(collector, unit="batch"), start=1):
        learn(batch)
        optimizer.param_groups[0]["lr"] = 1e-3 * (1 - index / len(collector))
        frames.append(index * batch.numel() / 1000)
        returns.append(stats(batch)["agent", "return"].mean().item())
        progress.set_postfix(mean_return=f"{returns[-1]:.1f}")
trained, random = evaluate({"agent": exploit}), evaluate(None)

args.out.mkdir(parents=True, exist_ok=True)
plt.figure(figsize=(5, 3.2), layout="constrained")
plt.plot(frames, returns, label="MAPPO, while exploring")
plt.axhline(random, color="grey", linestyle=":", label="random")
plt.gca().set(xlabel="thousand steps", ylabel="mean return per agent", title=f"simple_spread, seed {args.seed}")
plt.legend()
plt.savefig(args.out / f"mappo_spread_{args.seed}.png")

pictures = []
with PettingZooEnv(**TASK, render_mode="rgb_array", seed=args.seed) as stage:
    for _ in range(3):
        td = stage.reset()
        while not td["done"]:
            pictures.append(stage.render()[::2, ::2].copy())
            exploit(td["agent"])
            td = step_mdp(stage.step(td))
imageio.imwrite(args.out / f"mappo_spread_{args.seed}.gif", pictures, duration=100, loop=0)

print(f"Mean return per agent over {args.episodes} episodes: MAPPO {trained:.2f}, random {random:.2f}")
