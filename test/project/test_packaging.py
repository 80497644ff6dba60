"""The package as users get it: installed outside the checkout, beside nothing but what it requires."""

import functools
import importlib.metadata
import os
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest
from helpers import ROOT, run_python
from packaging.requirements import Requirement

from marlenv import PettingZooEnv

pytestmark = pytest.mark.slow


def required_by(requirements, extra, found):
    for requirement in map(Requirement, requirements or ()):
        if requirement.name not in found and (not requirement.marker or requirement.marker.evaluate({"extra": extra})):
            found.add(requirement.name)
            required_by(importlib.metadata.requires(requirement.name), "", found)
    return found


@functools.cache
def top_paths(name):
    distribution = importlib.metadata.distribution(name)
    files = distribution.read_text("RECORD") or distribution.read_text("top_level.txt")  # conda leaves out some lists.
    tops = {line.partition(",")[0].partition("/")[0] for line in files.splitlines()}
    return {top: distribution.locate_file(top) for top in tops - {"..", "__pycache__"}}


class Install:
    """A venv with `package`, and with links to the packages that its own metadata requires."""

    def __init__(self, package, folder):
        venv.create(folder / "venv", symlinks=True)
        self.folder, self.site = folder, Path(sysconfig.get_path("purelib", "venv", {"base": folder / "venv"}))
        run_python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", self.site, package)
        assert (self.site / "marlenv/py.typed").exists()
        self.add_extra("")

    def add_extra(self, extra):
        (installed,) = importlib.metadata.distributions(name="marlenv", path=[str(self.site)])
        for name in required_by(installed.requires, extra, set()):
            for top, path in top_paths(name).items():
                if not (self.site / top).exists():
                    (self.site / top).symlink_to(path)

    def python(self, *arguments, **variables):
        variables = os.environ | {"PYTHONPATH": "", "NUMBA_CACHE_DIR": ""} | variables
        command = [self.folder / "venv/bin/python", *arguments]
        return subprocess.run(command, cwd=self.folder, env=variables, capture_output=True, text=True)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree as a git repository of its own."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "marlenv", folder / "marlenv", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("LICENSE", "README.md", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, folder)
    for command in ("init", "add .", "-c user.name=test -c user.email= commit -m source"):
        subprocess.run(["git", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder


def test_a_wheel_names_each_missing_package_and_its_twins_need_only_numba_and_no_cache(source, tmp_path):
    run_python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source)
    install = Install(next(tmp_path.glob("*.whl")), tmp_path)
    shutil.copy(ROOT / "examples/custom_env.py", tmp_path)
    code = """
import importlib, marlenv, marlenv.cli.main
print(marlenv.VectorEnv("custom_env:Nim", 2, num_workers=1).rollout(7, break_when_any_done=False).shape)
for attempt in (
    lambda: marlenv.PettingZooEnv("pistonball_v6"),
    lambda: marlenv.PettingZooEnv("fast/pistonball_v6"),
    lambda: marlenv.PettingZooEnv("simple_spread_v4"),
    lambda: marlenv.PettingZooEnv("fast/simple_spread_v4"),
    lambda: marlenv.VectorEnv("custom_env:Nim", 2, num_workers=1, backend="ray"),
    lambda: importlib.import_module("marlenv.interop.torchrl"),
    lambda: importlib.import_module("marlenv.interop.benchmarl"),
):
    try:
        attempt()
    except marlenv.MarlEnvError as error:
        print(str(error).partition("Run: pip install ")[2])
marlenv.cli.main.main(["rollout", "custom_env:Nim", "--video", "out.gif"])
"""
    result = install.python("-c", code)
    packages = [*["'pettingzoo[butterfly]'"] * 2, "mpe2", "numba", "ray", "torchrl", "benchmarl"]
    assert result.stdout.splitlines()[-8:] == ["torch.Size([2, 7])", *packages], result.stderr
    assert "pip install imageio" in result.stderr

    install.add_extra("fast")
    # Permissions do not stop root, but nobody can make a folder where a file is.
    for folder in list((install.site / "marlenv").rglob("__pycache__")):
        shutil.rmtree(folder)
        folder.touch()
    (home := tmp_path / "home").touch()
    code = """
import importlib.util, marlenv
assert not any(map(importlib.util.find_spec, ["chess", "mpe2", "pygame"]))
for task in ("chess", "connect_four", "go", "simple_tag"):
    marlenv.PettingZooEnv(f"fast/{task}")
print(marlenv.PettingZooEnv("fast/tictactoe_v3", seed=0).rollout(9)["player", "action"].tolist())
"""
    result = install.python("-c", code, HOME=str(home), XDG_CACHE_HOME=str(home))
    plain = PettingZooEnv("tictactoe_v3", seed=0).rollout(9)["player", "action"].tolist()
    assert result.stdout.splitlines()[-1:] == [str(plain)], result.stderr


def test_an_install_from_a_git_url_runs_and_with_numba_caches_its_twins(source, tmp_path):
    install = Install(f"git+{source.as_uri()}", tmp_path)
    result = install.python("-m", "marlenv", "check", "fast/tictactoe_v3")
    assert "pip install numba" in result.stderr

    install.add_extra("fast")
    result = install.python("-m", "marlenv", "rollout", "fast/tictactoe_v3", "max_episode_steps=1", "--steps", "5")
    assert "Mean return over 5 episodes" in result.stdout, result.stderr
    assert list((install.site / "marlenv/fast/__pycache__").glob("tictactoe.*.nbi"))
