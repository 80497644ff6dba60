"""`evaluate` and `tournament`, against exact values of tic-tac-toe and against choix."""

import contextlib
import functools
import io
import math

import choix
import numpy as np
import pytest
import torch
from envs import Together, knockout
from gymnasium.spaces import Discrete
from helpers import assert_same, refused, run_python

from marlenv import BatchedEnv, League, PettingZooEnv, VectorEnv, WorkerError, evaluate, tournament
from marlenv.train.league.tournaments import ratings

LINES = [{0, 1, 2}, {3, 4, 5}, {6, 7, 8}, {0, 3, 6}, {1, 4, 7}, {2, 5, 8}, {0, 4, 8}, {2, 4, 6}]
ELO = 400 / math.log(10)
LIKINGS = {"even": (1,) * 9, "centre": (3, 1, 3, 1, 30, 1, 3, 1, 3), "edges": (1, 9, 1, 9, 1, 9, 1, 9, 1)}


@functools.cache
def exact(likings, other_likings, mine=frozenset(), theirs=frozenset()):
    """The mean return of the player to move, and the mean length, when each picks squares by its likings."""
    free = set(range(9)) - mine - theirs
    if (lost := any(line <= theirs for line in LINES)) or not free:
        return np.array([-lost, 9 - len(free)])
    outcomes = sum(likings[square] * exact(other_likings, likings, theirs, mine | {square}) for square in free)
    return outcomes * [-1, 1] / sum(likings[square] for square in free)


def liking(name):
    weights = torch.tensor(LIKINGS[name]).float()
    return lambda agents: agents.set("action", torch.multinomial(agents["action_mask"] * weights, 1)[:, 0])


def lowest(agents):
    return agents.set("action", agents["action_mask"].int().argmax(-1))


@pytest.mark.parametrize("num_envs", [6000, 2500, 150])
def test_evaluate_does_not_favour_short_episodes(num_envs):
    episodes = evaluate(VectorEnv("fast/tictactoe_v3", num_envs, seed=0), episodes=6000)
    value, length = exact(LIKINGS["even"], LIKINGS["even"])
    assert episodes.shape == (6000,)
    assert episodes["player", "return"][:, 0].mean() == pytest.approx(value, abs=0.04)
    assert episodes["length"].float().mean() == pytest.approx(length, abs=0.06)


def test_each_env_plays_its_first_episodes_whatever_the_others_do():
    def lengths(env, episodes):
        return evaluate(env, episodes=episodes)["length"].tolist()

    alone = [lengths(PettingZooEnv("tictactoe_v3", seed=seed), 6) for seed in (1, 2, 3)]
    assert lengths(VectorEnv("tictactoe_v3", 3, seed=[1, 2, 3]), 16) == alone[0] + alone[1][:5] + alone[2][:5]
    assert lengths(VectorEnv("tictactoe_v3", 3, seed=[1, 2, 3]), 2) == [alone[0][0], alone[1][0]]


def test_evaluate_passes_on_lineups_and_kept_keys():
    league = League(lowest, learner_teams=[1])
    league.add("also", lowest)
    episodes = evaluate(PettingZooEnv("tictactoe_v3"), league, episodes=2, keep=[("player", "reward")])
    assert episodes["player", "league", "policy"].tolist() == [[1, 0]] * 2
    assert episodes["player", "reward"].tolist() == [[[1], [-1]]] * 2


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(terminal):
    class Screen(io.StringIO):
        def isatty(self):
            return terminal

    with contextlib.redirect_stderr(Screen()) as screen:
        evaluate(PettingZooEnv(knockout), episodes=3)
    assert ("/3" in screen.getvalue()) if terminal else not screen.getvalue()


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_tournament_finds_the_exact_values_and_choixs_ratings():
    policies = {"even": None, "centre": liking("centre"), "edges": liking("edges")}
    result = tournament(VectorEnv("fast/tictactoe_v3", 700), policies, episodes=4000, seed=0)
    first = torch.tensor([[exact(one, other)[0] for other in LIKINGS.values()] for one in LIKINGS.values()]).float()
    assert result.names == list(policies)
    torch.testing.assert_close(result.returns, (first - first.T) / 2, atol=0.04, rtol=0)
    torch.testing.assert_close(result.score, (result.returns + 1) / 2)
    expected = ELO * choix.ilsr_pairwise_dense(4000 * result.score.double().fill_diagonal_(0).numpy())
    assert list(result.elo.values()) == pytest.approx(expected - expected.mean(), abs=0.5)
    assert all(2 < error < 5 for error in result.elo_error.values())
    assert f"{result.score[0, 1]:.2f}" in str(result).splitlines()[1]


@pytest.mark.slow
def test_the_errors_match_the_spread_of_repeated_tournaments():
    env, policies = VectorEnv("fast/tictactoe_v3", 200), {"even": None, "centre": liking("centre")}
    results = [tournament(env, policies, episodes=400, seed=seed) for seed in (0, *range(30))]
    assert results[0].elo == results[1].elo
    spread = np.std([result.elo["centre"] for result in results[1:]], ddof=1)
    assert spread == pytest.approx(results[0].elo_error["centre"], rel=0.3)


