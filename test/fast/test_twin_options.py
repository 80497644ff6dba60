"""Twins under the options and ways of stepping that the drawn comparisons leave out."""

import pickle

import pytest
import torch
from twins import assert_bits_equal, compare

from marlenv import Collector, MarlGroupMapType, VectorEnv

TASKS = pytest.mark.parametrize("task", ["tictactoe_v3", "simple_tag_v4"])


@TASKS
@pytest.mark.parametrize(
    "options",
    [
        {"group_map": MarlGroupMapType.ALL_IN_ONE_GROUP, "info_spaces": False},
        {"use_action_mask": False, "info_spaces": {"never given": float}},
    ],
)
def test_other_options(task, options):
    assert compare(task, 12, slips=0.1, num_envs=2, max_episode_steps=7, **options)["next", "done"].any()


def test_groups_that_mix_and_reorder_the_agents():
    groups = {"one": ["agent_0", "adversary_1"], "other": ["adversary_2", "adversary_0"]}
    compare("simple_tag_v4", 6, group_map=groups, max_cycles=4, return_state=True)


@TASKS
def test_a_pickled_twin_is_stepped_by_id(task):
    def play(name):
        env = pickle.loads(pickle.dumps(VectorEnv(name, 4, seed=3, max_episode_steps=4)))
        env.set_options([{"level": 1}, None], ids=[3, 0])
        inputs, steps = env.reset(ids=[3, 1], seed=[8, None]), []
        for _ in range(6):
            step, inputs = env.step_and_maybe_reset(env.rand_action(inputs))
            steps.append(step)
        return torch.stack(steps, 1)

    assert_bits_equal(play(f"fast/{task}"), play(task))


@pytest.mark.slow
def test_a_twin_in_workers_takes_set_attr():
    def collect(name, **settings):
        with VectorEnv(name, 3, seed=1, on_failure="restart", **settings) as env:
            env.set_attr("max_cycles", 3)
            return next(iter(Collector(env, frames_per_batch=21, asynchronous=True)))

    batch = collect("fast/simple_tag_v4", num_workers=2)
    assert_bits_equal(batch, collect("simple_tag_v4"))
    assert batch["next", "done"].sum() == 6
