"""Kernels on disk: marlenv's own are found again by the next program, and none is ever stale."""

import graphlib
import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT
from numba.extending import is_jitted

from marlenv import _kernel_cache
from marlenv.envs.tasks import recipes
from marlenv.envs.tasks.twins import TWINS

pytestmark = pytest.mark.slow

GAME = """
import numpy as np
from marlenv import jit
from kernel_rules import rule

@jit.kernel
def pay():
    return {}
"""
RULES = {  # How a kernel uses `rule`, and the file that defines it.
    "kernel": ("rule()", "@jit.kernel\ndef rule(): return PAY"),
    "jitclass": (
        "rule().pay()",
        "@numba.experimental.jitclass([])\nclass rule:\n    def __init__(self): pass\n    def pay(self): return PAY",
    ),
    "stencil": ("rule(np.ones(3))[1]", "@numba.stencil\ndef rule(cells): return cells[0] * PAY"),
    "overload": ("rule()", "def rule(): ...\n@numba.extending.overload(rule)\ndef _(): return lambda: PAY"),
    "signature": ("rule()", "@numba.njit({3: 'int64()', 3.5: 'float64()'}[PAY])\ndef rule(): return 3.5"),
    "variable": ("rule", "rule = float(os.environ['KERNEL_PAY'])"),
    "data file": ("rule", "rule = float(pathlib.Path(__file__).with_name('pay.txt').read_text())"),
}


@pytest.mark.parametrize("kind", RULES)
def test_a_users_kernel_follows_whatever_it_is_made_from(kind, tmp_path, monkeypatch):
    use, rules = RULES[kind]
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "kernel_game.py").write_text(GAME.format(use))
    for pay in 3, 3.5:
        monkeypatch.setenv("KERNEL_PAY", str(pay))
        (tmp_path / "pay.txt").write_text(str(pay))
        source = "import os, pathlib, numba\nfrom marlenv import jit\n" + rules.replace(" PAY", f" {pay}")
        (tmp_path / "kernel_rules.py").write_text(source.replace("[PAY]", f"[{pay}]"))
        importlib.invalidate_caches()
        kernel = importlib.import_module("kernel_game").pay
        paid = kernel()
        del sys.modules["kernel_game"], sys.modules["kernel_rules"]
        assert (paid, kernel.stats.cache_path) == (pay, None)


OWN = """
from marlenv.jit import kernel
from marlenv.own_rules import PAY

@kernel
def pay(cells):
    return PAY + 0 * cells[1]
"""
PROGRAM = """
import numpy as np, marlenv.own_rules
{}
from marlenv import own
{}
try:
    print(own.pay(np.zeros(2, int)[:1]), "loaded" if own.pay.stats.cache_hits else "compiled")
except IndexError:
    print("checked")
"""


def test_an_own_kernel_is_loaded_until_what_it_can_reach_changes(tmp_path):
    package = Path(
        shutil.copytree(ROOT / "marlenv", tmp_path / "marlenv", ignore=shutil.ignore_patterns("__pycache__"))
    )
    (package / "own.py").write_text(OWN)
    (package / "own_rules.py").write_text("from .own_numbers import PAY")
    (package / "own_numbers.py").write_text("PAY = 1")

    def run(before="", after="", **variables):
        variables = os.environ | {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": ""} | variables
        command = [sys.executable, "-B", "-c", PROGRAM.format(before, after)]
        return subprocess.check_output(command, cwd=tmp_path, env=variables, text=True).strip()

    assert run() == "1 compiled"
    assert run(NUMBA_BOUNDSCHECK="1") == "checked"
    assert run(after="own.PAY = 7") == "7 compiled"
    for unreached in "train/league/league.py", "fast/tictactoe.py":
        (package / unreached).write_text("")
    assert run(NUMBA_NUM_THREADS="1") == "1 loaded"
    assert run(before="import pathlib; pathlib.Path('marlenv/own_numbers.py').write_text('PAY = 2')") == "1 compiled"
    assert run() == "2 compiled"


def test_every_twins_kernels_are_kept_and_none_is_recursive():
    files = {file for module in TWINS.values() for file in _kernel_cache.source_files(module)}
    files.update(
        *(_kernel_cache.source_files(f"marlenv.envs.batched.compiled.{name}") for name in ("framer", "sampling"))
    )
    names = {".".join(file.relative_to(_kernel_cache._PACKAGE.parent).with_suffix("").parts) for file in files}
    assert {"marlenv.data.chance.pcg", "marlenv.fast.chess.moves", "marlenv.jit"} <= names
    assert not {name.split(".")[1] for name in names} & {"collect", "pool", "train"}

    modules = [importlib.import_module(name.removesuffix(".__init__")) for name in names]
    kernels = {value for module in modules for value in vars(module).values() if is_jitted(value)}
    assert len(kernels) > 150
    assert all("compile" in vars(kernel) for kernel in kernels)
    _kernel_cache._PROCESS.note_compile()
    assert _kernel_cache._PROCESS.follows_sources

    def called(function):
        names = function.__code__.co_names
        found = [function.__globals__.get(name) for name in names]
        found += [getattr(one, name, None) for one in found if isinstance(one, type(sys)) for name in names]
        return filter(is_jitted, found)

    graphlib.TopologicalSorter({kernel: called(kernel.py_func) for kernel in kernels}).prepare()


def test_the_four_newest_versions_of_a_kernel_are_kept(tmp_path):
    for age in range(6):
        for ending in "a.nbi", "a.1.nbc", "b.nbi":
            (file := tmp_path / f"game.pay-{age:012}-{ending}").touch()
            os.utime(file, (100 - age, 100 - age))
    _kernel_cache._drop_old_versions(tmp_path, "game.pay-", f"{5:012}")
    assert sorted(int(file.name.split("-")[1]) for file in tmp_path.iterdir()) == sorted([0, 1, 2, 5] * 3)


def test_two_task_files_of_one_name_are_two_modules(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "game.py").write_text(f"def make(): return {name!r}")
    makers = [recipes.resolve(f"{tmp_path / name / 'game.py'}:make", None, {}).factory for name in "ab"]
    assert [sys.modules[make.__module__].make() for make in makers] == ["a", "b"]
