"""The package as users get it: installed outside the checkout, beside nothing but what it requires."""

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


def required_by(name, found):
    for requirement in map(Requirement, importlib.metadata.requires(name) or ()):
        if requirement.name not in found and (not requirement.marker or requirement.marker.evaluate({"extra": ""})):
            found.add(requirement.name)
            required_by(requirement.name, found)
    return found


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


def install(package, folder):
    """A venv with `package` and links to the packages that it requires. Returns a way to run Python there."""
    venv.create(folder / "venv", symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder / "venv"}))
    run_python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, package)
    for distribution in map(importlib.metadata.distribution, required_by("marlenv", set())):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(distribution.locate_file(top))
    assert (site / "marlenv/py.typed").exists()
    settings = {"cwd": folder, "env": os.environ | {"PYTHONPATH": ""}, "capture_output": True, "text": True}
    return lambda *arguments: subprocess.run([folder / "venv/bin/python", *arguments], **settings)


def test_a_wheel_wraps_a_users_env_and_names_each_missing_package(source, tmp_path):
    run_python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source)
    python = install(next(tmp_path.glob("*.whl")), tmp_path)
    shutil.copy(ROOT / "examples/custom_env.py", tmp_path)
    code = """
import importlib, marlenv, marlenv.cli.main
print(marlenv.VectorEnv("custom_env:Nim", 2, num_workers=1).rollout(7, break_when_any_done=False).shape)
for attempt in (
    lambda: marlenv.PettingZooEnv("pistonball_v6"),
    lambda: marlenv.PettingZooEnv("simple_spread_v4"),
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
    result = python("-c", code)
    expected = ["torch.Size([2, 7])", "'pettingzoo[butterfly]'", "mpe2", "ray", "torchrl", "benchmarl"]
    assert result.stdout.splitlines()[-6:] == expected, result.stderr
    assert "pip install imageio" in result.stderr


def test_an_install_from_a_git_url_runs(source, tmp_path):
    python = install(f"git+{source.as_uri()}", tmp_path)
    result = python("-m", "marlenv", "rollout", f"{ROOT / 'examples/custom_env.py'}:Nim", "sticks=1", "--steps", "5")
    assert "Mean return over 5 episodes" in result.stdout, result.stderr
