"""The command line with batched envs and twins, and `check --against`."""

import itertools
import re

import imageio.v3
import pytest
from batched_envs import Frail
from envs import Together
from helpers import run_python

from marlenv import PettingZooEnv
from marlenv.cli.main import main

PLAIN, INFOS = "batched_envs:PlainRace", "info_spaces={'sprinted_home': bool}"


@pytest.fixture
def briefly(monkeypatch):
    """Tasks that agree would be played for seconds."""
    monkeypatch.setattr("marlenv.cli.against._SECONDS", 0.0)


def jackpot():
    """Pays more once, after 300 steps, which two episodes and 100 steps do not reach."""
    steps = itertools.count()
    return Together(pay=lambda agent, t: 1.0 + (next(steps) == 600))


@pytest.mark.parametrize("task", ["batched_envs:Race", "batched_envs:Sticks", "faulty_batched:KeepsScratch"])
def test_check_passes_a_sound_batched_env(task, capsys):
    assert main(["check", task]) == 0
    assert re.fullmatch(rf"{task}: no faults in \d+ random steps.\n", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("ResetsEveryone", "reset changed rows of self.action_mask that are not in ids"),
        ("StepsEveryone", "step changed rows of self."),
        ("PaysByRank", "depends on the other envs"),
        ("SortsIds", "depends on the other envs"),
        ("SharesAGenerator", "one generator, self.wind"),
        ("UsesNumpysGenerator", "one generator, a global one"),
        ("HidesAToll", "outside its arrays (look at self.toll)"),
        ("NeverGoesBack", "Seeds do not repeat"),
        ("HalvesSquares", ".5 to self.squares, but its dtype int64"),
        ("Overshoots", "outside its space: 6 is not in [0, 5]"),
        ("SwapsEnvsAndAgents", "self.reward is float64 of shape (5, 2)"),
        ("Stated", "self.state is None unless"),
    ],
)
def test_check_finds_a_fault_of_a_batched_env(name, words, capsys):
    assert main(["check", f"faulty_batched:{name}"]) == 1
    output = capsys.readouterr().out
    assert words in output
    assert "1 fault in" in output


@pytest.mark.parametrize(
    "words",
    [
        ["batched_envs:Race", "--against", PLAIN, INFOS],
        [PLAIN, "--against", "batched_envs:Race", INFOS, "done_on_any=yes"],
        ["envs:Dice", "--against", "envs:Dice", "length=3"],
        ["fast/tictactoe_v3", "--against", "tictactoe_v3", "--episodes", "2"],
    ],
)
@pytest.mark.usefixtures("briefly")
def test_equal_tasks_agree(words, capsys):
    assert main(["check", *words]) == 0
    output = capsys.readouterr().out
    assert int(re.search(r"gives the data of \S+ in (\d+) episodes", output)[1]) > 15
    assert "NOTE" not in output


@pytest.mark.parametrize(
    ("task", "pattern"),
    [
        (
            "faulty_batched:Fines",
            r"after step 1 of episode 0 with seed 3, in \('runner', 'reward'\) of 'runner_1':\s+"
            r"faulty_batched:Fines: -1.5\s+batched_envs:PlainRace: -1.0\s+The actions .*'runner_1': 2}",
        ),
        ("faulty_batched:SkipsADraw", r"of episode 1 with seed \d, in \('runner', 'observation', 'square'\)"),
        ("envs:Dice", r"The agents differ:\s+envs:Dice: {'a': "),
    ],
)
def test_against_shows_the_first_difference(task, pattern, capsys):
    assert main(["check", task, "--against", PLAIN, f"reseed={'SkipsADraw' not in task}"]) == 1
    output = capsys.readouterr().out
    assert re.search(pattern, output), output
    assert "gives the data" not in output


def test_against_plays_on_until_a_rare_rule_shows(capsys):
    assert main(["check", "envs:Together", "--against", "test_cli_batched:jackpot"]) == 1
    assert "after step 0 of episode 75 with seed 0, in ('a', 'reward')" in capsys.readouterr().out


