"""Programs, objects and saved games of version 0.2, whose results lie in test/stored.

Run with that version on the path, this script writes them. Never write them again with a later one.
"""

import functools
import io
import json
import lzma
import pickle

import numpy as np
import torch
from batched_envs import Frail, Race, Sticks
from envs import levels
from released import STORED, PettingZooEnv, VectorEnv, counting, digest, long
from saved import Counting, rounded
from tensordict import TensorDict

import marlenv
from marlenv import (
    AgentTransitions,
    Collector,
    EpisodeStats,
    League,
    MarlGroupMapType,
    agent_sequences,
    evaluate,
    gae,
    step_mdp,
    tournament,
)

PARTICLES = "", "_adversary", "_crypto", "_push", "_reference", "_speaker_listener", "_spread", "_tag", "_world_comm"
# Each twin of 0.2, its arguments and the steps in a batch. A run has three batches, and is saved after the first.
TWINS = {
    "tictactoe": ({}, 4),
    "connect_four": ({}, 14),
    "chess": ({}, 60),
    "go": ({"board_size": 5}, 30),
    "pistonball": ({"n_pistons": 4, "max_cycles": 3, "reseed": True}, 2),
    **{f"simple{name}": ({"max_cycles": 7, "return_state": True}, 4) for name in PARTICLES},
}


def coarse(batches):
    return digest(*map(rounded, batches))


def twin(name, seed):
    return VectorEnv(f"fast/{name}", 2, seed=seed, **TWINS[name][0])


def run_of(env, name):
    frames = 2 * TWINS[name][1]
    return Collector(env, frames_per_batch=frames, total_frames=3 * frames)


def play_on(env, name, td):
    """The frame that a snapshot shows, and the play from there. Without a seed to come, it draws on saved chance."""
    actions = np.random.default_rng(0)

    def policy(inputs):
        for (group, _), spec in env.action_spec.items(True, True):
            legal = inputs.get((group, "action_mask"), None)
            noise = torch.from_numpy(actions.random(spec.shape if legal is None else legal.shape, np.float32))
            inputs[group, "action"] = noise if legal is None else (noise + legal).argmax(-1)
        return inputs

    in_one_episode = name == "pistonball"  # It is replayed, and the seeds of later episodes are the env's own.
    return coarse([env.rollout(2 * TWINS[name][1], policy, tensordict=td, break_when_any_done=in_one_episode)])


def with_settings():
    env = VectorEnv(Frail, 5, num_workers=2, seed=3, max_episode_steps=4, done_on_any=True)
    with env:
        env.set_attr("handicap", 0.5, ids=[1, 4])
        env.set_options([{"start": start % 3} for start in range(5)])
        return long(env, 20)


def with_options():
    env = VectorEnv(levels, 3, seed=4, reseed=True)
    env.set_options({"level": 2}, ids=[2])
    return long(env, 20)


def credited():
    """What the tools for learning make of a league's batches."""
    turns, stats, results = AgentTransitions("player", gamma=0.5, lmbda=0.5), EpisodeStats(), []
    for batch in Collector(VectorEnv("fast/tictactoe", 6, seed=8), league(), frames_per_batch=42, total_frames=168):
        for side in batch["player"], batch["next", "player"]:
            side["state_value"] = side["action_mask"].sum(-1, keepdim=True) / 8
        results += [turns(batch), stats(batch), agent_sequences(batch, "player", 3)]
        results.append(gae(batch, "player", gamma=0.5, lmbda=0.5))
    return results


def league():
    league = League(Counting(), self_play=0.25, seed=2)
    league.freeze("first", weight=2)
    league.add("random", None)
    league.add("counting", counting)
    return league


def in_league(league, task="tictactoe_v3", **keywords):
    return list(Collector(VectorEnv(task, 4, seed=9), league, frames_per_batch=40, total_frames=120, **keywords))


def contest():
    policies = {"last": Counting(), "random": None, "random too": None}
    return tournament(VectorEnv("fast/tictactoe", 3), policies, episodes=10, seed=1)


def as_table(result):
    return [TensorDict(returns=result.returns, score=result.score, elo=torch.tensor([*result.elo.values()]))]


PROGRAMS = {
    "plain board game": lambda: long(VectorEnv("go_v6", 2, seed=1, board_size=5, reseed=True), 40),
    "plain particles": lambda: long(VectorEnv("simple_tag", 2, seed=1, max_cycles=6, return_state=True), 15),
    "plain with options": with_options,
    "batched": lambda: long(VectorEnv(Race, 20, seed=2**40, reseed=True), 30),
    "batched in turns": lambda: long(VectorEnv(Sticks, 3, seed=1, observe="acting", categorical_actions=False), 30),
    "batched with settings": with_settings,
    "one twin": lambda: long(PettingZooEnv("fast/connect_four", seed=0), 70),
    "continuous twin": lambda: long(VectorEnv("fast/simple_spread", 2, seed=1, continuous_actions=True), 30),
    "league": lambda: in_league(league()),
    "asynchronous league": lambda: in_league(league(), "fast/tictactoe", asynchronous=True),
    "credit": credited,
    "evaluation": lambda: [evaluate(VectorEnv("fast/tictactoe", 3, seed=5), league(), episodes=11)],
    "tournament": lambda: as_table(contest()),
}
ENVS = "env", "twin", "batched env", "built batched env", "wrapped twin"


