"""What leagues, crediting turns and whole episodes cost, on thousands of games. `run.py` runs these suites."""

import functools
import time

import contenders as play
import torch
from timing import print_table, race, spread

import marlenv

TASK, ENVS, OPPONENTS = "fast/connect_four_v3", 4096, 8


class Network(torch.nn.Module):
    """A group's policy with 64 hidden units, for any batch dimensions."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(84, 64), torch.nn.Tanh(), torch.nn.Linear(64, 7))

    def forward(self, players):
        scores = self.layers(players.get(("observation", "observation")).flatten(-3).float())
        scores = (scores + torch.rand_like(scores)).masked_fill(~players.get("action_mask"), -torch.inf)
        return players.set("action", scores.argmax(-1))


def make_env():
    return marlenv.VectorEnv(TASK, ENVS, seed=0)


def make_league(opponents):
    pool = marlenv.League(Network(), seed=0)
    for number in range(opponents):
        pool.freeze(f"copy {number}")
    return pool


def league(args):
    """A league beside one shared policy, in batches of 32 steps."""
    policies = {"one shared policy": {"player": Network()}}
    policies |= {f"a league of {size} opponents": make_league(size) for size in (0, OPPONENTS, 8 * OPPONENTS)}
    times = race({name: play.collector(make_env, one, 32) for name, one in policies.items()}, args.rounds, seconds=0.4)
    rows = [
        [name, spread([1 / taken for taken in own.rounds]), spread(times["one shared policy"].over(own))]
        for name, own in times.items()
    ]
    print_table(f"Leagues: {ENVS:,} envs of `{TASK}`", ["policy", "million steps a second", "over shared"], rows)


def credit(args):
    """The tools that credit turns, beside the time to collect their batch with one shared policy."""
    rows = []
    for steps in (1, 8, 32):
        with make_env() as env:
            batches = iter(marlenv.Collector(env, {"player": Network()}, frames_per_batch=ENVS * steps))
            recent = [next(batches) for _ in range(2 + 64 // steps)][-2:]  # Games at every stage.
            recent = [play.with_values(batch, "player") for batch in recent]
            transitions = marlenv.AgentTransitions("player", gamma=0.99, lmbda=0.95)
            tools = {
                "`AgentTransitions`": functools.partial(in_order, transitions, recent),
                "`agent_sequences`": functools.partial(cut, recent, min(steps, 8)),
            }
            calls = {"collect": lambda batches=batches: (next(batches), next(batches))} | tools
            times = race({name: play.repeated(call) for name, call in calls.items()}, args.rounds)
        rows.append([steps, *(spread(times[name].over(times["collect"]), ".0%") for name in tools)])
    print_table(f"Credit on {ENVS:,} envs of `{TASK}`: share of the time to collect", ["steps a batch", *tools], rows)


def whole(args):
    """`WholeEpisodes` on simple_spread's episodes of 25 steps, beside the time to collect each batch."""
    policies, rows = {"random play": None, "the MLP": play.MLP("simple_spread")}, []
    for envs, steps in ((512, 32), (512, 4), (8192, 32), (8192, 4)):
        shares = [whole_shares(envs, steps, policy, args.rounds) for policy in policies.values()]
        rows.append([f"{envs:,}", steps, *(spread(share) for share in shares)])
    print_table("`WholeEpisodes`, over the time to collect", ["envs", "steps a batch", *policies], rows)


def whole_shares(envs, steps, policy, rounds):
    """For each round of about 100 steps, after one to warm up."""
    with play.ours("simple_spread", envs, twin=True) as env:
        batches, tool = iter(marlenv.Collector(env, policy, frames_per_batch=envs * steps)), marlenv.WholeEpisodes()
        spent = torch.zeros(rounds + 1, 2)
        for number in range(rounds + 1):
            for _ in range(100 // steps):
                started, batch, collected = time.perf_counter(), next(batches), time.perf_counter()
                _kept = tool(batch)
                spent[number] += torch.tensor([collected - started, time.perf_counter() - collected])
    return (spent[1:, 1] / spent[1:, 0]).tolist()


def in_order(transitions, batches):
    """Consecutive batches, so that open turns are carried over as they are in training."""
    transitions.reset()
    for batch in batches:
        transitions(batch)


def cut(batches, length):
    for batch in batches:
        marlenv.agent_sequences(batch, "player", length)
