"""A league's lineups, what its policies are shown, and what is recorded."""

import copy
import gc
import io
import warnings
import weakref

import policies
import pytest
import torch
from batched_envs import PlainRace, Race
from envs import Together, knockout
from helpers import assert_same, refused
from tensordict import TensorDict

from marlenv import AgentTransitions, Collector, League, PettingZooEnv, VectorEnv, evaluate, step_mdp, tournament


class Ranked(torch.nn.Module):
    """Takes the legal action that its weights rank highest."""

    def __init__(self, ranks):
        super().__init__()
        self.ranks = torch.nn.Parameter(torch.as_tensor(ranks).float())

    def forward(self, agents):
        return agents.set("action", self.ranks.masked_fill(~agents["action_mask"], -99).argmax(-1))


class Counting(Ranked):
    """Counts its own turns in its state. Its ranks turn with the count, so a wrong state shows in the actions."""

    def __init__(self, size, width=1):
        super().__init__(torch.arange(size))
        self.width = width

    def forward(self, agents):
        count = agents.get("count", torch.zeros(len(agents), self.width))
        ranks = (self.ranks + 2 * count[:, :1]) % len(self.ranks)
        agents["action"] = ranks.masked_fill(~agents["action_mask"], -1).argmax(-1)
        agents["next", "count"], agents["seen"] = count + 1, count[:, 0] + 1
        return agents


def lowest(size=9):
    return Ranked(-torch.arange(size))


def highest(size=9):
    return Ranked(torch.arange(size))


def mixed(size=9, **rules):
    league = League(Counting(size), seed=0, **rules)
    league.add("counting", Counting(size, width=3))
    league.add("random", None)
    league.freeze("frozen")
    return league


def play(env, league, steps, **settings):
    return env.rollout(steps, league, break_when_any_done=False, **settings)


def test_each_agent_is_played_for_a_whole_episode_by_the_policy_that_is_recorded():
    league = League(lowest(), seed=0)
    league.add("high", highest())
    league.add("random", None)
    data = play(VectorEnv("tictactoe_v3", 8, seed=0), league, 40)
    players, policy = data["player"], data["player", "league", "policy"]
    legal = players["action_mask"].int()
    for index, expected in enumerate([legal.argmax(-1), 8 - legal.flip(-1).argmax(-1), None]):
        turns = players["mask"] & (policy == index)
        assert turns.any()
        assert players["action_mask"].gather(-1, players["action"][..., None])[turns].all()
        assert expected is None or torch.equal(players["action"][turns], expected[turns])
    goes_on = ~data["is_init"][:, 1:, 0]
    assert torch.equal(policy[:, 1:][goes_on], policy[:, :-1][goes_on])
    assert_same(data["player", "league"], data["next", "player", "league"])
    assert torch.equal(players["league", "learner"], policy == 0)
    assert (players["league", "learner"].sum(-1) == 1).all()
    turns = AgentTransitions("player")(data)
    assert turns["league", "learner"].all()


def test_lineups_follow_the_weights_and_self_play():
    league = League(None, self_play=0.2, seed=0)
    for name, weight in {"a": 1, "never": 0, "b": 5, "gone": 1}.items():
        league.add(name, None, weight)
    league.set_weights({"b": 3})
    league.remove("gone")
    env = VectorEnv(Race, 10_000)
    policy = play(env, league, 1)["runner", "league", "policy"][:, 0]
    shares = torch.bincount(policy[:, 0] * 5 + policy[:, 1], minlength=25).reshape(5, 5) / 10_000
    expected = torch.zeros(5, 5)
    expected[0] = expected[:, 0] = torch.tensor([0.2, 0.1, 0, 0.3, 0])
    torch.testing.assert_close(shares, expected, atol=0.015, rtol=0)
    assert league.names == ["learner", "a", "never", "b", "gone"]
    assert not torch.equal(policy, play(env, league, 1)["runner", "league", "policy"][:, 0])


def test_an_empty_pool_means_self_play_in_a_single_env():
    data = PettingZooEnv("tictactoe_v3").rollout(9, League(Counting(9)))
    assert data["player", "league", "learner"].all()
    assert data["player", "seen"].sum(-1).tolist()[:5] == [1, 1, 2, 2, 3]
    assert data["player", "count"][:4, :, 0].tolist() == [[0, 0], [1, 0], [1, 1], [2, 1]]


