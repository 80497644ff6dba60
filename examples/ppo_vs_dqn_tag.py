"""Two groups, two algorithms: on simple_tag, the chasers learn by PPO and the runner by DQN.

python examples/ppo_vs_dqn_tag.py [--seed 0] [--frames 200000] [--out results]
"""

import argparse
import copy
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from tensordict.nn import TensorDictModule
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import MLP, ProbabilisticActor
from torchrl.objectives import ClipPPOLoss
from tqdm import tqdm

from marlenv import AgentTransitions, Collector, EpisodeStats, VectorEnv, gae

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--frames", type=int, default=200_000)
parser.add_argument("--episodes", type=int, default=400, help="to evaluate on")
parser.add_argument("--out", type=Path, default=Path("results"))
args = parser.parse_args()
torch.manual_seed(args.seed)
torch.set_num_threads(1)

CHASERS, RUNNER = "adversary", "agent"  # The groups, named after their agents.
GAMMA, CYCLES, REWARD_SCALE = 0.95, 25, 0.1
env = VectorEnv("fast/simple_tag_v4", 32, max_cycles=CYCLES, seed=args.seed)


def network(group, outputs=None):
    outputs = outputs or env.action_spec[group, "action"].n
    return MLP(env.observation_spec[group, "observation"].shape[-1], outputs, num_cells=[128, 128])


# The chasers: TorchRL's actor and PPO loss. A group's policy sees only that group's keys.
chase = ProbabilisticActor(
    TensorDictModule(network(CHASERS), in_keys=["observation"], out_keys=["logits"]),
    in_keys=["logits"],
    distribution_class=torch.distributions.Categorical,
    return_log_prob=True,
)
critic = TensorDictModule(network(CHASERS, 1), in_keys=["observation"], out_keys=["state_value"])
ppo_loss = ClipPPOLoss(chase, critic, entropy_coeff=0.01, normalize_advantage=True)
ppo_optimizer = torch.optim.Adam(ppo_loss.parameters(), lr=5e-4)


def learn_to_chase(batch):
    with torch.no_grad():
        critic(batch[CHASERS])
        critic(batch["next", CHASERS])
    turns = gae(batch, CHASERS, gamma=GAMMA, lmbda=0.9)[CHASERS].reshape(-1)
    for _ in range(4):
        for rows in torch.randperm(len(turns)).split(1200):
            losses = ppo_loss(turns[rows])
            ppo_optimizer.zero_grad()
            (losses["loss_objective"] + losses["loss_critic"] + losses["loss_entropy"]).backward()
            ppo_optimizer.step()


# The runner: double DQN, from a replay buffer with one entry for each of its turns.
q_values = network(RUNNER)
target_values = copy.deepcopy(q_values).requires_grad_(False)
dqn_optimizer = torch.optim.Adam(q_values.parameters(), lr=5e-4)
transitions = AgentTransitions(RUNNER)
buffer = ReplayBuffer(storage=LazyTensorStorage(100_000), batch_size=256)


def run(runner, epsilon=0.1):
    best = q_values(runner["observation"]).argmax(-1)
    random = torch.randint_like(best, runner["action_mask"].shape[-1])
    return runner.set("action", torch.where(torch.rand(best.shape) < epsilon, random, best))


def learn_to_run(batch):
    buffer.extend(transitions(batch).select("observation", "action", "next"))
    for update in range(100):
        turns = buffer.sample()
        after = turns["next"]
        with torch.no_grad():
            best = q_values(after["observation"]).argmax(-1, keepdim=True)
            future = target_values(after["observation"]).gather(-1, best) * ~after["terminated"]
        chosen = q_values(turns["observation"]).gather(-1, turns["action"].unsqueeze(-1))
        dqn_optimizer.zero_grad()
        torch.nn.functional.mse_loss(chosen, after["reward"] + GAMMA * future).backward()
        dqn_optimizer.step()
        if update == 0:
            target_values.load_state_dict(q_values.state_dict())


@torch.no_grad()
@set_exploration_type(ExplorationType.DETERMINISTIC)
def evaluate(policies, episodes):
    """Each group's mean return. A group without a policy plays at random."""
    test_env.set_seed(10_000 + args.seed)
    data = test_env.rollout(CYCLES * max(1, episodes // test_env.num_envs), policies, break_when_any_done=False)
    finished = EpisodeStats()(data)
    return {group: finished[group, "return"].mean().item() for group in (CHASERS, RUNNER)}


def against_random(episodes):
    greedy = {CHASERS: chase, RUNNER: lambda runner: run(runner, epsilon=0)}
    return {group: evaluate({group: policy}, episodes)[group] for group, policy in greedy.items()}


with env, VectorEnv("fast/simple_tag_v4", 20, max_cycles=CYCLES) as test_env:
    frames, curves = [0], [against_random(args.episodes // 4)]
    collector = Collector(env, {CHASERS: chase, RUNNER: run}, frames_per_batch=3200, total_frames=args.frames)
    for index, batch in enumerate(tqdm(collector, unit="batch"), start=1):
        for group in env.group_map:
            batch["next", group, "reward"] *= REWARD_SCALE
        learn_to_chase(batch)
        learn_to_run(batch)
        if index % 8 == 0 or index == len(collector):
            frames.append(index * batch.numel() / 1000)
            curves.append(against_random(args.episodes // 4))
    trained, random = against_random(args.episodes), evaluate(None, args.episodes)

NAMES = {CHASERS: "Chasers (PPO)", RUNNER: "Runner (DQN)"}
args.out.mkdir(parents=True, exist_ok=True)
figure, panels = plt.subplots(2, sharex=True, figsize=(5, 4), layout="constrained")
for panel, (group, name) in zip(panels, NAMES.items(), strict=True):
    panel.plot(frames, [point[group] for point in curves], label=name)
    panel.axhline(random[group], color="grey", linestyle=":", label="random")
    panel.legend()
figure.suptitle(f"simple_tag, seed {args.seed}")
figure.supxlabel("thousand steps")
figure.supylabel("return against random opponents")
figure.savefig(args.out / f"ppo_vs_dqn_tag_{args.seed}.png")

for group, name in NAMES.items():
    print(f"{name} against random opponents: {trained[group]:.2f}, where a random policy gets {random[group]:.2f}")
