"""Gymnasium envs with Tuple spaces, by small stand-ins."""

import pickle
import threading

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple
from helpers import F, T, assert_same, flat, refused, returns
from other_apis import Orchard, assert_equals_own_loop, tuple_loop

from marlenv import PettingZooEnv, VectorEnv
from marlenv.cli.main import main

NAME = "gym/other_apis:Orchard-v1"


class Changed(gymnasium.Wrapper):
    """Gives these in place of what step returned."""

    def __init__(self, **changes):
        super().__init__(Orchard())
        self.changes = changes

    def step(self, actions):
        names = ("observations", "rewards", "terminated", "truncated", "info")
        return tuple((dict(zip(names, super().step(actions), strict=True)) | self.changes).values())


@pytest.mark.parametrize("task", [Orchard, lambda: Orchard(), "other_apis:Orchard"])
def test_each_form_of_task_equals_a_fresh_envs_own_loop(task):
    assert assert_equals_own_loop(task, Orchard, tuple_loop, 9) == 2


def test_a_built_env_equals_the_own_loop_of_one_that_was_reset_once():
    used = Orchard()
    used.reset()
    assert assert_equals_own_loop(Orchard(), lambda: used, tuple_loop, 9) == 2


@pytest.mark.parametrize("form", [list, np.array, torch.tensor, lambda values: np.array(values)[:, None]])
def test_rewards_and_flags_come_in_any_sequence(form):
    assert_equals_own_loop(Orchard, Orchard, tuple_loop, 5, form=form, probe_steps=3)


def test_a_gym_name_is_what_gymnasium_makes():
    assert assert_equals_own_loop(NAME, lambda: gymnasium.make("Orchard-v1"), tuple_loop, 8, num_workers=0) == 4


@pytest.mark.slow
def test_workers_make_an_id_that_only_the_parent_registered():
    gymnasium.register("Parents-v0", lambda ends: Orchard(ends), max_episode_steps=3)
    assert_equals_own_loop(
        "gym/Parents", lambda: gymnasium.make("Parents-v0", ends=(1, 9)), tuple_loop, 7, 1, ends=(1, 9)
    )


def test_one_reward_for_all_goes_to_those_in_the_game():
    data = PettingZooEnv(Changed, rewards=np.float32(2)).rollout(9)
    assert flat(data, "next", "agent", "reward") == [[2, 2], [2, 2], [0, 2], [0, 2]]


@pytest.mark.parametrize("flag", [True, np.True_, np.array(True), np.array([True]), 1])
def test_one_flag_for_all_ends_the_episode(flag):
    assert flat(PettingZooEnv(Changed, truncated=flag).rollout(9), "next", "agent", "truncated") == [[T, T]]


def test_a_finished_agents_reward_is_kept_and_check_notes_it(capsys):
    data = PettingZooEnv(Changed, rewards=(1, 1)).rollout(9)
    assert flat(data, "next", "agent", "reward")[-1] == [1, 1]
    main(["check", f"{__name__}:Changed", "rewards=(1, 1)"])
    assert "'agent_0' was paid after it finished" in capsys.readouterr().out


@pytest.mark.parametrize(
    "change",
    [
        {"rewards": (1, 2, 3)},
        {"rewards": {0: 1, 1: 2}},
        {"terminated": (T, F, F)},
        {"terminated": None},
        {"truncated": ([F, F], [F, F])},
        {"observations": (np.zeros(2),)},
        {"info": [{}, {}]},
    ],
    ids=str,
)
def test_what_fits_no_agent_is_refused(change):
    with refused(ValueError, "The env"):
        PettingZooEnv(Changed, **change).rollout(2)


