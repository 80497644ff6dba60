"""The suite for `TurnCollector`: against the general tools, a plain loop and Pgx, on one core."""

import contextlib
import functools
import math

import bare
import contenders as play
import peers
import torch
from timing import one_core, print_table, race, rate, speedup
from torch import nn
from twins import PEERS_PYTHON, peer

import marlenv

STEPS, WIDTH, ESTIMATE = peers.SCAN, 128, {"gamma": 0.99, "lmbda": 0.95}
EPOCHS, MINIBATCHES = 2, 4

# The task, the number of envs and the task's arguments.
ROWS = [
    ("tictactoe", 64, {}),
    ("tictactoe", 1024, {}),
    ("connect_four", 1024, {}),
    ("hanabi", 256, {}),
    ("texas_holdem_no_limit", 256, {"num_players": 6}),
]
WITH_PGX, PGX_ENVS = ("connect_four", "tictactoe"), 1024


class Networks:
    """An actor and a critic with two hidden layers each, and the policies and the PPO update that use them."""

    def __init__(self, env):
        (self.group,) = env.group_map
        dims = len(env.batch_size) + 1
        first = env.reset()[self.group]
        self.shape = first["observation", "observation"].shape[dims:]
        self.actor, self.critic = self.mlp(first["action_mask"].shape[-1]), self.mlp(1)
        # With a rate of 0 every contender goes on playing the same kind of game.
        self.optimizer = torch.optim.Adam([*self.actor.parameters(), *self.critic.parameters()], lr=0)

    def mlp(self, outputs):
        first = nn.Linear(math.prod(self.shape), WIDTH)
        return nn.Sequential(first, nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, outputs))

    def seen(self, agents):
        return agents["observation", "observation"].flatten(-len(self.shape)).float()

    def moves(self, agents):
        logits = self.actor(self.seen(agents)).masked_fill(~agents["action_mask"], -1e9)
        return torch.distributions.Categorical(logits=logits)

    def sampling(self, agents):
        moves = self.moves(agents)
        agents["action"] = action = moves.sample()
        return agents.set("action_log_prob", moves.log_prob(action))

    def with_logits(self, agents):
        seen = self.seen(agents)
        return agents.set("logits", self.actor(seen)).set("state_value", self.critic(seen))

    def without_critic(self, agents):
        logits = self.actor(self.seen(agents))
        return agents.set("logits", logits).set("state_value", logits[:, :1])

    def update(self, turns):
        turns = turns.select("observation", "action_mask", "action", "action_log_prob", "advantage", "value_target")
        for _ in range(EPOCHS):
            for rows in torch.randperm(len(turns)).chunk(MINIBATCHES):
                some = turns[rows]
                moves, advantage = self.moves(some), some["advantage"].squeeze(-1)
                ratio = (moves.log_prob(some["action"]) - some["action_log_prob"]).exp()
                gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
                error = (self.critic(self.seen(some)) - some["value_target"]).square()
                self.optimizer.zero_grad()
                (error.mean() - gain.mean() - 0.01 * moves.entropy().mean()).backward()
                self.optimizer.step()


def by_general_tools(env, networks):
    """Yields each batch's turns and what the collector gave: a `Collector`, a critic's two passes and the credit."""
    group, transitions = networks.group, marlenv.AgentTransitions(networks.group, **ESTIMATE)
    for batch in marlenv.Collector(env, {group: networks.sampling}, frames_per_batch=STEPS * env.num_envs):
        with torch.no_grad():
            for agents in batch[group], batch["next", group]:
                agents["state_value"] = networks.critic(networks.seen(agents))
        yield transitions(batch), batch


def by_turn_collector(env, networks, policy=Networks.with_logits):
    collector = marlenv.TurnCollector(
        env, functools.partial(policy, networks), frames_per_batch=STEPS * env.num_envs, **ESTIMATE
    )
    for turns, _ in collector:
        yield turns[networks.group], turns[networks.group]


@contextlib.contextmanager
def collecting(make_env, way, *, learns=False):
    with make_env() as env:
        networks = Networks(env)
        batches = way(env, networks)

        def run(count):
            for _ in range(count):
                turns, _ = next(batches)
                if learns:
                    networks.update(turns)
            return count * STEPS * env.num_envs

        yield run


def bytes_a_turn(make_env, way):
    """What the collector hands out, for each step. One agent acts on each."""
    with make_env() as env:
        turns, stored = next(way(env, Networks(env)))
        return stored.bytes() // (len(turns) if stored is turns else stored.numel())


def turns(args):
    """Training data from a twin, and whole PPO iterations, by a `TurnCollector` and by the general tools."""
    rows, ways = [], {"general": by_general_tools, "turns": by_turn_collector}
    for task, envs, arguments in (row for row in ROWS if row[0] in (args.tasks or bare.TASKS)):
        make_env = functools.partial(play.ours, task, envs, twin=True, **arguments)
        with one_core():
            data = race({name: collecting(make_env, way) for name, way in ways.items()}, args.rounds, seconds=0.15)
            learning = {name: collecting(make_env, way, learns=True) for name, way in ways.items()}
            ppo = race(learning, max(2, args.rounds // 4), seconds=0.15)
        sizes = [f"{bytes_a_turn(make_env, way):,}" for way in ways.values()]
        gains = [speedup(times, "turns", "general") for times in (data, ppo)]
        rows.append([task, f"{envs:,}", rate(data, "general"), rate(data, "turns"), *gains, *sizes])
    header = ["twin", "envs", "general tools, turns a second", "TurnCollector", "times as fast"]
    header += ["a PPO iteration, times as fast", "bytes a turn, Collector", "TurnCollector"]
    print_table("Collecting turns", header, rows)
    _against_others(args)


def _against_others(args):
    """Plain envs against their bare loop, which has no policy. Twins against Pgx, with the same actor and no critic."""
    rows, tasks = [], args.tasks or bare.TASKS
    if "tictactoe" in tasks:
        ours = collecting(functools.partial(play.ours, "tictactoe", 64, observe="acting"), by_turn_collector)
        default = collecting(functools.partial(play.ours, "tictactoe", 64), by_turn_collector)
        with one_core():
            times = race({"other": bare.in_process("tictactoe", 64), "acting": ours, "all": default}, args.rounds)
        for name in "all", "acting":
            figures = rate(times, "other"), rate(times, name), speedup(times, name, "other")
            rows.append([f"plain tictactoe, observe={name!r}", 64, "the bare loop", *figures])
    for task in (task for task in WITH_PGX if task in tasks and PEERS_PYTHON):
        make_env = functools.partial(play.ours, task, PGX_ENVS, twin=True)
        ours = collecting(make_env, functools.partial(by_turn_collector, policy=Networks.without_critic))
        with one_core():
            times = race({"other": peer(task, PGX_ENVS, WIDTH, playing=peers.pgx_sampling), "ours": ours}, args.rounds)
        figures = rate(times, "other"), rate(times, "ours"), speedup(times, "ours", "other")
        rows.append([f"{task} twin", f"{PGX_ENVS:,}", "Pgx", *figures])
    header = ["task", "envs", "against", "its steps a second", "TurnCollector", "times as fast"]
    print_table("Collecting turns, against others", header, rows)
