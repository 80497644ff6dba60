"""Making a sim, and playing one at random to learn about its env."""

from typing import Any

import numpy as np

from marlenv._warnings import Warner
from marlenv.layout.layout import Layout
from marlenv.layout.leaves import Array
from marlenv.layout.options import Options
from marlenv.layout.sampling import Sampler
from marlenv.layout.survey import Survey
from marlenv.sim.aec import AECSim
from marlenv.sim.base import Sim
from marlenv.sim.parallel import ParallelSim


def make_sim(env: Any, layout: Layout, row: Array, warner: Warner) -> Sim:
    """The sim for `env`'s API. The row stays as it is until the first reset."""
    return (ParallelSim if layout.roster.parallel else AECSim)(env, layout, row, warner)


class RandomPlayer:
    """A sim with a row of its own, which it plays at random."""

    def __init__(self, env: Any, layout: Layout, warner: Warner) -> None:
        row = np.zeros(layout.row_size, np.uint8)
        self.layout, self.views = layout, layout.views(row)
        self.sim = make_sim(env, layout, row, warner)
        self._sampler = Sampler(layout, 1)
        self._draw_actions = self._sampler.bind([0], 0, self.views, self.views)

    def reset(self, seed: int | None) -> None:
        """Start an episode. A seed covers the actions too."""
        if seed is not None:
            self._sampler.seed(0, seed)
        self.sim.reset(seed)

    def step(self) -> bool:
        """Take one step, and say whether it ended the episode."""
        self._draw_actions()
        return self.sim.step()


def probe(env: Any, survey: Survey, options: Options, seed: int | None) -> None:
    """Play `options.probe_steps` random steps, and add the info keys they show to `survey`."""
    if not options.probe_steps or options.info_spaces is False:
        return
    player = RandomPlayer(env, Layout(survey, options), Warner(lambda topic, message: None))
    player.sim.watch_infos(survey.learn)
    player.reset(seed)
    for steps_left in reversed(range(options.probe_steps)):
        if player.step() and steps_left:
            player.reset(None)