def test_the_info_is_the_roots():
    info = {"agent_0": 7, "who": "me", "speeds": (5, 6)}
    declared = {None: {"agent_0": int, "who": gymnasium.spaces.Text(4)}}
    after = PettingZooEnv(Changed, info=info, info_spaces=declared).rollout(1)[0]["next"]
    assert (after["info", "agent_0"], after["info", "speeds"].tolist()) == (7, [5, 6])
    assert after["info_mask", "who"]
    assert not after["info_mask", "time"]
    assert "info" not in after["agent"].keys()


class Masked(Orchard):
    def get_avail_actions(self):
        return [[0, 1, 0, 0], [self.t % 2, 0, 1, 0]]  # Padded, as EPyMARL does.

    def get_state(self):
        return np.float32([self.t, 7])


def test_masks_and_state_are_found_under_wrappers_and_a_finished_agent_plays_legally():
    env = PettingZooEnv(lambda: gymnasium.Wrapper(Masked()), return_state=True, info_spaces=False)
    data = env.rollout(9)
    assert data["agent", "action_mask"][:2].tolist() == [[[F, T, F], [T, F, T]], [[F, T, F], [F, F, T]]]
    assert data["next", "state"].tolist() == [[2, 7], [3, 7], [4, 7], [5, 7]]
    assert [first for first, _ in env.unwrapped.sent] == [1] * 4


@pytest.mark.parametrize("key", ["episode_limit", "TimeLimit.truncated"])
@pytest.mark.parametrize(
    ("terminated", "mark", "cut"),
    [
        (True, True, [T, T]),
        ((T, T), np.True_, [T, T]),
        (True, False, [F, F]),
        (True, 50, [F, F]),
        ((T, T), (F, T), [F, T]),
        ((T, F), True, [F, F]),
    ],
)
def test_the_info_marks_a_time_limit(key, terminated, mark, cut):
    after = PettingZooEnv(Changed, terminated=terminated, info={key: mark}).rollout(1)["next"]
    assert flat(after, "agent", "truncated") == [cut]
    assert flat(after, "agent", "terminated") == [(np.array(terminated) & ~np.array(cut)).tolist()]


class Telling(Orchard):
    def __init__(self, sizes=(3, 3), **info):
        super().__init__(ends=(4, 4))
        self.action_space, self.info = Tuple(map(Discrete, sizes)), info

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], self.info

    def step(self, actions):
        self.sent.append(actions)
        self.t += 1
        return self._observe(), 0.0, self.t > 4, False, self.info


@pytest.mark.parametrize("key", ["action_mask", "avail_actions"])
@pytest.mark.parametrize(
    ("masks", "played"),
    [
        (([0, 1, 0], [0, 0, 1]), (1, 2)),
        (np.float32([[0, 1, 0], [0, 0, 1]]), (1, 2)),
        ({0: [0, 1, 0], 1: [0, 0, 1]}, (1, 2)),
        ([0, 1, 0, 0, 0, 1], (1, 2)),
        (np.int8([0, 1, 0]), (1, 1)),
    ],
)
def test_masks_in_the_info_are_obeyed(key, masks, played):
    env = PettingZooEnv(Telling, **{key: masks})
    env.rollout(9)
    assert env.unwrapped.sent == [played] * 4


class Healer(Telling):
    """As on SMAClite's MMM, a mask allows an action beyond the agent's own, though not at first."""

    def get_avail_actions(self):
        return [np.eye(4)[1 if self.t < 3 else 3], np.eye(4)[2]]


@pytest.mark.parametrize("group_map", [None, {"healer": ["agent_0"], "other": ["agent_1"]}])
def test_a_mask_as_wide_as_the_largest_space_may_allow_any_of_its_actions(group_map):
    env = PettingZooEnv(Healer, sizes=(3, 4), group_map=group_map)
    env.rollout(9)
    assert env.unwrapped.sent == [(1, 2), (1, 2), (3, 2), (3, 2)]


def test_a_mask_that_allows_an_action_beyond_every_space_is_refused():
    with refused(ValueError, "agent_0", "action_mask"):
        PettingZooEnv(Healer).rollout(9)


