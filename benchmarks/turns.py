"""The suites for `TurnCollector`: against a loop by hand, TorchRL, the general tools and Pgx, on one core."""

import contextlib
import functools
import math

import bare
import contenders as play
import numpy as np
import peers
import rivals
import torch
from timing import one_core, print_table, race, rate, speedup, spread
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


@contextlib.contextmanager
def by_hand(task, count):
    """The quickest loop that one would write: it keeps the moves and the rewards, but works out no advantages."""
    with play.ours(task, 1) as env:
        networks = Networks(env)
    games = [bare.make(task).unwrapped for _ in range(count)]
    for game in games:
        game.reset()

    @torch.no_grad()
    def step():
        views = [game.observe(game.agent_selection) for game in games]
        seen, legal = (torch.from_numpy(np.array([view[key] for view in views])) for key in views[0])
        inputs, rewards = seen.flatten(1).float(), []
        log_probs = networks.actor(inputs).masked_fill(legal == 0, -1e9).log_softmax(-1)
        actions = log_probs.exp().multinomial(1)
        for game, action in zip(games, actions.flatten().tolist(), strict=True):
            game.step(action)
            rewards.append((*game.rewards.values(), is_over := game.terminations[game.agent_selection]))
            if is_over:
                game.reset()
        return seen, legal, actions, log_probs.gather(-1, actions), networks.critic(inputs), torch.tensor(rewards)

    def run(batches):
        for _ in range(batches):
            _kept = [torch.stack(column) for column in zip(*(step() for _ in range(STEPS)), strict=True)]
        return batches * STEPS * count

    yield run


def by_torchrl(task, count):
    """TorchRL's wrapper in its `SerialEnv` and `Collector`. It works out no advantages either."""
    with play.ours(task, 1) as env:
        networks = Networks(env)

    def policy(td):
        agents = networks.sampling(td[networks.group])
        agents["state_value"] = networks.critic(networks.seen(agents))
        return td

    return rivals.torchrl_collector(functools.partial(rivals.torchrl_serial, task, count), policy, 4)


def training_data(args):
    """The seconds that a million turns take, with the same actor and critic."""
    columns = {}
    for task in (task for task in WITH_PGX if task in (args.tasks or bare.TASKS)):
        ours = {
            "64 plain envs": functools.partial(play.ours, task, 64),
            'the same with `observe="acting"`': functools.partial(play.ours, task, 64, observe="acting"),
            "64 twins": functools.partial(play.ours, task, 64, twin=True),
            "1,024 twins": functools.partial(play.ours, task, 1024, twin=True),
        }
        entries = {"TorchRL's wrapper": by_torchrl(task, 64), "a loop by hand": by_hand(task, 64)}
        entries |= {name: collecting(make_env, by_turn_collector) for name, make_env in ours.items()}
        with one_core():
            times = race(entries, args.rounds, seconds=0.4)
        columns[f"{task}, seconds"] = [spread(times[name].rounds, ",.1f") for name in entries]
        columns[f"{task}, times as fast as by hand"] = [speedup(times, name, "a loop by hand") for name in entries]
    if columns:
        print_table("A million turns", ["way", *columns], zip(entries, *columns.values(), strict=True))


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
    _against_pgx(args)


def _against_pgx(args):
    """Twins against Pgx, with the same actor and no critic."""
    rows, tasks = [], args.tasks or bare.TASKS
    for task in (task for task in WITH_PGX if task in tasks and PEERS_PYTHON):
        make_env = functools.partial(play.ours, task, PGX_ENVS, twin=True)
        ours = collecting(make_env, functools.partial(by_turn_collector, policy=Networks.without_critic))
        with one_core():
            times = race({"other": peer(task, PGX_ENVS, WIDTH, playing=peers.pgx_sampling), "ours": ours}, args.rounds)
        figures = rate(times, "other"), rate(times, "ours"), speedup(times, "ours", "other")
        rows.append([task, f"{PGX_ENVS:,}", *figures])
    header = ["twin", "envs", "Pgx, steps a second", "TurnCollector", "times as fast"]
    print_table("Collecting turns, against Pgx", header, rows)
