"""Making a sim, and probing its env for info keys."""

from typing import Any

from marlenv._warnings import Warner
from marlenv.layout.layout import Layout
from marlenv.layout.leaves import Array
from marlenv.layout.options import Options
from marlenv.layout.survey import Survey
from marlenv.sim.base import Sim
from marlenv.sim.frozen import watch_images
from marlenv.sim.player import RandomPlayer, plain_sim


def make_sim(env: Any, layout: Layout, row: Array, warner: Warner) -> Sim:
    """The sim for `env`'s API. The row stays as it is until the first reset."""
    sim = plain_sim(env, layout, row, warner)
    watch_images(sim, layout, row, warner)
    return sim


def probe(env: Any, survey: Survey, options: Options, seed: int | None) -> None:
    """Play `options.probe_steps` random steps, and add the info keys they show to `survey`."""
    if not options.probe_steps or options.info_spaces is False:
        return
    player = RandomPlayer(env, Layout(survey, options))
    player.sim.watch_infos(survey.learn)
    player.reset(seed)
    for steps_left in reversed(range(options.probe_steps)):
        if player.step() and steps_left:
            player.reset(None)
