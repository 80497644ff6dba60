"""Drawn spaces, and drawn games in which agents join, finish, vanish, come back and run out of legal actions."""

import numpy as np
from envs import InTurn, Move, Together
from gymnasium import spaces
from hypothesis import strategies as st

AGENTS = ["a_0", "a_1", "a_2"]
events = st.dictionaries(
    st.sampled_from(AGENTS), st.sampled_from(["join", "join", "terminate", "truncate", "both", "vanish"]), max_size=2
)
rewards = st.dictionaries(st.sampled_from(AGENTS), st.integers(-8, 8).map(lambda quarters: quarters / 4))


@st.composite
def games(draw):
    """A function that makes the same game each time, in either API."""
    moves = draw(st.lists(st.builds(Move, rewards, events, st.booleans()), min_size=1, max_size=10))
    masks = draw(st.lists(st.lists(st.integers(0, 1), min_size=3, max_size=3), min_size=1, max_size=5))
    stage = {
        "agents": AGENTS,
        "absent": draw(st.sets(st.sampled_from(AGENTS), max_size=2)),
        "see": lambda agent, t: [t + 1, AGENTS.index(agent)],
        "tell": lambda agent, t: {"action_mask": masks[(t + AGENTS.index(agent)) % len(masks)]},
    }
    if draw(st.booleans()):
        retire = draw(st.sampled_from(["first", "late"]))
        return lambda: InTurn(moves, retire=retire, **stage)
    return lambda: Together(
        events={t: move.events for t, move in enumerate(moves, start=1)},
        length=len(moves),
        pay=lambda agent, t: moves[(t - 1) % len(moves)].rewards.get(agent, 0),
        **stage,
    )


sizes, starts = st.integers(1, 4), st.integers(-3, 3)
boxes = st.builds(
    spaces.Box,
    st.integers(0, 2),
    st.integers(3, 9),
    st.lists(sizes, max_size=2).map(tuple),
    st.sampled_from([np.float32, np.float64, np.uint8, np.int32]),
)

fixed_leaves = st.one_of(
    boxes,
    st.builds(spaces.Discrete, sizes, start=starts),
    st.lists(st.tuples(sizes, starts), min_size=1, max_size=3).map(
        lambda parts: spaces.MultiDiscrete([n for n, _ in parts], start=[s for _, s in parts])
    ),
    st.builds(spaces.MultiBinary, sizes),
)


def nested(leaves):
    def containers(inner):
        return st.dictionaries(st.sampled_from("xyz"), inner, min_size=1).map(spaces.Dict) | st.lists(
            inner, min_size=1, max_size=3
        ).map(spaces.Tuple)

    return st.recursive(leaves, containers, max_leaves=4)
