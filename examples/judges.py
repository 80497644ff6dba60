"""Judges for Connect Four, tic-tac-toe and OpenSpiel's games. As a script, it judges a run of `ppo.py`.

python examples/judges.py FOLDER
"""

import argparse
import functools
import sys
from fractions import Fraction
from pathlib import Path

import torch
from tensordict import TensorDict

from marlenv import VectorEnv, tournament

ROWS, COLUMNS = 6, 7
# A board is held as bits, seven for each column, from the bottom up.
BITS = 1 << (7 * torch.arange(COLUMNS) + torch.arange(ROWS).flip(0)[:, None])


def has_four(bits):
    pairs = [(bits & bits >> shift, shift) for shift in (1, 6, 7, 8)]
    return functools.reduce(torch.bitwise_or, [pair & pair >> 2 * shift for pair, shift in pairs]) != 0


def drops(mine, theirs):
    """The square that a piece would land on in each column, or 0 where it is full."""
    return ((mine | theirs)[..., None] + BITS[-1]) & BITS.sum(0)


def outcomes(mine, theirs, depth):
    """For each column, positive if it wins within `depth` moves and negative if it loses. Sooner counts for more."""
    drop = drops(mine, theirs)
    after, result = mine[..., None] | drop, torch.zeros_like(drop)
    if depth > 1:
        result = -outcomes(theirs[..., None].expand_as(after), after, depth - 1).amax(-1)
        result[result == 99] = 0  # The board is full.
    return result.masked_fill(has_four(after), depth).masked_fill(drop == 0, -99)


def best_by(rate):
    def policy(players):
        mine, theirs = (players["observation", "observation"] * BITS[..., None]).sum((1, 2)).unbind(-1)
        ratings = rate(mine, theirs) + torch.rand(len(players), COLUMNS) / 2
        return players.set("action", ratings.masked_fill(~players["action_mask"], -torch.inf).argmax(-1))

    return policy


CONNECT_FOUR_JUDGES = {
    "win or block": best_by(lambda mine, theirs: 2 * outcomes(mine, theirs, 1) + outcomes(theirs, mine, 1)),
    "depth 4": best_by(lambda mine, theirs: outcomes(mine, theirs, 4)),
}


def judge_connect_four(env, policy):
    for name, judge in CONNECT_FOUR_JUDGES.items():
        table = tournament(env, {"policy": policy, name: judge}, episodes=400, seed=0)
        print(f"Score against {name} over 400 games: {table.score[0, 1]:.3f}")


LINES = [{0, 1, 2}, {3, 4, 5}, {6, 7, 8}, {0, 3, 6}, {1, 4, 7}, {2, 5, 8}, {0, 4, 8}, {2, 4, 6}]


def judge_tictactoe(env, policy):
    """Play the policy's best moves over the whole game tree."""

    @functools.cache
    def results(mine, theirs, my_move):
        """Its worst result against any opponent, and its mean against a random one."""
        free = set(range(9)) - mine - theirs
        result = any(line <= mine for line in LINES) - any(line <= theirs for line in LINES)
        if result or not free:
            return result, Fraction(result)
        if my_move:
            board = torch.tensor([[square in mine, square in theirs] for square in range(9)]).view(1, 3, 3, 2)
            player = TensorDict({"observation": {"observation": board}, "agent": [len(theirs) - len(mine)]}, [1])
            logits = policy(player)["logits"][0]
            return results(mine | {max(free, key=logits.__getitem__)}, theirs, False)
        worst, means = zip(*(results(mine, theirs | {square}, True) for square in free), strict=True)
        return min(worst), sum(means) / len(means)

    for seat in "XO":
        worst, mean = results(frozenset(), frozenset(), seat == "X")
        print(f"As {seat}: {'can be beaten' if worst < 0 else 'never loses'}; against random play {float(mean):.3f}")


def judge_openspiel(env, policy):
    """NashConv, which is what the players would gain in all by changing to a best response."""
    from open_spiel.python.algorithms.exploitability import nash_conv
    from open_spiel.python.policy import TabularPolicy

    table = TabularPolicy(game := env.get_attr("game", ids=[0])[0])
    seats, illegal = [state.current_player() for state in table.states], torch.tensor(table.legal_actions_mask) == 0
    players = TensorDict({"observation": torch.tensor(table.state_in), "agent": seats}, [len(seats)])
    table.action_probability_array[:] = policy(players)["logits"].masked_fill(illegal, -torch.inf).softmax(-1).numpy()
    print(f"NashConv: {nash_conv(game, table):.3f}")


def judge_run(folder):
    import ppo

    args = argparse.Namespace(**torch.load(folder / "run.pt")["run"])
    judges = {"connect_four": judge_connect_four, "tictactoe": judge_tictactoe, "openspiel/": judge_openspiel}
    judge = next((judge for name, judge in judges.items() if args.task.removeprefix("fast/").startswith(name)), None)
    if judge is None or args.recurrent or args.central_critic:
        sys.exit(f"The judges are for {list(judges)}, trained without --recurrent and --central-critic.")
    torch.set_num_threads(1)
    with VectorEnv(args.task, 100, **ppo.env_options(args)) as env, torch.no_grad():
        judge(env, ppo.load(folder)["player"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the run's --out")
    judge_run(parser.parse_args().folder)
