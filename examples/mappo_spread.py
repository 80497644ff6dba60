"""MAPPO on simple_spread: one shared actor, and a critic that sees the global state.

It trains on the twin, and is judged on the plain task.

python examples/mappo_spread.py [--seed 0] [--frames 7000000] [--workers 0] [--lag 0] [--out results]
"""

import argparse
from pathlib import Path

import imageio.v3 as imageio
import matplotlib.pyplot as plt
import torch
from torch import nn
from tqdm import tqdm

from marlenv import Collector, EpisodeStats, PettingZooEnv, VectorEnv, evaluate, gae, step_mdp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--frames", type=int, default=7_000_000)
parser.add_argument("--workers", type=int, default=0, help="that play whole batches, each with a copy of the actor")
parser.add_argument("--lag", type=int, default=0, help="with 1, the workers play the next batch during learning")
parser.add_argument("--episodes", type=int, default=200, help="to evaluate on")
parser.add_argument("--out", type=Path, default=Path("results"))
args = parser.parse_args()
torch.manual_seed(args.seed)
torch.set_num_threads(1)

TASK, RULES = "simple_spread_v4", {"N": 3, "local_ratio": 0.5, "max_cycles": 25}
LEARNING_RATE = 3e-3
RETURN_SCALE = 10  # About the size of a return, so that the critic's own outputs stay near 1.
env = VectorEnv(f"fast/{TASK}", 512, num_workers=args.workers, return_state=True, seed=args.seed, **RULES)


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))


actor = network(env.observation_spec["agent", "observation"].shape[-1], env.action_spec["agent", "action"].n)
critic = network(env.observation_spec["state"].shape[-1], RULES["N"])  # A value for each agent.
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], LEARNING_RATE, fused=True)


def explore(agents):
    log_probs = actor(agents["observation"]).log_softmax(-1)
    action = (log_probs - (-torch.rand_like(log_probs).log()).log()).argmax(-1, keepdim=True)  # A Gumbel sample.
    return agents.update({"action": action.squeeze(-1), "log_prob": log_probs.gather(-1, action)})


def exploit(agents):
    return agents.set("action", actor(agents["observation"]).argmax(-1))


def values(state):
    return RETURN_SCALE * critic(state).unsqueeze(-1)


def learn(batch):
    with torch.no_grad():
        for step in (batch, batch["next"]):
            step["agent", "state_value"] = values(step["state"])
    # Every agent acts on every step here, so all of them are valid.
    agents = gae(batch, "agent", gamma=0.95, lmbda=0.8)["agent"]
    agents["advantage"] = (agents["advantage"] - agents["advantage"].mean()) / agents["advantage"].std()
    names = ("observation", "action", "log_prob", "advantage", "value_target")
    columns = [column.flatten(0, 1) for column in (batch["state"], *(agents[name] for name in names))]
    for _ in range(3):
        for chosen in torch.randperm(batch.numel()).split(1600):
            state, seen, action, old_log_prob, advantage, target = (one.index_select(0, chosen) for one in columns)
            log_probs = actor(seen).transpose(0, 2).log_softmax(0).transpose(0, 2)  # Quicker along a long dimension.
            ratio = (log_probs.gather(-1, action.unsqueeze(-1)) - old_log_prob).exp()
            gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
            entropy = -(log_probs.exp() * log_probs).sum(-1).mean()
            value_error = ((values(state) - target) / RETURN_SCALE).square().mean()
            optimizer.zero_grad()
            (value_error - gain - 0.01 * entropy).backward()
            optimizer.step()


def judge(policy):
    """The mean return per agent, on episodes of the plain task that training never saw."""
    with VectorEnv(TASK, 20, seed=10_000 + args.seed, **RULES) as plain:
        return evaluate(plain, policy, episodes=args.episodes)["agent", "return"].mean().item()


stats, millions, returns = EpisodeStats(), [], []
collector = Collector(
    env,
    {"agent": explore},
    frames_per_batch=512 * RULES["max_cycles"],
    total_frames=args.frames,
    policy_in_workers=args.workers > 0,
    lag=args.lag,
)
for index, batch in enumerate(progress := tqdm(collector, unit="batch"), start=1):
    learn(batch)
    optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - index / len(collector))
    millions.append(index * batch.numel() / 1e6)
    returns.append(stats(batch)["agent", "return"].mean().item())
    progress.set_postfix(mean_return=f"{returns[-1]:.1f}", refresh=False)
env.close()
trained, random = judge({"agent": exploit}), judge(None)

args.out.mkdir(parents=True, exist_ok=True)
plt.figure(figsize=(5, 3.2), layout="constrained")
plt.plot(millions, returns, label="MAPPO, while exploring")
plt.axhline(random, color="grey", linestyle=":", label="random")
plt.gca().set(xlabel="million steps", ylabel="mean return per agent", title=f"simple_spread, seed {args.seed}")
plt.legend()
plt.savefig(args.out / f"mappo_spread_{args.seed}.png")

pictures = []
with PettingZooEnv(TASK, render_mode="rgb_array", seed=args.seed, **RULES) as stage, torch.no_grad():
    for _ in range(3):
        td = stage.reset()
        while not td["done"]:
            pictures.append(stage.render()[::2, ::2].copy())
            exploit(td["agent"])
            td = step_mdp(stage.step(td))
imageio.imwrite(args.out / f"mappo_spread_{args.seed}.gif", pictures, duration=100, loop=0)

print(f"Mean return per agent over {args.episodes} episodes: MAPPO {trained:.2f}, random {random:.2f}")