def test_groups_are_teams_and_a_policy_sees_only_its_own_acting_agents():
    shown = []

    def still(agents):
        shown.append(agents.clone())
        return agents.set("action", torch.zeros(len(agents), 5)).set("extra", agents["agent"] + 1)

    league = League({"adversary": still}, learner_teams=[0], seed=0)
    league.add("prey", None)
    data = play(VectorEnv("simple_tag_v4", 2, continuous_actions=True, seed=0), league, 3)
    assert len(shown) == 3
    assert torch.equal(shown[1]["observation"], data["adversary", "observation"][:, 1].flatten(0, 1))
    assert [step["is_init"].flatten().tolist() for step in shown[:2]] == [[True] * 6, [False] * 6]
    assert data["adversary", "extra"][0, 0].tolist() == [1, 2, 3]
    assert (data["agent", "league", "policy"] == 1).all()
    assert data["agent", "action"].all()
    assert not data["adversary", "action"].any()


def test_each_other_team_draws_for_itself_and_teams_may_cross_groups():
    def lineups(**rules):
        league = League(None, seed=0, **rules)
        league.add("a", None)
        league.add("b", None)
        data = play(VectorEnv(knockout, 100, group_map={"x": ["p_0"], "y": ["p_1", "p_2"]}), league, 1)
        return set(map(tuple, torch.cat([data[group, "league", "policy"][:, 0] for group in "xy"], 1).tolist()))

    alone = [["p_0"], ["p_1"], ["p_2"]]
    assert lineups(teams=alone, learner_teams=[1]) == {(1, 0, 1), (1, 0, 2), (2, 0, 1), (2, 0, 2)}
    assert lineups(teams=[["p_0", "p_2"], ["p_1"]]) == {(0, 1, 0), (0, 2, 0), (1, 0, 1), (2, 0, 2)}


def test_each_policy_has_its_own_state_and_only_the_learners_keys_are_recorded():
    data = play(VectorEnv("tictactoe_v3", 6, seed=0), mixed(self_play=0.2), 30)
    for row in data:
        for step in row:
            players = step["player"]
            if step["is_init"]:
                counts = torch.zeros(2)
            learner, agent = players["league", "learner"], int(players["mask"].int().argmax())
            assert players["count"][:, 0].tolist() == (counts * learner).tolist()
            if players["league", "policy"][agent] != 2:
                ranks = (torch.arange(9) + 2 * counts[agent]) % 9
                assert players["action"][agent] == ranks.masked_fill(~players["action_mask"][agent], -1).argmax()
            counts[agent] += 1
            assert players["seen"].tolist() == (counts * learner * players["mask"]).tolist()


def test_the_data_does_not_depend_on_the_backend_or_on_asynchronous():
    def batches(task, asynchronous=False, **settings):
        league = mixed(3)
        with VectorEnv(task, 5, seed=0, info_spaces=False, **settings) as env:
            collector = iter(Collector(env, league, frames_per_batch=35, asynchronous=asynchronous))
            first = next(collector)
            league.remove("counting")
            return torch.cat([first, next(collector), next(collector)], 1)

    expected = batches(PlainRace)
    assert_same(batches(Race), expected)
    assert_same(batches(PlainRace, True, num_workers=2), expected)


def test_a_rollout_goes_on_in_mid_episode_with_the_same_lineups_and_states():
    def board():
        return VectorEnv("connect_four_v3", 8, seed=0)

    whole, env, league = play(board(), mixed(7), 7), board(), mixed(7)
    first = play(env, league, 3)
    league.remove("counting")
    play(board(), league, 2)
    assert (whole["player", "league", "policy"] == 1).any()
    assert_same(play(env, league, 4, tensordict=step_mdp(first[:, -1])), whole[:, 3:])


def test_a_frozen_copy_keeps_its_weights_and_an_added_policy_is_used_as_it_is():
    learner = {"player": lowest()}
    league = League(learner, learner_teams=[1])
    league.freeze("old")
    league.add("same", learner, 0)
    learner["player"].ranks.data.neg_()
    assert league["same"] is league["learner"] is learner
    assert PettingZooEnv("tictactoe_v3").rollout(2, league)["player", "action"].tolist() == [[0, 0], [0, 8]]


def test_a_removed_opponent_finishes_its_games_and_is_then_freed():
    league = League(lowest(), seed=0)
    league.freeze("old")
    batches = iter(Collector(VectorEnv("tictactoe_v3", 3), league, frames_per_batch=12))
    next(batches)
    evaluate(other := PettingZooEnv("tictactoe_v3"), league, episodes=1)
    old = weakref.ref(league["old"])
    league.remove("old")
    assert old() is not None
    assert next(batches)["player", "league", "policy"].sum(-1).tolist() == [[1, 1, 1, 0]] * 3  # A game has 7 moves.
    assert old() is None
    other.close()


def test_a_league_keeps_no_env_alive_and_can_be_copied():
    env, league = PettingZooEnv("tictactoe_v3"), mixed()
    env.rollout(3, league)
    assert copy.deepcopy(league).names == league.names
    game = weakref.ref(env.unwrapped)
    del env
    gc.collect()
    assert game() is None


