"""Spaces, masks and the values that envs really return."""

import numpy as np
import pytest
import torch
from envs import PAIR, THREE, Together, in_api
from gymnasium import spaces
from helpers import F, T, assert_same, both_apis, refused

from marlenv import PettingZooEnv, check_env_specs

pytestmark = pytest.mark.oldest


def sent(env, agent="a_0"):
    return [actions[agent] for actions in env.unwrapped.received if agent in actions]


def masked(mask):
    return lambda agent, t: {"action_mask": mask}


@both_apis
def test_start_is_applied_at_the_boundary(parallel):
    space = spaces.Discrete(3, start=-1)
    env = PettingZooEnv(in_api(parallel, observation_space=space, action_space=space, see=lambda agent, t: -1 + t % 3))
    data = env.rollout(3, lambda td: td.set(("a", "action"), torch.zeros(2, dtype=torch.int64)))
    assert set(sent(env)) == {-1}
    assert data["a", "observation"][:, 0].tolist() == [0, 1, 2]


@both_apis
@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.parametrize(
    "mask",
    [(np.array([0, 1], np.int8), np.array([1, 0, 1], np.int8)), np.array([0, 1, 1, 0, 1]), [[0, 1, 0], [1, 0, 1]]],
)
def test_uneven_multidiscrete_mask(mask, one_hot, parallel):
    game = in_api(parallel, action_space=spaces.MultiDiscrete([2, 3], start=[10, 0]), tell=masked(mask))
    env = PettingZooEnv(game, categorical_actions=not one_hot, seed=0)
    data = env.rollout(4)
    assert data["a", "action_mask"][0, 0].tolist() == [[F, T, F], [T, F, T]]
    assert data["a", "action"].shape == ((4, 2, 2, 3) if one_hot else (4, 2, 2))
    assert {tuple(action) for action in sent(env)} <= {(11, 0), (11, 2)}
    assert "info" not in data["a"].keys()


def test_a_part_with_no_legal_value_offers_its_first():
    td = PettingZooEnv(Together(action_space=spaces.MultiDiscrete([2, 2]), tell=masked([0, 0, 0, 1]))).reset()
    assert (td["a", "action_mask"][0].tolist(), td["a", "mask"].tolist()) == ([[T, F], [F, T]], [T, T])


@both_apis
def test_dict_action_with_mask(parallel):
    game = in_api(
        parallel, action_space=spaces.Dict(move=THREE, aim=PAIR), tell=masked({"move": np.array([0, 0, 1], np.int8)})
    )
    env = PettingZooEnv(game)
    data = env.rollout(4)
    assert list(data["a", "action_mask"].keys()) == ["move"]
    assert data["a", "action_mask", "move"][0, 0].tolist() == [F, F, T]
    assert all(action["move"] == 2 and PAIR.contains(action["aim"]) for action in sent(env))


@both_apis
@pytest.mark.parametrize("one_hot", [False, True])
def test_no_legal_action(one_hot, parallel):
    game = in_api(parallel, tell=lambda agent, t: {"action_mask": np.full(3, agent == "a_0", np.int8)})
    env = PettingZooEnv(game, categorical_actions=not one_hot, seed=1)
    data = env.rollout(4)["a"]
    assert (data["alive"][:, 1].all(), data["mask"][:, 1].any(), data["action_mask"].all()) == (T, F, T)
    assert set(sent(env, "a_1")) == {0}


@both_apis
def test_a_truncated_agent_keeps_its_mask_and_a_terminated_one_does_not(parallel):
    last = PettingZooEnv(in_api(parallel, tell=masked([0, 1, 0]))).rollout(9)[-1]
    assert last["next", "a", "action_mask"].tolist() == [[F, T, F]] * 2
    last = PettingZooEnv(Together(events={1: {"a_0": "terminate"}}, tell=masked([0, 1, 0]))).rollout(1)[0]
    assert last["next", "a", "action_mask"].tolist() == [[T, T, T], [F, T, F]]


def test_the_observations_mask_comes_before_the_infos():
    game = Together(
        observation_space=spaces.Dict(board=PAIR, action_mask=spaces.MultiBinary(3)),
        see=lambda agent, t: {"board": [t, t], "action_mask": [1, 0, 0]},
        tell=masked([0, 0, 1]),
    )
    group = PettingZooEnv(game).reset()["a"]
    assert group["action_mask"][0].tolist() == [T, F, F]
    assert (list(group["observation"].keys()), "info" in group.keys()) == (["board"], False)


