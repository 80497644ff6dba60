"""The latest observation of each agent, for the ones that are hidden as their episode is cut."""

import numpy as np

from marlenv.data.frames import Frames
from marlenv.data.leaves import Array, Arrays, Role
from marlenv.envs.batched.links import find_runs
from marlenv.envs.entries import Entries


class Latest:
    """Empty, unless the options both hide waiting agents and cut episodes.

    Attributes:
        arrays: An array like each observation leaf, by its key among a game's arrays.
        pairs: For each run of agents, its part of a leaf, its part of such an array, and its place among all agents.
    """

    def __init__(self, frames: Frames) -> None:
        layout, options = frames.layout, frames.layout.options
        can_cut = options.done_on_any or options.max_episode_steps is not None
        is_needed = can_cut and options.observe == "acting" and not layout.roster.parallel
        keys = list(layout.with_role(Role.OBSERVATION)) if is_needed else []
        self.arrays: Arrays = {("latest", *key): np.zeros_like(frames.arrays[key], order="C") for key in keys}
        self.pairs = [
            (frames.arrays[key][:, run.in_group], self.arrays[("latest", *key)][:, run.in_group], run.in_env)
            for run in find_runs(layout)
            for key in keys
            if key[0] == run.group
        ]

    def follow(self, ids: Array, observed: Array, truncated: Array) -> None:
        """Keep what the `observed` agents show, and show it again for those that were `truncated` unobserved."""
        for leaf, latest, agents in self.pairs:
            for target, source, chosen in (latest, leaf, observed), (leaf, latest, truncated & ~observed):
                places, members = chosen[:, agents].nonzero()
                target[ids[places], members] = source[ids[places], members]

    def completed(self, entries: Entries) -> Entries:
        """Saved games, with these arrays. Those of formats 1 and 2 lack them, and know only what their frame shows."""
        frames = {("game", *key): ("frame", *key[1:]) for key in self.arrays}
        shown = {key: entries.arrays[frame] for key, frame in frames.items() if frame in entries.arrays}
        return Entries(shown | entries.arrays) if shown else entries
