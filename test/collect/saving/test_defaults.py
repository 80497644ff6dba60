"""An argument that is spelled out equals its default."""

from functools import partial

import pytest
from envs import Dice
from helpers import assert_same, refused, through_a_file
from mpe2 import simple_spread_v4

from marlenv import Collector, PettingZooEnv, Snapshot, VectorEnv
from marlenv.collect.env.base import driver_of
from marlenv.collect.saving.description import defaults_of


def board(size=4, rules=(1, {"size": 4}), name="a, size: 5", pay=1.0):
    return Dice()


@pytest.mark.parametrize(
    ("task", "name"),
    [
        *((task, "N") for task in ("simple_spread_v4", "fast/simple_spread_v4", simple_spread_v4.parallel_env)),
        ("rps_v2", "max_cycles"),
        ("hanabi_v5", "colors"),
        ("pursuit", "n_evaders"),
        ("multiwalker", "n_walkers"),
        ("cooperative_pong", "ball_speed"),
        ("fast/pistonball_v6", "n_pistons"),
    ],
)
def test_a_stock_task_is_the_same_with_all_its_defaults_spelled_out(task, name):
    env = PettingZooEnv(task, seed=0)
    defaults = {key: one for key, one in defaults_of(driver_of(env).tasks[0]).items() if isinstance(key, str)}
    defaults.pop("render_mode", None)  # Left out, marlenv chooses it.
    assert name in defaults
    spelled = PettingZooEnv(task, seed=0, task_kwargs=defaults)
    assert_same(env.rollout(2), spelled.rollout(2))
    assert_same(env.restore(spelled.snapshot()), spelled.restore(env.snapshot()))


@pytest.mark.parametrize("stored_defaults", [True, False])
def test_only_the_default_itself_equals_an_argument_that_is_left_out(stored_defaults):
    def saved(**arguments):
        (env := PettingZooEnv(board, **arguments)).reset()
        snapshot = through_a_file(env.snapshot())
        if not stored_defaults:  # As in formats 1 and 2.
            del snapshot._games[0]["task defaults"]
        return snapshot

    env = PettingZooEnv(board, name="a, size: 5")
    env.restore(same := saved(size=4, rules=[1, {"size": 4}], pay=1))
    assert len(Snapshot.cat([env.snapshot(), same])) == 2
    for other in {"size": 5}, {"rules": (1, {"size": 5})}, {"name": "a"}:
        with refused(ValueError, "task arguments"):
            env.restore(saved(**other))
        with refused(ValueError, "task arguments"):
            PettingZooEnv(board, **other).restore(same)


def test_where_a_users_keywords_go_is_not_guessed():
    def make(**kwargs):
        return board(**{"size": 9} | kwargs)

    (env := PettingZooEnv(make, size=4)).reset()
    with refused(ValueError, "task arguments"):
        PettingZooEnv(make).restore(env.snapshot())


def test_defaults_count_in_a_list_of_tasks_too():
    lists = [board, partial(board, size=4), partial(board, size=5)], [partial(board, 4), board, partial(board, size=5)]
    one, other = (Collector(VectorEnv(tasks, 3), frames_per_batch=3) for tasks in lists)
    other.load_state_dict(one.state_dict())
    assert_same(next(iter(one)), next(iter(other)))
