"""Drawn games in which agents join, finish, vanish, come back and run out of legal actions."""

from envs import InTurn, Move, Together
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
