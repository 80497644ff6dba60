import numpy as np
import pytest
import torch
from envs import Together, in_api
from gymnasium.spaces import Box, Text
from helpers import F, T, both_apis

from marlenv import PettingZooEnv, check_env_specs

pytestmark = pytest.mark.oldest


def play(game, **options):
    """The "next" of four steps, and their other infos."""
    env = PettingZooEnv(game, **options)
    return env.rollout(4)["next"], env.other_infos()


def comings_and_goings(agent, t):
    info = {"id": 16777217, "note": "fine"}
    if t in (0, 1, 3):
        info["score"] = t / 2 if t else 0
    return info | ({"end": {"won": agent == "a_0"}} if t == 4 else {})


@both_apis
def test_infos_that_come_and_go(parallel):
    data, others = play(
        in_api(parallel, tell=comings_and_goings, announce=lambda t: {"common": {"t": t}}), probe_steps=4
    )
    info, given = data["a", "info"], data["a", "info_mask"]
    assert (info["score"][:, 0].tolist(), given["score"][:, 0].tolist()) == ([0.5, 0, 1.5, 0], [T, F, T, F])
    assert info["id"].unique().tolist() == [16777217]
    assert (info["end", "won"][3].tolist(), given["end", "won"][:, 1].tolist()) == ([T, F], [F, F, F, T])
    assert data["info", "common", "t"].tolist() == [1, 2, 3, 4]
    assert {(info.key, info.value) for info in others} == {("note", "fine")}


@both_apis
def test_declared_keys(parallel):
    game = in_api(parallel, tell=comings_and_goings, announce=lambda t: {"round": t} if t > 2 else {})
    data, others = play(game, info_spaces={"note": Text(6), "end": {"won": bool}, None: {"round": int}})
    assert data["a", "info", "note", "values"][0, 0].tolist() == [*b"fine", 0, 0]
    assert data["a", "info_mask", "note"].all()
    assert (data["info", "round"].tolist(), data["info_mask", "round"].tolist()) == ([0, 0, 3, 4], [F, F, T, T])
    assert others == []


def test_a_declared_key_that_the_env_gives_at_the_root_stays_there():
    data, _ = play(Together(announce=lambda t: {"phase": "day"}), info_spaces={"phase": Text(3)})
    assert (data["info", "phase", "length"].tolist(), "info" in data["a"].keys()) == ([3] * 4, False)


@pytest.mark.parametrize(
    ("first", "later", "declared"),
    [
        (True, 0.5, None),
        (0, 2**53 + 1, None),
        (np.zeros(2, np.float32), np.array([0.1, 0.2]), None),
        (np.zeros(2), np.zeros(3), None),
        (0, "one", None),
        (0, {"x": 1}, None),
        (0, 1.5, int),
        ("a", "abc", Text(2)),
        (np.zeros(1), np.array([300]), Box(0, 255, (1,), np.uint8)),
    ],
)
def test_a_value_that_does_not_fit_is_an_other_info(first, later, declared):
    game = Together(tell=lambda agent, t: {"x": later if t in (2, 3) else first})
    data, others = play(game, info_spaces=declared and {"x": declared})
    assert data["a", "info_mask", "x"][:, 0].tolist() == [T, F, F, T]
    assert not data["a", "info"][1:3].any()
    np.testing.assert_equal(
        [tuple(info) for info in others], [(0, step, agent, "x", later) for step in (1, 2) for agent in ("a_0", "a_1")]
    )


def test_numbers_of_every_kind_are_stored_exactly():
    info = {"big": 2**60 + 1, "half": np.float32(0.5), "tensor": torch.tensor([1, 2]), "list": [1, 2], 3: np.bool_(1)}
    data, others = play(Together(tell=lambda agent, t: info))
    assert {key: (value.dtype, value[0, 0].tolist()) for key, value in data["a", "info"].items()} == {
        "big": (torch.int64, 2**60 + 1),
        "half": (torch.float64, 0.5),
        "tensor": (torch.int64, [1, 2]),
        "list": (torch.float64, [1, 2]),
        "3": (torch.bool, True),
    }
    assert others == []


@pytest.mark.parametrize("nothing", [None, "", [], {}, np.zeros(0)])
def test_empty_values_are_no_data(nothing):
    data, others = play(Together(tell=lambda agent, t: {"x": nothing if t % 2 else 0, "never": nothing}))
    assert (data["a", "info_mask", "x"][:, 0].tolist(), list(data["a", "info"].keys()), others) == (
        [F, T, F, T],
        ["x"],
        [],
    )


def test_infos_can_be_turned_off_and_masks_still_count():
    data, others = play(Together(tell=lambda agent, t: {"x": 1, "y": "z", "action_mask": [0, 1, 0]}), info_spaces=False)
    assert ({"info", "info_mask"} & set(data["a"].keys()), others) == (set(), [])
    assert data["a", "action_mask"][0, 0].tolist() == [F, T, F]


def test_only_groups_with_info_keys_have_the_trees():
    data, _ = play(Together(["a_0", "b_0"], tell=lambda agent, t: {"x": 1} if agent == "a_0" else {}))
    assert ["info_mask" in data[group].keys() for group in "ab"] == [T, F]


def test_an_object_without_a_shape_is_an_other_info():
    _, others = play(Together(tell=lambda agent, t: {"space": Text(3)}))
    assert others[0] == (0, 0, "a_0", "space", Text(3))


def test_nan_and_numbers_that_need_other_dtypes():
    game = Together(tell=lambda agent, t: {"mean": np.nan, "wide": np.ones(2, np.longdouble), "hash": t and 2**63 + t})
    check_env_specs(PettingZooEnv(game))
    info = PettingZooEnv(game, info_spaces={"hash": np.uint64}).rollout(1)[0]["next", "a", "info"][0]
    assert (info["hash"].item(), info["wide"].tolist(), bool(info["mean"].isnan())) == (2**63 + 1, [1, 1], True)
