"""`VectorEnv` while nothing goes wrong."""

import functools
import pickle

import numpy as np
import psutil
import pytest
import torch
from envs import Dice, Together, knockout
from helpers import F, T, assert_same, refused, run_python
from pettingzoo.utils import BaseParallelWrapper

from marlenv import PettingZooEnv, VectorEnv, check_env_specs

pytestmark = pytest.mark.oldest

any_workers = pytest.mark.parametrize("num_workers", [0, 2])


@pytest.mark.slow
@pytest.mark.parametrize("task", ["tictactoe_v3", "simple_tag", knockout])
def test_each_row_is_a_single_env_with_its_seed_whatever_the_workers(task):
    seeds = [4, *(int(np.random.SeedSequence([4, i]).generate_state(1)[0]) % 2**31 for i in range(1, 5))]
    singles = [PettingZooEnv(task, seed=seed).rollout(40, break_when_any_done=False) for seed in seeds]
    for num_workers in (0, 1, 3):
        with VectorEnv(task, 5, num_workers=num_workers, seed=4) as venv:
            data = venv.rollout(40, break_when_any_done=False)
            assert len(venv.worker_pids) == num_workers
        assert (data.names, data["env_id"][:, 0].tolist()) == ([None, "time"], [0, 1, 2, 3, 4])
        assert_same(data.exclude("env_id", ("next", "env_id")), torch.stack(singles))


@pytest.mark.slow
def test_shapes_are_static_with_2048_envs():
    with VectorEnv(Together, 2048, num_workers=2, tell=lambda agent, t: {"x": t} if t % 2 == 0 else {}) as venv:
        after = venv.rollout(5, break_when_any_done=False)["next"]
    assert (after["a", "reward"].shape, after["done"].shape) == ((2048, 5, 2, 1), (2048, 5, 1))
    assert after["a", "info_mask", "x"][-1, :, 0].tolist() == [F, T, F, T, F]


def test_random_actions_stay_legal():
    venv = VectorEnv("tictactoe_v3", 16, seed=0, use_action_mask=False)
    check_env_specs(venv)
    td = venv.reset()
    for _ in range(40):
        row, td = venv.step_and_maybe_reset(venv.rand_action(td))
        assert not row["next", "player", "reward"].sum(1).any()  # An illegal move pays -1 and 0.


@any_workers
def test_reset_and_step_by_id(num_workers):
    with VectorEnv(Together, 4, num_workers=num_workers) as venv:
        td = venv.rand_action(venv.reset())
        stepped = venv.step(td[[2, 0]])
        assert (stepped["next", "env_id"].tolist(), venv.get_attr("t")) == ([2, 0], [1, 0, 1, 0])
        venv.step(td[[3]].exclude("env_id"), ids=3)
        assert venv.step(td[3])["next", "a", "observation"].tolist() == [[2, 2]] * 2
        assert venv.reset(ids=[3, 2], seed=[8, 9])["env_id"].tolist() == [3, 2]
        assert venv.get_attr("t") == [1, 0, 0, 0]
        assert [seeds[-1] for seeds in venv.get_attr("seeds", torch.tensor([2, 3]))] == [9, 8]


@any_workers
def test_autoreset_keeps_the_true_last_observation(num_workers):
    with VectorEnv([functools.partial(Together, length=n) for n in (1, 2, 3)], 3, num_workers=num_workers) as venv:
        td = venv.reset()
        for _ in range(2):
            row, td = venv.step_and_maybe_reset(venv.rand_action(td))
        assert (row["next", "a", "observation"][:, 0, 0].tolist(), td["a", "observation"][:, 0, 0].tolist()) == (
            [1, 2, 2],
            [0, 0, 2],
        )
        assert venv.rollout(9).shape == (3, 1)


