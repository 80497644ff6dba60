"""Each example, trained just long enough that broken learning would show."""

import re

import imageio.v3 as imageio
import pytest
from helpers import ROOT, run_python

pytestmark = pytest.mark.slow


def run(name, folder, *arguments):
    return run_python(ROOT / "examples" / f"{name}.py", *arguments, cwd=folder).stdout


def numbers(pattern, text):
    """For each match of `pattern`, the numbers that stand where it has a `#`."""
    return [list(map(float, found.groups())) for found in re.finditer(pattern.replace("#", r"(-?[\d.]+)"), text)]


def test_both_groups_of_tag_soon_beat_random_play(tmp_path):
    output = run("ppo_vs_dqn_tag", tmp_path, "--frames", 76_800, "--episodes", 400)
    chasers, runner = numbers("opponents: #, where a random policy gets #", output)
    assert chasers[0] > chasers[1] + 4
    assert runner[0] > runner[1] + 4
    assert imageio.imread(tmp_path / "results/ppo_vs_dqn_tag_0.png").std() > 0


def test_the_pistons_soon_beat_random_play(tmp_path):
    output = run("pixels_pistonball", tmp_path, "--pistons", 10, "--frames", 2048, "--episodes", 16, "--workers", 0)
    [[trained, random]] = numbers("PPO #, random #", output)
    assert trained > random + 25
    assert len(imageio.imread(tmp_path / "results/pixels_pistonball_0.gif", index=None)) > 5


def test_the_search_wins_every_one_of_a_few_games(tmp_path):
    assert "won 16 of 16" in run("search_connect_four", tmp_path, "--games", 16)


def test_maskable_ppo_improves_against_random_moves_and_meets_its_match_in_itself(tmp_path):
    output = run("sb3_tictactoe", tmp_path, "--steps", 2048, "--episodes", 100)
    against_random, against_itself = numbers("# before, # after", output)
    assert against_random[1] > against_random[0] + 0.2
    assert against_itself[0] < against_random[1] - 0.1  # What it has learnt makes its copy the harder opponent.


def test_the_expert_always_wins_at_nim_and_nim_passes_the_check(tmp_path):
    assert "as an expert, the first player wins 100%" in run("custom_env", tmp_path)
    assert "no faults" in run_python("-m", "marlenv", "check", "examples/custom_env.py:Nim", cwd=ROOT).stdout


def test_many_envs(tmp_path):
    together, by_id, apart, killed = run("many_envs", tmp_path).splitlines()
    assert "16 episodes" in together
    assert "[0, 0, 1, 0, 0, 1, 0, 0]" in by_id
    assert str([30] * 8) in apart
    assert "envs [4, 5, 6, 7] started over" in killed
