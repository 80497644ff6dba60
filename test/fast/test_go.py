import numpy as np
import pytest
import torch
from twins import assert_bits_equal, compare, prove

from marlenv import MarlGroupMapType, PettingZooEnv, VectorEnv
from marlenv._errors import ActionError, ArgumentError

pytestmark = pytest.mark.slow

NAME = "go_v6"
SIZE = 5
PASS = SIZE * SIZE


def actions_of(moves):
    """The actions for moves such as "b3 pass", where the letter is the column and the digit is the row."""
    return [PASS if move == "pass" else SIZE * (int(move[1]) - 1) + "abcde".index(move[0]) for move in moves.split()]


def play(moves, komi=0.5):
    """Play the moves in both envs, require the same data, and return the last frame."""
    rollouts = []
    for task in f"fast/{NAME}", NAME:
        actions = actions_of(moves)

        def policy(td, script=iter(actions)):  # noqa: B008 - each env gets a script of its own
            return td.set(("all", "action"), torch.full((2,), next(script)))

        with PettingZooEnv(task, seed=0, board_size=SIZE, komi=komi, group_map={"all": ["black_0", "white_0"]}) as env:
            rollouts.append(env.rollout(len(actions), policy))
    assert_bits_equal(*rollouts, context=moves)
    assert len(rollouts[0]) == len(actions)
    return rollouts[0][-1]["next"]


def is_offered(frame, move):
    return frame["all", "action_mask"][frame["all", "mask"], actions_of(move)[0]].item()


def stones(frame, plane):
    """Plane 0 has the stones of whoever just moved, and plane 1 the other's."""
    return frame["all", "observation", "observation"][0, ..., plane].flatten().nonzero().flatten().tolist()


def rewards(frame):
    return frame["all", "reward"].flatten().tolist()


def draw_arguments(rng):
    return {"board_size": int(rng.choice([2, 3, 4, 5, 6, 7, 9, 13, 19])), "komi": int(rng.integers(-4, 16)) / 2}


def test_it_equals_the_plain_task():
    assert prove(NAME, draw_arguments, rounds=8, steps=60, long_steps=800, slips=0.03) > 20


@pytest.mark.parametrize(("size", "steps"), [(1, 6), (9, 300), (19, 700), (26, 20)])
def test_games_on_any_board_equal_the_plain_task(size, steps):
    data = compare(NAME, steps, num_envs=1, board_size=size)
    assert data["next", "black", "observation", "observation"].any() == (size > 1)


KO = "b1 c1 a2 d2 b3 c3 e5 b2 c2"  # Black's last stone takes b2.


def test_ko_cannot_be_retaken_at_once():
    frame = play(KO)
    assert stones(frame, 1) == actions_of("c1 d2 c3")
    assert not is_offered(frame, "b2")
    assert rewards(play(f"{KO} b2")) == [0, -1]


@pytest.mark.parametrize("meanwhile", ["a5 e4", "pass e4", "a5 pass"])
def test_ko_can_be_retaken_a_move_later(meanwhile):
    frame = play(f"{KO} {meanwhile} b2")
    assert actions_of("c2")[0] not in stones(frame, 1)
    assert not is_offered(frame, "c2")


def test_taking_two_stones_is_no_ko():
    frame = play("a2 a1 b2 b1 e5 c2 e4 d1 c1")
    assert stones(frame, 1) == actions_of("d1 c2")
    assert is_offered(frame, "b1")


def test_taking_one_stone_with_a_chain_is_no_ko():
    frame = play("c1 a1 a2 b2 e5 c2 e4 d1 b1")
    assert stones(frame, 1) == actions_of("d1 b2 c2")
    assert stones(play("c1 a1 a2 b2 e5 c2 e4 d1 b1 a1"), 1) == actions_of("a2 e4 e5")


@pytest.mark.parametrize("moves", ["b1 e5 a2", "c1 b1 b2 e5 a2"], ids=["one stone", "two stones"])
def test_suicide_is_illegal(moves):
    assert not is_offered(play(moves), "a1")
    frame = play(f"{moves} a1")
    assert frame["done"]
    assert rewards(frame) == [0, -1]


def test_filling_ones_own_eye_is_legal_while_the_chain_has_another_liberty():
    assert stones(play("b1 e5 a2 e4 a1"), 0) == actions_of("a1 b1 a2")


def test_a_move_without_liberties_is_legal_if_it_captures():
    frame = play("b1 c1 a2 c2 b2 a3 pass b3 pass a1")  # The chain touches its last liberty, a1, twice.
    assert stones(frame, 0) == actions_of("a1 c1 c2 a3 b3")
    assert stones(frame, 1) == []


def test_only_two_passes_in_a_row_end_the_game():
    assert not play("pass a1 pass b1 c1 pass")["done"]
    assert play("a1 pass pass")["done"]


WALLS = "c1 e1 c2 e2 c3 e3 c4 e4 c5 e5 pass pass"  # Black has 15 points, White 5, and column d is nobody's.


@pytest.mark.parametrize(
    ("moves", "komi", "black"),
    [(WALLS, 9.5, 1), (WALLS, 10, 0), (WALLS, 10.5, -1), ("pass pass", 0, 0), ("pass c3 pass pass", -25.5, 1)],
)
def test_area_and_komi_decide_the_game(moves, komi, black):
    assert rewards(play(moves, komi)) == [black, -black]


def test_two_sizes_can_be_played_side_by_side():
    with (
        VectorEnv(f"fast/{NAME}", 2, seed=0, board_size=4) as small,
        VectorEnv(f"fast/{NAME}", 2, seed=0, board_size=7) as large,
    ):
        large.rollout(5)
        assert_bits_equal(small.rollout(40, break_when_any_done=False), compare(NAME, 40, num_envs=2, board_size=4))


@pytest.mark.parametrize("move", [-1, PASS + 1])
@pytest.mark.parametrize("task", [f"fast/{NAME}", NAME])
def test_an_action_off_the_board_is_an_error(task, move):
    with PettingZooEnv(task, board_size=SIZE, group_map=MarlGroupMapType.ALL_IN_ONE_GROUP) as env:
        td = env.reset().set((*env.group_map, "action"), torch.full((2,), move))
        with pytest.raises(ActionError):
            env.step(td)


@pytest.mark.parametrize(
    "arguments", [{"board_size": 0}, {"board_size": 9.5}, {"board_size": True}, {"komi": "7"}, {"komi": np.zeros(2)}]
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(ArgumentError, match=f"{next(iter(arguments))} must be"):
        PettingZooEnv(f"fast/{NAME}", **arguments)
