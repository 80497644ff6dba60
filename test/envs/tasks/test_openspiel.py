"""`openspiel/` tasks, against OpenSpiel's own states."""

import collections
import pathlib
import pickle

import numpy as np
import pytest
import torch
from helpers import assert_same, refused, run_python, through_a_file
from pettingzoo.test import api_test, parallel_api_test

from marlenv import Collector, League, MarlEnvError, PettingZooEnv, VectorEnv
from marlenv.cli.main import main
from marlenv.envs.other.openspiel.envs import make

pyspiel = pytest.importorskip("pyspiel")

GAMES = [
    ("leduc_poker", {}),
    ("kuhn_poker", {"players": 3}),
    ("connect_four", {}),
    ("goofspiel", {"num_cards": 4, "players": 3, "imp_info": True}),
    ("laser_tag", {"horizon": 30}),
    ("matrix_rps", {}),
    ("hanabi", {"colors": 2, "ranks": 3}),
    ("cliff_walking", {}),
]


def assert_shows(td, state, ended):
    """The agents' part of a step holds what OpenSpiel's state does."""
    recalls = state.get_game().get_type().provides_information_state_tensor
    assert td["observation"].dtype == torch.float32
    for player in range(state.num_players()):
        seen = state.information_state_tensor(player) if recalls else state.observation_tensor(player)
        assert td["observation"][player].tolist() == seen
        assert td["terminated"][player].item() == ended
        assert not td["truncated"][player].item()


def replay(steps, history, game, one_by_one=False):
    """Play the episode's actions and chance outcomes on a new state, and compare each step with it."""
    state, players, paid = game.new_initial_state(), range(game.num_players()), 0

    def deal():
        while state.is_chance_node():
            state.apply_action(history[len(state.history())])

    deal()
    chosen = {}
    for step in steps:
        now, after = step["player"], step["next", "player"]
        assert_shows(now, state, False)
        movers = [player for player in players if state.legal_actions(player) and player not in chosen]
        movers = movers[:1] if one_by_one else movers
        assert now["mask"].nonzero().flatten().tolist() == movers
        for player in movers:
            assert now["action_mask"][player].nonzero().flatten().tolist() == state.legal_actions(player)
            chosen[player] = now["action"][player].item()
        if all(player in chosen for player in players if state.legal_actions(player)):
            if state.is_simultaneous_node():
                state.apply_actions([chosen.get(player, -1) for player in players])
            else:
                state.apply_action(*chosen.values())
            chosen = {}
            deal()
        assert_shows(after, state, state.is_terminal())
        paid = paid + after["reward"].flatten().numpy()
        np.testing.assert_allclose(paid, state.returns(), atol=1e-4)
    assert state.is_terminal()
    assert state.history() == history
    return paid


@pytest.mark.parametrize("parallel", [None, False])
@pytest.mark.parametrize(("name", "parameters"), GAMES, ids=[name for name, _ in GAMES])
def test_episodes_are_openspiels_own(name, parameters, parallel):
    game = pyspiel.load_game(name, parameters)
    env = PettingZooEnv(f"openspiel/{name}", parallel=parallel, seed=0, **parameters)
    paid = [replay(env.rollout(1000), env.unwrapped.game_state.history(), game, parallel is False) for _ in range(4)]
    assert np.any(paid)


class Bet(pyspiel.Game):
    """Player 1 names a stake alone. Then both show a coin at once, and player 0 wins the stake on a match."""

    KIND = pyspiel.GameType(
        short_name="marlenv_bet",
        long_name="Bet",
        dynamics=pyspiel.GameType.Dynamics.SIMULTANEOUS,
        chance_mode=pyspiel.GameType.ChanceMode.DETERMINISTIC,
        information=pyspiel.GameType.Information.PERFECT_INFORMATION,
        utility=pyspiel.GameType.Utility.ZERO_SUM,
        reward_model=pyspiel.GameType.RewardModel.TERMINAL,
        max_num_players=2,
        min_num_players=2,
        provides_information_state_string=False,
        provides_information_state_tensor=False,
        provides_observation_string=False,
        provides_observation_tensor=True,
    )

    def __init__(self, parameters=None):
        super().__init__(self.KIND, pyspiel.GameInfo(3, 0, 2, -2.0, 2.0, 0.0, 2), parameters or {})

    def new_initial_state(self):
        return BetState(self)

    def make_py_observer(self, kind=None, parameters=None):
        return BetObserver()