def test_an_opponent_gets_its_inputs_where_its_weights_are():
    class Elsewhere(Ranked):
        def forward(self, agents):
            assert all(value.is_meta for value in agents.values(True, True))
            return TensorDict(action=torch.ones(len(agents), dtype=torch.int64), logits=agents["agent"])

    league = League(lowest(3), learner_teams=[0])
    league.add("far", Elsewhere([0]).to("meta"))
    assert PettingZooEnv(Race).rollout(2, league)["runner", "action"].tolist() == [[0, 1], [0, 1]]


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def test_a_league_resumes_from_its_state():
    league, resumed = mixed(3), League(Counting(3))
    league["frozen"].ranks.neg_()
    league.freeze("gone")
    league.remove("gone")
    league.set_weights({"frozen": 4})
    play(VectorEnv(Race, 2), league, 2)
    state = through_a_file(league.state_dict())
    with refused(ValueError, "league.add('counting'"):
        resumed.load_state_dict(state)
    assert resumed.names == ["learner"]
    resumed.add("counting", Counting(3))
    resumed.load_state_dict(state)
    assert resumed.names == league.names
    assert_same(*(play(VectorEnv(Race, 20, seed=0), one, 9) for one in (league, resumed)))

    other = League(Counting(4))
    other.add("counting", None)
    with refused(ValueError, "'frozen'", "do not fit"):
        other.load_state_dict(state)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_collector_resumes_with_its_league_and_the_opponents_that_are_leaving(asynchronous):
    def collector(league, seed):
        env = VectorEnv("fast/connect_four_v3", 16, seed=seed)
        return Collector(env, league, frames_per_batch=16 * 6, total_frames=16 * 36, asynchronous=asynchronous)

    batches = iter(original := collector(league := mixed(7), 0))
    assert {1, 3} < set(next(batches)["player", "league", "policy"].unique().tolist())
    league["frozen"].ranks.neg_()
    league.remove("frozen")
    league.remove("counting")
    state, expected = through_a_file(original.state_dict()), list(batches)

    resumed = collector(other := League(Counting(7)), 1)
    with refused(ValueError, "league.add('counting'"):
        resumed.load_state_dict(state)
    other.add("counting", Counting(7, width=3))
    resumed.load_state_dict(state)
    assert (other.names, "counting" in other) == (league.names, False)
    assert_same(torch.cat(list(resumed), 1), torch.cat(expected, 1))


def test_gradients_reach_the_learner_through_a_rollout_and_no_opponent():
    class Summing(Ranked):
        def forward(self, agents):
            total = agents.get("total", torch.zeros(len(agents))) + self.ranks[0]
            return super().forward(agents).set(("next", "total"), total).set("output", total)

    league = League(Summing(-torch.arange(9)), learner_teams=[0])
    league.add("other", Summing(-torch.arange(9)))
    PettingZooEnv("tictactoe_v3").rollout(5, league)["player", "output"].sum().backward()
    assert league["learner"].ranks.grad[0] == 1 + 2 + 3
    assert league["other"].ranks.grad is None


@pytest.mark.parametrize(
    ("misuse", "kind", "words"),
    [
        (lambda league: league.add("random", None), ValueError, "is used"),
        (lambda league: league.freeze("learner"), ValueError, "is used"),
        (lambda league: league.add("x", 3), TypeError, "must be a function"),
        (lambda league: league.add("x", None, -1), ValueError, "at least 0"),
        (lambda league: league.set_weights({"random": 2, "frozen": float("nan")}), ValueError, "finite"),
        (lambda league: league.remove("learner"), ValueError, "not an opponent"),
        (lambda league: league["nobody"], KeyError, "not in the league"),
        (lambda league: League(lambda agents: agents).freeze("x"), TypeError, "Modules"),
        (lambda league: League(None, self_play=2), ValueError, "probability"),
        (lambda league: League(None, teams=["runner_0"]), TypeError, "list of lists"),
    ],
)
def test_a_bad_change_is_refused_and_changes_nothing(misuse, kind, words):
    league = mixed()
    with refused(kind, words):
        misuse(league)
    assert (repr(league), league.names) == (repr(mixed()), mixed().names)


@pytest.mark.parametrize(
    ("league", "words"),
    [
        (League(None, teams=[["runner_0"]]), "['runner_1'] are in no team"),
        (League(None, teams=[["runner_0"], ["walker"]]), "['walker']"),
        (League(None, learner_teams=[2]), "2 teams"),
        (League({"walker": lowest()}), "policy for ['walker']"),
        (League(lambda agents: agents), "wrote no such key"),
        (League(lambda agents: agents.set("action", torch.zeros(len(agents), 1))), "has shape (2, 1)"),
        (League(lambda agents: agents.set("action", torch.full((len(agents),), 0.5))), "whole numbers"),
    ],
)
def test_a_league_that_does_not_fit_the_env_is_refused(league, words):
    with refused(ValueError, words):
        PettingZooEnv(Race).rollout(1, league)


