"""Flat Monte Carlo search on Connect Four: try each column, play on at random many times, and take the best.

python examples/search_connect_four.py [--seed 0] [--games 100] [--playouts 64]
"""

import argparse

import torch
from tqdm import trange

from marlenv import PettingZooEnv, VectorEnv, step_mdp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--games", type=int, default=100)
parser.add_argument("--playouts", type=int, default=64, help="for each column")
args = parser.parse_args()
torch.set_num_threads(1)

TASK, COLUMNS, SQUARES = "fast/connect_four_v3", 7, 42
game = PettingZooEnv(TASK, seed=args.seed)
branches = VectorEnv(TASK, COLUMNS * args.playouts, seed=args.seed + 1)
first_moves = torch.arange(COLUMNS).repeat_interleave(args.playouts)


def search(td, player):
    """The legal column whose random playouts end best for `player`."""
    start = branches.restore(game.snapshot())  # One position goes to all the envs.
    start["player", "action"] = first_moves[:, None].expand(-1, 2)
    first, following = branches.step_and_maybe_reset(start)
    empty = SQUARES - int(td["player", "observation", "observation"][0].sum())
    rest = branches.rollout(empty, tensordict=following, break_when_any_done=False)
    ends, rewards = (
        torch.cat([first["next", key][:, None], rest["next", key]], 1) for key in ("done", ("player", "reward"))
    )
    results = rewards[:, :, player, 0].gather(1, ends.int().argmax(1))  # Later ends are those of new games.
    return results.reshape(COLUMNS, -1).mean(1).masked_fill(~td["player", "action_mask"][player], -2).argmax()


wins = 0
for index in trange(args.games, unit="game"):
    searcher, td = index % 2, game.reset()
    while not td["done"]:
        game.rand_action(td)
        if td["player", "mask"][searcher]:
            td["player", "action"][searcher] = search(td, searcher)
        reward, td = game.step(td)["next", "player", "reward"][searcher], step_mdp(td)
    wins += int(reward > 0)

print(f"The search won {wins} of {args.games} games against random play.")
