"""The AlphaZero example: its search against the exact values of tic-tac-toe, and a short training."""

import functools
import importlib
import re

import pytest
import torch
from helpers import ROOT, run_python

from marlenv import VectorEnv

pytestmark = pytest.mark.slow

LINES = [{0, 1, 2}, {3, 4, 5}, {6, 7, 8}, {0, 3, 6}, {1, 4, 7}, {2, 5, 8}, {0, 4, 8}, {2, 4, 6}]


@functools.cache
def worth(mine, theirs):
    """Each free square's outcome under perfect play, for the player to move."""

    def after(square):
        if any(line <= mine | {square} for line in LINES):
            return 1
        return -max(worth(theirs, mine | {square}).values(), default=0)

    return {square: after(square) for square in range(9) if square not in mine | theirs}


def clueless(board):
    return torch.zeros(len(board), 9), torch.zeros(len(board))


@pytest.mark.parametrize("pieces", [3, 4])
def test_the_search_proves_the_exact_values_of_tictactoe(pieces, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    search = importlib.import_module("alphazero_connect_four").Search("fast/tictactoe_v3", clueless, 48, 1000)
    env = VectorEnv("fast/tictactoe_v3", 48, observe="acting", seed=0)
    players = env.rollout(pieces)["next", "player"][:, -1]
    _, visits, values, exact = search(env.snapshot())
    outcomes = set()
    for game, board in enumerate(players["observation", "observation"][players["mask"]]):
        truth = worth(*(frozenset(plane.nonzero().flatten().tolist()) for plane in board.flatten(0, 1).T))
        proved = {square: values[game, square].item() for square in exact[game].nonzero().flatten().tolist()}
        assert set(visits[game].nonzero().flatten().tolist()) <= truth.keys()
        assert proved.items() <= truth.items()
        assert max(proved.values()) == max(truth.values())
        outcomes |= set(proved.values())
    assert outcomes == {-1, 0, 1}


def test_the_search_soon_beats_its_own_network_in_a_tournament(tmp_path):
    arguments = ("--frames", 12_288, "--simulations", 8, "--final-simulations", 32, "--episodes", 40)
    output = run_python(ROOT / "examples/alphazero_connect_four.py", *arguments, cwd=tmp_path).stdout
    searching, unaided, against_itself = map(float, re.findall(r" (\d\.\d{3})\b", output))
    assert against_itself > 0.8
    assert searching > unaided
    assert (tmp_path / "results/alphazero_connect_four_0.png").exists()
