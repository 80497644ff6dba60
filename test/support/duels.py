"""Playing the same scripted game of two players on a twin and on its plain task."""

import torch
from twins import assert_bits_equal

from marlenv import VectorEnv


def play_both(name, actions, set_up=None):
    """Require the same bits, and that every action is played. Returns the rewards at the end, or None if it goes on.

    `set_up` is `{task: {attribute: value}}`, to be set before the first action.
    """
    results = []
    for task in (f"fast/{name}", name):
        with VectorEnv(task, 1, seed=0, group_map={"players": players_of(task)}) as env:
            attributes, script = dict((set_up or {}).get(task, {})), iter(actions)

            def policy(td, env=env, attributes=attributes, script=script):
                while attributes:
                    env.set_attr(*attributes.popitem())
                return td.set(("players", "action"), torch.full((1, 2), next(script)))

            results.append(env.rollout(len(actions), policy))
    assert_bits_equal(*results, context=(name, actions))
    assert results[0].shape == (1, len(actions))
    last = results[0][0, -1]["next"]
    return last["players", "reward"].flatten().tolist() if last["done"] else None


def players_of(task):
    return ["player_1", "player_2"] if "tictactoe" in task else ["player_0", "player_1"]
