"""What a twin refuses, since it could not give its task's data."""

import pettingzoo
import pytest
from helpers import refused
from twins import assert_bits_equal

from marlenv import VectorEnv
from marlenv.envs.tasks import recipes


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


def test_a_name_that_means_another_version_here_is_refused(monkeypatch):
    assert recipes.resolve("fast/go", None, {}).name == "fast/go_v6"
    monkeypatch.setattr(pettingzoo, "aec_registry", {"classic/go-v99": None}, raising=False)
    with refused(ValueError, "'go' means 'go_v99'", "Ask for 'fast/go_v6'"):
        recipes.resolve("fast/go", None, {})
    assert recipes.resolve("fast/go_v6", None, {}).name == "fast/go_v6"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put the record of a package's release ahead of the real one."""

    def record(package, version):
        (folder := tmp_path / version / f"{package}-{version}.dist-info").mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(folder.parent)

    return record


def test_a_twin_is_refused_if_its_task_has_other_rules_here(install):
    install("chess", "1.11.2")
    with refused(ImportError, "chess 1.11.2", "fiftieth move", "pip install 'chess>=2'"):
        recipes.resolve("fast/chess_v6", None, {})
    assert recipes.resolve("fast/go_v6", None, {}).name == "fast/go_v6"
    install("chess", "10.0.0")
    assert recipes.resolve("fast/chess_v6", None, {}).name == "fast/chess_v6"
