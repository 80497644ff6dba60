"""Playing an env at random, to learn about it."""

from typing import Any

import numpy as np

from marlenv._warnings import Warner
from marlenv.data.chance.sampling import NumpySampler
from marlenv.data.chance.seeds import EPISODES, as_seeds, draw_seed, stream
from marlenv.data.layout import Layout
from marlenv.data.leaves import Array
from marlenv.envs.pettingzoo.aec import AECSim
from marlenv.envs.pettingzoo.parallel import ParallelSim
from marlenv.envs.pettingzoo.sim import Sim


def make_sim(env: Any, layout: Layout, row: Array, warner: Warner) -> Sim:
    """The sim for `env`'s API. The row stays as it is until the first reset."""
    return (ParallelSim if layout.env_spec.parallel else AECSim)(env, layout, row, warner)


class RandomPlayer:
    """A sim with a row of its own, which it plays at random."""

    def __init__(self, env: Any, layout: Layout, warner: Warner | None = None) -> None:
        row = np.zeros(layout.row_size, np.uint8)
        self.layout, self.views = layout, layout.views(row)
        self.sim = make_sim(env, layout, row, warner or Warner(lambda topic, message: None))
        self._sampler, self._ids = NumpySampler(layout, 1), np.arange(1)
        self._episode_seeds = stream(None, EPISODES)

    def reset(self, seed: int | None) -> None:
        """Start an episode. A seed covers the actions too."""
        if seed is not None:
            self._sampler.seed(self._ids, as_seeds([seed]))
            self._episode_seeds = stream(seed, EPISODES)
        elif self.layout.options.reseed:
            seed = draw_seed(self._episode_seeds)
        self.sim.reset(seed)

    def step(self) -> bool:
        """Take one step, and say whether it ended the episode."""
        self._sampler.draw(self._ids, self.views, self.views)
        return self.sim.step()
