import re

import imageio.v3 as imageio
import numpy as np
import pytest
from envs import Dice, InTurn, Move, Together
from gymnasium.spaces import Box, Dict, Discrete, Text
from helpers import run_python

from marlenv.cli.main import main

pytestmark = pytest.mark.oldest


def telling(x):
    print(f"The task got {x!r}.")
    return Together()


def outside():
    return Together(observation_space=Box(1, 9, (2,)))


def unseeded():
    return Together(see=lambda agent, t: np.random.default_rng().random(2))


def nan_observation():
    return Together(see=lambda agent, t: [0, np.nan if t == 3 else 0])


def nan_reward():
    return Together(pay=lambda agent, t: np.nan)


def wrong_shape():
    return Together(see=lambda agent, t: np.zeros(2 - (t == 2)))


def two_objectives(second=2.0):
    env = Together(pay=lambda agent, t: np.array([1.0, second]))
    env.reward_space = lambda agent: Box(0, 9, (2,))
    return env


def nan_objective():
    return two_objectives(np.nan)


class Growing(Together):
    """Gains an action late in a long episode."""

    def __init__(self):
        super().__init__(length=200, see=lambda agent, t: [0, 0])

    def action_space(self, agent):
        return Discrete(3 + (getattr(self, "t", 0) > 150))


def stray_key():
    return Together(observation_space=Dict(a=Discrete(2)), see=lambda agent, t: {"a": 0, "b": 1})


def stray_letter():
    return Together(observation_space=Text(3, charset="ab"), see=lambda agent, t: "abc")


def global_generator():
    return Together(tell=lambda agent, t: {"noise": np.random.random()})


def crashing():
    return Dice(at=2)


def late_infos():
    return Together(
        tell=lambda agent, t: {"end": {"won": True}, "why": "time", "at": np.ones(2)} if t == 4 else {},
        announce=lambda t: {"round": t} if t else {},
    )


class Hoarding(InTurn):
    """Never zeroes the mover's `_cumulative_rewards`."""

    def __init__(self):
        super().__init__([Move({"a_0": 1, "a_1": 1})] * 4)

    def step(self, action):
        mover, owed = self.agent_selection, self._cumulative_rewards[self.agent_selection]
        super().step(action)
        if action is not None:
            self._cumulative_rewards[mover] += owed


class Spawning(Together):
    """Pays on every fourth step of its life, and episodes last four steps, so only a broken-off one shows it."""

    def __init__(self):
        super().__init__(pay=lambda agent, t: self.age % 4 == 0)
        self.age = 0

    def step(self, actions):
        self.age += 1
        return super().step(actions)


def test_list_shows_every_family_without_importing_one():
    code = (
        "import sys; from marlenv.cli.main import main; main(['list']); print({'torch', 'pygame'} & set(sys.modules))"
    )
    output = run_python("-c", code).stdout
    assert all(
        word in output
        for word in ("tictactoe_v3", "pong_v3", "simple_spread_v", "pip install 'pettingzoo[classic]'", "set()")
    )


def test_rollout_prints_keys_returns_and_speed(capsys):
    assert main(["rollout", "envs:Together", "--steps", "30", "length=3"]) == 0
    output = capsys.readouterr().out
    assert re.search(
        r"observation +float32 \[2, 2\].*over 10 episodes.*a_1 +3.000.*30 steps at [\d,]+ steps a second", output, re.S
    )


@pytest.mark.parametrize(
    ("source", "value"),
    [
        *[(word, False) for word in ("no", "FALSE", "Off")],
        *[(word, True) for word in ("Yes", "true", "on")],
        *[(word, None) for word in ("none", "NULL")],
        ("-inf", -np.inf),
        ("10,000", 10000),
        ("1,000,000.5", 1000000.5),
        ("3,4", (3, 4)),
        ("(100,200)", (100, 200)),
        ("[no, Inf]", [False, np.inf]),
        ("'no'", "no"),
        ("acting", "acting"),
        ("on-off", "on-off"),
        ("maps/a.txt", "maps/a.txt"),
    ],
)
def test_a_value_means_what_people_mean_and_is_echoed(source, value, capsys):
    assert main(["check", "test_cli:telling", f"x={source}", "--episodes", "1"]) == 0
    output = capsys.readouterr().out
    assert f"Arguments: x={value!r}\n" in output
    assert f"The task got {value!r}.\n" in output


