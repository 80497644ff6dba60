"""Each example, run for a moment."""

import re
from fractions import Fraction

import imageio.v3 as imageio
from helpers import ROOT, run_python


def run(name, folder, *arguments):
    return run_python(ROOT / "examples" / f"{name}.py", *arguments, cwd=folder).stdout


def numbers(pattern, text):
    return [[float(number) for number in found] for found in re.findall(pattern.replace("#", r"(-?[\d.]+)"), text)]


def test_selfplay_soon_beats_what_random_play_gets(tmp_path):
    output = run("selfplay_tictactoe", tmp_path, "--frames", 32_768)
    as_x, as_o = map(Fraction, re.findall(r"= (\S+) \(best", output))
    random_x = Fraction(737, 1260) - Fraction(121, 420)
    assert random_x + Fraction(1, 4) < as_x <= Fraction(191, 192)
    assert -random_x + Fraction(1, 4) < as_o <= Fraction(874, 945)
    assert imageio.imread(tmp_path / "results/selfplay_tictactoe_0.png").std() > 0


def test_mappo_reports_the_random_baseline_and_films_three_episodes(tmp_path):
    output = run("mappo_spread", tmp_path, "--frames", 3200, "--episodes", 40)
    [[trained, random]] = numbers("MAPPO #, random #", output)
    assert -31 < random < -22
    assert -100 < trained < 0
    assert len(imageio.imread(tmp_path / "results/mappo_spread_0.gif", index=None)) > 25


def test_each_group_of_tag_is_judged_by_its_own_rewards(tmp_path):
    output = run("ppo_vs_dqn_tag", tmp_path, "--frames", 3200, "--episodes", 40)
    chasers, runner = numbers("opponents: #, where a random policy gets #", output)
    assert min(chasers) > 0 > max(runner)
    assert imageio.imread(tmp_path / "results/ppo_vs_dqn_tag_0.png").std() > 0


def test_maskable_ppo_improves_against_random_moves(tmp_path):
    output = run("sb3_tictactoe", tmp_path, "--steps", 2048, "--episodes", 200)
    against_random, against_itself = numbers("# before, # after", output)
    assert against_random[1] > against_random[0] + 0.2
    assert all(-1 <= mean <= 1 for mean in against_itself)


def test_the_expert_always_wins_at_nim_and_nim_passes_the_check(tmp_path):
    assert "as an expert, the first player wins 100%" in run("custom_env", tmp_path)
    assert "no faults" in run_python("-m", "marlenv", "check", "examples/custom_env.py:Nim", cwd=ROOT).stdout


def test_many_envs(tmp_path):
    together, by_id, apart, killed = run("many_envs", tmp_path).splitlines()
    assert "16 episodes" in together
    assert "[0, 0, 1, 0, 0, 1, 0, 0]" in by_id
    assert str([30] * 8) in apart
    assert "envs [4, 5, 6, 7] started over" in killed
