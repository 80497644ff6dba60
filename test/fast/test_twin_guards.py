"""What a twin refuses or warns of, since it could not give its task's data."""

import warnings

import pettingzoo
import pytest
from helpers import refused
from twins import assert_bits_equal

from marlenv import VectorEnv
from marlenv.tasks import recipes


@pytest.mark.parametrize(
    ("task", "name", "value"),
    [
        ("rps_v2", "max_cycles", None),
        ("simple_spread_v4", "N", 5),
        ("simple_spread_v4", "curriculum", True),
        ("simple_spread_v4", "local_ratio", 2),
        ("simple_tag_v4", "continuous_actions", True),
        ("simple_tag_v4", "max_cycles", "3"),
        ("simple_world_comm_v3", "num_forests", 0),
    ],
)
def test_a_setting_that_would_not_be_honoured_is_refused(task, name, value):
    with refused(ValueError, name):
        VectorEnv(f"fast/{task}", 1).set_attr(name, value)


def test_the_other_settings_act_as_the_arguments_do():
    settings = {"max_cycles": 3, "local_ratio": 0.25, "terminate_on_success": True}
    twin, plain = VectorEnv("fast/simple_spread_v4", 2, seed=0), VectorEnv("simple_spread_v4", 2, seed=0, **settings)
    for name, value in settings.items():
        twin.set_attr(name, value)
    assert_bits_equal(*(env.rollout(7, break_when_any_done=False) for env in (twin, plain)))


@pytest.mark.parametrize(
    ("task", "name"),
    [
        ("go_v6", "board_size"),
        ("pistonball_v6", "n_pistons"),
        ("simple_adversary_v3", "N"),
        ("simple_spread_v4", "N"),
        *(("simple_tag_v4", f"num_{kind}") for kind in ("good", "adversaries", "obstacles")),
        *(("simple_world_comm_v3", f"num_{kind}") for kind in ("good", "adversaries", "obstacles", "food", "forests")),
    ],
)
def test_a_size_beyond_memory_is_refused_by_name(task, name):
    with refused(MemoryError, f"{name}=1,000,000,000,000"):
        VectorEnv(f"fast/{task}", 1, **{name: 10**12})


def test_a_name_that_means_another_version_here_is_warned_of(monkeypatch):
    with warnings.catch_warnings(action="error"):
        recipes.resolve("fast/go", None, {})
    monkeypatch.setattr(pettingzoo, "aec_registry", {"classic/go-v99": None}, raising=False)
    with pytest.warns(UserWarning, match="'go' means 'go_v99'"):
        recipes.resolve("fast/go", None, {})
    with warnings.catch_warnings(action="error"):
        recipes.resolve("fast/go_v6", None, {})


def test_an_older_chess_is_warned_of(tmp_path, monkeypatch):
    (tmp_path / "chess-1.11.2.dist-info").mkdir()
    (tmp_path / "chess-1.11.2.dist-info/METADATA").write_text("Name: chess\nVersion: 1.11.2\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.warns(UserWarning, match="chess 1.11.2 .* fiftieth move"):
        recipes.resolve("fast/chess_v6", None, {})
