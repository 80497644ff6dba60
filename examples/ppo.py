"""PPO on any task, with one network for each group. Stop it at any time; the same command goes on from there.

python examples/ppo.py TASK [NAME=VALUE ...] [--frames 500000] [--out FOLDER]
"""

import argparse
import json
import math
import os
import re
import sys
import time
from pathlib import Path

import imageio.v3 as imageio
import numpy as np
import torch
from tensordict.nn.probabilistic import InteractionType, interaction_type, set_interaction_type
from torch import nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

import marlenv
from marlenv import League, MarlEnvError, PettingZooEnv, TurnCollector, VectorEnv, agent_sequences, evaluate

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("task", help="as for `marlenv rollout`, such as fast/tictactoe_v3 or path/to/file.py:Class")
parser.add_argument("settings", nargs="*", metavar="NAME=VALUE", help="arguments for the task, and options of the env")
parser.add_argument("--central-critic", action="store_true", help="show the critic the env's state() too")
parser.add_argument("--league", action="store_true", help="play half of the games against past selves")
parser.add_argument("--recurrent", action="store_true", help="give each agent a memory")
parser.add_argument("--workers", type=int, default=0, help="processes that step the envs")
parser.add_argument("--after-death", choices=["credit", "ignore"], default="credit", help="rewards of finished agents")
parser.add_argument("--entropy", type=float, default=0.1, help="its weight, which falls to a fifth over the run")
parser.add_argument("--opposed", action=argparse.BooleanOptionalAction, help="score against random play, or together")
parser.add_argument("--frames", type=int, default=500_000, help="steps to train for, over all envs")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", type=Path, help="folder for the checkpoint, the logs and the film")

GAMMA, LAMBDA, CLIP = 0.98, 0.85, 0.2
WIDTH, MEMORY, SEQUENCE = 128, 64, 8  # Units in a layer and in the memory, and the turns that a gradient goes back.
MOST_INPUTS, LONGEST_EPISODE, LONGEST_FILM = 20_000, 5_000, 300


def refuse(reason):
    sys.exit(f"ppo.py cannot train this: {reason}")


class RunningScale(nn.BatchNorm1d):
    """Standardises by the batches that it was updated with. Calling it changes nothing."""

    def __init__(self, size):
        super().__init__(size, eps=1e-12, momentum=None, affine=False)
        self.eval()

    def update(self, rows):
        self.train()(rows)
        self.running_var.clamp_(min=(self.running_mean / 10_000).square())  # A constant's rounding is no signal.
        self.eval()

    def undo(self, rows):
        return rows * (self.running_var + self.eps).sqrt() + self.running_mean


def input_sizes(specs, name, leading):
    """For each tensor under `name`, its size for one agent, and its number of classes if it is discrete, or else 1."""
    leaves = {key: spec for key, spec in specs.items(True, True) if name in (key, key[0])}
    return {key: (spec.shape[leading:].numel(), getattr(spec, "n", 1)) for key, spec in leaves.items()}


def flatten(agents, sizes):
    """The tensors that `sizes` names, side by side as floats. Those of more than two classes are one-hot."""
    columns = []
    for key, (size, classes) in sizes.items():
        column = agents[key].reshape(len(agents), size)
        columns.append((nn.functional.one_hot(column.long(), classes).flatten(1) if classes > 2 else column).float())
    return torch.cat(columns, 1)


def width(sizes):
    return sum(size * (classes if classes > 2 else 1) for size, classes in sizes.values())


def network(inputs, outputs):
    layers = nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, outputs)
    for weights in layers[-1].parameters():
        nn.init.zeros_(weights)  # Play starts even, and no first value drowns small rewards.
    return nn.Sequential(*layers)


