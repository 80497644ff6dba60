"""`marlenv rollout` with a policy, and the film of a twin."""

import re

import pytest

from marlenv.cli.main import main

POLICIES = """
import torch
from marlenv import League

def lowest(players):
    return players.set("action", players["action_mask"].int().argmax(-1))

class Careful(torch.nn.Module):
    def forward(self, td):
        assert not self.training and not torch.is_grad_enabled()
        return td.set("player", lowest(td["player"]))

by_group, league, module = {"player": lowest}, League(lowest), Careful()
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "mine.py").write_text(POLICIES)
    return tmp_path / "mine.py"


@pytest.mark.parametrize(("name", "envs"), [("by_group", 1), ("league", 2), ("module", 1)])
def test_a_policy_plays(name, envs, file, capsys):
    assert main(["rollout", "tictactoe_v3", "--steps=21", f"--envs={envs}", f"--policy={file}:{name}"]) == 0
    # The first player wins on the seventh move, with 2, 4 and 6.
    assert re.search(rf"over {3 * envs} episodes:\s+player_1 +1.000\s+player_2 +-1.000", capsys.readouterr().out)


@pytest.mark.parametrize(("ending", "hint"), [(":Careful", "is a class"), (":nobody", "lowest"), ("", "--policy")])
def test_a_bad_policy_is_refused(ending, hint, file, capsys):
    assert main(["rollout", "tictactoe_v3", f"--policy={file}{ending}"]) == 2
    assert hint in capsys.readouterr().err


def test_a_twins_film_is_that_of_its_task(file, tmp_path):
    films = {"fast/tictactoe": tmp_path / "twin.gif", "tictactoe_v3": tmp_path / "plain.gif"}
    for task, film in films.items():
        assert (
            main(["rollout", task, "screen_height=100", "--steps=8", f"--video={film}", f"--policy={file}:league"]) == 0
        )
    assert len({film.read_bytes() for film in films.values()}) == 1
