"""`BatchedEnv`, against the same games written for PettingZoo."""

import copy
import pickle

import psutil
import pytest
import torch
from batched_envs import Frail, PlainRace, Race, Sticks
from helpers import ROOT, assert_same, refused

from marlenv import Collector, MarlGroupMapType, PettingZooEnv, VectorEnv, WorkerError, check_env_specs

INFOS = {"info_spaces": {"sprinted_home": bool}}
NIM = f"{ROOT}/examples/custom_env.py:Nim"


def play(env, steps=12):
    return env.rollout(steps, break_when_any_done=False)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"done_on_any": True, "reseed": False},
        {"max_episode_steps": 3, "categorical_actions": False},
        {"group_map": MarlGroupMapType.ONE_GROUP_PER_AGENT, "use_action_mask": False},
        {"group_map": {"back": ["runner_1", "runner_0"]}, "num_workers": 2},
    ],
)
def test_a_batched_race_gives_the_data_of_the_plain_one(options):
    with VectorEnv(Race, 30, seed=4, **options) as ours, VectorEnv(PlainRace, 30, seed=4, **options, **INFOS) as plain:
        data = ours.rollout(40, break_when_any_done=False)
        assert_same(data, plain.rollout(40, break_when_any_done=False))
    assert data["next", "done"].sum() > 150


@pytest.mark.parametrize("compiled", [False, True])
def test_one_batched_env_is_a_pettingzoo_env(compiled):
    ours, plain = PettingZooEnv(Race(compiled), seed=1), PettingZooEnv(PlainRace, seed=1, **INFOS)
    assert_same(ours.rollout(50, break_when_any_done=False), plain.rollout(50, break_when_any_done=False))
    assert_same(ours.rollout(50), plain.rollout(50))


@pytest.mark.parametrize("options", [{}, {"max_episode_steps": 4}, {"categorical_actions": False}])
def test_a_turn_based_game_gives_the_data_of_the_plain_one(options):
    ours, plain = (VectorEnv(task, 5, seed=1, sticks=9, **options) for task in (Sticks, NIM))
    assert_same(play(ours, 20), play(plain, 20))
    check_env_specs(ours)


@pytest.fixture(scope="module", params=[0, 2], ids=["in_process", "workers"])
def shared(request):
    with VectorEnv(Frail, 6, num_workers=request.param, on_failure="restart") as venv:
        yield venv


@pytest.fixture
def pair(shared):
    shared.set_seed(3)
    shared.set_options(None)
    shared.set_attr("handicap", 0)
    return shared, VectorEnv(PlainRace, 6, seed=3, on_failure="restart", **INFOS)


def test_envs_step_by_id_in_any_order(pair):
    def script(venv):
        venv.reset()
        for ids in ([4, 1], [5, 4, 3, 2, 1, 0], [2], [3, 0, 5]):
            inputs = venv.reset(ids=ids)
            for _ in range(6):
                stepped, inputs = venv.step_and_maybe_reset(venv.rand_action(inputs))
                yield stepped

    for ours, plain in zip(*map(script, pair), strict=True):
        assert_same(ours, plain)


def test_send_and_recv(pair):
    def script(venv):
        inputs = venv.reset()
        for _ in range(8):
            venv.rand_action(inputs)
            venv.send(inputs[[5, 0]])
            venv.send(inputs[1:5])
            stepped, inputs = venv.recv(min_envs=6)
            yield stepped

    for ours, plain in zip(*map(script, pair), strict=True):
        assert_same(ours, plain)


def test_each_env_keeps_its_own_options(pair):
    for venv in pair:
        venv.set_options([{"start": 3}, None, {"start": 1}], ids=[4, 0, 1])
    assert_same(data := play(pair[0]), play(pair[1]))
    starts = data["runner", "observation", "square"][4][data["is_init"][4, :, 0]]
    assert len(starts) > 2
    assert starts.min() == 3


