"""Under an exact critic, advantages are 0 on average, however the steps are cut into batches."""

import functools

import pytest
import torch
from gamble import Gamble
from helpers import assert_same, refused, through_a_file

from marlenv import AgentTransitions, Collector, PettingZooEnv, VectorEnv, gae

LINES = [sum(1 << square for square in range(a, b, c)) for a, b, c in [(0, 9, 4), (2, 7, 2)]]
LINES += [0b111 << 3 * row for row in range(3)] + [0b1001001 << column for column in range(3)]


@functools.cache
def worth(mine, theirs):
    """What random tic-tac-toe gives the player to move. Each side's squares are bits."""
    if any(theirs & line == line for line in LINES):
        return -1
    free = [1 << square for square in range(9) if not (mine | theirs) >> square & 1]
    return -sum(worth(theirs, mine | square) for square in free) / max(len(free), 1)


@pytest.fixture(scope="module")
def games():
    """Waiting agents have no true value that an estimate may use, so theirs is NaN."""
    data = VectorEnv("fast/tictactoe_v3", 1500, seed=0).rollout(84, break_when_any_done=False)
    for side in data["player"], data["next", "player"]:
        boards = side.pop("observation")["observation"].flatten(-3, -2).long()
        codes = (boards * (1 << torch.arange(18)).view(2, 9).T).sum((-2, -1))
        seen, places = codes.unique(return_inverse=True)
        values = torch.tensor([worth(code % 512, code // 512) for code in seen.tolist()])
        side["state_value"] = values[places].where(side["mask"], torch.nan)[..., None]
    return data


@pytest.mark.parametrize("size", [1, 2, 3, 4, 7, 84])
def test_tic_tac_toe_has_no_mean_advantage_and_loses_no_turn(games, size):
    transitions = AgentTransitions("player", gamma=1, lmbda=0.95)
    turns = torch.cat([transitions(batch) for batch in games.split(size, 1)])
    assert len(turns) == games.numel() - (~games["next", "done"][:, -1]).sum()
    assert turns["advantage"].std() > 0.3
    for agent in (0, 1):
        assert abs(turns["advantage"][turns["agent"] == agent].mean()) < 0.009


def valued(batch):
    for side in batch["a"], batch["next", "a"]:
        side["state_value"] = torch.zeros(*side.shape, 1)
    return batch


def test_one_env_takes_in_no_late_turn_even_where_it_closed():
    transitions, late = AgentTransitions("a", gamma=1, lmbda=1), []
    for index, batch in enumerate(Collector(PettingZooEnv(Gamble, seed=0), frames_per_batch=3, total_frames=240)):
        state, transitions = through_a_file(transitions.state_dict()), AgentTransitions("a", gamma=1, lmbda=1)
        transitions.load_state_dict(state)
        turns = transitions(valued(batch))
        if index > 3 and batch["is_init"][0]:
            late.append((turns["advantage"][0].item(), batch["next", "done"][-1].item()))
    assert set(late) == {(0, True), (0, False)}


def test_a_whole_game_is_estimated_to_its_end_after_one_that_was_given_up():
    env, transitions = PettingZooEnv(Gamble, seed=0), AgentTransitions("a", gamma=1, lmbda=1)
    transitions(valued(env.rollout(2)))
    for _ in range(6):
        game = valued(env.rollout(9))
        assert transitions(game)["advantage"][0] == game["next", "a", "reward"].sum() != 0


def test_gae_refuses_an_open_turn_and_leaves_the_batch_alone():
    batch = valued(VectorEnv(Gamble, 8, seed=0).rollout(3))
    before = batch.clone()
    for steps in (batch, torch.cat([batch, torch.zeros_like(batch)], 1)):
        with refused(ValueError, "open", "AgentTransitions", "team=True"):
            gae(steps, "a", gamma=1, lmbda=1)
    assert_same(batch, before)
