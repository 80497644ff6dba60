"""The frame that an env reports for a step on which it was lost."""

from marlenv.data.frames import Frames
from marlenv.data.layout import EPISODE_STEP
from marlenv.data.leaves import Array, Role

_CLEARED = (Role.IS_INIT, Role.ACTS, Role.INFO, Role.INFO_MASK, Role.REWARD)


def mark_failed(frames: Frames, ids: Array) -> None:
    """Turn the last good frames of these envs into truncated steps that pay nothing."""
    layout, arrays = frames.layout, frames.arrays
    for key in layout.with_role(*_CLEARED):
        arrays[key][ids] = 0
    for key in layout.with_role(Role.OBSERVATION):
        places, agents = (~arrays[key[0], "alive"][ids]).nonzero()
        arrays[key][ids[places], agents] = 0
    for group in layout.groups:
        arrays[group, "truncated"][ids] |= ~arrays[group, "done"][ids]
        arrays[group, "done"][ids] = True
        arrays[group, "alive"][ids] = False
    for name in ("done", "truncated", "failed"):
        arrays[(name,)][ids] = True
    arrays[EPISODE_STEP][ids] += 1
