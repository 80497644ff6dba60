import numpy as np
import pytest
import torch
from duels import play_both
from twins import prove

from marlenv import VectorEnv


def test_it_equals_the_plain_task():
    assert prove("tictactoe_v3", lambda rng: {"screen_height": 8}, rounds=8, steps=30, long_steps=100) > 50


@pytest.mark.parametrize(
    ("actions", "rewards"),
    [
        pytest.param([0, 3, 1, 4, 8, 5], [-1, 1], id="the second player wins"),
        pytest.param([0, 1, 2, 4, 3, 5, 7, 6, 8], [0, 0], id="a draw"),
        pytest.param([0, 1, 2, 3, 4, 5, 7, 6, 8], [1, -1], id="a win on the last square"),
        pytest.param([4, 4], [0, -1], id="a taken square"),
    ],
)
def test_endings(actions, rewards):
    assert play_both("tictactoe_v3", actions) == rewards


def test_it_has_5478_positions_and_255168_games():
    """Each position is played out once, along one of the ways to it, and counts for all of them."""
    scripts, ways, positions, games = np.zeros((1, 0), int), np.ones(1), 1, 0
    while len(scripts):
        parents, squares = (scripts[:, :, None] != np.arange(9)).all(1).nonzero()
        scripts = np.column_stack([scripts[parents], squares])
        with VectorEnv("fast/tictactoe_v3", len(scripts), group_map={"all": ["player_1", "player_2"]}) as env:
            moves = iter(torch.tensor(scripts.T)[..., None].expand(-1, -1, 2))
            data = env.rollout(scripts.shape[1], lambda td, moves=moves: td.set(("all", "action"), next(moves)))
        last = data[:, -1]["next"]
        boards = last["all", "observation", "observation"].flatten(1).numpy()
        _, first, same = np.unique(boards, axis=0, return_index=True, return_inverse=True)
        ways, over = np.bincount(same.ravel(), ways[parents]), last["done"][:, 0].numpy()[first]
        positions, games = positions + len(first), games + ways[over].sum()
        scripts, ways = scripts[first][~over], ways[~over]
    assert (positions, games) == (5478, 255168)


@pytest.mark.parametrize("action", [-1, 9, 2**40])
def test_an_action_off_the_board_is_refused_as_by_the_plain_task(action):
    errors = []
    for name in ("fast/tictactoe_v3", "tictactoe_v3"):
        with pytest.raises(Exception, match=str(action)) as caught, VectorEnv(name, 1) as env:  # noqa: PT012
            td = env.rand_action(env.reset())
            td[next(iter(env.group_map)), "action"][:] = action
            env.step(td)
        errors.append(repr(caught.value))
    assert errors[0] == errors[1]


def test_rendering_is_left_to_the_plain_task():
    with pytest.raises(TypeError, match="plain task 'tictactoe_v3'"):
        VectorEnv("fast/tictactoe_v3", 1, render_mode="rgb_array")
    with pytest.raises(AttributeError, match="plain task 'tictactoe_v3'"):
        VectorEnv("fast/tictactoe_v3", 1).render()
