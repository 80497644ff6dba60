"""Envs that draw their observations only when they have a render mode."""

import contextlib
import itertools
import pickle
import random
import warnings

import numpy as np
import pettingzoo
import pytest
import supersuit
import torch
from envs import Together
from gymnasium.spaces import Box, Dict
from helpers import both_apis, run_python
from pettingzoo.butterfly.cooperative_pong import cooperative_pong
from pettingzoo.butterfly.pistonball import pistonball
from pettingzoo.sisl.pursuit import pursuit

from marlenv import MarlGroupMapType, PettingZooEnv, VectorEnv
from marlenv.cli.main import main
from marlenv.tasks import recipes

IMAGE = Box(0, 255, (8, 8, 3), np.uint8)
BALL = torch.tensor([65, 159, 221], dtype=torch.uint8)
has_registry = pytest.mark.skipif(not hasattr(pettingzoo, "register"), reason="no registry")


class Canvas(Together):
    """Its image shows the time "always", "never", "if_asked" by a render mode, "after_title", or after action 1."""

    def __init__(self, draws="if_asked", render_mode=None, pay=None):
        super().__init__(observation_space=IMAGE, see=self.image, length=30, pay=pay)
        self.draws, self.render_mode, self.asked = draws, render_mode, render_mode is not None
        self.metadata["render_modes"] = ["rgb_array"]
        self.noise = random.random(), np.random.random(), torch.rand(())

    def image(self, agent, t):
        pushes = sum(actions[agent] == 1 for actions in self.received)
        shade = {"always": t, "never": 7, "if_asked": t * self.asked, "if_pushed": pushes, "after_title": t // 25}
        return np.full((8, 8, 3), shade[self.draws], np.uint8)


class Mapped(Canvas):
    """Beside its image, it shows a second one that `map` draws."""

    def __init__(self, draws, render_mode=None, map="never"):
        super().__init__(draws, render_mode)
        self.map, self.spaces = map, (Dict(map=IMAGE, view=IMAGE), self.spaces[1])

    def image(self, agent, t):
        shade = t * self.asked * (self.map == "if_asked")
        return {"map": np.full((8, 8, 3), shade, np.uint8), "view": super().image(agent, t)}


class Uncopyable(Canvas):
    def __init__(self, key, render_mode=None):
        super().__init__(render_mode=render_mode)


def blind(parallel=True, **kwargs):
    return (pistonball.parallel_env if parallel else pistonball.env)(n_pistons=4, **kwargs)


def shrunk(env):
    env = supersuit.resize_v1(supersuit.color_reduction_v0(env, "B"), 16, 16)
    return supersuit.frame_stack_v1(supersuit.normalize_obs_v0(supersuit.dtype_v0(env, np.float32)), 4)


def wrapped_blind():
    return shrunk(blind())


@contextlib.contextmanager
def warns_of_frozen_images(times):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert sum("do not change from step to step" in str(warning.message) for warning in caught) == times


@contextlib.contextmanager
def registered(**kwargs):
    pettingzoo.register("parallel", "mine/canvas-v0", Canvas, kwargs=kwargs)
    try:
        yield "canvas_v0"
    finally:
        del pettingzoo.parallel_registry["mine/canvas-v0"]


@both_apis
def test_pistonball_by_name_sees_a_ball_that_moves(parallel):
    with warns_of_frozen_images(0):
        data = PettingZooEnv("pistonball_v6", parallel, n_pistons=8, seed=0).rollout(8 if parallel else 64)
    balls = (data["piston", "observation"][:: 1 if parallel else 8] == BALL).all(-1)
    assert (balls.flatten(1).sum(1) > 1000).all()
    assert len({ball.numpy().tobytes() for ball in balls}) > 4


def test_cooperative_pong_by_name_sees_in_workers():
    with VectorEnv("cooperative_pong", 2, num_workers=1, seed=0) as venv:
        frames = venv.rollout(5)["paddle", "observation"]
    assert (frames[:, 1:] != frames[:, :-1]).flatten(2).any(2).all()


@has_registry
@pytest.mark.parametrize(("draws", "mode"), [("if_asked", "rgb_array"), ("always", None), ("never", None)])
def test_a_name_gets_a_render_mode_only_if_it_needs_one(draws, mode):
    with registered(draws=draws) as name:
        assert PettingZooEnv(name).unwrapped.render_mode == mode


@has_registry
def test_the_trial_leaves_the_global_generators_alone():
    def states():
        return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))

    before = states()
    with registered() as name:
        assert recipes.resolve(name, None, {}).kwargs == {"render_mode": "rgb_array"}
    assert states() == before


def test_the_trial_leaves_other_envs_able_to_render():
    code = """
from marlenv import PettingZooEnv
env = PettingZooEnv("simple_reference", render_mode="rgb_array")
env.reset()
before = env.render()
others = PettingZooEnv("simple_reference"), PettingZooEnv("pistonball_v6", n_pistons=4)
assert (env.render() == before).all()
"""
    run_python("-c", code)


