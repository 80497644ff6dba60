"""`snapshot` and `restore`. The future of a restored game is compared with that of the game that never stopped."""

import itertools
import os
import signal

import numpy as np
import pytest
import torch
from batched_envs import PlainRace, Race
from envs import Counter, Dice, Together, knockout, levels
from gymnasium import spaces
from helpers import assert_same, refused, run_python, through_a_file
from stock import SHORT, pairs

from marlenv import PettingZooEnv, VectorEnv, step_mdp

both_kinds = pytest.mark.parametrize("task", [Race, Dice], ids=["batched", "plain"])


def last_legal(td):
    for group in ("a", "runner"):
        if group in td.keys():
            td[group, "action"] = td[group, "action_mask"].cumsum(-1).argmax(-1)
    return td


def go_on(env, td, steps=12):
    return env.rollout(steps, last_legal, tensordict=td, break_when_any_done=False).exclude(
        "env_id", ("next", "env_id")
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "parallel"), [pair for pair in pairs() if not pair[0].startswith("knights")])
def test_every_stock_task_plays_on_to_the_same_end_from_a_later_episode(name, parallel):
    arguments = {"max_episode_steps": 40, **SHORT.get(name.rpartition("_v")[0], {})}
    env = PettingZooEnv(name, parallel, seed=1, **arguments)
    env.rollout(40)
    while (start := env.rollout(2))["next", "done"].any():
        pass
    snapshot, rest = through_a_file(env.snapshot()), env.rollout(40, tensordict=step_mdp(start[-1]))
    other, steps = PettingZooEnv(name, parallel, seed=2, **arguments), iter(rest)
    keys = other.action_spec.keys(True, True)
    again = other.rollout(40, lambda td: td.update(next(steps).select(*keys)), tensordict=other.restore(snapshot))
    assert_same(again, rest)
    assert rest["next", "done"][-1]


@both_kinds
@pytest.mark.parametrize(("workers", "others"), [(0, 2), (2, 0)])
def test_games_go_across_backends_sizes_and_seeds_with_their_later_episodes(task, workers, others):
    with (
        VectorEnv(task, 3, num_workers=workers, seed=0, reseed=False) as one,
        VectorEnv(task, 4, num_workers=others, seed=9, reseed=False) as other,
    ):
        td = step_mdp(one.rollout(1)[:, -1])
        snapshot, future = through_a_file(one.snapshot(ids=[2, 0, 1])), go_on(one, td)
        assert (len(snapshot), len(snapshot[0]), len(snapshot[[0, 0]]), len(list(snapshot))) == (3, 1, 2, 3)
        assert_same(go_on(other, other.restore(snapshot[[1, 2, 0, 0]])), future[[0, 1, 2, 2]])
        assert_same(go_on(other, other.restore(snapshot[1])), future[[0] * 4])
        assert other.restore(snapshot[:2], ids=[3, 1])["env_id"].tolist() == [3, 1]
    single = PettingZooEnv(task, reseed=False)
    assert_same(go_on(single, single.restore(snapshot[0])), future[2])
    assert future["next", "done"].sum() >= 6


@both_kinds
def test_restoring_leaves_random_actions_and_reseeding_alone(task):
    venv, untouched = (VectorEnv(task, 8, seed=0) for _ in range(2))
    venv.reset(), untouched.reset()
    td = venv.restore(venv.snapshot(ids=0))
    assert len(venv.rand_action(td)[*venv.group_map, "action"].unique(dim=0)) > 1
    assert_same(venv.reset(), untouched.reset())


@pytest.mark.parametrize("task", [Race, knockout])
@pytest.mark.parametrize("categorical_actions", [True, False])
def test_a_finished_game_comes_back_finished(task, categorical_actions):
    env, other = (PettingZooEnv(task, seed=seed, categorical_actions=categorical_actions) for seed in (0, 1))
    end = step_mdp(env.rollout(99)[-1])
    assert_same(other.restore(env.snapshot()), end)
    with refused(RuntimeError, "reset"):
        other.step(other.rand_action(end.clone()))
    assert_same(other.restore(other.snapshot()), end)


def test_options_and_settings_come_along_and_outlast_a_restart():
    with VectorEnv(levels, 1, seed=0) as one, VectorEnv(levels, 1, num_workers=1, on_failure="restart") as other:
        one.set_attr("length", 6)
        td = step_mdp(one.rollout(2, tensordict=one.reset(options={"level": 3}))[:, -1])
        one.set_attr("level", 8)
        td = step_mdp(one.rollout(1, tensordict=td)[:, -1])
        other.set_attr("absent", ["a_1"])
        future = other.rollout(9, tensordict=other.restore(one.snapshot()))
        assert future["next", "a", "observation"][0, :, 1].tolist() == [[8, 4], [8, 5], [8, 6]]
        os.kill(other.worker_pids[0], signal.SIGKILL)
        assert (other.get_attr("length"), other.get_attr("absent")) == ([6], [()])


def test_a_batched_envs_settings_come_along_only_for_all_its_envs():
    class Windy(Race):
        wind = 0

    one, other = VectorEnv(Windy, 2), VectorEnv(Windy, 2)
    one.set_attr("wind", 3)
    one.reset()
    td = other.rand_action(other.reset())
    with refused(ValueError, "wind", "Restore all"):
        other.restore(one.snapshot(ids=0), ids=0)
    other.step(td)
    other.restore(one.snapshot())
    other.restore(one.snapshot(ids=0), ids=1)
    assert other.get_attr("wind") == [3, 3]


