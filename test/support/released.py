"""Programs and objects of version 0.1, whose results lie in test/stored.

Run with that version on the path, this script writes them. Never write them again with a later one.
"""

import functools
import hashlib
import json
import pickle
import tempfile
from pathlib import Path

import numpy as np
import torch
from envs import Dice, Together, knockout
from gymnasium import spaces

import marlenv
from marlenv import Collector, MarlGroupMapType

# With the default of the releases up to 0.3.
PettingZooEnv, VectorEnv = (functools.partial(env, reseed=False) for env in (marlenv.PettingZooEnv, marlenv.VectorEnv))

STORED = Path(__file__).parents[1] / "stored"
MIXED = spaces.Dict(aim=spaces.Box(-1, 1, (2,)), keys=spaces.MultiDiscrete([2, 3]), on=spaces.MultiBinary(2))


def released_keys(data):
    """Steps, turns or a table of episodes, without the keys that came after 0.3."""
    added = ["episode_step", "episode_seed", ("next", "episode_step"), ("next", "episode_seed")]
    if "length" in data.keys():
        added.append("truncated")
    if isinstance(data.get("agent", None), torch.Tensor):
        added.append("env_id")
    return [(key, value) for key, value in data.items(True, True) if key not in added]


def digest(*batches):
    leaves = [(str(key), value) for batch in batches for key, value in released_keys(batch)]
    parts = (f"{key}{value.dtype}{list(value.shape)}".encode() + value.numpy().tobytes() for key, value in leaves)
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def long(env, steps=150):
    return [env.rollout(steps, break_when_any_done=False), env.rollout(steps)]


def by_id():
    env = VectorEnv("connect_four_v3", 5, seed=[3, 2**40, 2**70, 0, 1])
    td, steps = env.reset(), []
    for step in range(140):
        ids = [[4, 0], [1, 2, 3], [0, 1, 2, 3, 4]][step % 3]
        stepped, td[ids] = env.step_and_maybe_reset(env.rand_action(td[ids]))
        steps.append(stepped)
    return [*steps, env.rand_action(env.reset(ids=[3, 1], seed=8))]


def counting(agents):
    agents["next", "count"] = agents.get("count", torch.zeros(agents.batch_size)) + 1
    return agents.set("action", agents["action_mask"].int().argmax(-1))


def collected(asynchronous):
    with VectorEnv("tictactoe_v3", 4, num_workers=2, seed=5, group_map=MarlGroupMapType.ONE_GROUP_PER_AGENT) as env:
        policy = {"player_2": counting}
        return list(Collector(env, policy, frames_per_batch=28, total_frames=140, asynchronous=asynchronous))


def restarted(reseed):
    with tempfile.TemporaryDirectory() as folder:
        tasks = [Dice, functools.partial(Dice, "raise", 3, Path(folder, "struck"))]
        return long(VectorEnv(tasks, 2, seed=1, on_failure="restart", reseed=reseed), 30)


PROGRAMS = {
    "one env": lambda: long(PettingZooEnv("tictactoe_v3", seed=0)),
    "one-hot": lambda: long(VectorEnv("connect_four_v3", 20, seed=39, categorical_actions=False, observe="acting"), 70),
    "mixed actions": lambda: long(VectorEnv(Together, 3, seed=2, action_space=MIXED)),
    "unbounded actions": lambda: long(PettingZooEnv(Together, seed=2, action_space=spaces.Box(0, np.inf, (1,), int))),
    "deaths": lambda: long(VectorEnv(knockout, 2, seed=1, max_episode_steps=4)),
    "reseed": lambda: long(VectorEnv(Dice, 15, seed=7, reseed=True), 400),
    "by id": by_id,
    "collector": functools.partial(collected, False),
    "asynchronous collector": functools.partial(collected, True),
    "restart": functools.partial(restarted, False),
    "restart with reseed": functools.partial(restarted, True),
}


def objects():
    env = PettingZooEnv("tictactoe_v3", group_map=MarlGroupMapType.ONE_GROUP_PER_AGENT, reseed=True, seed=4)
    try:
        env.observation_spec["nothing"]
    except KeyError as caught:
        error = caught
    return {
        "env": env,
        "vector env": VectorEnv("connect_four_v3", 3, num_workers=1, seed=6, max_episode_steps=9),
        "specs": env.observation_spec,
        "spec": env.action_spec["player_1", "action"],
        "enum": MarlGroupMapType.ALL_IN_ONE_GROUP,
        "errors": [error, marlenv.WorkerError("lost", [3, 1])],
    }


if __name__ == "__main__":
    assert marlenv.__version__ == "0.1.0"
    things = objects()
    (STORED / "objects_0.1.pickle").write_bytes(pickle.dumps(things))
    digests = {name: digest(*program()) for name, program in PROGRAMS.items()}
    digests |= {name: digest(*long(things[name])) for name in ("env", "vector env")}
    (STORED / "digests_0.1.json").write_text(json.dumps(digests, indent=2) + "\n")
