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


def own_loop(env_id, drawn_before):
    """It stores nothing. It samples its actions as it goes, as a rollout does, or has them drawn before."""
    env = gymnasium.make(env_id, disable_env_checker=True)
    env.reset(seed=0)
    env.action_space.seed(0)
    actions = iter(env.action_space.sample, None)
    if drawn_before:
        actions = itertools.cycle([tuple(map(int, joint)) for joint in itertools.islice(actions, 4099)])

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
        own_loop(env_id, drawn_before=False),
        own_loop(env_id, drawn_before=True),
        rollouts(PettingZooEnv(f"gym/{env_id}", seed=0), STEPS),
        rollouts(VectorEnv(f"gym/{env_id}", NUM_ENVS, seed=0), STEPS // NUM_ENVS),
    ]
    sampling, drawn, *ours = zip(*[[seconds(run) for run in runs] for _ in range(rounds + 1)][1:], strict=True)
    for name, own in ("sampled as it goes", sampling), ("drawn before", drawn):
        ratios = (spread([base / mine for base, mine in zip(own, times, strict=True)]) for times in ours)
        yield [env_id, name, f"{STEPS / statistics.median(own):,.0f}", *ratios]


def seconds(run):
    started = time.thread_time()
    run()
    return time.thread_time() - started


if __name__ == "__main__":
    torch.set_num_threads(1)
    print_table(
        "Other APIs: times as fast as the env's own loop",
        ["env", "own loop's actions", "its steps a second", "`PettingZooEnv`", f"`VectorEnv` of {NUM_ENVS}"],
        [row for env_id in IDS for row in measure(env_id, int(sys.argv[1]) if sys.argv[1:] else 11)],
    )