def test_hiding_the_masks_changes_nothing_else():
    full, bare = (
        PettingZooEnv("tictactoe_v3", seed=0, use_mask=shown, use_action_mask=shown).rollout(
            40, break_when_any_done=False
        )
        for shown in (True, False)
    )
    hidden = [(*prefix, "player", name) for prefix in ((), ("next",)) for name in ("mask", "action_mask")]
    assert_same(full.exclude(*hidden), bare)


@both_apis
def test_mixed_tuple(parallel):
    game = in_api(
        parallel,
        observation_space=spaces.Tuple((PAIR, THREE)),
        action_space=spaces.Tuple((THREE, PAIR)),
        see=lambda agent, t: (np.full(2, t, np.float32), t % 3),
    )
    env = PettingZooEnv(game)
    seen = env.rollout(4)[1]["a", "observation"]
    assert (seen["0"].dtype, seen["0"].shape, seen["1"].dtype, seen["1"].tolist()) == (
        torch.float32,
        (2, 2),
        torch.int64,
        [1, 1],
    )
    assert all(game.action_space("a_0").contains(action) for action in sent(env))


@both_apis
def test_growing_sequence(parallel):
    def make():
        return in_api(
            parallel, observation_space=spaces.Sequence(PAIR), see=lambda agent, t: (np.ones(2, np.float32),) * t
        )

    seen = PettingZooEnv(make, max_length=4).rollout(4)["next", "a", "observation"]
    assert seen["length"][:, 0].tolist() == [1, 2, 3, 4]
    assert seen["values"][1, 0].tolist() == [[1, 1], [1, 1], [0, 0], [0, 0]]
    with refused(ValueError, "max_length", "4 items"):
        PettingZooEnv(make, max_length=3).rollout(4)
    with refused(ValueError, "max_length"):
        PettingZooEnv(make)


def test_a_stacked_sequence_of_dicts():
    space = spaces.Sequence(spaces.Dict(at=PAIR, kind=spaces.Discrete(3, start=1)), stack=True)
    game = Together(observation_space=space, see=lambda agent, t: {"at": np.ones((t, 2)), "kind": np.full(t, 3)})
    env = PettingZooEnv(game, max_length=3)
    after = env.rollout(2)[1]["next"]
    assert after["a", "observation", "values", "kind"][0].tolist() == [2, 2, 0]
    assert env.by_agent(after, "observation")["a_0"]["kind"].tolist() == [3, 3]


def test_graphs():
    def see(agent, t):
        edges = (np.array([2]), np.array([[0, 1]])) if t == 1 else (None, None)
        return spaces.GraphInstance(np.full((2 - t // 2, 2), 5, np.float32), *edges)

    env = PettingZooEnv(Together(observation_space=spaces.Graph(PAIR, THREE), see=see), max_length=3)
    data = env.rollout(2)
    graph = data["next", "a", "observation"][:, 0]
    assert graph["nodes", "values"][..., 0].tolist() == [[5, 5, 0], [5, 0, 0]]
    assert graph["edges", "values"].tolist() == [[2, 0, 0], [0, 0, 0]]
    assert (graph["edge_links", "values"][0, 0].tolist(), graph["edge_links", "length"].tolist()) == ([0, 1], [1, 0])
    assert env.by_agent(data[1], "observation")["a_1"].edge_links.tolist() == [[0, 1]]


@pytest.mark.parametrize(
    "stage",
    [{"observation_space": spaces.OneOf([PAIR, THREE])}, {"action_space": spaces.Text(3)}, {"action_space": [1, 2]}],
)
def test_other_spaces_are_refused(stage):
    with refused(ValueError, "'a_0'"):
        PettingZooEnv(Together(see=lambda agent, t: np.zeros(2), **stage))


def test_random_actions_are_finite_and_in_bounds():
    space = spaces.Dict(
        free=spaces.Box(np.float32([-np.inf, 2, -np.inf]), np.float32([np.inf, np.inf, -3])),
        whole=spaces.Box(-1, 1, (2,), np.int8),
        huge=spaces.Box(np.finfo(float).min, np.finfo(float).max, (), np.float64),
    )
    env = PettingZooEnv(Together(action_space=space, length=200), seed=0)
    actions = env.rollout(200)["a", "action"]
    assert all(space.contains(action) for action in sent(env))
    assert actions.isfinite().all()
    assert actions["whole"].unique().tolist() == [-1, 0, 1]


def read_only(array):
    array.flags.writeable = False
    return array


@both_apis
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
@pytest.mark.parametrize(
    "see",
    [
        lambda t: [t, 1],
        lambda t: (np.float64(t), np.int16(1)),
        lambda t: np.array([t, 1], np.float64),
        lambda t: np.array([1, t], ">i4")[::-1],
        lambda t: read_only(np.array([t, 1], np.float32)),
        lambda t: torch.tensor([t, 1.0], requires_grad=True),
        lambda t: [torch.tensor(t), torch.tensor(1)],
    ],
)
def test_observations_as_people_return_them(see, dtype, parallel):
    def play(see):
        game = in_api(parallel, observation_space=spaces.Box(0, 9, (2,), dtype), see=lambda agent, t: see(t))
        return PettingZooEnv(game, seed=0).rollout(4)

    assert_same(play(see), play(lambda t: np.array([t, 1], dtype)))


@pytest.mark.parametrize(
    "reward", [1, True, np.float32(1), np.int64(1), np.ones(1), np.ones((1, 1)), [1], torch.ones(1)]
)
@pytest.mark.parametrize("flag", [int, np.bool_, lambda value: np.array([value]), torch.tensor])
def test_rewards_and_flags_as_people_return_them(reward, flag):
    game = Together(
        pay=lambda agent, t: reward, flag=flag, events={2: {"a_0": "terminate"}}, tell=lambda agent, t: None
    )
    clean = Together(events={2: {"a_0": "terminate"}})
    assert_same(PettingZooEnv(game, seed=0).rollout(9), PettingZooEnv(clean, seed=0).rollout(9))


@both_apis
@pytest.mark.parametrize(
    ("value", "words"),
    [
        (np.zeros(1, np.uint8), ["(1,)", "(2,)"]),
        (3, ["()", "(2,)"]),
        ([1, 0.5], ["0.5", "uint8"]),
        ([1, 300], ["300"]),
        (np.array([1, -1]), ["-1"]),
        ([1, np.nan], ["nan"]),
        (["1", "2"], ["numbers"]),
        ([1, [2, 3]], ["numbers"]),
    ],
)
def test_a_bad_observation_names_agent_and_key_and_the_env_stays_usable(value, words, parallel):
    game = in_api(
        parallel,
        observation_space=spaces.Dict(spot=spaces.Box(0, 9, (2,), np.uint8)),
        see=lambda agent, t: {"spot": value if (agent, t) == ("a_1", 2) else [t, t]},
    )
    env = PettingZooEnv(game)
    with refused(ValueError, "'a_1'", "'spot'", *words):
        env.rollout(4)
    assert env.rollout(1)["next", "a", "observation", "spot"].tolist() == [[[1, 1], [1, 1]]]


@pytest.mark.parametrize(
    ("stage", "word"),
    [
        ({"pay": lambda agent, t: np.ones(2)}, "reward"),
        ({"pay": lambda agent, t: None}, "reward"),
        ({"tell": masked([1, 1])}, "action_mask"),
        ({"tell": masked([0, -np.inf, 0])}, "action_mask"),
        ({"action_space": spaces.Dict(move=THREE), "tell": masked({"mvoe": [1, 1, 1]})}, "mirror"),
        ({"see": lambda agent, t: None}, "no observation"),
    ],
)
def test_bad_rewards_and_masks(stage, word):
    with refused(ValueError, "'a_0'", word):
        PettingZooEnv(Together(**stage)).rollout(2)


def test_check_env_specs_names_the_leaf_outside_its_spec():
    with refused(ValueError, "step 2", "('next', 'a', 'observation')"):
        check_env_specs(PettingZooEnv(Together(observation_space=spaces.Box(0, 2, (2,)))))


def test_specs():
    env = PettingZooEnv("tictactoe_v3", categorical_actions=False)
    board, action = env.observation_spec["player"]["observation", "observation"], env.action_spec["player", "action"]
    assert (board.shape, board.dtype, board.low.max(), board.high.min()) == ((2, 3, 3, 2), torch.int8, 0, 1)
    assert (action.shape, action.n, env.action_spec["player"].shape) == ((2, 9), 9, (2,))
    assert [action.is_in(value) for value in (action.rand(), action.zero(), action.rand().int())] == [T, F, F]
    assert [board.is_in(value) for value in (board.rand(), board.zero() + 2, board.zero()[0])] == [T, F, F]
    assert env.done_spec.is_in(env.done_spec.rand())
    assert (("player", "done") in env.done_spec, "done" in env.observation_spec) == (T, F)
    assert repr(env.reward_spec) == "player\n  reward  float32 [2, 1]"
    with refused(KeyError, "'playr'"):
        env.action_spec["playr"]
