"""Skipping PettingZoo's checking wrappers changes nothing, and no other layer is skipped."""

import functools
import importlib
import sys

import numpy as np
import pytest
import torch
from envs import PAIR, InTurn, Move
from gymnasium.spaces import Discrete
from helpers import assert_same
from pettingzoo.utils.wrappers import (
    AssertOutOfBoundsWrapper,
    BaseWrapper,
    OrderEnforcingWrapper,
    TerminateIllegalWrapper,
)
from replay import assert_replays

from marlenv import PettingZooEnv, VectorEnv

GAMES = {
    "tictactoe.tictactoe": {},
    "connect_four.connect_four": {},
    "go.go": {"board_size": 5},
    "chess.chess": {},
    "rlcard_envs.leduc_holdem": {},
    "rlcard_envs.texas_holdem": {"num_players": 3},
}
STOCK = [functools.partial(TerminateIllegalWrapper, illegal_reward=-1), AssertOutOfBoundsWrapper, OrderEnforcingWrapper]


def classic(name):
    return importlib.import_module(f"pettingzoo.classic.{name}").env(**GAMES[name])


def wrapped(env, layers=STOCK):
    return functools.reduce(lambda inner, wrap: wrap(inner), layers, env)


def masked(**stage):
    """A game of four moves, in which action 2 is illegal."""
    return InTurn(**{"tell": lambda agent, t: {"action_mask": np.array([1, 1, 0], np.int8)}} | stage)


def careless(env, share, bias=0):
    """A policy that ignores the mask in this share of its moves. With `bias` it likes low actions, so columns fill."""
    chance = torch.Generator().manual_seed(0)

    def policy(td):
        for group in env.group_map:
            mask = td[group, "action_mask"]
            allowed = mask | (torch.rand((*mask.shape[:-1], 1), generator=chance) < share)
            liking = torch.rand(mask.shape, generator=chance) / torch.arange(1, mask.shape[-1] + 1) ** bias
            td[group, "action"] = torch.where(allowed, liking, -1).argmax(-1)
        return td

    return policy


def played(make, share=0.2, steps=40, bias=0, **options):
    env = PettingZooEnv(make, seed=1, **options)
    return env.rollout(steps, careless(env, share, bias), break_when_any_done=False)


def count_illegal(data, groups):
    taken = ((data[group], data[group, "action"][..., None]) for group in groups)
    return sum(int((own["mask"] & ~own["action_mask"].gather(-1, action)[..., 0]).sum()) for own, action in taken)


def move(env, td, action):
    for group in env.group_map:
        td[group, "action"] = torch.full(td[group].shape, action)
    return env.step(td)["next"]


def calls_of_wrappers(act):
    """The names of the `step` and `observe` methods of PettingZoo's wrappers that `act` runs."""
    called = []

    def note(frame, event, _):
        is_stock = frame.f_globals.get("__name__", "").startswith("pettingzoo.utils.wrappers")
        if event == "call" and is_stock and frame.f_code.co_name in ("step", "observe"):
            called.append(frame.f_code.co_qualname)

    before = sys.getprofile()
    sys.setprofile(note)
    try:
        act()
    finally:
        sys.setprofile(before)
    return called


@pytest.mark.parametrize("share", [0, 0.4])
@pytest.mark.parametrize("name", GAMES)
def test_classic_games_play_as_through_the_wrappers_and_as_in_bare_pettingzoo(name, share):
    make = functools.partial(classic, name)
    env = PettingZooEnv(make, seed=1, probe_steps=0)
    data = env.rollout(60, careless(env, share, bias=2), break_when_any_done=False)
    assert bool(count_illegal(data, env.group_map)) == bool(share)
    assert_same(data, played(lambda: BaseWrapper(make()), share, 60, bias=2, probe_steps=0))
    assert_replays(data, env.group_map, make(), 1)


@pytest.mark.parametrize("options", [{"observe": "acting"}, {"max_episode_steps": 3}, {"done_on_any": True}])
def test_options_give_the_same_batches_as_through_the_wrappers(options):
    def batch(wrap):
        env = VectorEnv(lambda: wrap(classic("tictactoe.tictactoe")), 3, seed=0, **options)
        return env.rollout(25, careless(env, 0.3), break_when_any_done=False)

    assert_same(batch(lambda env: env), batch(BaseWrapper))


def test_the_wrappers_are_called_only_from_an_illegal_move_to_the_end_of_its_episode():
    env = PettingZooEnv("tictactoe_v3")
    assert not calls_of_wrappers(lambda: env.rollout(30, break_when_any_done=False))
    td = move(env, env.reset(), 4)
    assert calls_of_wrappers(lambda: move(env, td, 4)).count("TerminateIllegalWrapper.step") == 3
    assert not calls_of_wrappers(lambda: env.rollout(30, break_when_any_done=False))


