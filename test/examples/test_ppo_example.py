"""`examples/ppo.py`, trained just long enough that broken learning would show. It runs in this process where it can."""

import importlib
import json
import re
import subprocess
import sys

import imageio.v3 as imageio
import pytest
import torch
from helpers import ROOT, assert_snippets_print_what_is_shown, eventually, python_env
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

pytestmark = pytest.mark.slow

RELAY = f"{ROOT}/test/support/ppo_envs.py:Relay"


@pytest.fixture
def train(monkeypatch, capsys, tmp_path):
    """Runs the script, and returns its lines."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    threads = torch.get_num_threads()

    def run(*words, out=tmp_path):
        importlib.import_module("ppo").main([*map(str, words), "--out", str(out)])
        return capsys.readouterr().out.splitlines()

    yield run
    torch.set_num_threads(threads)


def logged(folder, tag):
    return [(event.step, event.value) for event in EventAccumulator(str(folder)).Reload().Scalars(tag)]


def test_groups_with_any_spaces_and_scales_learn_and_a_late_reward_counts(train):
    *_, film, last = train(RELAY, "--frames", 6000)
    trained, random = json.loads(last)["trained"], json.loads(last)["random"]
    assert random == pytest.approx({"scout": 0.001 * (1 / 3 + 1 / 2), "pilot": -2000}, rel=0.1)
    assert trained["scout"] > 0.0019
    assert trained["pilot"] > -600
    assert film.startswith("No film")


def test_tictactoe_is_scored_against_random_play_as_the_game_tree_says_and_is_filmed(train, tmp_path, capsys):
    result = json.loads(train("fast/tictactoe_v3", "on_failure=restart", "--frames", 30_000)[-1])
    assert result["random"]["player"] == 0
    assert result["trained"]["player"] > 0.5
    assert 5 < len(imageio.imread(tmp_path / "episode.gif", index=None)) <= 10
    assert len(logged(tmp_path, "evaluation/player")) == 5
    importlib.import_module("judges").judge_run(tmp_path)
    as_x, as_o = map(float, re.findall(r"random play (\S+)", capsys.readouterr().out))
    assert result["trained"]["player"] == pytest.approx((as_x + as_o) / 2, abs=0.08)


def test_the_manuals_script_loads_a_run_and_it_beats_random_play(train, tmp_path):
    train("fast/tictactoe_v3", "--frames", 30_000, out=tmp_path / "results/tictactoe")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    assert_snippets_print_what_is_shown(ROOT / "docs/examples.md", tmp_path, needs="run")


def test_a_run_whose_env_now_has_other_spaces_is_refused(train, tmp_path):
    train(RELAY, "--frames", 256)
    saved = torch.load(tmp_path / "run.pt")
    saved["run"]["task"] = "fast/tictactoe_v3"
    torch.save(saved, tmp_path / "run.pt")
    with pytest.raises(SystemExit, match="do not fit the env's spaces"):
        train("fast/tictactoe_v3", "--frames", 256)


def test_a_central_critic_trains_a_team_that_is_scored_together(train):
    first, *_, last = train("fast/simple_spread_v4", "N=2", "max_cycles=10", "--central-critic", "--frames", 20_000)
    assert "together" in first
    assert json.loads(last)["trained"]["agent"] > json.loads(last)["random"]["agent"] + 1


def test_a_recurrent_league_learns_to_recall_and_goes_on_exactly_after_a_kill(train, tmp_path):
    words = [f"{ROOT}/examples/recall.py:Recall", "--recurrent", "--league", "--frames", "16000"]
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    command = [sys.executable, ROOT / "examples/ppo.py", *words, "--out", killed]
    with subprocess.Popen(command, env=python_env(), stderr=subprocess.DEVNULL) as process:
        has_saved = eventually((killed / "run.pt").exists, seconds=200)
        process.kill()
    assert has_saved
    expected, resumed = train(*words, out=whole), train(*words, out=killed)
    done, batches = map(int, re.search(r"from batch (\d+) of (\d+)", "".join(resumed)).groups())
    assert 0 < done < batches
    assert resumed[-1] == expected[-1]
    assert json.loads(expected[-1])["trained"]["player"] > 0.6  # Without memory it is 0.25.
    torch.testing.assert_close(*(torch.load(out / "run.pt")["networks"] for out in (whole, killed)), rtol=0, atol=0)
    assert logged(killed, "entropy/player") == logged(whole, "entropy/player")
    with pytest.raises(SystemExit, match=r"holds a run with \{'seed': 0\}"):
        train(*words, "--seed", 1, out=whole)


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ([RELAY.replace("Relay", "Unbounded")], "actions of 'pilot' are unbounded"),
        ([RELAY.replace("Relay", "Switches")], "actions of 'scout' are MultiBinary"),
        ([RELAY, "--central-critic"], "state"),
        (["no_such_task"], "no_such_task"),
    ],
)
def test_what_cannot_be_trained_is_refused(train, tmp_path, words, reason):
    with pytest.raises(SystemExit, match=f"cannot train this: .*{reason}"):
        train(*words)
    assert not any(tmp_path.iterdir())