def test_against_shows_a_difference_in_shape(capsys):
    assert main(["check", "test_cli:two_objectives", "--against", "envs:Together"]) == 1
    assert re.search(r"in \('a', 'reward'\):.*float32 \[2, 2\].*float32 \[2, 1\]", capsys.readouterr().out, re.S)


@pytest.mark.usefixtures("briefly")
def test_rounding_and_an_info_that_one_task_lacks_are_notes(capsys):
    assert main(["check", "faulty_batched:rounds", "--against", "faulty_batched:without_infos"]) == 0
    output = capsys.readouterr().out
    assert "round ('runner', 'reward') differently" in output
    assert "Only faulty_batched:rounds has ('runner', 'info', 'sprinted_home')" in output


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        (["check", "batched_envs:Race", "probe_steps=3"], "probe_steps"),
        (["check", "batched_envs:Race", "--aec"], "simultaneous"),
        (["check", "batched_envs:Race", "--against", "tictactoe_v2"], "tictactoe_v3"),
        (["rollout", "batched_envs:Race", "--envs", "0"], "--envs"),
        (["rollout", "batched_envs:Race", "--envs", "2", "--video", "x.gif"], "one env"),
    ],
)
def test_a_bad_command_gets_one_line(words, hint, capsys):
    assert main(words) == 2
    assert hint in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "pattern"),
    [
        (["batched_envs:Sticks", "sticks=1", "--steps", "7"], r"over 7 episodes.*_0 +1.000.*_1 +-1.000\n7 steps"),
        (["batched_envs:Sticks", "sticks=1", "--steps", "7", "--envs", "9"], r"over 63 episodes.*-1.000\n63 steps"),
        (["envs:Together", "--steps", "3", "--envs", "4"], r"4 envs.*so far.*a_1 +3.000\n12 steps"),
    ],
)
def test_rollout_counts_the_steps_of_all_envs(words, pattern, capsys):
    assert main(["rollout", *words]) == 0
    assert re.search(pattern, capsys.readouterr().out, re.S)


def test_a_batched_env_is_filmed_without_a_render_mode(tmp_path):
    assert main(["rollout", "batched_envs:Frail", "--steps", "2", "--video", str(tmp_path / "race.gif")]) == 0
    frames = imageio.v3.imread(tmp_path / "race.gif", index=None)
    env = PettingZooEnv(Frail, seed=0)
    env.rollout(2)
    assert (frames[-1] == env.render()).all()


def test_list_shows_the_twins_without_importing_numba():
    code = "import sys; from marlenv.cli.main import main; main(['list']); assert 'numba' not in sys.modules"
    output = run_python("-c", code).stdout
    assert re.search(r"\n  tictactoe_v3 +fast/tictactoe_v3\n", output)
    assert re.search(r"\n  multiwalker_v\d+\n", output)


OUTSIDE = """
from batched_envs import Clock

class Outside(Clock):
    def reset(self, ids, options):
        super().reset(ids, options)
        vars(self).setdefault("totals", {}).update(dict.fromkeys(ids.tolist(), 0))

    def step(self, ids):
        super().step(ids)
        for env in ids.tolist():
            self.totals[env] += 1 + self.action[env, 0]
            self.reward[env] = self.totals[env]
"""


def test_state_outside_the_arrays_is_no_fault_if_the_env_declares_it(tmp_path, capsys):
    (tmp_path / "outside.py").write_text(OUTSIDE)
    assert main(["check", f"{tmp_path}/outside.py:Outside"]) == 1
    assert "restorable=False" in capsys.readouterr().out
    assert main(["check", f"{tmp_path}/outside.py:Outside", "restorable=False"]) == 0


def test_a_late_reward_gets_a_note(capsys):
    assert main(["check", "faulty_batched:PaysLate"]) == 0
    assert "was paid after it finished" in capsys.readouterr().out
