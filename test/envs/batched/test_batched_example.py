"""examples/batched_race.py, and the command that docs/batched.md gives for its race."""

import re
import runpy

from helpers import ROOT, snippets

from marlenv.cli.main import main

EXAMPLE = ROOT / "examples/batched_race.py"


def test_the_example_gets_the_same_data_from_both_races(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [str(EXAMPLE), "--envs", "50", "--steps", "20"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    output = capsys.readouterr().out
    assert "The data is the same in all 1,000 steps." in output
    assert re.search(r"\d+ times as fast", output)


def test_the_guides_races_agree(tmp_path, capsys):
    for name, page, blocks in (("race", "custom_env", 2), ("batched_race", "batched", 2)):
        code = "".join(code for code, _ in snippets(ROOT / f"docs/{page}.md")[:blocks])
        (tmp_path / f"{name}.py").write_text(code)
    tasks = [f"{tmp_path}/batched_race.py:BatchedRace", "--against", f"{tmp_path}/race.py:Race"]
    assert main(["check", *tasks, "info_spaces={'sprinted_home': bool}"]) == 0
    output = capsys.readouterr().out
    assert "gives the data of" in output
    assert "NOTE" not in output