class Player(nn.Module):
    """The actor and the critic that the agents of one group share. Each agent also sees which one it is."""

    def __init__(self, env, group, args):
        super().__init__()
        specs, action = env.observation_spec[group], env.action_spec[group, "action"]
        if env.reward_spec[group, "reward"].shape[-1] > 1:
            refuse(f"the rewards of {group!r} are vectors. Wrap the env so that each is one number.")
        if hasattr(action, "keys"):
            refuse(f"the actions of {group!r} are a Dict or a Tuple. Make them one Discrete, MultiDiscrete or Box.")
        self.is_discrete = "action_mask" in specs.keys()
        if not self.is_discrete:
            self.low, self.high = action.low[0].clone(), action.high[0].clone()  # Specs begin with [envs, agents].
            if not action.dtype.is_floating_point:
                refuse(f"the actions of {group!r} are MultiBinary or a Box of integers. Make them MultiDiscrete.")
            if not (self.high - self.low).isfinite().all():
                refuse(f"the actions of {group!r} are unbounded. Give their Box finite bounds.")
        self.output_shape = tuple(specs["action_mask"].shape[2:] if self.is_discrete else (*action.shape[2:], 2))

        # The actor reads the first `own` of the inputs, and the critic all of them.
        self.sizes = input_sizes(specs, "observation", 2) | {"agent": (1, len(env.group_map[group]))}
        self.own = width(self.sizes)
        self.sizes |= input_sizes(env.observation_spec, "state", 1) if args.central_critic else {}
        inputs, self.remembered = width(self.sizes), MEMORY * args.recurrent
        if inputs > MOST_INPUTS:
            refuse(f"{group!r} observes {inputs:,} numbers, and the most is {MOST_INPUTS:,}. Shrink them in a wrapper.")
        self.input_scale, self.return_scale = RunningScale(inputs), RunningScale(1)
        self.gru = nn.GRU(self.own, MEMORY, batch_first=True) if args.recurrent else None
        self.actor = network(self.remembered + self.own, math.prod(self.output_shape))
        self.critic = network(self.remembered + inputs, 1)

    def standardise(self, inputs):
        return self.input_scale(inputs).clamp(-5, 5)

    def remember(self, inputs, memory):
        """Put the memory after each turn before its inputs, which are `[sequences, turns, inputs]`."""
        return torch.cat([self.gru(inputs[..., : self.own], memory[None].contiguous())[0], inputs], -1)

    def think(self, inputs):
        """The logits, or the two weights of a Beta distribution for each number of a Box, and the scaled value."""
        outputs = self.actor(inputs[:, : self.remembered + self.own]).view(-1, *self.output_shape)
        return outputs if self.is_discrete else nn.functional.softplus(4 * outputs) + 1e-6, self.critic(inputs)

    def forward(self, agents):
        inputs = self.standardise(flatten(agents, self.sizes))
        if self.gru:
            inputs = self.remember(inputs[:, None], agents.get("memory", torch.zeros(len(agents), MEMORY)))[:, 0]
            agents["next", "memory"] = inputs[:, :MEMORY]
        outputs, value = self.think(inputs)
        agents["state_value"] = self.return_scale.undo(value)
        if self.is_discrete:
            return agents.set("logits", outputs)  # marlenv draws a legal action, and writes its log-probability.
        is_greedy = interaction_type() == InteractionType.DETERMINISTIC
        share = (outputs[..., 0] / outputs.sum(-1) if is_greedy else beta(outputs).sample()).clamp(1e-6, 1 - 1e-6)
        low, high = self.low[agents["agent"]], self.high[agents["agent"]]
        log_prob = total(beta(outputs).log_prob(share))
        return agents.update({"share": share, "action": low + share * (high - low), "action_log_prob": log_prob})

    def assess(self, outputs, turns):
        """The log-probability of each turn's action under these outputs, and their entropy."""
        if not self.is_discrete:
            return total(beta(outputs).log_prob(turns["share"])), total(beta(outputs).entropy())
        log_probs = outputs.masked_fill(~turns["action_mask"], -1e9).log_softmax(-1)
        return total(log_probs.gather(-1, turns["action"][..., None])), -total(log_probs.exp() * log_probs)


def beta(weights):
    return torch.distributions.Beta(*(1 + weights).unbind(-1), validate_args=False)


def total(parts):
    return parts.reshape(len(parts), -1).sum(1)


