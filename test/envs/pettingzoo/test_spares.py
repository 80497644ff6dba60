"""The spare is made, tried and closed before the user's envs are made, and those are left alone."""

import itertools
import os
import pickle
import random
from functools import partial

import numpy as np
import pytest
import torch
from helpers import run_python
from spare_envs import Exclusive, Hanging, Lazy, Placed, Seeding, Walk

from marlenv import Collector, MarlEnvError, PettingZooEnv, VectorEnv, WorkerError, migrate
from marlenv.collect.env.pickling import pickled_as


def history(build, **arguments):
    """What is done to each env that is made."""
    log = []
    env = build(lambda: Walk(log=log, **arguments))
    return list(log), env


def test_the_spare_is_closed_before_the_envs_are_made_and_those_are_not_reset():
    log, _ = history(lambda make: VectorEnv(make, 2, seed=5))
    assert log == ["make", "reset 0", "reset 0", *["step"] * 4, "close", "make", "make"]


@pytest.mark.parametrize(("probe_steps", "length", "steps"), [(None, 999, 200), (3, 999, 3), (10, 4, 10)])
def test_how_long_the_spare_plays(probe_steps, length, steps):
    assert history(partial(PettingZooEnv, probe_steps=probe_steps), length=length)[0].count("step") == steps


def test_without_probe_steps_there_is_no_spare():
    assert history(partial(PettingZooEnv, probe_steps=0, seed=5))[0] == ["make", "reset 5"]


@pytest.mark.parametrize("hand_in", [lambda env: env, lambda env: lambda: env], ids=["itself", "in a function"])
def test_a_built_env_is_reset_once_and_played_only_if_asked(hand_in):
    plain, probed = Walk(), Walk()
    envs = PettingZooEnv(hand_in(plain), seed=5), PettingZooEnv(hand_in(probed), probe_steps=4)
    assert plain.log == ["make", "reset 5"]
    assert "close" not in probed.log
    assert ["info" in env.reset()["a"] for env in envs] == [False, True]


def test_a_flag_of_the_last_step_is_kept():
    after = PettingZooEnv(Walk).rollout(9)["next", "a"]
    assert after["info", "won"][:, 0].tolist() == [False, False, False, True]


def test_each_task_of_a_list_shows_its_keys():
    venv = VectorEnv([Walk, partial(Walk, flag="lost")], 2)
    assert set(venv.reset()["a", "info"].keys()) == {"won", "lost"}


def test_envs_that_number_themselves_get_every_number():
    numbers = itertools.count()
    venv = VectorEnv(lambda: Walk(length=1 + next(numbers) % 4), 4)
    assert sorted(venv.get_attr("length")) == [1, 2, 3, 4]


def test_an_env_that_differs_from_the_spare_is_refused():
    sizes = itertools.count(2)
    with pytest.raises(MarlEnvError, match=r"Env 0 differs from the spare.*action_spaces"):
        PettingZooEnv(lambda: Walk(actions=next(sizes)))


def test_an_env_may_know_its_agents_and_spaces_only_after_a_reset():
    assert VectorEnv(Lazy, 2).rollout(9)["next", "a", "reward"].sum() == 2 * 2 * 4


def test_an_error_in_random_play_is_raised_only_when_the_users_env_meets_it():
    env = PettingZooEnv(Walk, fails_at=3)
    assert len(env.rollout(2)) == 2
    with pytest.raises(RuntimeError, match="broke"):
        env.rollout(3)


def test_the_spare_leaves_the_global_generators_alone():
    def states():
        return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))

    def make():
        if not made:
            Seeding().draw(), torch.rand(1)
        made.append(True)
        return Walk()

    made, before = [], states()
    VectorEnv(make, 2, seed=0)
    assert states() == before


@pytest.mark.slow
def test_the_spare_leaves_envs_that_use_pygame_able_to_render():
    code = """
from mpe2 import simple_reference_v3
from marlenv import PettingZooEnv
make = lambda: simple_reference_v3.parallel_env(render_mode="rgb_array")
env = PettingZooEnv(make)
env.reset()
before = env.render()
other = PettingZooEnv(make)
assert (env.render() == before).all()
"""
    run_python("-c", code)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_an_env_that_can_be_open_only_once_is_taken(num_workers, tmp_path):
    with VectorEnv(Exclusive, 1, num_workers=num_workers, lock=tmp_path / "lock") as venv:
        assert venv.rollout(9).shape == (1, 4)
        assert set((tmp_path / "lock.pids").read_text().split()) == {str([*venv.worker_pids, os.getpid()][0])}


def test_a_spare_that_kills_its_worker_is_an_error_unless_workers_are_restarted():
    with pytest.raises(WorkerError):
        VectorEnv(Walk, 1, num_workers=1, exits_at=3)
    with VectorEnv(Walk, 1, num_workers=1, on_failure="restart", exits_at=3) as venv:
        assert not venv.rollout(2)["next", "failed"].any()


def test_a_spare_that_hangs_is_caught_by_the_timeout():
    with pytest.raises(WorkerError):
        VectorEnv(Hanging, 1, num_workers=1, worker_timeout=0.2)


@pytest.mark.slow
def test_workers_seed_their_global_generators_apart_and_repeatably():
    def draws():
        with VectorEnv(Seeding, 2, num_workers=2, seed=[3, 3], on_failure="restart") as venv:
            first = venv.call("draw")
            os.kill(venv.worker_pids[0], 9)
            return [*first, *venv.call("draw", ids=[0])]

    first = draws()
    assert len({number for pair in [*first, Seeding().draw()] for number in pair}) == 8
    assert draws() == first


def test_an_rllib_class_is_told_its_place():
    assert VectorEnv(Placed, 2, config={}).get_attr("place") == [(0, 0, 0), (0, 1, 0)]
    with VectorEnv(Placed, 3, num_workers=2, config={}) as venv:
        assert venv.get_attr("place") == [(1, 0, 2), (1, 1, 2), (2, 0, 2)]


def test_an_old_pickle_without_probe_steps_keeps_its_keys():
    _, arguments = pickled_as(partial(VectorEnv, Walk, 2))
    assert "info" not in migrate._make(*arguments).reset()["a"]  # The function that those pickles name.


@pytest.mark.parametrize("version", [2, 3])
def test_only_a_state_of_an_earlier_release_may_have_fewer_info_keys(version):
    old, new = (Collector(VectorEnv(Walk, 2, seed=0, probe_steps=n), frames_per_batch=6) for n in (0, None))
    next(iter(old))
    state = old.state_dict() | {"format_version": version}
    if version == 3:
        with pytest.raises(MarlEnvError, match="other info keys"):
            new.load_state_dict(state)
        return
    new.load_state_dict(state)
    assert next(iter(new))["next", "a", "info", "won"][0, :, 0].tolist() == [True, False, False]
