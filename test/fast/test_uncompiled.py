"""Twins as plain Python, which is how a kernel is debugged."""

import pickle

import pytest
from helpers import run_python
from twins import assert_bits_equal

from marlenv import VectorEnv

pytestmark = pytest.mark.slow

TASKS = {"connect_four_v3": {}, "chess_v6": {}, "go_v6": {"board_size": 3}, "simple_world_comm_v3": {}}
TASKS |= {
    "hanabi_v5": {},
    "rps_v2": {},
    "leduc_holdem_v4": {},
    "texas_holdem_v4": {},
    "texas_holdem_no_limit_v6": {"num_players": 4},
}
PLAY = f"""
import pickle, sys, warnings, marlenv
warnings.simplefilter("error", RuntimeWarning)
envs = [marlenv.VectorEnv("fast/" + task, 1, seed=0, **arguments) for task, arguments in {TASKS}.items()]
with open(sys.argv[1], "wb") as file:
    pickle.dump([env.rollout(30, break_when_any_done=False) for env in envs], file)
"""


def test_twins_give_the_same_data_without_the_compiler(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("NUMBA_DISABLE_JIT", "1")
        run_python("-c", PLAY, str(tmp_path / "data"))
    for (task, arguments), data in zip(TASKS.items(), pickle.loads((tmp_path / "data").read_bytes()), strict=True):
        compiled = VectorEnv(f"fast/{task}", 1, seed=0, **arguments)
        assert_bits_equal(data, compiled.rollout(30, break_when_any_done=False), task)