def half_used():
    """The tools that carry turns and episodes over, after a batch, and the batches that are left."""
    first, *rest = in_league(league())
    tools = [AgentTransitions("player"), EpisodeStats()]
    for tool in tools:
        tool(first)
    return tools, rest


def use_up(tools):
    return [tool(batch) for batch in half_used()[1] for tool in tools]


def seat(env):
    """An `AgentEnv`'s episode, as text."""
    steps, over = [env.reset(seed=3)[0]["observation"].tolist()], False
    while not over:
        observation, reward, over, _, _ = env.step(int(env.action_masks().argmax()))
        steps += [observation["observation"].tolist(), reward]
    return str(steps)


def objects():
    from marlenv.fast import pistonball
    from marlenv.interop.gymnasium import AgentEnv
    from marlenv.interop.torchrl import PettingZooEnv as DropIn
    from marlenv.interop.torchrl import to_torchrl

    env = PettingZooEnv(levels, group_map=MarlGroupMapType.ONE_GROUP_PER_AGENT, reseed=True, seed=4)
    env.set_options({"level": 3})
    fast = VectorEnv("fast/simple_tag", 2, seed=6, max_episode_steps=9)
    return {
        "env": env,
        "twin": fast,
        "batched env": VectorEnv(functools.partial(Sticks, 7), 3, seed=1),
        "built batched env": PettingZooEnv(Race(), seed=1),
        "wrapped twin": PettingZooEnv(pistonball.parallel_env(n_pistons=4, render_mode="rgb_array"), seed=1),
        "torchrl": [to_torchrl(PettingZooEnv("tictactoe_v3", seed=2)), DropIn("fast/tictactoe", False, seed=2)],
        "agent env": AgentEnv("tictactoe_v3", "player_2", counting),
        "specs": fast.observation_spec,
        "spec": fast.action_spec["adversary", "action"],
        "enum": MarlGroupMapType.ONE_GROUP_PER_AGENT,
        "errors": [*errors(fast), marlenv.WorkerError("lost", [3, 1])],
        "league": league(),
        "tools": half_used()[0],
        "tournament": contest(),
    }


def errors(env):
    for mistake in (lambda: league()["nobody"], env.snapshot, lambda: env.get_attr("nothing")):
        try:
            mistake()
        except marlenv.MarlEnvError as error:
            yield error


# What each pickled object does next.
USES = {
    **dict.fromkeys(ENVS, lambda env: coarse([env.rollout(5, break_when_any_done=False)])),
    "torchrl": lambda envs: coarse(env.rollout(5) for env in envs),
    "agent env": seat,
    "specs": repr,
    "spec": repr,
    "enum": repr,
    "errors": lambda errors: [f"{[kind.__name__ for kind in type(error).__mro__]}: {error}" for error in errors],
    "league": lambda league: coarse(in_league(league)),
    "tools": lambda tools: coarse(use_up(tools)),
    "tournament": repr,
}


def saved_games(name):
    env = twin(name, seed=1)
    run = run_of(env, name)
    batches = iter(run)
    first = next(batches)
    snapshot, state = env.snapshot(), run.state_dict()
    digests = {"start": coarse([first]), "run": coarse(batches)}
    env = twin(name, seed=1)
    digests["game"] = play_on(env, name, step_mdp(next(iter(run_of(env, name)))[:, -1]).exclude("collector"))
    return {"snapshot": snapshot, "state": state}, digests


if __name__ == "__main__":
    assert marlenv.__version__ == "0.2.0"
    assert not hasattr(marlenv, "WholeEpisodes")  # Later commits had that number too.
    things, games, file = objects(), {name: saved_games(name) for name in TWINS}, io.BytesIO()
    torch.save({name: saved for name, (saved, _) in games.items()}, file)
    (STORED / "twins_0.2.pt.xz").write_bytes(lzma.compress(file.getvalue()))
    (STORED / "objects_0.2.pickle.xz").write_bytes(lzma.compress(pickle.dumps(things)))
    digests = {
        "programs": {name: coarse(program()) for name, program in PROGRAMS.items()},
        "objects": {name: USES[name](thing) for name, thing in things.items()},
        "twins": {name: digests for name, (_, digests) in games.items()},
    }
    (STORED / "digests_0.2.json").write_text(json.dumps(digests, indent=2) + "\n")
