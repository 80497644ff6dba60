"""The example that needs lbforaging, trained just long enough that broken learning would show."""

import os
import re

import pytest
from helpers import ROOT, run_python

pytestmark = pytest.mark.gym

if not os.environ.get("MARLENV_LOOPBACK"):
    pytest.skip("lbforaging is run only under test/loopback", allow_module_level=True)
pytest.importorskip("lbforaging")


def test_vdn_soon_loads_most_of_the_food(tmp_path):
    output = run_python(ROOT / "examples/vdn_foraging.py", "--frames", 48_000, "--episodes", 50, cwd=tmp_path).stdout
    trained, random = map(float, re.search(r"VDN (\S+), random (\S+)", output).groups())
    assert random < 0.05
    assert 0.5 < trained <= 1
    assert (tmp_path / "results/vdn_foraging_0.png").stat().st_size > 0