@pytest.mark.parametrize("asynchronous", [False, True])
def test_collectors(pair, asynchronous):
    ours, plain = (list(Collector(v, frames_per_batch=30, total_frames=60, asynchronous=asynchronous)) for v in pair)
    assert len(ours) == 2
    for mine, theirs in zip(ours, plain, strict=True):
        assert_same(mine.exclude("collector"), theirs.exclude("collector"))


def test_attributes_methods_and_pictures_go_by_row(pair):
    venv = pair[0]
    inputs = venv.reset()
    venv.set_attr("squares", [2, 3], ids=[4, 1])
    venv.set_attr("handicap", 0.5, ids=4)
    assert [squares.tolist() for squares in venv.get_attr("squares", ids=[4, 1])] == [[2, 3], [2, 3]]
    assert venv.get_attr("handicap") == [0, 0, 0, 0, 0.5, 0]
    assert venv.call("lead", times=2, ids=[1, 4]) == [6, 6]
    assert venv.render(4).tolist() == [[[5] * 3] * 2] * 2
    assert venv.step(venv.rand_action(inputs))["next", "runner", "reward"][:, 0, 0].tolist() == [-1] * 4 + [-1.5, -1]
    venv.set_attr("label", "all")
    assert venv.get_attr("label", ids=[0, 5]) == ["all", "all"]
    for name, value, word in (("label", "some", "for some"), ("squares", 0.5, "shape (2,)"), ("reward", 0, "itself")):
        with refused(Exception, word):
            venv.set_attr(name, value, ids=[0])
    with refused(Exception, "no attribute 'sqares'"):
        venv.get_attr("sqares")


def test_an_exception_restarts_the_envs_of_its_call_and_they_keep_what_was_set(pair):
    venv, plain = pair
    venv.set_attr("handicap", 2, ids=5)
    start = venv.reset()
    venv.call("doom", ids=4)
    data = venv.rollout(8, break_when_any_done=False, tensordict=start)
    first = 3 if venv.worker_pids else 0
    assert data["next", "failed"].nonzero()[:, :2].tolist() == [[row, 0] for row in range(first, 6)]
    assert data["is_init"][first:, 1].all()
    assert data["next", "runner", "reward"][5, 1].tolist() == [[-3], [-3]]
    assert_same(data[:first], play(plain, 8)[:first])


def test_a_killed_worker_is_restarted():
    with VectorEnv(Race, 4, seed=0, num_workers=2, on_failure="restart") as venv:
        venv.set_options({"start": 2})
        start = venv.reset()
        psutil.Process(venv.worker_pids[1]).kill()
        data = venv.rollout(8, break_when_any_done=False, tensordict=start)
    calm = VectorEnv(PlainRace, 4, seed=0, on_failure="restart", **INFOS)
    calm.set_options({"start": 2})
    assert_same(data[:2], play(calm, 8)[:2])
    assert data["next", "failed"].nonzero()[:, :2].tolist() == [[2, 0], [3, 0]]
    assert data["runner", "observation", "square"][2:, 1].min() >= 2


def test_without_restarts_an_exception_names_the_envs_of_its_call():
    venv = VectorEnv(Frail, 4)
    inputs = venv.rand_action(venv.reset())
    venv.call("doom", ids=1)
    with refused(WorkerError, "a runner fell") as caught:
        venv.step(inputs[[1, 3]])
    assert caught.value.env_ids == [1, 3]
    assert torch.equal(venv.step(inputs[[0, 2]])["next", "runner", "reward"], -torch.ones(2, 2, 1))


@pytest.mark.parametrize("make", [lambda: PettingZooEnv(Race(), seed=2), lambda: VectorEnv(Race, 3, seed=2)])
def test_a_pickled_env_starts_again_from_its_seed(make):
    env = make()
    data = play(env)
    for other in (pickle.loads(pickle.dumps(env)), copy.deepcopy(env)):
        assert_same(play(other), data)