@pytest.mark.parametrize(("steps", "line"), [("3", r"a_1 +3.000 +6.000\n"), ("9", r"a_1 +4.000 +8.000\n")])
def test_rollout_prints_each_part_of_a_vector_return(steps, line, capsys):
    assert main(["rollout", "test_cli:two_objectives", "--steps", steps]) == 0
    assert re.search(line, capsys.readouterr().out)


def test_a_long_rollout_shows_its_progress(capsys):
    assert main(["rollout", "envs:Dice", "delay=0.1", "--steps", "12"]) == 0
    assert re.search(r"100%.* 12/12", capsys.readouterr().err)


def test_video(tmp_path):
    assert main(["rollout", "simple_spread", "--steps", "4", "--video", str(tmp_path / "x.gif")]) == 0
    # Five frames, of which a GIF merges the first two: nothing has moved yet.
    assert imageio.imread(tmp_path / "x.gif").shape[:3] == (4, 350, 350)


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        (["rollout", "tictactoe_v2"], "tictactoe_v3"),
        (["check", "tictactoe_v3", "oops"], "NAME=VALUE"),
        (["check", "tictactoe_v3", "--seed", "-1"], "seed"),
        (["check", "envs:Dice", "device=cpu", "length=1", "task_kwargs={'length': 2}"], "Give each once"),
        (["rollout", "./envs:Dice"], "file.py:Dice"),
        (["rollout", "envs:Dice", "task_kwargs=3"], "must be a dict"),
        (["check", "envs:Dice", "task_kwargs=3"], "must be a dict"),
        (["rollout", "envs:Dice", "task=easy"], "task_kwargs="),
        (["rollout", "envs:Dice", "length=1,500"], "1500 or (1,500)"),
        (["rollout", "envs:Dice", "length=1", "length=2"], "twice"),
        (["check", "envs:Dice", "parallel='no'"], "True, False or None"),
        (["rollout", "tictactoe_v3", "--video", "x.avi"], ".gif"),
        (["rollout", "test_cli:outside", "--video", "x.gif"], "takes render_mode="),
    ],
)
def test_a_bad_command_gets_one_line(words, hint, capsys):
    assert main(words) == 2
    assert hint in (error := capsys.readouterr().err)
    assert error.count("\n") == 1


@pytest.mark.parametrize("task", ["tictactoe_v3", "simple_tag", "hanabi_v5", "envs:knockout", "envs:Dice"])
def test_check_passes_a_sound_env(task, capsys):
    assert main(["check", task]) == 0
    assert "no faults" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("outside", "'a_0' is outside its space: 0 is not in [1, 9]"),
        ("unseeded", "Seeds do not repeat"),
        ("nan_observation", "At step 3 with seed 0: the observation of 'a_0' holds NaN"),
        ("nan_reward", "reward of 'a_0' is NaN"),
        ("nan_objective", "reward of 'a_0' is NaN"),
        ("Growing", "action space"),
        ("wrong_shape", "observed shape (1,)"),
        ("stray_key", "has the keys ['b']"),
        ("stray_letter", "has the characters ['c']"),
        ("crashing", "the dice fell off"),
        ("Hoarding", "_cumulative_rewards"),
        ("Spawning", "snapshots of this env cannot be trusted"),
    ],
)
def test_check_finds_a_fault(name, words, capsys):
    assert main(["check", f"{__file__}:{name}"]) == 1
    output = capsys.readouterr().out
    assert words in output
    assert "1 fault in" in output


def test_check_notes_the_use_of_a_global_generator(capsys):
    for task, noted in (("test_cli:global_generator", True), ("envs:Dice", False)):
        assert main(["check", task]) == 0
        assert ("global random generator" in capsys.readouterr().out) == noted


class Forgetful(Dice):
    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(seed)
        return super().reset(seed, options)


@pytest.mark.parametrize("words", [[], ["reseed=false"]], ids=str)
def test_check_notes_a_forgotten_generator_only_where_resets_have_no_seed(words, capsys):
    assert main(["check", "test_cli:Forgetful", *words]) == 0
    assert ("forgets the env's generator" in capsys.readouterr().out) == bool(words)


def test_the_info_spaces_that_check_prints_end_the_note(capsys):
    assert main(["check", "test_cli:late_infos"]) == 0
    declaration = re.search(r"info_spaces=\{.*", capsys.readouterr().out)[0]
    assert main(["check", "test_cli:late_infos", declaration]) == 0
    assert "NOTE" not in capsys.readouterr().out
