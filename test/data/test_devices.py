"""Runs the checks in `on_device`. Each file needs a process of its own, since torch cannot forget a device."""

from pathlib import Path

import pytest
from helpers import ROOT, run_python

pytestmark = pytest.mark.slow

FOLDER = Path(__file__).parent / "on_device"


@pytest.mark.parametrize("checks", ["with_float64", "without_float64"])
def test_an_emulated_device_gives_the_results_of_the_cpu(checks):
    result = run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", FOLDER / f"{checks}.py", check=False, cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr
