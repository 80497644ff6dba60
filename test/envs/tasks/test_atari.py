"""The Atari tasks, with nothing but the `atari` extra."""

import importlib
from pathlib import Path

import pytest
from helpers import both_apis
from replay import assert_replays

from marlenv import PettingZooEnv, VectorEnv
from marlenv.envs.tasks import catalog

pytestmark = pytest.mark.atari

pytest.importorskip("multi_agent_ale_py")
ROMS = str(Path(pytest.importorskip("ale_py").__file__).parent)


@both_apis
def test_pong_moves_and_replays_on_bare_pettingzoo(parallel):
    env = PettingZooEnv("pong_v3", parallel, seed=0, max_cycles=80)
    data = env.rollout(999)
    module = importlib.import_module("pettingzoo.atari.pong_v3")
    bare = (module.parallel_env if parallel else module.env)(max_cycles=80, auto_rom_install_path=ROMS)
    assert assert_replays(data, env.group_map, bare, 0) == 1
    assert len({frame.numpy().tobytes() for frame in data["first", "observation"]}) > 20
    assert env.unwrapped.render_mode is None


@pytest.mark.parametrize("name", [entry.name for entry in catalog.entries() if entry.family == "atari"])
def test_every_game_finds_its_rom(name):
    env = PettingZooEnv(name, seed=0, obs_type="ram")
    memory = env.rollout(10)["first", "observation"]
    assert (memory[0] != memory[-1]).any()


def test_workers_find_the_roms():
    with VectorEnv("pong_v3", 2, num_workers=2, seed=0) as venv:
        assert venv.rollout(3)["first", "observation"].flatten(2).any(2).all()


def test_the_users_own_folder_of_roms_stands(tmp_path):
    with pytest.raises(OSError, match="rom pong is not installed"):
        PettingZooEnv("pong_v3", auto_rom_install_path=str(tmp_path))
