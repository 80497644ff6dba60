"""Stable-Baselines3's MaskablePPO plays O at tic-tac-toe: first against random moves, then a frozen copy of itself.

python examples/sb3_tictactoe.py [--seed 0] [--steps 30000]
"""

import argparse

import torch
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from marlenv.interop.gymnasium import AgentEnv

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--steps", type=int, default=30_000, help="of each stage")
parser.add_argument("--episodes", type=int, default=500, help="to evaluate on")
args = parser.parse_args()
torch.set_num_threads(1)


def train_against(opponent, name):
    model.set_env(AgentEnv("tictactoe_v3", "player_2", opponent, seed=args.seed))
    test_env = Monitor(AgentEnv("tictactoe_v3", "player_2", opponent, seed=10_000 + args.seed))
    before, _ = evaluate_policy(model, test_env, args.episodes)
    model.learn(args.steps)
    after, _ = evaluate_policy(model, test_env, args.episodes)
    print(f"Mean return against {name}: {before:.2f} before, {after:.2f} after")


model = MaskablePPO("MultiInputPolicy", AgentEnv("tictactoe_v3", "player_2"), n_steps=512, seed=args.seed, device="cpu")
train_against(None, "random moves")


rival = MaskablePPO("MultiInputPolicy", model.get_env(), device="cpu")
rival.policy.load_state_dict(model.policy.state_dict())


def frozen_opponent(own):
    """Gets the opponent's own keys, with batch size [1]."""
    observation = {"observation": own["observation", "observation"].numpy()}
    action, _ = rival.predict(observation, action_masks=own["action_mask"].numpy())
    return own.set("action", torch.as_tensor(action))


train_against(frozen_opponent, "its frozen self")
