"""Envs that draw their observations only when they have a render mode."""

import random

import numpy as np
import pytest
import supersuit
import torch
from envs import Together
from gymnasium.spaces import Box, Dict
from helpers import both_apis
from pettingzoo.butterfly.pistonball import pistonball

from marlenv import PettingZooEnv, VectorEnv
from marlenv.cli.main import main

IMAGE = Box(0, 255, (8, 8, 3), np.uint8)
BALL = torch.tensor([65, 159, 221], dtype=torch.uint8)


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


@both_apis
def test_pistonball_by_name_sees_a_ball_that_moves(parallel):
    data = PettingZooEnv("pistonball_v6", parallel, n_pistons=8, seed=0).rollout(8 if parallel else 64)
    balls = (data["piston", "observation"][:: 1 if parallel else 8] == BALL).all(-1)
    assert (balls.flatten(1).sum(1) > 1000).all()
    assert len({ball.numpy().tobytes() for ball in balls}) > 4


def test_cooperative_pong_by_name_sees_in_workers():
    with VectorEnv("cooperative_pong", 2, num_workers=1, seed=0) as venv:
        frames = venv.rollout(5)["paddle", "observation"]
    assert (frames[:, 1:] != frames[:, :-1]).flatten(2).any(2).all()


@pytest.mark.parametrize(
    ("words", "status"),
    [
        (["test_pixels:blind"], 0),
        (["test_pixels:Canvas", "--aec"], 1),
        (["test_pixels:Canvas", "draws=never"], 0),
        (["test_pixels:Uncopyable", "key=1"], 1),
        (["test_pixels:Mapped", "draws=always"], 0),
        (["test_pixels:Mapped", "draws=always", "map=if_asked"], 1),
        (["test_pixels:wrapped_blind"], 0),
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