@pytest.mark.parametrize("space", [Tuple([Discrete(2), Discrete(3)]), MultiDiscrete([2, 3])])
@pytest.mark.parametrize("mask", [[0, 1, 0, 0, 1], ([0, 1], [0, 0, 1])])
def test_a_finished_agent_plays_legally_in_each_part(space, mask):
    game = Telling(action_mask=[mask, mask])
    game.action_space, step = Tuple([space] * 2), game.step
    game.step = lambda actions: (step(actions)[0], 0.0, (T, game.t > 4), False, game.info)
    PettingZooEnv(game).rollout(9)
    assert np.array(game.sent).tolist() == [[[1, 2], [1, 2]]] * 4


def test_a_finished_agent_is_sent_a_continuous_action_within_its_bounds():
    game = Orchard(form=tuple)
    game.action_space = Tuple([Box(1, 2, ()), Discrete(3, start=5)])
    PettingZooEnv(game).rollout(9)
    assert [first for first, _ in game.sent[2:]] == [1, 1]


def test_without_get_state_the_state_joins_the_observations():
    data = PettingZooEnv(Orchard, return_state=True, ends=(3, 3)).rollout(9)
    assert (data["next", "state"] == data["next", "agent", "observation"].flatten(1)).all()


@pytest.mark.parametrize("parallel", [None, False])
def test_attributes_and_methods_are_those_of_the_users_env_and_wrappers(parallel):
    with VectorEnv(NAME, 1, parallel=parallel, seed=0) as venv:
        venv.set_attr("bonus", 10)
        venv.set_attr("_max_episode_steps", 1)
        venv.set_attr("render_mode", "rgb_array")
        assert venv.rollout(9)["next", "agent", "reward"].sum(1).min() >= 10
        assert venv.get_attr("t") == [2]
        assert venv.call("get_wrapper_attr", "bonus") == [10]
        assert venv.render().shape == (2, 2, 3)
        with refused(AttributeError, "TimeLimit", "Orchard"):
            venv.get_attr("absent")


def test_the_aec_form_pays_the_same():
    first = lambda td: td.set(("agent", "action"), td["agent", "mask"].long())  # noqa: E731
    data = PettingZooEnv(Orchard, parallel=False).rollout(9, first)
    assert (len(data), returns(data, "agent"), data["next", "agent", "info", "time"][-1, 1]) == (6, [2, 4], 4)
    assert PettingZooEnv(Masked, parallel=False).reset()["agent", "action_mask"][0].tolist() == [F, T, F]


def test_a_built_env_is_used_itself_and_closed_even_if_it_cannot_be_copied():
    game = Orchard()
    game.lock = threading.Lock()
    with PettingZooEnv(gymnasium.Wrapper(game)) as env:
        assert (env.unwrapped, game.closed, len(env.rollout(9))) == (game, False, 4)
    assert game.closed


def test_the_spare_is_closed():
    made = []
    with PettingZooEnv(lambda: made.append(Orchard()) or made[-1]):
        assert [game.closed for game in made] == [True, False]


def test_a_game_goes_on_in_an_unpickled_env():
    env = PettingZooEnv(NAME, seed=0)
    env.rollout(2)
    other = pickle.loads(pickle.dumps(env))
    now = other.restore(env.snapshot())
    given = env.rand_action(now)
    assert_same(other.step(given.clone())["next"], env.step(given.clone())["next"])


class Blind(Orchard):
    def _observe(self):
        return (np.zeros(2, np.float32),) * 2


def test_a_replay_whose_draws_differ_unseen_is_refused():
    env = PettingZooEnv(Blind, seed=0)
    env.rollout(2)
    with refused(RuntimeError, "np_random"):
        env.restore(env.snapshot())


def test_check_finds_what_outlives_reset(capsys):
    assert main(["check", NAME]) == 1
    assert "outlives reset" in capsys.readouterr().out
