"""PPO on pistonball from small grey frames, with one network that all the pistons share.

python examples/pixels_pistonball.py [--seed 0] [--frames 7680] [--pistons 20] [--frozen] [--out results]
"""

import argparse
from pathlib import Path

import imageio.v3 as imageio
import matplotlib.pyplot as plt
import supersuit
import torch
from torch import nn
from tqdm import tqdm

from marlenv import Collector, EpisodeStats, PettingZooEnv, VectorEnv, evaluate, gae, step_mdp
from marlenv.fast import pistonball

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--frames", type=int, default=7_680)
parser.add_argument("--pistons", type=int, default=20)
parser.add_argument("--episodes", type=int, default=32, help="to evaluate on")
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("--frozen", action="store_true", help="show the network one blank frame throughout, as a control")
parser.add_argument("--out", type=Path, default=Path("results"))
args = parser.parse_args()
torch.manual_seed(args.seed)
torch.set_num_threads(1)

HEIGHT, WIDTH, STACK = 38, 10, 2
LEARNING_RATE, REWARD_SCALE = 2e-3, 0.02


def make(render_mode=None):
    env = pistonball.parallel_env(n_pistons=args.pistons, continuous=False, render_mode=render_mode)
    env = supersuit.frame_skip_v0(env, 4)
    env = supersuit.color_reduction_v0(env, mode="R")  # One channel makes the frame grey.
    env = supersuit.resize_v1(env, x_size=WIDTH, y_size=HEIGHT)
    return supersuit.frame_stack_v2(env, STACK)


def network(outputs):
    hidden = [nn.Flatten(-3), nn.Linear(HEIGHT * WIDTH * STACK, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


actor, critic = network(3), network(1)
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], LEARNING_RATE, fused=True)


def pixels(pistons):
    """The frames as numbers that are 0 where there is only the white background."""
    frames = 1 - pistons["observation"] / 255
    return torch.zeros_like(frames) if args.frozen else frames


def distribution(pistons):
    return torch.distributions.Categorical(logits=actor(pixels(pistons)), validate_args=False)


def policy(pistons):
    choice = distribution(pistons)
    pistons["action"] = choice.sample()
    return pistons.set("log_prob", choice.log_prob(pistons["action"]))


def learn(batch):
    batch["next", "piston", "reward"] *= REWARD_SCALE
    with torch.no_grad():
        for pistons in (batch["piston"], batch["next", "piston"]):
            pistons["state_value"] = critic(pixels(pistons))
    turns = gae(batch, "piston", gamma=0.9, lmbda=0.8)["piston"].reshape(-1)
    turns["advantage"] = (turns["advantage"] - turns["advantage"].mean()) / turns["advantage"].std()
    for _ in range(4):
        for sample in turns[torch.randperm(len(turns))].split(1280):
            choice, advantage = distribution(sample), sample["advantage"].squeeze(-1)
            ratio = (choice.log_prob(sample["action"]) - sample["log_prob"]).exp()
            gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
            value_error = (critic(pixels(sample)) - sample["value_target"]).square().mean()
            optimizer.zero_grad()
            (value_error - gain - 0.01 * choice.entropy().mean()).backward()
            optimizer.step()


stats, thousands, returns = EpisodeStats(), [], []
with VectorEnv(make, 16, num_workers=args.workers, seed=args.seed) as env:
    collector = Collector(env, {"piston": policy}, frames_per_batch=512, total_frames=args.frames)
    for index, batch in enumerate(progress := tqdm(collector, unit="batch"), start=1):
        thousands.append(index * batch.numel() / 1000)
        returns.append(stats(batch)["piston", "return"].mean().item())
        progress.set_postfix(mean_return=f"{returns[-1]:.1f}", refresh=False)
        learn(batch)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - index / len(collector))
    trained, random = (
        evaluate(env, one, episodes=args.episodes)["piston", "return"].mean().item()
        for one in ({"piston": policy}, None)
    )

args.out.mkdir(parents=True, exist_ok=True)
file = args.out / f"pixels_pistonball_{'frozen_' if args.frozen else ''}{args.seed}"
plt.figure(figsize=(5, 3.2), layout="constrained")
plt.plot(thousands, returns, label="PPO on frozen frames" if args.frozen else "PPO")
plt.axhline(random, color="grey", linestyle=":", label="random")
plt.gca().set(xlabel="thousand steps", ylabel="mean return", ylim=(-20, 100), title=f"Pistonball, seed {args.seed}")
plt.legend()
plt.savefig(file.with_suffix(".png"))

pictures = []
with PettingZooEnv(make, render_mode="rgb_array", seed=args.seed) as stage, torch.no_grad():
    for _ in range(3):
        td = stage.reset()
        while not td["done"]:
            pictures.append(stage.render()[::2, ::2].copy())
            policy(td["piston"])
            td = step_mdp(stage.step(td))
imageio.imwrite(file.with_suffix(".gif"), pictures, duration=150, loop=0)

print(f"Mean return over {args.episodes} episodes: PPO {trained:.1f}, random {random:.1f}")
