"""lbforaging and RWARE through marlenv, beside their own loops.

test/loopback .venv-gym/bin/python benchmarks/other_apis.py [ROUNDS]
"""

import itertools
import statistics
import sys
import time

import gymnasium
import torch
from timing import print_table, spread

from marlenv import PettingZooEnv, VectorEnv

IDS = ("lbforaging:Foraging-8x8-2p-2f-v3", "rware:rware-tiny-2ag-v2")
STEPS, NUM_ENVS = 1024, 16


def own_loop(env_id):
    """It stores nothing, and its actions are drawn beforehand."""
    env = gymnasium.make(env_id, disable_env_checker=True)
    env.reset(seed=0)
    env.action_space.seed(0)
    actions = itertools.cycle([tuple(map(int, env.action_space.sample())) for _ in range(4099)])

    def run():
        for joint in itertools.islice(actions, STEPS):
            _, _, terminated, truncated, _ = env.step(joint)
            if terminated or truncated:
                env.reset()

    return run


def rollouts(env, steps):
    return lambda: env.rollout(steps, break_when_any_done=False)


def measure(env_id, rounds):
    """The contenders take turns, and each is timed by this thread's CPU time."""
    runs = [
        own_loop(env_id),
        rollouts(PettingZooEnv(f"gym/{env_id}", seed=0), STEPS),
        rollouts(VectorEnv(f"gym/{env_id}", NUM_ENVS, seed=0), STEPS // NUM_ENVS),
    ]
    own, *ours = zip(*[[seconds(run) for run in runs] for _ in range(rounds + 1)][1:], strict=True)
    ratios = (spread([base / mine for base, mine in zip(own, times, strict=True)]) for times in ours)
    return [env_id, f"{STEPS / statistics.median(own):,.0f}", *ratios]


def seconds(run):
    started = time.thread_time()
    run()
    return time.thread_time() - started


if __name__ == "__main__":
    torch.set_num_threads(1)
    print_table(
        "Other APIs: times as fast as the env's own loop",
        ["env", "own loop, steps a second", "`PettingZooEnv`", f"`VectorEnv` of {NUM_ENVS}"],
        [measure(env_id, int(sys.argv[1]) if sys.argv[1:] else 15) for env_id in IDS],
    )