def remembering():
    league = League(policies.counting, learner_teams=[0], seed=0)
    league.add("opponent", policies.counting)
    return league


def opponents_moves(env, league, point):
    return env.rollout(4, league, tensordict=point.clone())["a", "action"][0, :, 1].tolist()


def test_a_rewound_league_is_refused_and_can_go_on_as_the_refusal_says():
    env, league = VectorEnv(Together, 1, seed=0, length=50), remembering()
    point, position = step_mdp(env.rollout(4, league)[:, -1]), env.snapshot()
    env.restore(position)
    assert opponents_moves(env, league, point) == [1, 2, 0, 1]
    latest, end = env.restore(env.snapshot()), env.snapshot()
    env.restore(position)
    with refused(RuntimeError, "'opponent' has recurrent state", "exclude(('a', 'league'))"):
        opponents_moves(env, league, point)
    env.restore(end)  # The refusal has cost it nothing.
    assert opponents_moves(env, league, point.clone().update(latest)) == [2, 0, 1, 2]
    env.restore(position)
    assert opponents_moves(env, league, point.exclude(("a", "league"))) == [0, 1, 2, 0]


@pytest.mark.parametrize("reseed", [False, True])
def test_the_same_step_of_another_episode_is_refused_although_it_looks_the_same(reseed):
    env, league = VectorEnv(Together, 1, length=50, reseed=reseed), remembering()
    point = step_mdp(env.rollout(4, league)[:, -1])
    other = step_mdp(env.rollout(4)[:, -1])
    with refused(RuntimeError, "recurrent state"):
        opponents_moves(env, league, point.update(other.select("episode_seed")))


def test_a_league_that_did_not_play_the_start_is_refused_only_if_an_opponent_has_memory():
    env = VectorEnv(Together, 1, seed=0, length=50)
    point = step_mdp(env.rollout(4, remembering())[:, -1])
    with refused(RuntimeError, "recurrent state"):
        opponents_moves(env, remembering(), point)
    league = League(policies.counting, learner_teams=[0])
    league.add("opponent", lambda agents: agents.set("action", torch.ones_like(agents["agent"])))
    assert opponents_moves(env, league, point) == [1] * 4


def test_lineups_and_the_opponents_memory_survive_an_evaluation_between_batches():
    league, env = remembering(), VectorEnv(Together, 16, seed=0, length=50)
    league.add("another", policies.counting)
    batches = iter(Collector(env, league, frames_per_batch=16 * 4))
    first = next(batches)
    evaluate(env, league, episodes=16)
    both = torch.cat([first, next(batches)], 1)["a"]
    opponents = both["league", "policy"][:, :, 1]
    assert opponents.unique().tolist() == [1, 2]
    assert (opponents == opponents[:, :1]).all()
    assert both["action"][:, :, 1].tolist() == [[0, 1, 2, 0, 1, 2, 0, 1]] * 16


def test_a_policy_finds_its_own_game_by_env_id_in_rollouts_evaluations_and_tournaments():
    env, nodes, calls = VectorEnv("tictactoe_v3", 3, seed=0), VectorEnv("tictactoe_v3", 3), []

    def searching(agents):
        rows = torch.arange(len(agents))
        games = nodes.restore(env.snapshot(agents["env_id"]), ids=rows)["player"]
        assert_same(games[rows, agents["agent"]]["observation"], agents["observation"])
        calls.append(len(agents))
        return agents.set("action", agents["action_mask"].float().multinomial(1)[:, 0])

    league = League(searching, seed=0)
    league.add("random", None)
    data = play(env, league, 6)
    assert sum(calls) == (data["player", "mask"] & data["player", "league", "learner"]).sum()
    assert "env_id" not in data["player"].keys()
    evaluate(env, league, episodes=2)
    with warnings.catch_warnings(action="ignore"):
        tournament(env, {"search": searching, "random": None}, episodes=2, seed=0)


@pytest.mark.slow
@pytest.mark.parametrize("in_workers", [False, True])
def test_env_id_is_the_one_that_the_user_knows(in_workers):
    def telling(agents):
        return agents.update({"action": torch.zeros_like(agents["agent"]), "told": agents["env_id"] + 1})

    with VectorEnv(Race, 5, num_workers=2 * in_workers, seed=0) as env:
        data = next(iter(Collector(env, League(telling), frames_per_batch=10, policy_in_workers=in_workers)))
    assert torch.equal(data["runner", "told"], (torch.arange(5)[:, None, None] + 1) * data["runner", "mask"])
