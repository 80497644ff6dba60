import pytest
import torch
from helpers import both_apis, refused
from twins import assert_bits_equal, prove

from marlenv import VectorEnv


def test_it_equals_the_plain_task():
    def arguments(rng):
        signs, cycles = int(rng.choice([3, 5, 9])), int(rng.integers(8))
        return {"parallel": bool(rng.integers(2)), "num_actions": signs, "max_cycles": cycles}

    assert prove("rps_v2", arguments, rounds=8, steps=20, long_steps=200) > 50


def test_who_beats_whom_with_spock_and_the_lizard():
    rock, paper, scissors, spock, lizard = range(5)
    beats = {rock: (scissors, lizard), paper: (rock, spock), scissors: (paper, lizard), spock: (rock, scissors)}
    beats[lizard] = paper, spock
    env, signs = VectorEnv("fast/rps_v2", 25, num_actions=5), torch.cartesian_prod(torch.arange(5), torch.arange(5))
    after = env.step(env.reset().set(("player", "action"), signs))["next", "player"]
    wins = [(other in beats[own]) - (own in beats[other]) for own, other in signs.tolist()]
    assert after["reward"][..., 0].tolist() == [[win, -win] for win in wins]
    assert torch.equal(after["observation"], signs.flip(1))


@both_apis
def test_max_cycles_can_be_set(parallel):
    results = []
    for task in ("fast/rps_v2", "rps_v2"):
        env = VectorEnv(task, 2, seed=0, parallel=parallel)
        env.set_attr("max_cycles", 2)
        results.append(env.rollout(8, break_when_any_done=False))
    assert_bits_equal(*results)
    assert results[0]["next", "truncated"].sum() == (8 if parallel else 4)


@pytest.mark.parametrize(("name", "value"), [("num_actions", 4), ("num_actions", 1), ("max_cycles", None)])
def test_what_the_plain_task_cannot_play_is_refused(name, value):
    with refused(ValueError, name):
        VectorEnv("fast/rps_v2", 1, **{name: value})