def test_the_users_own_render_mode_stands():
    with warns_of_frozen_images(1):
        PettingZooEnv("pistonball_v6", n_pistons=4, render_mode=None, seed=0).rollout(12, break_when_any_done=False)


@both_apis
@pytest.mark.parametrize("wrap", [lambda env: env, shrunk], ids=["plain", "shrunk"])
@pytest.mark.parametrize("mode", [None, "rgb_array"])
def test_a_blind_instance_warns_once(mode, wrap, parallel):
    env = PettingZooEnv(wrap(blind(parallel, max_cycles=6, render_mode=mode)), seed=0)
    with warns_of_frozen_images(mode is None):
        env.rollout(20 if parallel else 80, break_when_any_done=False)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_many_blind_envs_warn_once(num_workers):
    with warns_of_frozen_images(1), VectorEnv(cooperative_pong.parallel_env, 3, num_workers=num_workers) as venv:
        venv.rollout(8, break_when_any_done=False)


def stand_still(td):
    return td.set(("a", "action"), torch.zeros(td["a"].shape, dtype=torch.int64))


@pytest.mark.parametrize(
    ("task", "policy", "steps", "times"),
    [
        (Canvas, None, 8, 1),
        (lambda: Uncopyable("key"), None, 8, 1),
        (Canvas, stand_still, 220, 1),
        (lambda: Canvas("if_pushed"), stand_still, 70, 0),
        (lambda: Canvas("if_pushed"), None, 220, 0),
        (lambda: Canvas("always"), None, 220, 0),
        (lambda: Canvas("never", "rgb_array"), None, 220, 0),
        (lambda: Canvas("after_title", pay=lambda agent, t: 0), None, 220, 0),
        (lambda: Mapped("always"), None, 220, 0),
    ],
)
def test_images_that_stay_frozen_while_the_game_goes_on_warn(task, policy, steps, times):
    with warns_of_frozen_images(times):
        PettingZooEnv(task, seed=0).rollout(steps, policy, break_when_any_done=False)


def test_a_blind_env_warns_soon_under_a_policy_that_stands_still():
    env = PettingZooEnv(blind, seed=0)
    with warns_of_frozen_images(1):
        env.rollout(12, lambda td: td.set(("piston", "action"), torch.zeros(4, 1)), break_when_any_done=False)


def test_movement_in_one_env_clears_the_others():
    def push_in_the_first(td):
        side = next(sides)
        return td.set(("a", "action"), torch.tensor([[0, side // 2], [0, side]]))

    sides = itertools.cycle([0, 2])
    with warns_of_frozen_images(0):
        VectorEnv(lambda: Canvas("if_pushed"), 2).rollout(220, push_in_the_first, break_when_any_done=False)


def test_the_warning_builds_and_plays_no_env_of_its_own():
    class Counted(Canvas):
        def __init__(self, render_mode=None):
            super().__init__(render_mode=render_mode)
            built.append(self)

    built = []
    with warns_of_frozen_images(1):
        PettingZooEnv(Counted, seed=0).rollout(20)
    assert [(env.seeds, env.t) for env in built] == [([0, 0], 20)]


@pytest.mark.parametrize(
    "make",
    [
        lambda: pursuit.parallel_env(obs_range=9, n_pursuers=2, n_evaders=2, max_cycles=10),
        lambda: pursuit.env(obs_range=9, n_pursuers=2, n_evaders=2, max_cycles=10),
    ],
)
def test_stock_images_that_need_no_render_mode_do_not_warn(make):
    env = PettingZooEnv(make(), group_map=MarlGroupMapType.ONE_GROUP_PER_AGENT, seed=0)
    with warns_of_frozen_images(0):
        env.rollout(25, break_when_any_done=False)


@pytest.mark.parametrize(
    ("words", "status"),
    [
        (["test_pixels:blind"], 1),
        (["test_pixels:Canvas", "--aec"], 1),
        (["test_pixels:Canvas", "draws=never"], 0),
        (["test_pixels:Uncopyable", "key=1"], 1),
        (["test_pixels:Mapped", "draws=always"], 0),
        (["test_pixels:Mapped", "draws=always", "map=if_asked"], 1),
        (["test_pixels:wrapped_blind"], 1),
        (["pistonball_v6", "n_pistons=4"], 0),
        (["simple_speaker_listener"], 0),
    ],
)
def test_check_calls_frozen_images_a_fault(words, status, capsys):
    assert main(["check", *words, "--episodes", "1", "--steps", "14"]) == status
    assert ("render_mode='rgb_array'" in capsys.readouterr().out) == bool(status)


def test_a_task_whose_episodes_last_one_step_can_see_too():
    data = PettingZooEnv("pistonball_v6", n_pistons=2, random_drop=False, seed=0).rollout(9)
    assert len(data) == 1
    assert not torch.equal(data["piston", "observation"], data["next", "piston", "observation"])
