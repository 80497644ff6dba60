"""The twins of the MPE tasks, against mpe2."""

import pytest
from twins import prove

COUNTS = {  # For each task, the least and the most of each count that is drawn.
    "simple_spread_v4": {"N": (1, 5)},
    "simple_tag_v4": {"num_good": (1, 3), "num_adversaries": (0, 4), "num_obstacles": (0, 3)},
    "simple_v3": {},
    "simple_adversary_v3": {"N": (1, 5)},
    "simple_crypto_v3": {},
    "simple_push_v3": {},
    "simple_reference_v3": {},
    "simple_speaker_listener_v4": {},
    "simple_world_comm_v3": {
        "num_good": (1, 3),
        "num_adversaries": (0, 4),
        "num_obstacles": (0, 2),
        "num_food": (1, 3),
        "num_forests": (0, 3),
    },
}


def draw_arguments(task, rng):
    arguments = {name: int(rng.integers(least, most + 1)) for name, (least, most) in COUNTS[task].items()}
    arguments["max_cycles"] = int(rng.choice([1, 7, 25, 100]))
    flags = ["continuous_actions", "return_state"]
    if task in ("simple_spread_v4", "simple_tag_v4"):
        flags.append("terminate_on_success")
    if task in ("simple_spread_v4", "simple_reference_v3"):
        arguments["local_ratio"] = [0, 1, rng.random(), rng.random()][rng.integers(4)]
    return arguments | {flag: bool(rng.integers(2)) for flag in flags}


@pytest.mark.parametrize("task", COUNTS)
def test_twin_equals_its_task(task):
    assert prove(task, lambda rng: draw_arguments(task, rng), rounds=6, steps=30, long_steps=120) > 0
