"""Making a sim, and surveying the env that it is for."""

from typing import Any

import numpy as np

from marlenv.sim.aec import AECSim
from marlenv.sim.base import Sim
from marlenv.sim.layout import Layout
from marlenv.sim.leaves import Array
from marlenv.sim.notes import Notes
from marlenv.sim.options import Options
from marlenv.sim.parallel import ParallelSim
from marlenv.sim.sampling import Sampler
from marlenv.sim.survey import Survey


def make_sim(env: Any, layout: Layout, row: Array, notes: Notes) -> Sim:
    """The sim for `env`'s API. The row stays as it is until the first reset."""
    return (ParallelSim if layout.roster.parallel else AECSim)(env, layout, row, notes)


def probe(env: Any, survey: Survey, options: Options, seed: int | None) -> None:
    """Play `options.probe_steps` random steps, and add the info keys they show to `survey`."""
    if not options.probe_steps or options.info_spaces is False:
        return
    layout = Layout(survey, options)
    row = np.zeros(layout.row_size, np.uint8)
    views = layout.views(row)
    sim = make_sim(env, layout, row, Notes(lambda topic, message: None))
    sim.watch_infos(survey.learn)
    sampler = Sampler(layout, 1)
    sampler.seed(0, seed or 0)
    sim.reset(seed)
    for steps_left in reversed(range(options.probe_steps)):
        for key, action in sampler.sample([0], 0, views).items():
            views[key][...] = action
        if sim.step() and steps_left:
            sim.reset()
