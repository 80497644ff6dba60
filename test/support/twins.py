"""Comparing a twin with its plain task on drawn seeds, arguments and options.

`TWIN_STEPS=100000` makes every comparison a long one.
"""

import os
import warnings

import numpy as np
import torch

from marlenv import MarlGroupMapType, VectorEnv

LONG = int(os.environ.get("TWIN_STEPS", 0))
ENVS = 10 if LONG else 3


def draw_options(rng):
    """Some options of `PettingZooEnv`."""
    choices = {
        "group_map": [None, MarlGroupMapType.ONE_GROUP_PER_AGENT],
        "categorical_actions": [True, True, False],
        "use_mask": [True, True, False],
        "done_on_any": [False, True],
        "observe": ["all", "all", "acting"],
        "max_episode_steps": [None, None, None, 5, 18],
        "reseed": [False, True],
    }
    return {name: values[rng.integers(len(values))] for name, values in choices.items()}


def careless(env, seed, slips):
    """Random play in which a share `slips` of the actions ignore the mask, or leave their Box."""
    generator = torch.Generator().manual_seed(seed)

    def policy(td):
        for group in env.group_map:
            if (legal := td.get((group, "action_mask"), None)) is not None:
                legal |= torch.rand((*legal.shape[:-1], 1), generator=generator) < slips
        env.rand_action(td)
        for group in env.group_map:
            if (action := td[group, "action"]).is_floating_point():
                slipped = torch.rand(action.shape, generator=generator) < slips
                action += slipped * 3 * torch.randn(action.shape, generator=generator)
        return td

    return policy


def assert_bits_equal(twin, plain, context=""):
    assert list(twin.keys(True, True)) == list(plain.keys(True, True)), context
    for key, expected in plain.items(True, True):
        found = twin[key]
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), (key, context)
        if found.numpy().tobytes() != expected.numpy().tobytes():
            raise AssertionError(f"{key} differs at {(found != expected).nonzero()[:3].tolist()} with {context}")


def compare(name, steps, seed=0, slips=0.0, num_envs=ENVS, **arguments):
    """Roll out both, require the same bits and specs, and return the data."""
    results, specs = [], []
    for task in (f"fast/{name}", name):
        with VectorEnv(task, num_envs, seed=seed, **arguments) as env, warnings.catch_warnings(action="ignore"):
            results.append(env.rollout(steps, careless(env, seed, slips) if slips else None, break_when_any_done=False))
            specs.append(repr(env).partition("\n")[2])
    assert specs[0] == specs[1]
    assert_bits_equal(*results, context=(name, seed, slips, arguments))
    return results[0]


def prove(name, draw_arguments, *, rounds, steps, long_steps=None, slips=0.05, long_share=1.0):
    """Compare `rounds` rollouts of `steps`, each with `draw_arguments(rng)`. Returns how many episodes ended.

    A long run has rollouts of `long_steps`, until there have been `TWIN_STEPS * long_share` steps in all.
    """
    if LONG:
        steps = long_steps or steps
        rounds = -(-int(LONG * long_share) // (steps * ENVS))
    episodes = 0
    for index in range(rounds):
        rng = np.random.default_rng([index, *name.encode()])
        arguments = draw_options(rng) | draw_arguments(rng) if index else {}
        data = compare(name, steps, int(rng.integers(2**40)), slips * (index % 2), **arguments)
        episodes += int(data["next", "done"].sum())
    print(f"\n{name}: {rounds * steps * ENVS:,} steps and {episodes:,} episodes are equal, in {rounds} settings.")
    return episodes
