import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from envs import Dice, InTurn, Move, Together, in_api, knockout
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from helpers import F, T, both_apis, refused

from marlenv import League, VectorEnv, evaluate
from marlenv.interop.gymnasium import AgentEnv, agent_envs


def first_legal(env):
    return int(env.action_masks().argmax())


def play(env, seed=None):
    """The rewards of one episode, and how it ended."""
    env.reset(seed=seed)
    rewards = []
    while True:
        _, reward, terminated, truncated, _ = env.step(first_legal(env))
        rewards.append(reward)
        if terminated or truncated:
            return rewards, "terminated" if terminated else "truncated"


def in_threads(seats, drive):
    """What `drive(agent, env)` returns or raises for each seat."""
    with ThreadPoolExecutor(len(seats)) as pool:
        futures = {agent: pool.submit(drive, agent, env) for agent, env in seats.items()}
        return {agent: future.exception(30) or future.result() for agent, future in futures.items()}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("task", "agent"),
    [
        ("tictactoe_v3", "player_2"),
        ("simple_tag_v4", "agent_0"),
        ("leduc_holdem_v4", "player_1"),
        ("rps_v2", "player_0"),
    ],
)
def test_gymnasiums_own_check(task, agent):
    env = AgentEnv(task, agent)
    check_env(env)
    assert env.action_masks().shape == (env.action_space.n,)


def test_an_opponent_sees_only_its_own_keys_on_its_own_turns():
    seen = []

    def opponent(own):
        seen.append((own.batch_size, int(own["observation", "observation"].sum())))
        return own.set("action", own["action_mask"].int().argmax(-1))

    for opponents in (opponent, {"player_1": opponent}, {"player": opponent}):
        seen.clear()
        assert play(AgentEnv("tictactoe_v3", "player_2", opponents)) == ([0, 0, -1], "terminated")
        assert seen == [((1,), 0), ((1,), 2), ((1,), 4), ((1,), 6)]


def test_the_seed_covers_random_and_sampling_opponents():
    def sampling(own):
        return own.set("action", torch.multinomial(own["action_mask"].float(), 1)[:, 0])

    for opponents in (None, sampling):
        env, before = AgentEnv("connect_four_v3", "player_1", opponents), torch.get_rng_state()
        boards = [str([env.reset(seed=seed), env.step(0), env.step(1), env.step(2)]) for seed in (1, 1, 2)]
        assert boards[0] == boards[1] != boards[2]
        assert torch.equal(torch.get_rng_state(), before)


def test_reward_before_the_first_turn_goes_to_the_first_step():
    moves = [Move({"a_1": 5}), Move({"a_1": 1}), Move({"a_1": 2}), Move({"a_1": 4})]
    assert play(AgentEnv(InTurn(moves), "a_1")) == ([8, 4], "truncated")


def liking(*scores):  # For call, raise, fold and check.
    return lambda players: players.set("action", (players["action_mask"] * torch.tensor(scores)).argmax(-1))


def test_the_mean_return_counts_the_games_that_the_agent_wins_without_a_move():
    env, games = AgentEnv("leduc_holdem_v4", "player_0", liking(1, 1, 3, 2)), 60
    returns = [sum(play(env, None if game else 0)[0]) for game in range(games)]
    (match := League(liking(4, 3, 2, 1), learner_teams=[0])).add("folder", liking(1, 1, 3, 2))
    table = evaluate(VectorEnv("leduc_holdem_v4", 1), match, episodes=games, seed=0)
    assert returns == table["player", "return"][:, 0].tolist()
    assert len(set(returns)) > 1


@pytest.mark.parametrize("action", [0, "anything"])
def test_a_game_without_a_turn_is_one_step_whose_action_is_ignored(action):
    env = AgentEnv(knockout, "p_2")
    for _ in range(2):
        assert env.reset()[0] in env.observation_space
        assert env.action_masks().all()
        assert env.step(action)[1:4] == (-5, T, F)
        with refused(RuntimeError, "reset"):
            env.step(action)


class Martyr(Together):
    """a_0 dies on the first step. On the last, the env pays it 10."""

    def __init__(self):
        super().__init__(events={1: {"a_0": "terminate"}}, tell=lambda agent, t: {"t": t})

    def step(self, actions):
        seen, paid, *rest = super().step(actions)
        return seen, paid | {"a_0": 10.0} if self.t == 4 else paid, *rest


def test_the_last_step_has_the_agents_last_view_and_all_that_it_is_paid_afterwards():
    env = AgentEnv(Martyr, "a_0")
    env.reset()
    observation, *rest = env.step(0)
    assert (observation.tolist(), *rest) == ([1, 1], 11, T, F, {"t": 1})
    results = in_threads(agent_envs(Martyr), lambda agent, env: play(env))
    assert results == {"a_0": ([11], "terminated"), "a_1": ([1] * 4, "truncated")}


def test_a_game_that_goes_on_for_ever_without_the_agent_is_an_error(monkeypatch):
    monkeypatch.setattr("marlenv.interop.gymnasium._agent_env._LONGEST_WAIT", 50)
    endless = {"events": {1: {"a_0": "terminate"}}, "length": 10**9}
    with refused(RuntimeError, "without a turn for 'a_0'", "done_on_any"):
        play(AgentEnv(Together, "a_0", **endless))
    assert play(AgentEnv(Together, "a_0", done_on_any=True, **endless)) == ([1], "terminated")