class Counting(BaseWrapper):
    """Shows how often it was called, so a call more or less changes the data."""

    def reset(self, seed=None, options=None):
        self.calls = 0
        super().reset(seed, options)

    def step(self, action):
        self.calls += 0.25
        super().step(action)

    def observe(self, agent):
        self.calls += 1
        return super().observe(agent) + self.calls


class Doubling(OrderEnforcingWrapper):
    def observe(self, agent):
        return super().observe(agent) * 2


class OwnLast(BaseWrapper):
    def last(self, observe=True):
        observation, *rest = super().last(observe)
        return (observation if observation is None else observation + 10, *rest)


def patched(env):
    env = AssertOutOfBoundsWrapper(env)
    env.observe = lambda agent: env.env.observe(agent) + 5
    return env


@pytest.mark.parametrize("place", range(4))
@pytest.mark.parametrize("layer", [Counting, Doubling, OwnLast, patched, STOCK[0]])
def test_another_layer_is_called_as_ever_wherever_it_lies(layer, place, monkeypatch):
    def make():
        moves = [Move({"a_0": 1}), Move(events={"a_2": "terminate"}), Move({"a_1": 2}), Move()]
        return wrapped(masked(moves=moves, agents=("a_0", "a_1", "a_2")), [*STOCK[:place], layer, *STOCK[place:]])

    data = played(make, 0.5)
    assert count_illegal(data, ["a"])
    monkeypatch.setattr("marlenv.envs.pettingzoo.shortcut._CHECKING", ())
    assert_same(data, played(make, 0.5))


def test_a_method_that_is_replaced_in_mid_game_is_called():
    built = wrapped(masked())
    env, sent = PettingZooEnv(built), []
    td = move(env, env.reset(), 0)
    built.env.step = lambda action: sent.append(action) or built.env.env.step(action)
    move(env, td, 1)
    assert sent == [1]


def test_a_method_that_is_replaced_on_a_stock_class_is_called(monkeypatch):
    step = functools.wraps(AssertOutOfBoundsWrapper.step)(lambda self, action: self.env.step(1))
    monkeypatch.setattr(AssertOutOfBoundsWrapper, "step", step)
    env = PettingZooEnv(wrapped(masked()))
    move(env, env.reset(), 0)
    assert env.get_attr("received") == [{"a_0": 1}]


def test_agents_with_fewer_actions_than_their_group_play_as_through_the_wrappers():
    def make():
        spaces = {"a_0": Discrete(2), "a_1": Discrete(4)}
        return wrapped(masked(action_space=spaces, tell=lambda a, t: {"action_mask": np.arange(spaces[a].n) != 1}))

    data = played(make, 0)
    assert data["a", "action"].max() == 3
    assert_same(data, played(lambda: BaseWrapper(make()), 0))


@pytest.mark.parametrize("space", [Discrete(2), Discrete(3, start=3), PAIR])
def test_an_action_outside_the_space_of_the_moment_gets_the_wrappers_error(space):
    game = InTurn([Move()] * 100)
    env = PettingZooEnv(wrapped(game, STOCK[1:]))
    td = env.reset()
    for _ in range(70):  # By now marlenv itself has stopped looking at the spaces.
        td = move(env, td, 2)
    game.spaces = PAIR, space
    with pytest.raises(Exception, match="action is not in action space"):
        move(env, td, 2)


def test_an_env_without_a_mask_gets_the_wrappers_error():
    env = PettingZooEnv(wrapped(InTurn()))
    with pytest.raises(Exception, match="not found in info"):
        move(env, env.reset(), 0)


def test_the_wrappers_remember_what_they_would_have():
    def memories(wrap):
        built = wrapped(masked())
        env = PettingZooEnv(wrap(built))
        for actions in [0, 1, 0, 1], [1, 2], [0]:
            td = env.reset()
            for action in actions:
                next(iter(built.agent_iter()))
                td = move(env, td, action)
                yield [repr(vars(layer) | {"env": None}) for layer in (built, built.env, built.env.env)]

    assert list(memories(lambda env: env)) == list(memories(BaseWrapper))


def test_the_built_env_can_be_played_on_by_hand():
    built = classic("tictactoe.tictactoe")
    env = VectorEnv(lambda: built, 1, probe_steps=0)
    move(env, move(env, env.reset(), 4), 0)
    assert env.call("observe", "player_1")[0]["action_mask"].tolist() == [0, 1, 1, 1, 0, 1, 1, 1, 1]
    built.step(0)
    assert built.rewards == {"player_1": -1, "player_2": 0}


def test_a_snapshot_from_before_an_illegal_move_plays_on():
    env = PettingZooEnv("tictactoe_v3", seed=0)
    td = move(env, env.reset(), 4)
    snapshot = env.snapshot()
    ended = move(env, td, 4)
    assert ended["player", "reward"].flatten().tolist() == [0, -1]
    assert not move(env, env.restore(snapshot), 0)["done"]
    assert_same(move(env, env.restore(snapshot), 4), ended)
