"""What travels to and from workers: a user's code, the import path, and large messages."""

import random
import sys
from urllib.parse import urlsplit

import pytest
from envs import Dice
from helpers import run_python

from marlenv import VectorEnv

CACHED = """
import functools, envs, gymnasium

@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

class Game(envs.Dice):
    rule = None

    @functools.lru_cache(maxsize=7, typed=True)
    def action_space(self, agent):
        return gymnasium.spaces.Discrete(fibonacci(5))

    @functools.cached_property
    def large(self):
        return fibonacci(80), self.action_space.cache_parameters()
"""


@pytest.mark.slow
def test_cached_functions_of_a_script_or_file_task_reach_workers_and_pickles(tmp_path):
    (tmp_path / "game.py").write_text(CACHED)
    saving = """
import marlenv, pathlib, pickle
with marlenv.VectorEnv([Game, "game.py:Game"], 2, num_workers=1, seed=0) as venv:
    venv.set_attr("rule", fibonacci)
    venv.reset()
    assert venv.call("rule", 10) == [55, 55]
    assert venv.get_attr("large") == [(23416728348467685, {"maxsize": 7, "typed": True})] * 2
    venv.restore(venv.snapshot())
    for again in pickle.loads(pickle.dumps([venv, marlenv.PettingZooEnv(Game())])):
        again.rollout(2), again.close()
"""
    run_python("-c", CACHED + saving, cwd=tmp_path)


def test_a_cached_function_that_can_be_imported_comes_back_as_itself():
    with VectorEnv(Dice, 1, num_workers=1) as venv:
        venv.set_attr("once", urlsplit)
        assert venv.get_attr("once")[0] is urlsplit


def test_a_worker_gets_path_hooks_unchanged_and_folders_in_full(tmp_path, monkeypatch):
    class Searching(Dice):
        def path(self):
            return sys.path

    hook = "__editable__.games-1.0.finder.__path_hook__"
    (tmp_path / "rules").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, hook, "rules"])
    with VectorEnv(Searching, 1, num_workers=1) as venv:
        assert venv.call("path")[0][-2:] == [hook, str(tmp_path / "rules")]


def test_messages_of_any_size_arrive_whole_and_in_order():
    with VectorEnv(Dice, 1, num_workers=1) as venv:
        for size in 0, 65_400, 20_000_000, 1:
            blob = random.Random(size).randbytes(size)
            venv.set_attr("once", blob)
            assert venv.get_attr("once") == [blob]