def learn(player, optimizer, turns, epochs, entropy_weight):
    """Improve a player on its turns of one batch. Returns the last step's figures."""
    inputs, advantage = flatten(turns, player.sizes), turns["advantage"]
    player.input_scale.update(inputs)
    player.return_scale.update(turns["value_target"])
    turns = turns.exclude("observation", "state", "info", "info_mask")
    turns["inputs"], turns["value_target"] = player.standardise(inputs), player.return_scale(turns["value_target"])
    turns["advantage"] = (advantage - advantage.mean()) / (advantage.std() + 1e-12)
    rows = agent_sequences(turns, length=SEQUENCE) if player.gru else turns
    needed = "inputs", "memory", "filled", "action", "action_mask", "share", "action_log_prob", "advantage"
    rows = rows.select(*needed, "value_target", strict=False)
    for _ in range(epochs):
        for sample in rows[torch.randperm(len(rows))].chunk(min(len(rows), max(4, len(turns) // 2048))):
            if player.gru:
                sample = sample.set("inputs", player.remember(sample["inputs"], sample["memory"][:, 0]))
                sample = sample[sample["filled"]]
            outputs, value = player.think(sample["inputs"])
            log_prob, entropy = player.assess(outputs, sample)
            ratio, advantage = (log_prob - sample["action_log_prob"]).clamp(max=5).exp(), sample["advantage"][:, 0]
            gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()
            value_error = (value - sample["value_target"]).square().mean()
            optimizer.zero_grad()
            (value_error / 2 - gain - entropy_weight * entropy.mean()).backward()
            nn.utils.clip_grad_norm_(player.parameters(), 1.0, foreach=True)
            optimizer.step()
    return {"entropy": entropy.mean().item(), "value_error": value_error.item()}


def are_opposed(episodes, groups):
    """Whether one team's gain is another's loss, by three standard errors. The teams are a league's."""
    returns = [episodes[group, "return"].double() for group in groups]
    teams = returns[0] if len(groups) == 1 else torch.stack([own.mean(1) for own in returns], 1)
    teams = (teams - teams.mean(0)) / (teams.std(0) + 1e-12)
    return bool(teams.sum(1).var() < teams.var(0).sum() * math.exp(-3 * math.sqrt(2 / len(teams))))


def play(arena, policy, steps, seed):
    """Episodes of about `steps` steps in all, and at least one for each env. A first round shows how long they are."""
    first = evaluate(arena, policy, episodes=arena.num_envs, exploration_type="deterministic", seed=seed)
    episodes = min(int(steps / first["length"].float().mean()), 2000)
    if episodes <= len(first):
        return first
    return evaluate(arena, policy, episodes=episodes, exploration_type="deterministic", seed=seed + 1)


def score(arena, players, opposed, steps, seed):
    """Each group's mean return with its best actions. If teams are opposed, one team at a time meets random play."""
    match = League(players)
    if opposed:
        match.add("random", None)
    table = play(arena, match, steps, seed)
    return {group: table[group, "return"][table[group, "league", "learner"]].mean().item() for group in players}


@torch.no_grad()
@set_interaction_type(InteractionType.DETERMINISTIC)
def film(task, options, players, file):
    """Film the best actions in an episode. A twin's plain task draws for it, and a batched env takes no render mode."""
    options = {name: value for name, value in options.items() if name not in ("on_failure", "worker_timeout")}
    for mode in ({"render_mode": "rgb_array"}, {}):
        try:
            with PettingZooEnv(task.removeprefix("fast/"), **options | mode) as stage:
                td, match, pictures = stage.reset(), League(players), []
                while isinstance(picture := stage.render(), np.ndarray):
                    stride = math.ceil(max(picture.shape[:2]) / 400)
                    pictures.append(picture[::stride, ::stride].astype(np.uint8))
                    if td["done"] or len(pictures) == LONGEST_FILM:
                        imageio.imwrite(file, pictures, duration=100 if len(pictures) > 20 else 500, loop=0)
                        return f"Filmed an episode to {file}."
                    td = marlenv.step_mdp(stage.rollout(1, match, tensordict=td)[-1])
                return "No film: the task draws no pictures."
        except Exception as error:  # An env that cannot draw may raise anything, and that must not cost the result.
            reason = "the task draws no pictures." if isinstance(error, NotImplementedError) else repr(error)
    return f"No film: {reason}"


def env_options(args):
    needed = {"categorical_actions": True, "use_mask": True, "use_action_mask": True}
    return {"seed": args.seed, "return_state": args.central_critic} | marlenv.read_settings(args.settings) | needed


def load(folder):
    """What a run has learnt, as `{group: policy}` for a `League`, a `TurnCollector` or a tournament."""
    saved = torch.load(Path(folder, "run.pt"))
    args = argparse.Namespace(**saved["run"])
    with VectorEnv(args.task, 1, **env_options(args)) as env:
        players = {group: Player(env, group, args) for group in env.group_map}
    nn.ModuleList(players.values()).load_state_dict(saved["networks"])
    return players


def train(args):
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    out = args.out or Path("results", re.sub(r"\W+", "_", f"ppo {args.task} {args.seed}"))
    run, file = {name: value for name, value in vars(args).items() if name not in ("out", "workers")}, out / "run.pt"
    saved = torch.load(file) if file.exists() else None
    if saved and (changed := {name: value for name, value in saved["run"].items() if run[name] != value}):
        refuse(f"{out} holds a run with {changed}. Give the same arguments to go on with it, or another --out.")

    # A longer run takes larger batches and bolder steps, and goes over each batch less often.
    batch = int(np.clip(2 ** round(math.log2(max(args.frames, 1) / 128)), 256, 16_384))
    learning_rate, epochs = max(1e-3, 3e-3 * math.sqrt(batch / 16_384)), 4 if batch < 8192 else 2
    options, is_twin = env_options(args), args.task.startswith("fast/")
    env = VectorEnv(args.task, min(batch // 16, 512 if is_twin else 64), num_workers=args.workers, **options)
    players = {group: Player(env, group, args) for group in env.group_map}
    networks = nn.ModuleList(players.values())
    optimizer = torch.optim.Adam(networks.parameters(), learning_rate, fused=True)

    # Scores come from envs of their own.
    limited = {"max_episode_steps": LONGEST_EPISODE} | options
    arena = VectorEnv(args.task, 128 if is_twin else 16, num_workers=args.workers, **limited)
    at_random = play(arena, None, steps := np.clip(args.frames / 20, 8000, 25_000), args.seed)
    if "max_episode_steps" not in options and at_random["length"].min() == LONGEST_EPISODE:
        refuse(f"no episode ended within {LONGEST_EPISODE:,} steps. Cut them, as with max_episode_steps=200.")
    opposed = are_opposed(at_random, players) if args.opposed is None else args.opposed
    print("The teams are opposed, so each is scored against random play." if opposed else "All are scored together.")

    league = League(players, self_play=0.5, seed=args.seed)
    collector = TurnCollector(
        env,
        league if args.league else players,
        frames_per_batch=batch,
        total_frames=args.frames,
        gamma=GAMMA,
        lmbda=LAMBDA,
        after_death=args.after_death,
    )
    done, batches, saved_at = saved["done"] if saved else 0, len(collector), time.monotonic()
    if saved:
        print(f"Going on from batch {done} of {batches}, saved in {file}.")
        print(f"If you have changed the env since, delete {out} to train anew.")
        try:
            networks.load_state_dict(saved["networks"])
        except RuntimeError:
            refuse(f"the networks in {file} do not fit the env's spaces. Delete {out}, or give another --out.")
        optimizer.load_state_dict(saved["optimizer"])
        try:
            collector.load_state_dict(saved["collector"])  # It holds the league and the open turns too.
        except MarlEnvError as error:
            print(f"The games in progress start again, so this is not the run that it would have been. {error}")
            collector.load_state_dict(saved["collector"], games=False)
        torch.set_rng_state(saved["generator"])

    log = SummaryWriter(out, purge_step=done * batch + 1)
    progress = tqdm(collector, unit="batch", initial=done)
    for index, (turns, episodes) in enumerate(progress, start=done + 1):
        left, frames = 1 - (index - 1) / batches, index * batch
        optimizer.param_groups[0]["lr"] = learning_rate * left
        for group, own in turns.items():
            if len(own) > 1:
                figures = learn(players[group], optimizer, own, epochs, args.entropy * (0.2 + 0.8 * left))
                if len(returns := episodes[group, "return"][episodes[group, "league", "learner"]]):
                    figures["return"] = returns.mean().item()
                for name, figure in figures.items():
                    log.add_scalar(f"{name}/{group}", figure, frames)

        ends_a_tenth, ends_a_fifth = (index * parts // batches > (index - 1) * parts // batches for parts in (10, 5))
        if ends_a_fifth:
            scores = score(arena, players, opposed, steps / 10, args.seed)
            progress.set_postfix(scores)
            for group, figure in scores.items():
                log.add_scalar(f"evaluation/{group}", figure, frames)
        if ends_a_tenth and args.league:
            league.freeze(f"batch {index}", weight=index)
        if ends_a_tenth or time.monotonic() > saved_at + 15:
            state = {"run": run, "done": index, "networks": networks.state_dict(), "optimizer": optimizer.state_dict()}
            try:
                state["collector"] = collector.state_dict()
            except MarlEnvError:  # The env cannot save its games.
                state["collector"] = collector.state_dict(games=False)
            log.flush()
            torch.save(state | {"generator": torch.get_rng_state()}, file.with_suffix(".part"))
            file.with_suffix(".part").replace(file)  # So that a kill while saving leaves the last one whole.
            saved_at = time.monotonic()

    trained = score(arena, players, opposed, steps, args.seed)
    for opened in (log, env, arena):
        opened.close()
    print(film(args.task, options, players, out / "episode.gif"))
    random = {group: at_random[group, "return"].mean().item() for group in players}
    print(json.dumps({"trained": trained, "random": random}))


def main(words=None):
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # So that pygame needs no display.
    sys.path.append(os.getcwd())  # For a task such as my_pkg.my_env:make.
    try:
        train(parser.parse_intermixed_args(words))
    except MarlEnvError as error:
        refuse(error)
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command goes on from the last checkpoint.")


if __name__ == "__main__":
    main()
