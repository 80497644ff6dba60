"""Kernels on disk: found again by the next program, and never stale."""

import importlib
import sys
from pathlib import Path

import pytest
from helpers import run_python

from marlenv.tasks import recipes

GAME = """
from marlenv import jit
import kernel_rules
from kernel_rules import TABLE

@jit.kernel
def score():
    return total()

@jit.kernel
def total():
    return kernel_rules.pay() + TABLE[0] + kernel_rules.EXTRA

@jit.kernel
def orders():
    return factorial(3)

@jit.kernel
def factorial(number):
    return number * factorial(number - 1) if number else 1
"""
RULES = """
import numpy as np
from marlenv import jit

WIN, TABLE, EXTRA = {}, np.array([{}]), {}

@jit.kernel
def pay():
    return WIN * {}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports the game afresh, with these numbers in the other file."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "kernel_game.py").write_text(GAME)

    def forget():
        for name in "kernel_game", "kernel_rules":
            sys.modules.pop(name, None)

    def load(*numbers):
        (tmp_path / "kernel_rules.py").write_text(RULES.format(*numbers))
        forget()
        importlib.invalidate_caches()
        return importlib.import_module("kernel_game").score

    yield load
    forget()


def test_a_kernel_follows_each_edit_of_another_file_and_few_versions_are_kept(load):
    for win, table, extra, times in (1, 0, 0, 1), (2, 0, 0, 1), (2, 10, 0, 1), (2, 10, 100, 1), (2, 10, 100, 3):
        assert load(win, table, extra, times)() == win * times + table + extra
    again = load(win, table, extra, times)
    assert again() == 116
    assert again.stats.cache_hits
    assert len(list(Path(again.stats.cache_path).glob("kernel_game.score-*.nbi"))) == 4


def test_a_file_tasks_kernel_serves_a_second_program_and_a_plain_import(load, tmp_path):
    load(1, 2, 3, 4)
    task = f"{tmp_path / 'kernel_game.py'}:score"
    assert recipes.resolve(task, None, {}).factory() == 9
    assert sys.modules["kernel_game"].orders() == 6
    code = f"""
from marlenv.tasks import recipes
score = recipes.resolve({task!r}, None, {{}}).factory
import kernel_game
print(score(), len(score.stats.cache_hits), kernel_game.score(), kernel_game.orders())
"""
    assert run_python("-c", code).stdout.split() == ["9", "1", "9", "6"]


def test_two_task_files_of_one_name_are_two_modules(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "game.py").write_text(f"def make(): return {name!r}")
    makers = [recipes.resolve(f"{tmp_path / name / 'game.py'}:make", None, {}).factory for name in "ab"]
    assert [sys.modules[make.__module__].make() for make in makers] == ["a", "b"]
