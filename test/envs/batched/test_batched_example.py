"""examples/batched_race.py, and the command that docs/custom_env.md gives for its race."""

import re
import runpy

import pytest
from helpers import ROOT, snippets

from marlenv.cli.main import main

EXAMPLE = ROOT / "examples/batched_race.py"


def test_the_example_gets_the_same_data_from_both_races(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [str(EXAMPLE), "--envs", "50", "--steps", "20"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    output = capsys.readouterr().out
    assert "The data is the same in all 1,000 steps." in output
    assert re.search(r"\d+ times as fast", output)


@pytest.mark.slow
def test_the_guides_races_agree(tmp_path, capsys):
    file = tmp_path / "race.py"
    file.write_text("".join(code for code, _ in snippets(ROOT / "docs/custom_env.md") if "print" not in code))
    assert main(["check", f"{file}:BatchedRace", "--against", f"{file}:Race"]) == 0
    output = capsys.readouterr().out
    assert "gives the data of" in output
    assert "NOTE" not in output
