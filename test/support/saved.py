"""The objects whose states lie in test/stored/format_*.pt, and how each goes on.

This script writes the file of the format that the marlenv on the path has, unless that file exists.
"""

import torch
from batched_envs import Race
from envs import levels
from released import STORED, PettingZooEnv, VectorEnv, digest

import marlenv
from marlenv import AgentTransitions, Collector, EpisodeStats, League

GAMES = {
    "plain": lambda: PettingZooEnv("connect_four_v3", seed=1),
    "with options": lambda: PettingZooEnv(levels, seed=1),
    "batched": lambda: PettingZooEnv(Race, seed=1),
    **{
        name: lambda name=name: PettingZooEnv(f"fast/{name}", seed=1) for name in ("tictactoe", "connect_four", "chess")
    },
    "go": lambda: PettingZooEnv("fast/go", board_size=5, seed=1),
    "simple_world_comm": lambda: PettingZooEnv("fast/simple_world_comm", seed=1),
}


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.preference = torch.nn.Parameter(torch.arange(1.0, 10.0))

    def forward(self, players):
        players["next", "count"] = players.get("count", torch.zeros(players.batch_size)) + 1
        return players.set("action", (self.preference * players["action_mask"]).argmax(-1))


def training():
    league = League(Counting(), seed=2)
    league.add("random", None)
    collector = Collector(
        VectorEnv("tictactoe_v3", 3, seed=0, reseed=True), league, frames_per_batch=12, total_frames=60
    )
    return {"league": league, "collector": collector, "turns": AgentTransitions("player"), "stats": EpisodeStats()}


def rounded(data):
    """Floats are rounded, so that a digest holds on any processor."""
    return data.apply(lambda value: (value * 20).round().long() if value.is_floating_point() else value)


def rest_of_game(env, td):
    env.set_seed(5)
    return digest(rounded(env.rollout(6, tensordict=td)))


def rest_of_training(parts, batches):
    return digest(*(one for batch in batches for one in (batch, parts["turns"](batch), parts["stats"](batch))))


if __name__ == "__main__":
    snapshots, digests = {}, {}
    for name, make in GAMES.items():
        env = make()
        td = marlenv.step_mdp(env.rollout(2, tensordict=env.reset(options={"level": 3}))[-1])
        snapshots[name], digests[name] = env.snapshot(), rest_of_game(env, td)
    parts = training()
    parts["league"].freeze("first")
    batches = iter(parts["collector"])
    rest_of_training(parts, [next(batches), next(batches)])
    states = {name: part.state_dict() for name, part in parts.items()}
    digests["training"] = rest_of_training(parts, batches)
    with (STORED / f"format_{states['league']['format_version']}.pt").open("xb") as file:
        torch.save({"snapshots": snapshots, "states": states, "digests": digests}, file)