def test_an_agents_spaces_masks_and_infos_are_its_own():
    acted = {"a_0": spaces.MultiDiscrete([2, 3], start=[1, 1]), "a_1": spaces.MultiDiscrete([4, 4, 4])}
    game = Together(
        action_space=acted,
        tell=lambda agent, t: {"t": t} | ({"action_mask": [0, 1, 1, 0, 1]} if agent == "a_0" else {}),
    )
    env = AgentEnv(game, "a_0")
    with refused(RuntimeError, "reset"):
        env.step([2, 1])
    env.reset()
    assert env.action_masks().tolist() == [F, T, T, F, T]
    with refused(ValueError, "'a_0'"):
        env.step([0, 1])
    assert env.step(np.array([2, 3]))[4] == {"t": 1, "action_mask": [0, 1, 1, 0, 1]}
    assert game.received[0]["a_0"].tolist() == [2, 3]
    with refused(ValueError, "'a_9'"):
        AgentEnv(Together, "a_9")


def test_threads_play_tictactoe():
    results = in_threads(agent_envs("tictactoe_v3"), lambda agent, env: [play(env) for _ in range(20)])
    assert results == {"player_1": [([0, 0, 0, 1], "terminated")] * 20, "player_2": [([0, 0, -1], "terminated")] * 20}


def test_threads_go_on_when_an_agent_dies_early():
    seats = agent_envs(Together(events={2: {"a_0": "terminate"}}))
    results = in_threads(seats, lambda agent, env: [play(env) for _ in range(3)])
    assert results == {"a_0": [([1, 1], "terminated")] * 3, "a_1": [([1] * 4, "truncated")] * 3}


def test_a_seat_that_never_gets_a_turn_has_episodes_of_one_step():
    def drive(agent, env):
        with env:
            return [sum(play(env)[0]) for _ in range(3)]

    assert in_threads(agent_envs(knockout), drive) == {"p_0": [1] * 3, "p_1": [-1] * 3, "p_2": [-5] * 3}


@both_apis
def test_a_reset_in_mid_game_truncates_the_others(parallel):
    def drive(agent, env):
        if agent == "a_1":
            env.reset()
            return [play(env)]
        return [play(env), play(env)]

    results = in_threads(agent_envs(in_api(parallel)), drive)
    assert [len(rewards) for rewards, _ in results["a_0"]] == [1, 4 if parallel else 2]


@both_apis
def test_a_closed_seat_is_an_error_for_the_others(parallel):
    def drive(agent, env):
        return (env.reset(), env.close()) if agent == "a_1" else play(env)

    assert "'a_1' was closed" in str(in_threads(agent_envs(in_api(parallel)), drive)["a_0"])


def test_an_error_in_the_game_reaches_every_seat():
    results = in_threads(agent_envs(Dice, at=2), lambda agent, env: play(env))
    assert all("the dice fell off" in str(error) for error in results.values())


@pytest.mark.slow
def test_a_thread_that_ends_without_closing_is_an_error_for_the_others():
    seats = agent_envs(Together)
    threading.Thread(target=seats["a_1"].reset).start()
    with refused(RuntimeError, "no thread drives the seat of 'a_1'"):
        play(seats["a_0"])


def test_an_agent_that_comes_back_goes_on_with_its_episode():
    game = Together(events={1: {"a_1": "terminate"}, 2: {"a_1": "join"}})
    results = in_threads(agent_envs(game), lambda agent, env: play(env))
    assert results == {"a_0": ([1] * 4, "truncated"), "a_1": ([1] * 3, "truncated")}
    assert play(AgentEnv(game, "a_1")) == results["a_1"]


@pytest.mark.parametrize(
    ("action", "words"), [(None, "no action"), (0, "given 0, which is not in Discrete(3, start=5")]
)
def test_a_missing_or_foreign_action_is_refused(action, words):
    env = AgentEnv(Together, "a_0", action_space=spaces.Discrete(3, start=5))
    env.reset()
    with refused(ValueError, words):
        env.step(action)
    assert env.step(7)[1] == 1


def test_a_copy_is_a_fresh_env():
    env = AgentEnv("tictactoe_v3", "player_2")
    assert play(pickle.loads(pickle.dumps(env)), seed=1) == play(env, seed=1)


def test_a_seed_gives_every_later_episode_a_seed_unless_a_pickle_is_from_before_that_default():
    def seeds(env):
        env.reset(seed=5), env.reset(), env.reset()
        return env._game.env.unwrapped.seeds[-3:]

    env, old = AgentEnv(Together, "a_0"), AgentEnv.__new__(AgentEnv)
    old.__setstate__({"_ezpickle_args": (Together, "a_0", None), "_ezpickle_kwargs": {}})
    assert seeds(old) == seeds(pickle.loads(pickle.dumps(old))) == [5, None, None]
    assert seeds(env) == seeds(env) == seeds(pickle.loads(pickle.dumps(env)))
    assert len({*seeds(env)} - {None}) == 3


class Forgetful(torch.nn.Module):
    """Plays its memory, which it writes on its first turn only."""

    def forward(self, own):
        if not own["observation"].any():
            own["next", "memory"] = torch.tensor([2])
        return own.set("action", own.get("memory", torch.tensor([0])))


def test_a_module_dict_of_opponents_keeps_state_that_is_not_written_again():
    game = Together()
    env = AgentEnv(game, "a_0", torch.nn.ModuleDict({"a_1": Forgetful()}))
    for _ in range(2):
        play(env)
        assert [actions["a_1"] for actions in game.received] == [0, 2, 2, 2]


def test_vector_rewards_are_summed_between_turns():
    game = InTurn([Move({"a_1": np.array([1.0, -t])}) for t in range(4)])
    game.reward_space = lambda agent: spaces.Box(-9, 9, (2,))
    env = AgentEnv(game, "a_1")
    rewards, _ = play(env)
    assert [reward.tolist() for reward in rewards] == [[3, -3], [1, -3]]
    assert all(reward in env.reward_space for reward in rewards)
