"""A mask over the combinations of an action's parts stays where the env put it, and random play keeps to it."""

from collections import Counter

import numpy as np
import pytest
import torch
from envs import PAIR, THREE, Together, in_api
from gymnasium import spaces
from helpers import assert_same, both_apis, refused

from marlenv import BatchedEnv, PettingZooEnv, VectorEnv

FOUR, GRID = spaces.Discrete(4), spaces.MultiDiscrete([3, 4])
MOVES = [
    spaces.Dict(square=THREE, heading=FOUR),
    spaces.Dict({"square": THREE, "heading": FOUR}),
    spaces.Tuple((THREE, FOUR)),
    GRID,
]


def mask_at(t):
    return np.roll(np.eye(3, 4, dtype=np.int8), t, 1)


def game(parallel=True, moves=GRID, place="declared", mask=mask_at):
    stage = {"see": lambda agent, t: {"observation": [t, t], "action_mask": mask(t)}}
    if place == "declared":
        stage["observation_space"] = spaces.Dict(observation=PAIR, action_mask=spaces.MultiBinary(mask(0).shape))
    elif place == "unnamed":
        stage["observation_space"] = spaces.Dict(observation=PAIR)
    elif place == "info":
        stage = {"tell": lambda agent, t: {"action_mask": mask(t)}}
    return in_api(parallel, action_space=moves, **stage)


def assert_legal(bare):
    assert len(bare.received) == 4
    for t, actions in enumerate(bare.received):
        for action in actions.values():
            assert mask_at(t)[(action["square"], action["heading"]) if isinstance(action, dict) else tuple(action)]


@both_apis
@pytest.mark.parametrize("moves", MOVES)
@pytest.mark.parametrize("place", ["declared", "beside", "unnamed", "info"])
@pytest.mark.filterwarnings("error")
def test_the_mask_is_kept_and_random_actions_are_legal(parallel, moves, place):
    env = PettingZooEnv(game(parallel, moves, place), seed=0)
    data = env.rollout(9)
    assert (data["a", "info" if place == "info" else "observation", "action_mask"][1, 1].numpy() == mask_at(1)).all()
    assert_legal(env.unwrapped)


@pytest.mark.parametrize(
    "options", [{"info_spaces": False}, {"categorical_actions": False}, {"use_action_mask": False}, {"probe_steps": 4}]
)
def test_rand_action_is_legal_under_any_options(options):
    env = PettingZooEnv(game(place="info"), seed=0, **options)
    td = env.reset()
    for _ in range(4):
        td = env.step(env.rand_action(td))["next"]
    assert_legal(env.unwrapped)


@pytest.mark.parametrize("shape", [(3, 4), (12,)])
def test_each_legal_combination_is_as_likely_as_any_other(shape):
    mask = np.int8([[1, 1, 1, 0], [0, 0, 0, 0], [0, 0, 0, 1]]).reshape(shape)
    data = VectorEnv(lambda: game(mask=lambda t: mask), 4, seed=0).rollout(250, break_when_any_done=False)
    counts = Counter(map(tuple, data["a", "action"].reshape(-1, 2).tolist()))
    assert set(counts) == {(0, 0), (0, 1), (0, 2), (2, 3)}
    assert all(430 < count < 570 for count in counts.values())


@pytest.mark.parametrize(
    ("mask", "allowed"), [([0, 1, 0, 0, 0, 1, 1], {(1, 2), (1, 3)}), ([0, 0, 1, 0], {(0, 2), (1, 2), (2, 2)})]
)
def test_a_mask_of_the_parts_end_to_end_or_of_one_part(mask, allowed):
    env = PettingZooEnv(game(moves=MOVES[2], mask=lambda t: np.int8(mask)), seed=0)
    actions = env.by_agent(env.rollout(20, break_when_any_done=False), "action")
    assert {action for step in actions for action in step.values()} == allowed


def test_a_mask_that_fits_no_part_is_refused():
    with refused(ValueError, "shape (5, 5)", "[3, 4]"):
        PettingZooEnv(game(mask=lambda t: np.ones((5, 5), np.int8))).rollout(1)


def test_a_teammates_mask_of_another_shape_is_refused():
    def tell(agent, t):
        return {"action_mask": mask_at(t).ravel() if agent == "a_1" else mask_at(t)}

    with refused(ValueError, "'a_1'", "action_mask"):
        PettingZooEnv(Together(action_space=GRID, tell=tell)).rollout(1)


class Batched(BatchedEnv):
    def __init__(self, place, compiled):
        mask = spaces.MultiBinary((3, 4))
        seen = PAIR if place == "info" else spaces.Dict(observation=PAIR, action_mask=mask)
        infos = {"action_mask": mask} if place == "info" else None
        super().__init__(["a_0", "a_1"], seen, GRID, arrays={"t": 0}, info_spaces=infos, compiled=compiled)

    def reset(self, ids, options):
        self.t[ids] = -1
        self.step(ids)

    def step(self, ids):
        self.t[ids] += 1
        (self.info or self.observation)["action_mask"][ids] = np.array([mask_at(t) for t in self.t[ids]])[:, None]
        self.truncated[ids] = self.t[ids, None] == 4


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("place", ["declared", "info"])
def test_a_batched_env_draws_the_same_actions(place, compiled):
    plain = VectorEnv(lambda: game(place=place), 3, seed=0).rollout(4)
    ours = VectorEnv(Batched, 3, seed=0, place=place, compiled=compiled, info_spaces=False).rollout(4)
    assert_same(ours.select(("a", "action")), plain.select(("a", "action")))


@pytest.mark.slow
@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_group_without_a_policy_plays_legally(num_workers):
    groups = {"ours": ["a_0"], "theirs": ["a_1"]}
    with VectorEnv(game, 4, num_workers=num_workers, group_map=groups, seed=0) as env:
        data = env.rollout(4, {"ours": lambda ours: ours.set("action", torch.zeros(4, 1, 2, dtype=torch.int64))})
    for t, actions in enumerate(data["theirs", "action"][:, :, 0].numpy().swapaxes(0, 1)):
        assert mask_at(t)[*actions.T].all()
