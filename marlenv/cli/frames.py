"""What can be wrong with the values of a single frame."""

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from marlenv.data.layout import Layout
from marlenv.data.leaves import MASK, Arrays, Space, corner, parts, under

Faults = Iterator[tuple[Hashable, str]]


def frame_faults(layout: Layout, views: Arrays) -> Faults:
    """The faults of a frame, each with a topic that is the same wherever it recurs."""
    everyone_is_observed = layout.env_spec.parallel or layout.options.observe == "all"
    for group, members in layout.groups.items():
        observations = under(views, group, "observation")
        for index, agent in enumerate(members):
            rewards = views[group, "reward"][index]
            for reward in rewards[~np.isfinite(rewards)]:
                yield (group, "reward"), f"the reward of {agent!r} is {_spelled(reward)}. Pay finite numbers only."
            own = {key: view[index, ...] for key, view in observations.items()}
            # Zeros may stand for an agent that was not observed. Anything else came from the env.
            shown = views[group, "alive" if everyone_is_observed else "mask"][index]
            if shown or any(view.any() for view in own.values()):
                space = layout.observation_spaces[agent]
                yield from _outside(layout, space, own, (group, "observation"), f"the observation of {agent!r}")
    if layout.env_spec.state_space is not None:
        yield from _outside(layout, layout.env_spec.state_space, under(views, "state"), ("state",), "the state")


def stray_faults(space: Space, value: Any, what: str) -> Faults:
    """What a value has beyond its space that the stored frame does not show."""
    if isinstance(space, spaces.Dict) and (strays := [key for key in value if key not in (*space.spaces, MASK)]):
        yield ("keys", *strays), f"{what} has the keys {strays}, which are left out. Add them to its space."
    if isinstance(space, spaces.Text) and (letters := sorted(set(value) - space.character_set)):
        yield "charset", f"{what} is outside its space: it has the characters {letters}. Add them to its charset."
    for _, key, part in parts(space) or ():
        yield from stray_faults(part, value[key], what)


def _outside(layout: Layout, space: Space, views: Arrays, topic: tuple[str, ...], what: str) -> Faults:
    for key, leaf in layout.describe(space, what).items():
        values = views[key][corner(leaf.shape)]
        if "values" in key and (length := views.get((*key[: key.index("values")], "length"))) is not None:
            leaf = leaf.with_zero() if length.ndim or key.count("values") > 1 else leaf
            values = values if length.ndim else values[: int(length)]
        where = f"{what} under {'.'.join(key)!r}" if key else what
        if np.isnan(values).any():
            yield (*topic, *key, "NaN"), f"{where} holds NaN. Look for a 0/0, or a value that was never set."
        elif (wrong := (values < leaf.low) | (values > leaf.high)).any():
            value, low, high = (
                np.broadcast_to(array, values.shape)[wrong][0] for array in (values, leaf.low, leaf.high)
            )
            counted = " (counted from its start)" if leaf.kind == "discrete" else ""
            yield (
                (*topic, *key),
                f"{where} is outside its space: {value:g} is not in [{low:g}, {high:g}]{counted}. "
                "Widen the space, or clip the value.",
            )


def _spelled(number: float) -> str:
    return "NaN" if np.isnan(number) else str(number)