def test_an_episode_without_a_seed_or_without_a_start_is_refused():
    env = PettingZooEnv(Dice, seed=0, reseed=False)
    with refused(RuntimeError, "reset"):
        env.snapshot()
    env.rollout(7, break_when_any_done=False)
    with refused(RuntimeError, "reseed=True"):
        env.snapshot()


@pytest.mark.slow
def test_the_record_of_an_endless_episode_is_bounded():
    env = PettingZooEnv(Together, length=np.inf, action_space=spaces.Box(0, 1, (2**18,)), seed=0)
    td = step_mdp(env.rollout(8)[-1])
    assert len(env.snapshot()) == 1
    env.rollout(1, tensordict=td)
    with refused(RuntimeError, "16 MiB", "max_episode_steps"):
        env.snapshot()


def with_global_generator():
    return Together(see=lambda agent, t: np.random.random(2))


def with_lasting_counter():
    count = itertools.count()
    return Together(see=lambda agent, t: [next(count), 0])


@pytest.mark.parametrize("task", [with_global_generator, with_lasting_counter])
@pytest.mark.parametrize(
    "make", [PettingZooEnv, lambda task, seed: VectorEnv(task, 2, seed=seed, on_failure="restart")]
)
def test_an_env_that_does_not_repeat_gets_an_error_and_stays_usable(task, make):
    env = make(task, seed=0)
    td = env.rollout(2)[..., -1]
    with refused(RuntimeError, "observation", "global random generator"):
        env.restore(env.snapshot())
    with refused(RuntimeError, "reset"):
        env.step(td)
    assert env.rollout(9).shape[-1] == 4


@pytest.mark.parametrize(
    ("task", "arguments", "word"),
    [
        (Counter, {}, "task"),
        (Dice, {"length": 6}, "task arguments"),
        (Dice, {"parallel": False}, "API"),
        (Dice, {"max_episode_steps": 3}, "max_episode_steps"),
        (Dice, {"group_map": {"b": ["a_0", "a_1"]}}, "groups"),
        (Dice, {}, "2 games, for 1 envs"),
    ],
)
def test_a_snapshot_for_another_env_is_refused_before_anything_changes(task, arguments, word):
    source, env = VectorEnv(Dice, 2, seed=0), PettingZooEnv(task, **arguments)
    source.reset()
    td = env.rand_action(env.reset())
    with refused(ValueError, word):
        env.restore(source.snapshot())
    env.step(td)


def test_a_later_format_is_refused():
    env = PettingZooEnv(PlainRace, seed=0)
    env.reset()
    snapshot = through_a_file(env.snapshot())
    snapshot._state["format_version"] += 1
    with refused(ValueError, "version 3", "Upgrade"):
        env.restore(snapshot)


@pytest.mark.slow
def test_any_class_is_enough_for_torch_load(tmp_path):
    env = PettingZooEnv(Dice, seed=0)
    env.reset()
    torch.save(env.snapshot(), tmp_path / "game.pt")
    code = "import torch; from marlenv import MarlEnvError; print(torch.load('game.pt'))"
    assert run_python("-c", code, cwd=tmp_path).stdout == "Snapshot(Dice, 1 games)\n"


def test_a_game_goes_into_an_env_that_saw_other_infos_as_it_was_built():
    def moody():
        env = Dice()
        env.tell = lambda agent, t: {"lucky": 1} if env.seeds[0] % 2 else {}
        env.announce = lambda t: {} if env.seeds[0] % 2 else {"round": t}
        return env

    one, other = PettingZooEnv(moody(), seed=1), PettingZooEnv(moody(), seed=2)
    td = one.reset()
    again = other.restore(one.snapshot())
    assert ("info" in td["a"], "info" in again["a"], "info" in again) == (True, False, True)
    assert torch.equal(again["a", "observation"], td["a", "observation"])


def test_a_game_goes_from_one_instance_without_a_base_class_to_another():
    class Duck:
        def __init__(self):
            self.game = Dice()

        def __getattr__(self, name):
            return getattr(self.game, name)

    one, other = PettingZooEnv(Duck(), seed=1), PettingZooEnv(Duck(), seed=2)
    td = one.reset()
    assert_same(other.restore(one.snapshot()), td)


def test_set_attr_reaches_a_property_without_a_value_and_a_replaced_method_comes_back():
    class Bonus(Dice):
        bonus = property(lambda self: self._bonus, lambda self, value: setattr(self, "_bonus", value))

        def __init__(self):
            super().__init__()
            self.pay = self.by_the_clock

        def by_the_clock(self, agent, t):
            return self.t

    venv = VectorEnv(Bonus, 1, seed=0)
    venv.reset()
    start = venv.snapshot()
    venv.set_attr("bonus", 3)
    venv.set_attr("pay", lambda agent, t: -1)
    assert venv.get_attr("bonus") == [3]
    rewards = venv.rollout(3, tensordict=venv.restore(start))["next", "a", "reward"]
    assert rewards[0, :, 0, 0].tolist() == [1, 2, 3]


def test_the_record_of_set_attr_takes_one_copy_for_all_envs():
    class Weights:
        copies = 0

        def __deepcopy__(self, memo):
            Weights.copies += 1
            return Weights()

    VectorEnv(Counter, 10).set_attr("blob", Weights())
    assert Weights.copies == 10 + 2  # One for the pool's record, and one for the episodes of the block.
