"""Programs, objects and saved games of version 0.3, whose results lie in test/stored.

Run with that version on the path, this script writes them. Never write them again with a later one.
"""

import functools
import io
import json
import lzma
import pickle

import numpy as np
import released_0_2 as second
import torch
from batched_envs import Frail, Race, Sticks
from envs import Dice, levels
from released import STORED, counting, long
from released_0_2 import coarse, league
from saved import Counting

import marlenv
from marlenv import (
    AgentTransitions,
    Collector,
    EpisodeStats,
    PettingZooEnv,
    VectorEnv,
    WholeEpisodes,
    agent_sequences,
    gae,
)

# Each task whose games are stored, its arguments and the steps in a batch. A run has three batches, and is saved after
# the first.
TASKS = {
    **{f"fast/{name}": ({"reseed": False} | own, steps) for name, (own, steps) in second.TWINS.items()},
    "fast/rps": ({"max_cycles": 5, "reseed": False}, 4),
    "fast/leduc_holdem": ({"reseed": False}, 5),
    "fast/texas_holdem": ({"num_players": 3, "reseed": False}, 6),
    "fast/texas_holdem_no_limit": ({"num_players": 3, "reseed": True}, 6),
    "fast/hanabi": ({"reseed": True}, 9),
    "leduc_holdem": ({"reseed": True}, 5),
    "simple_spread": ({"max_cycles": 7, "reseed": True}, 4),
}


def made(task, seed, **options):
    return VectorEnv(task, 2, seed=seed, **TASKS[task][0] | options)


def run_of(env, task):
    frames = 2 * TASKS[task][1]
    return Collector(env, frames_per_batch=frames, total_frames=3 * frames)


def to_the_end(env, td):
    """The frame that a snapshot shows, and play from there until an episode ends."""
    env.set_seed(5)
    return coarse([env.rollout(20, tensordict=td)])


def in_workers(reseed, lag):
    with VectorEnv("fast/leduc_holdem", 4, num_workers=1, seed=3, reseed=reseed) as env:
        policy = {"player": counting}
        return list(Collector(env, policy, frames_per_batch=28, total_frames=84, policy_in_workers=True, lag=lag))


def seeded_again(reseed):
    """Many episodes of many envs, some of which get a seed on the way."""
    env = VectorEnv(Race, 40, seed=7, max_episode_steps=2, reseed=reseed)
    first = env.rollout(300, break_when_any_done=False)
    env.reset(ids=[5, 31], seed=[2**40, 3])
    return [first, env.rollout(300, break_when_any_done=False)]


def playing(task, num_envs, steps, reseed, **arguments):
    return long(VectorEnv(task, num_envs, seed=11, reseed=reseed, **arguments), steps)


def turns_of_a_league():
    turns, stats, results = AgentTransitions("player"), EpisodeStats(), []
    env = VectorEnv("fast/tictactoe", 6, seed=8, reseed=False)
    for batch in Collector(env, league(), frames_per_batch=42, total_frames=168):
        results += [turns(batch), stats(batch), agent_sequences(batch, "player", 3)]
    return results


def advantages():
    """Where all agents always act, no turn is left open."""
    turns, results = AgentTransitions("agent", gamma=0.5, lmbda=0.5), []
    env = VectorEnv("fast/simple_spread", 3, seed=8, max_cycles=5, reseed=False)
    for batch in Collector(env, frames_per_batch=21, total_frames=63):
        for side in batch["agent"], batch["next", "agent"]:
            side["state_value"] = side["observation"][..., 2:3]
        results.append(turns(batch))
        results.append(gae(batch, "agent", gamma=0.5, lmbda=0.5)["agent"].select("advantage", "value_target", "valid"))
    return results


_EITHER_WAY = {
    "plain leduc": functools.partial(playing, "leduc_holdem", 2, 30),
    "plain particles": functools.partial(playing, "simple_spread", 2, 20, max_cycles=4),
    "dice": functools.partial(playing, Dice, 14, 300),
    "sticks": functools.partial(playing, Sticks, 20, 40),
    "particles": functools.partial(playing, "fast/simple_spread", 30, 300, max_cycles=2),
    "leduc": functools.partial(playing, "fast/leduc_holdem", 20, 300),
    "limit": functools.partial(playing, "fast/texas_holdem", 3, 60),
    "no limit": functools.partial(playing, "fast/texas_holdem_no_limit", 3, 60, num_players=4),
    "seeded again": seeded_again,
    "in workers": functools.partial(in_workers, lag=1),
}
PROGRAMS = {
    f"{name}, reseed={reseed}": functools.partial(program, reseed=reseed)
    for name, program in _EITHER_WAY.items()
    for reseed in (False, True)
}
PROGRAMS |= {"turns": turns_of_a_league, "advantages": advantages}