def test_bad_ids_and_actions_move_no_env():
    venv = VectorEnv(Together, 3)
    with refused(RuntimeError, "reset"):
        venv.step(venv.fake_tensordict().set("env_id", torch.arange(3)))
    td = venv.rand_action(venv.reset())
    for ids, kind, word in (
        ([0, 0], ValueError, "repeated"),
        ([3], ValueError, "[3]"),
        (-1, ValueError, "[-1]"),
        ([0.5], TypeError, "0.5"),
    ):
        with refused(kind, word):
            venv.reset(ids=ids)
    with refused(ValueError, "td[ids]"):
        venv.step(td[:2], ids=[1, 2])
    td["a", "action"][2, 1] = 7
    with refused(ValueError, "'a_1' of env 2"):
        venv.step(td)
    assert venv.get_attr("t") == [0, 0, 0]


@pytest.mark.slow
def test_recv_returns_the_fast_env_while_the_slow_one_works():
    with VectorEnv([functools.partial(Dice, delay=2), Dice], 2, num_workers=2) as venv:
        with refused(RuntimeError, "send"):
            venv.recv()
        td = venv.rand_action(venv.reset()).set("tag", torch.tensor([10, 11]))
        venv.send(td)
        td.zero_()
        stepped, following = venv.recv()
        assert (stepped["env_id"].tolist(), stepped["tag"].tolist(), following["env_id"].tolist()) == ([1], [11], [1])
        for call in (lambda: venv.reset(ids=0), lambda: venv.get_attr("t"), lambda: venv.rollout(1)):
            with refused(RuntimeError, "[0] are in flight"):
                call()
        nothing, no_input = venv.recv(timeout=0.01)
        assert (len(nothing), set(nothing.keys(True, True))) == (0, set(stepped.keys(True, True)))
        venv.send(venv.rand_action(no_input))
        venv.send(venv.rand_action(following))
        assert venv.recv(min_envs=5)[0]["env_id"].tolist() == [0, 1]


@any_workers
def test_send_and_recv_give_the_data_of_a_rollout(num_workers):
    expected = VectorEnv("tictactoe_v3", 4, seed=1).rollout(12, break_when_any_done=False)
    rows = [[] for _ in range(4)]
    with VectorEnv("tictactoe_v3", 4, num_workers=num_workers, seed=1) as venv:
        following = venv.reset()
        while min(map(len, rows)) < 12:
            venv.send(venv.rand_action(following))
            stepped, following = venv.recv()
            for row in stepped:
                rows[row["env_id"]].append(row)
    assert_same(torch.stack([torch.stack(own[:12]) for own in rows]), expected)


@pytest.mark.slow
def test_many_small_sends_do_not_fill_the_pipes():
    with VectorEnv(Together, 1000, num_workers=1) as venv:
        for row in venv.rand_action(venv.reset()).split(1):
            venv.send(row)
        assert len(venv.recv(1000)[0]) == 1000


@any_workers
def test_attributes_belong_to_the_layer_that_defines_them(num_workers):
    class Scaled(BaseParallelWrapper):
        delay = "the wrapper's"

    with VectorEnv(lambda: Scaled(Dice()), 3, parallel=False, num_workers=num_workers) as venv:
        assert venv.set_attr("length", 1, ids=[1]) == [None]
        assert (venv.get_attr("length"), venv.get_attr("delay", 0)) == ([5, 1, 5], ["the wrapper's"])
        assert venv.call("add", 10, other=100, ids=[1, 0]) == [111, 115]
        assert venv.rollout(99).shape == (3, 2)
        venv.set_attr("seeds", [])
        venv.reset(ids=0)
        assert list(map(len, venv.get_attr("seeds"))) == [1, 0, 0]
        with refused(AttributeError, "'lenght'"):
            venv.set_attr("lenght", 1)
        with refused(RuntimeError, "TypeError"):
            venv.call("add", "text")
        assert venv.get_attr("length", 0) == [5]


def test_ray_without_workers_is_refused():
    with refused(ValueError, "num_workers"):
        VectorEnv("rps_v2", 2, backend="ray")


@pytest.mark.parametrize(("options", "reseed"), [({}, True), ({"reseed": False}, False)])
def test_a_pickle_keeps_reseed(options, reseed):
    env = pickle.loads(pickle.dumps(VectorEnv("rps_v2", 2, **options)))
    assert (env.reset()["episode_seed"] >= 0).tolist() == [reseed] * 2