class BetObserver:
    def __init__(self):
        self.tensor = np.zeros(1, np.float32)
        self.dict = {"stake": self.tensor}

    def set_from(self, state, player):
        self.tensor[0] = state.stake

    def string_from(self, state, player):
        return str(state.stake)


class BetState(pyspiel.State):
    stake, won = 0, 0

    def current_player(self):
        return pyspiel.PlayerId.TERMINAL if self.won else pyspiel.PlayerId.SIMULTANEOUS if self.stake else 1

    def _legal_actions(self, player):
        return [0, 1] if self.stake else [1, 2]

    def _apply_action(self, action):
        self.stake = action

    def _apply_actions(self, actions):
        self.won = self.stake if actions[0] == actions[1] else -self.stake

    def is_terminal(self):
        return bool(self.won)

    def returns(self):
        return [self.won, -self.won]


@pytest.mark.slow
def test_a_player_without_a_move_waits_in_a_simultaneous_game():
    code = """
import os, sys
sys.path.insert(0, sys.argv[1])
from test_openspiel import *
pyspiel.register_game(Bet.KIND, Bet)
for parallel in None, False:
    env = PettingZooEnv("openspiel/marlenv_bet", parallel=parallel, seed=0)
    steps = env.rollout(9)
    replay(steps, env.unwrapped.game_state.history(), Bet(), parallel is False)
    print(steps["player", "mask"].int().tolist(), flush=True)
os._exit(0)
"""  # OpenSpiel's registry is for the life of a process.
    shown = run_python("-c", code, str(pathlib.Path(__file__).parent)).stdout
    assert shown.splitlines() == ["[[0, 1], [1, 1]]", "[[0, 1], [1, 0], [0, 1]]"]


def test_chance_follows_its_probabilities():
    env, pairs = make("leduc_poker", None, suit_isomorphism=True), collections.Counter()
    for seed in range(3000):
        env.reset(seed)
        pairs[len(set(env.unwrapped.game_state.history())) == 1] += 1
    assert pairs[True] / 3000 == pytest.approx(1 / 5, abs=0.025)


@pytest.mark.parametrize(
    "name",
    [
        "leduc_poker",
        "negotiation",
        "misere(game=negotiation())",
        "hanabi(random_start_player=True)",
        "hanabi(random_start_player=True,seed=1)",
    ],
)
def test_an_episode_depends_on_its_seed_alone(name):
    env = PettingZooEnv(f"openspiel/{name}")

    def start(seed):
        env.reset(seed=seed)
        return str(env.unwrapped.game_state)

    starts = [start(seed) for seed in range(8)]
    assert len(set(starts)) > 3
    assert [start(seed) for seed in reversed(range(8))] == starts[::-1]


@pytest.mark.filterwarnings("ignore")
def test_the_envs_follow_pettingzoos_api():
    api_test(make("leduc_poker", None), 50)
    parallel_api_test(make("goofspiel", None), 50)


@pytest.mark.parametrize("name", ["leduc_poker", "goofspiel", "negotiation"])
def test_states_snapshots_and_pickles_go_on_alike(name):
    env = VectorEnv(f"openspiel/{name}", 3, seed=0)
    other = pickle.loads(pickle.dumps(env))
    collector, resumed = (Collector(one, frames_per_batch=30) for one in (env, other))
    batches = iter(collector)
    next(batches)
    resumed.load_state_dict(through_a_file(collector.state_dict()))
    assert_same(next(batches), next(iter(resumed)))
    snapshot = env.snapshot()
    assert_same(env.restore(snapshot), other.restore(through_a_file(snapshot)))


