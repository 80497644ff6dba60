"""The replay oracle agrees with sound data of every kind, and notices when one value is wrong."""

import numpy as np
import pytest
from envs import InTurn, Together
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Text, Tuple
from helpers import both_apis
from replay import assert_replays

from marlenv import PettingZooEnv

UNEVEN = MultiDiscrete([2, 3])
MASKS = {
    "discrete": (Discrete(3), lambda t: [t % 2, 0, t == 2]),
    "parts": (UNEVEN, lambda t: ([t % 2, 0], [0, 1, t % 2])),
    "end to end": (UNEVEN, lambda t: np.array([1, t % 2, 0, t % 2, 1])),
    "table": (MultiDiscrete([2, 2]), lambda t: np.array([[t % 2, 0], [0, t % 2]])),
    "dict": (Dict(move=Discrete(2), aim=Box(0, 1, (1,))), lambda t: {"move": [0, t % 2]}),
    "tuple": (Tuple([Discrete(2), UNEVEN]), lambda t: ([t % 2, 1], (None, [1, 0, 1]))),
}


def make(parallel, kind):
    space, mask = MASKS[kind]
    env = (Together if parallel else InTurn)(
        action_space=space,
        tell=lambda agent, t: {"action_mask": mask(t), "score": {"now": t / 2}, "why": "go" if t == 2 else None},
        announce=lambda t: {"round": t},
    )
    env.state_space, env.state = Box(0, 9, (1,)), lambda: np.array([env.t])
    return env


def play(parallel, kind):
    env = PettingZooEnv(make(parallel, kind), return_state=True, info_spaces={"why": Text(3)}, seed=0)
    return env.rollout(8, break_when_any_done=False), env.group_map


@both_apis
@pytest.mark.parametrize("kind", MASKS)
def test_masks_infos_and_state_replay(kind, parallel):
    assert assert_replays(*play(parallel, kind), make(parallel, kind), 0) == 2


@both_apis
def test_a_wrong_value_under_any_key_is_noticed(parallel):
    data, groups = play(parallel, "tuple")
    keys = [("next", *np.atleast_1d(key).tolist()) for key in data["next"].keys(True, True) if key != "is_init"]
    assert {"state", "info", "info_mask", "action_mask", "why"} <= {name for key in keys for name in key}
    for key in keys:
        wrong = data.clone()
        values = wrong[key][1].numpy().reshape(-1)
        values[0] = not values[0]
        with pytest.raises(AssertionError):
            assert_replays(wrong, groups, make(parallel, "tuple"), 0)