def training(**options):
    """A run with settings, a league and all the tools. Its state is stored after two batches."""
    env = VectorEnv("fast/tictactoe", 3, seed=0, **options)
    opponents = league()
    return {
        "league": opponents,
        "collector": Collector(env, opponents, frames_per_batch=12, total_frames=60),
        "turns": AgentTransitions("player"),
        "stats": EpisodeStats(),
        "episodes": WholeEpisodes(),
    }


def rest_of_training(parts, batches):
    tools = parts["turns"], parts["stats"], parts["episodes"]
    return coarse(one for batch in batches for one in (batch, *(tool(batch) for tool in tools)))


def with_settings(**options):
    return Collector(VectorEnv(Frail, 3, seed=2, done_on_any=True, **options), frames_per_batch=9, total_frames=36)


def lagged(env):
    return Collector(env, {"player": Counting()}, frames_per_batch=8, total_frames=32, policy_in_workers=True, lag=1)


def objects():
    from marlenv.interop.gymnasium import AgentEnv

    env = PettingZooEnv(levels, seed=4)
    env.set_options({"level": 3})
    first = second.in_league(league())[0]
    tools = [AgentTransitions("player"), EpisodeStats(), WholeEpisodes()]
    for tool in tools:
        tool(first)
    return {
        "env": env,
        "twin": VectorEnv("fast/leduc_holdem", 2, seed=6),
        "batched env": VectorEnv(Race, 3, seed=1, reseed=True, max_episode_steps=2),
        "agent env": AgentEnv("tictactoe_v3", "player_2", counting),
        "specs": env.observation_spec,
        "league": league(),
        "tools": tools,
        "tournament": second.contest(),
    }


def saved_games(task):
    run = run_of(env := made(task, seed=1), task)
    batches = iter(run)
    digests = {"start": coarse([next(batches)])}
    state = run.state_dict()
    digests["run"] = coarse(batches)
    env.reset(seed=4)
    snapshot = env.snapshot()
    digests["game"] = to_the_end(env := made(task, seed=2), env.restore(snapshot))
    return {"snapshot": snapshot, "state": state}, digests


def saved_runs():
    states, digests = {}, {}
    batches = iter((parts := training(reseed=False))["collector"])
    rest_of_training(parts, [next(batches), next(batches)])
    states["training"] = {name: part.state_dict() for name, part in parts.items()}
    digests["training"] = rest_of_training(parts, batches)

    env = VectorEnv(Frail, 3, seed=2, done_on_any=True, reseed=False)
    env.set_attr("handicap", np.float64(0.5), ids=[1])
    env.set_options([{"start": 1}, None, {"start": np.int64(2), "unused": torch.arange(2)}])
    next(batches := iter(run := Collector(env, frames_per_batch=9, total_frames=36)))
    states["with settings"], digests["with settings"] = run.state_dict(), coarse(batches)

    with VectorEnv("tictactoe_v3", 2, num_workers=1, seed=2, reseed=True) as env:
        next(batches := iter(run := lagged(env)))
        states["lagged"], digests["lagged"] = run.state_dict(), coarse(batches)
    return states, digests


if __name__ == "__main__":
    assert marlenv.__version__ == "0.3.0"
    assert ("episode_step",) not in PettingZooEnv(Dice)._driver.layout.leaves  # Later commits had that number too.
    things, games, (runs, of_runs), file = (
        objects(),
        {name: saved_games(name) for name in TASKS},
        saved_runs(),
        io.BytesIO(),
    )
    torch.save({"games": {name: saved for name, (saved, _) in games.items()}, "runs": runs}, file)
    (STORED / "saved_0.3.pt.xz").write_bytes(lzma.compress(file.getvalue()))
    (STORED / "objects_0.3.pickle.xz").write_bytes(lzma.compress(pickle.dumps(things)))
    digests = {
        "programs": {name: coarse(program()) for name, program in PROGRAMS.items()},
        "objects": {name: second.USES[name](thing) for name, thing in things.items()},
        "games": {name: digests for name, (_, digests) in games.items()},
        "runs": of_runs,
    }
    (STORED / "digests_0.3.json").write_text(json.dumps(digests, indent=2) + "\n")