def test_workers_give_the_same_data_to_a_league():
    def batch(**options):
        with VectorEnv("openspiel/kuhn_poker", 4, seed=0, players=3, **options) as env:
            return next(iter(Collector(env, League(last_legal), frames_per_batch=64)))

    assert_same(batch(), batch(num_workers=1))


def last_legal(agents):
    return agents.set("action", (agents["action_mask"] * torch.arange(1, 3)).argmax(-1))


def test_parameters_may_be_written_in_the_name_or_loosely():
    plain = PettingZooEnv("openspiel/kuhn_poker", players=3, seed=0).rollout(9)
    assert_same(plain, PettingZooEnv("openspiel/kuhn_poker(players=3)", seed=0).rollout(9))
    assert_same(plain, PettingZooEnv("openspiel/kuhn_poker", players=np.float32(3), seed=0).rollout(9))
    env = PettingZooEnv("openspiel/repeated_game", stage_game="matrix_pd", num_repetitions=5)
    assert len(env.rollout(9)) == 5
    env = PettingZooEnv("openspiel/turn_based_simultaneous_game(game=goofspiel(num_cards = 4, imp_info=True))")
    inner = env.unwrapped.game.get_parameters()["game"]
    assert (inner["num_cards"], inner["imp_info"]) == (4, True)


@pytest.mark.parametrize(
    ("task", "arguments", "words"),
    [
        ("openspiel/leduc", {}, "'openspiel/leduc_poker'"),
        ("kuhn_poker", {}, "'openspiel/kuhn_poker'"),
        ("openspiel/leduc_poker", {"player": 3}, "Did you mean 'players'"),
        ("openspiel/leduc_poker", {"players": "three"}, "must be an int"),
        ("openspiel/leduc_poker", {"players": 1}, "min_num_players"),
        ("openspiel/leduc_poker", {"parallel": True}, "turn-based"),
        ("openspiel/leduc_poker", {"render_mode": "rgb_array"}, "'ansi'"),
        ("openspiel/leduc_poker(players=3", {}, "brackets"),
        ("openspiel/leduc_poker(players=3)", {"players": 3}, "once"),
        ("openspiel/leduc_poker(players=-)", {}, "must be an int"),
        ("openspiel/leduc_poker(players=99999999999)", {}, "32 bits"),
        ("openspiel/hanabi", {"players": 9}, "cannot play"),  # OpenSpiel aborts.
        ("openspiel/misere", {}, "cannot play"),
        ("openspiel/negotiation", {"rng_seed": 1}, "seed="),
        ("openspiel/coin_game", {}, "no tensor"),
        ("openspiel/mfg_crowd_modelling", {}, "mean-field"),
    ],
)
def test_bad_input_is_refused_quietly(task, arguments, words, capfd):
    with refused(MarlEnvError, words):
        PettingZooEnv(task, **arguments)
    assert capfd.readouterr().err == ""


def test_an_illegal_move_is_refused_and_changes_nothing(capfd):
    env = PettingZooEnv("openspiel/leduc_poker", seed=0)
    td = env.reset()
    dealt = env.unwrapped.game_state.history()
    with refused(MarlEnvError, "player_0", "legal"):
        env.step(td.set(("player", "action"), torch.tensor([0, 0])))  # There is no bet to fold to.
    assert env.unwrapped.game_state.history() == dealt
    assert capfd.readouterr().err == ""


@pytest.mark.slow
def test_a_missing_package_is_named():
    code = "import sys; sys.modules['pyspiel'] = None; import marlenv; marlenv.PettingZooEnv('openspiel/go')"
    assert "pip install open-spiel" in run_python("-c", code, check=False).stderr


def test_the_command_line_takes_them(capsys):
    main(["list"])
    assert "openspiel/leduc_poker" in capsys.readouterr().out
    for task in "openspiel/leduc_poker", "openspiel/goofspiel":
        main(["check", task, "players=3"])
        assert "no faults" in capsys.readouterr().out
    main(["rollout", "openspiel/kuhn_poker", "players=3"])
    assert "player" in capsys.readouterr().out
