"""Envs and wrappers from other packages."""

import pytest
import supersuit
from helpers import returns
from magent2.environments import battle_v4
from mpe2.simple_spread import simple_spread
from replay import assert_replays
from shimmy import OpenSpielCompatibilityV0

from marlenv import PettingZooEnv


def test_magent_battle_with_162_agents():
    def make():
        return battle_v4.parallel_env(max_cycles=12, attack_penalty=-0.1)

    env = PettingZooEnv(make, seed=0)
    assert {group: len(members) for group, members in env.group_map.items()} == {"red": 81, "blue": 81}
    assert assert_replays(env.rollout(20), env.group_map, make(), 0) == 1


def test_magent_agents_die_in_turns():
    env = PettingZooEnv(battle_v4, parallel=False, map_size=12, max_cycles=5, seed=0)
    data = env.rollout(1000)
    assert assert_replays(data, env.group_map, battle_v4.env(map_size=12, max_cycles=5), 0) == 1


@pytest.mark.parametrize("game", ["tic_tac_toe", "kuhn_poker", "backgammon", "matrix_rps", "goofspiel", "liars_dice"])
@pytest.mark.filterwarnings("ignore:.*counts the final move's reward again")
def test_openspiel_returns_are_the_games_own(game):
    env, paid = PettingZooEnv(OpenSpielCompatibilityV0, game_name=game, seed=0), []
    for _ in range(3):
        paid.append(returns(env.rollout(10_000), "player"))
        assert env.unwrapped.game_state.is_terminal()
        assert paid[-1] == env.unwrapped.game_state.returns()
    assert any(map(any, paid))


def test_a_final_reward_that_last_counts_twice_is_reported():
    with pytest.warns(UserWarning, match="counts it once"):
        PettingZooEnv(OpenSpielCompatibilityV0, game_name="tic_tac_toe", seed=0).rollout(50, break_when_any_done=False)


@pytest.mark.parametrize("make", [simple_spread.env, simple_spread.parallel_env])
def test_supersuit_wrappers_are_never_bypassed(make):
    def wrapped():
        env = supersuit.frame_stack_v1(supersuit.agent_indicator_v0(make(max_cycles=5)), 3)
        return supersuit.clip_reward_v0(env, -0.5, 0.5)

    env = PettingZooEnv(wrapped, seed=0)
    data = env.rollout(35, break_when_any_done=False)
    assert assert_replays(data, env.group_map, wrapped(), 0) >= 2
    assert data["next", "agent", "reward"].min() == -0.5
