"""`marlenv check` on envs that call `sys.exit`, and on envs that are allowed but odd, of every kind."""

import sys

import numpy as np
import pytest
from envs import InTurn, Move, Together
from gymnasium.spaces import Box, Discrete

from marlenv import BatchedEnv
from marlenv.cli.main import main

KINDS = ["parallel", "aec", "batched", "batched_in_turn"]


class Clock(BatchedEnv):
    """The batched form of `game`."""

    def __init__(self, turn_based, pay, length, stuck_at, last_view):
        self.turn_based, self.pay, self.length = turn_based, pay, length
        self.stuck_at, self.last_view = stuck_at, last_view
        declared = {"arrays": {"t": 0}, "turn_based": turn_based, "has_action_mask": True}
        super().__init__(["a_0", "a_1"], Box(0, 9, (2,)), Discrete(3), **declared)

    def reset(self, ids, options):
        self.t[ids], self.observation[ids] = 0, 1

    def step(self, ids):
        self.t[ids] += 1
        t = self.t[ids]
        self.observation[ids] = np.array([view(now, self.length, self.last_view) or [0, 0] for now in t])[:, None]
        self.action_mask[ids] = (t != self.stuck_at)[:, None, None]
        self.reward[ids], self.truncated[ids] = self.pay, t[:, None] == self.length
        if self.turn_based:
            self.turn[ids] = t % 2


def view(t, length, last_view):
    return {"own": [t + 1] * 2, "old": [t] * 2, "zeros": [0, 0], "missing": None}[last_view if t == length else "own"]


def game(kind, pay=1.0, length=4, stuck_at=-1, last_view="own", exits=None):
    """Two agents see the time, and are truncated at `length`. It calls `sys.exit` in the method `exits`."""
    stage = {
        "see": lambda agent, t: view(t, length, last_view),
        "tell": lambda agent, t: {"action_mask": [t != stuck_at] * 3},
    }
    if exits == "build":
        sys.exit()
    if kind == "parallel":
        env = Together(length=length, pay=lambda agent, t: pay, **stage)
    elif kind == "aec":
        env = InTurn([Move({"a_0": pay})] * length, **stage)
    else:
        env = Clock(kind == "batched_in_turn", pay, length, stuck_at, last_view)
    if exits:
        env.__class__ = type("Quitter", (type(env),), {exits: lambda *args, **kwargs: sys.exit()})
    return env


def run(command, kind, *words):
    return main([command, "test_cli_oddities:game", f"kind={kind}", *words])


@pytest.mark.parametrize("kind", ["parallel", "aec", "batched"])
@pytest.mark.parametrize("place", ["build", "reset", "step", "close"])
def test_an_exit_is_a_fault(kind, place, capsys):
    assert run("check", kind, f"exits={place}") == 1
    output = capsys.readouterr().out
    assert "called sys.exit()" in output
    assert "1 fault in" in output


@pytest.mark.parametrize("kind", ["parallel", "batched"])
def test_an_exit_in_close_hides_no_other_fault(kind, capsys):
    assert run("check", kind, "exits=close", "pay=nan") == 1
    output = capsys.readouterr().out
    assert "is NaN" in output
    assert "2 faults in" in output


def test_a_rollout_that_the_env_exits_is_no_success(capsys):
    assert run("rollout", "parallel", "exits=step") == 1
    assert "called sys.exit()" in capsys.readouterr().err


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("pay=0", "Every reward was 0"),
        ("length=1", "Every episode was truncated on its first step"),
        ("stuck_at=2", "At step 2 with seed"),
        ("last_view=missing", "last observation"),
        ("last_view=zeros", "last observation is all zeros"),
        ("last_view=old", "last observation is the one from the step before"),
    ],
)
def test_an_oddity_gets_one_note(kind, setting, words, capsys):
    assert run("check", kind, setting) == 0
    output = capsys.readouterr().out
    assert words in output
    assert output.count("NOTE") == 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("words", [[], ["--steps", "1"], ["stuck_at=4"], ["observe=acting"]], ids=str)
def test_a_plain_game_gets_no_note(kind, words, capsys):
    assert run("check", kind, *words) == 0
    assert "NOTE" not in capsys.readouterr().out


@pytest.mark.parametrize(
    "words",
    [
        ["batched_envs:Sticks", "sticks=1"],
        ["test_cli_oddities:sitting_out"],
    ],
)
def test_a_game_of_one_move_and_an_agent_that_sits_out_get_no_note(words, capsys):
    assert main(["check", *words]) == 0
    assert "NOTE" not in capsys.readouterr().out


def sitting_out():
    env = Together(see=lambda agent, t: None if (agent, t) == ("a_1", 2) else [t + 1] * 2)
    env.step = lambda actions: Together.step(env, dict.fromkeys(env.agents, 0))
    return env
