"""RLlib's example envs. `make test-rllib` runs these."""

import os
import random

import pytest
from helpers import ROOT, assert_snippets_print_what_is_shown
from other_apis import assert_equals_own_loop, rllib_loop

from marlenv import PettingZooEnv
from marlenv.cli.main import main

if not os.environ.get("MARLENV_LOOPBACK"):
    pytest.skip("RLlib is imported only under test/loopback", allow_module_level=True)
pytest.importorskip("tree")  # It comes with ray[rllib].

from ray.rllib.examples.envs.classes import multi_agent
from ray.rllib.examples.envs.classes.multi_agent.double_row_corridor_env import DoubleRowCorridorEnv
from ray.rllib.examples.envs.classes.multi_agent.rock_paper_scissors import RockPaperScissors
from ray.rllib.examples.envs.classes.multi_agent.tic_tac_toe import TicTacToe


class SeededTicTacToe(TicTacToe):
    """The example draws who begins from Python's global generator."""

    def reset(self, *, seed=None, options=None):
        self.count = self.count + 1 if seed is None else seed
        random.seed(self.count)
        return super().reset()


CASES = {
    "turns": (SeededTicTacToe, {}),
    "dicts of spaces": (RockPaperScissors, {"sheldon_cooper_mode": True}),
    "ends at different times": (multi_agent.MultiAgentCartPole, {"num_agents": 3}),
    "methods for spaces": (DoubleRowCorridorEnv, {"length": 3}),
    "a shared space and a latecomer": (multi_agent.GuessTheNumberGame, {"max_steps": 4}),
    "a set of ids": (multi_agent.TwoStepGame, {}),
}


@pytest.mark.parametrize(("kind", "config"), CASES.values(), ids=CASES)
def test_the_data_equals_the_envs_own_loop(kind, config):
    assert assert_equals_own_loop(kind, lambda: kind(config), rllib_loop, 150, **_argument(kind, config))


@pytest.mark.parametrize("case", ["turns", "ends at different times"])
def test_workers_give_the_same(case):
    kind, config = CASES[case]
    assert assert_equals_own_loop(kind, lambda: kind(config), rllib_loop, 80, 1, config=config)


def test_grouped_agents_have_dict_spaces_of_tuples():
    data = PettingZooEnv(multi_agent.TwoStepGameWithGroupedAgents({})).rollout(9)
    assert data["next", "agents", "reward"].flatten().tolist() in ([0, 7], [0, 0], [0, 1], [0, 8])


def test_check_passes_cartpoles_and_finds_that_tic_tac_toe_ignores_its_seed(capsys):
    assert main(["check", f"{multi_agent.__name__}:MultiAgentCartPole", "config={'num_agents': 2}"]) == 0
    assert main(["check", f"{TicTacToe.__module__}:TicTacToe", "--episodes", "20"]) == 1
    assert "global random generator" in capsys.readouterr().out


def test_the_docs_snippet_prints_what_is_shown(tmp_path):
    assert_snippets_print_what_is_shown(ROOT / "docs/other_envs.md", tmp_path, "rllib")


def _argument(kind, config):
    return {"env_config" if kind is multi_agent.TwoStepGame else "config": config}
