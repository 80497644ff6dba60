"""RLlib's example envs."""

import os
import random

import pytest
from gymnasium.spaces import Discrete
from helpers import ROOT, assert_snippets_print_what_is_shown, refused
from other_apis import assert_equals_own_loop, rllib_loop

from marlenv import PettingZooEnv
from marlenv.cli.main import main
from marlenv.envs.other.config import EnvConfig

if not os.environ.get("MARLENV_LOOPBACK"):
    pytest.skip("RLlib is imported only under test/loopback", allow_module_level=True)
pytest.importorskip("tree")  # It comes with ray[rllib].

from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.examples.envs.classes import multi_agent
from ray.rllib.examples.envs.classes.multi_agent.double_row_corridor_env import DoubleRowCorridorEnv
from ray.rllib.examples.envs.classes.multi_agent.rock_paper_scissors import RockPaperScissors
from ray.rllib.examples.envs.classes.multi_agent.tic_tac_toe import TicTacToe
from ray.rllib.utils.error import MultiAgentEnvError

pytestmark = pytest.mark.rllib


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
    assert assert_equals_own_loop(kind, lambda: kind(config), rllib_loop, 150, config=config)


@pytest.mark.parametrize("case", ["turns", "ends at different times"])
def test_workers_give_the_same(case):
    kind, config = CASES[case]
    assert assert_equals_own_loop(kind, lambda: kind(config), rllib_loop, 80, 1, config=config)


class Script:
    """Observes x, and then gives each step's observations, rewards, terminateds and truncateds in turn."""

    def __init__(self, steps):
        self.steps, self.agents, self.possible_agents = steps, ["x", "y"], ["x", "y"]
        self.observation_spaces = self.action_spaces = dict.fromkeys("xy", Discrete(2))

    def reset(self, *, seed=None, options=None):
        self.left = iter(self.steps)
        return {"x": 0}, {}

    def step(self, actions):
        return *next(self.left), {}


def rllibs_episode(steps):
    episode = MultiAgentEpisode(agent_to_module_mapping_fn=lambda *_, **__: "module")
    episode.add_env_reset(observations={"x": 0})
    for observations, rewards, terminateds, truncateds in steps:
        actions = dict.fromkeys(episode.get_agents_to_act(), 0)
        episode.add_env_step(observations, actions, rewards, terminateds=terminateds, truncateds=truncateds)
        if episode.is_done:
            break
    return episode


X, XY = {"x": 1}, {"x": 1, "y": 1}
SCRIPTS = {
    "a reward of None": [(XY, {"x": 1, "y": None}, {}, {}), (XY, {"x": None, "y": 2}, {"__all__": True}, {})],
    "all that were seen terminate": [(X, X, {}, {}), (X, X, {"x": True}, {}), ({}, {}, {}, {})],
    "all that were seen are truncated": [(X, X, {}, {"x": True}), ({}, {}, {}, {})],
    "one finishes as it appears": [(XY, X, {"y": True}, {}), (X, X, {"x": True}, {}), ({}, {}, {}, {})],
}


@pytest.mark.parametrize("steps", SCRIPTS.values(), ids=SCRIPTS)
def test_an_episode_ends_and_pays_as_rllibs_own(steps):
    episode, after = rllibs_episode(steps), PettingZooEnv(Script(steps)).rollout(9)["next"]
    ours = len(after), after["truncated"][-1].item(), sum(after[agent, "reward"].sum() for agent in "xy")
    assert ours == (len(episode), episode.is_truncated, episode.get_return())


def test_an_agent_that_comes_back_unannounced_is_refused_by_both():
    steps = [(XY, X, {}, {}), (XY, XY, {"y": True}, {}), (XY, X, {}, {})]
    with pytest.raises(MultiAgentEnvError, match="already"):
        rllibs_episode(steps)
    with refused(ValueError, "'y'", "again"):
        PettingZooEnv(Script(steps)).rollout(9)


def test_a_config_has_the_attributes_of_rllibs_own():
    ours, theirs = (kind({"size": 3}, worker_index=2, num_workers=4) for kind in (EnvConfig, EnvContext))
    assert ours == theirs
    assert {name: getattr(ours, name) for name in vars(theirs)} == vars(theirs)


def test_grouped_agents_have_dict_spaces_of_tuples():
    data = PettingZooEnv(multi_agent.TwoStepGameWithGroupedAgents({})).rollout(9)
    assert data["next", "agents", "reward"].flatten().tolist() in ([0, 7], [0, 0], [0, 1], [0, 8])


def test_check_passes_cartpoles_and_finds_that_tic_tac_toe_ignores_its_seed(capsys):
    assert main(["check", f"{multi_agent.__name__}:MultiAgentCartPole", "config={'num_agents': 2}"]) == 0
    assert main(["check", f"{TicTacToe.__module__}:TicTacToe", "--episodes", "20"]) == 1
    assert "global random generator" in capsys.readouterr().out


def test_the_docs_snippet_prints_what_is_shown(tmp_path):
    assert_snippets_print_what_is_shown(ROOT / "docs/other_envs.md", tmp_path, "rllib")