def test_render_shows_the_chosen_env():
    with VectorEnv("simple_spread", 2, num_workers=1, render_mode="rgb_array") as venv:
        venv.reset(seed=[0, 0])
        first = venv.render(0)
        venv.reset(ids=1, seed=[1])
        assert first.shape == (700, 700, 3)
        assert (venv.render(0) == first).all()
        assert (venv.render(1) != first).any()


def test_lists_of_dicts_in_and_out():
    venv = VectorEnv(Together, 2)
    actions = [{"a_0": 0, "a_1": 1}, {"a_0": 2, "a_1": 0}]
    td = venv.step(venv.set_actions(venv.reset(), actions))
    assert [received[0] for received in venv.get_attr("received")] == actions == venv.by_agent(td, "action")
    assert venv.by_agent(td["next"], "reward") == [{"a_0": 1, "a_1": 1}] * 2


def test_a_vector_env_pickles_as_a_fresh_one():
    with VectorEnv(lambda: Dice(), 2, num_workers=1, seed=[1, 2]) as venv, pickle.loads(pickle.dumps(venv)) as clone:
        assert_same(clone.rollout(4), venv.rollout(4))


@pytest.mark.parametrize(
    ("task", "options", "kind", "word"),
    [
        (Together(), {}, TypeError, "function"),
        ([Together], {}, ValueError, "1 factories"),
        ([Together, lambda: Together(["a_0"])], {}, ValueError, "Env 1"),
        ("tictactoe_v3", {"parallel": True, "num_workers": 1}, ValueError, "parallel=False"),
        (Together, {"seed": [1, 2, 3]}, ValueError, "3 entries"),
        (Together, {"backend": "threads"}, ValueError, "'threads'"),
        (Together, {"on_failure": "retry"}, ValueError, "'retry'"),
        (Together, {"num_workers": 1, "pay": (x for x in [])}, TypeError, "pickled"),
    ],
)
def test_refused_when_built(task, options, kind, word):
    before = set(psutil.Process().children())
    with refused(kind, word):
        VectorEnv(task, 2, **options)
    assert set(psutil.Process().children()) == before


@pytest.mark.slow
@pytest.mark.parametrize("as_file", [True, False])
def test_workers_need_no_main_guard_and_no_torch(as_file, tmp_path):
    code = """
import sys, envs
from marlenv import VectorEnv
class Mine(envs.Together):
    def has_torch(self): return "torch" in sys.modules
print(VectorEnv(Mine, 2, num_workers=2).call("has_torch"))
"""
    (tmp_path / "script.py").write_text(code)
    result = run_python(tmp_path / "script.py") if as_file else run_python("-c", code)
    assert (result.stdout, result.stderr) == ("[False, False]\n", "")


def test_a_worker_takes_at_most_120_mb():
    with VectorEnv("simple_spread", 4, num_workers=1) as venv:
        venv.rollout(5)
        assert psutil.Process(venv.worker_pids[0]).memory_info().rss < 120e6


def test_derived_seeds_fit_an_env_that_takes_32_bits():
    assert VectorEnv("hanabi", 4, seed=0).rollout(1).batch_size == (4, 1)


@any_workers
def test_a_factory_that_returns_the_same_env_is_refused(num_workers):
    game = Together()
    with refused(ValueError, "one object"):
        VectorEnv(lambda: game, 4, num_workers=num_workers)


def test_a_timeout_given_as_text_is_refused_by_name():
    with refused(TypeError, "worker_timeout", "'3'"):
        VectorEnv(Dice, 2, worker_timeout="3")
    with refused(TypeError, "timeout", "seconds"):
        VectorEnv(Dice, 2).recv(timeout="3")


def test_a_message_about_many_envs_stays_short():
    venv = VectorEnv(Dice, 40)
    with refused(RuntimeError, "14, 15] and 24 more cannot step", "Call reset() first"):
        venv.step(venv.fake_tensordict().exclude("env_id"))
