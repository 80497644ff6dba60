"""Telling whether two runs of an env gave the same frames."""

import pickle
import random
import zlib

import numpy as np

from marlenv.data.layout import Layout
from marlenv.data.leaves import Arrays, Key, Role

_UNCOMPARED = (Role.INFO, Role.INFO_MASK, Role.ENV_ID, Role.EPISODE)

Trace = list[dict[Key, int]]
"""For each frame, a checksum of each leaf."""


def checksums(layout: Layout, views: Arrays) -> dict[Key, int]:
    """One entry of a trace. Infos are left out, since they may hold such things as the time."""
    keys = [key for key, leaf in (layout.inputs | layout.rewards).items() if leaf.role not in _UNCOMPARED]
    return {key: zlib.crc32(views[key].tobytes()) for key in keys}


def first_difference(one: Trace, other: Trace) -> str | None:
    """The key and the step at which two traces part, if they do."""
    for step, (mine, theirs) in enumerate(zip(one, other, strict=False)):
        for key, checksum in mine.items():
            if theirs[key] != checksum:
                return f"{key} at step {step}"
    return None


def global_generators() -> bytes:
    """The state of Python's and NumPy's global random generators."""
    return pickle.dumps((random.getstate(), np.random.get_state()))