@pytest.mark.parametrize("games", [2, 10**7])
def test_ratings_are_finite_for_one_that_never_loses(games):
    points = np.triu(np.full((6, 6), games), 1)
    elo, errors = ratings(points, np.zeros((6, 6)))
    expected = ELO * choix.ilsr_pairwise_dense(points + 0.5 * (1 - np.eye(6)), max_iter=10_000)
    assert elo == pytest.approx(expected - expected.mean(), rel=1e-3)
    assert np.isfinite(errors).all()


def coins_error(games):
    """The standard error of the ratings of two equal policies after so many independent games."""
    return ELO / math.sqrt(games)


@pytest.mark.parametrize("num_envs", [1, 4])
def test_a_pair_that_repeats_one_game_is_as_unsure_as_after_two(num_envs):
    def draws(players):  # Both fill the board in this order, and nobody wins.
        return players.set("action", (players["action_mask"] * torch.tensor([9, 8, 7, 5, 6, 4, 2, 3, 1])).argmax(-1))

    result = tournament(VectorEnv("fast/tictactoe_v3", num_envs), {"a": draws, "b": draws}, episodes=40, seed=0)
    assert result.elo_error["a"] == pytest.approx(coins_error(2), rel=0.05)


def test_a_pair_whose_games_the_side_decides_is_as_unsure_as_after_two():
    env = VectorEnv(Together, 4, pay=lambda agent, t: float(agent == "a_0"))
    result = tournament(env, {"a": None, "b": None}, episodes=40, seed=0)
    assert result.elo_error["a"] == pytest.approx(coins_error(2), rel=0.05)


def test_a_teams_return_is_the_mean_of_its_agents():
    result = tournament(PettingZooEnv(knockout), {"a": None, "b": None}, episodes=2, teams=[["p_0"], ["p_1", "p_2"]])
    assert result.returns.tolist() == [[0, -1], [-1, 0]]  # The mean of 1 and of (-1 - 5) / 2.


@pytest.mark.parametrize(
    ("task", "policies", "episodes", "words"),
    [
        ("tictactoe_v3", {"a": None}, 2, "at least two"),
        ("tictactoe_v3", {"a": None, "b": None}, 3, "even"),
        ("tictactoe_v3", {"a": None, "b": {"players": lowest}}, 2, "'b' has a policy for ['players']"),
        ("simple_v3", {"a": None, "b": None}, 2, "two teams"),
    ],
)
def test_a_tournament_that_cannot_be_played_is_refused(task, policies, episodes, words):
    with refused(ValueError, words):
        tournament(PettingZooEnv(task), policies, episodes=episodes)


class Bets(BatchedEnv):
    """Against a player that does not bet, one that does loses 1 four times in five, and otherwise wins 10."""

    def __init__(self):
        super().__init__(["a_0", "a_1"], Discrete(1), Discrete(2))

    def reset(self, ids, options):
        pass

    def step(self, ids):
        gain = np.where(self.random(ids) < 0.8, -1, 10) * (self.action[ids, 0] - self.action[ids, 1])
        self.reward[ids], self.terminated[ids] = np.stack([gain, -gain], 1), True


def test_a_policy_may_earn_more_and_win_less_and_returns_have_errors():
    players = {"bold": lambda agents: agents.set("action", torch.ones_like(agents["agent"])), "shy": lowest}
    result = tournament(VectorEnv(Bets, 100), players, episodes=4000, seed=0)
    assert result.score[0, 1] < 0.5 < result.returns[0, 1]
    error = 11 * math.sqrt(0.8 * 0.2 / 4000)
    torch.testing.assert_close(result.returns_error, torch.tensor([[0, error], [error, 0]]), rtol=0.05, atol=0)


def test_a_seed_repeats_an_evaluation_and_leaves_torchs_generator_alone():
    env, league = VectorEnv("fast/tictactoe_v3", 8), League(liking("even"))
    league.add("random", None)
    before = torch.get_rng_state()
    first, again, other = (evaluate(env, league, episodes=40, seed=seed) for seed in (1, 1, 2))
    assert_same(first, again)
    assert not torch.equal(first["length"], other["length"])
    assert torch.equal(torch.get_rng_state(), before)


def test_evaluate_gives_up_on_envs_that_never_finish_an_episode():
    with refused(WorkerError, "Envs [0, 1]", "without finishing", "on_failure='raise'"):
        evaluate(VectorEnv(Together, 2, on_failure="restart", pay=lambda agent, t: 1 / (t - 4)), episodes=2)


@pytest.mark.slow
def test_evaluate_leaves_the_start_method_of_multiprocessing_open():
    code = "import marlenv, multiprocessing as mp; marlenv.evaluate(marlenv.PettingZooEnv('rps_v2'), episodes=1); "
    assert run_python("-c", code + "print(mp.get_start_method(allow_none=True))").stdout.split()[-1] == "None"
