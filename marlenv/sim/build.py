"""Making a sim, and learning what its env is like."""

from typing import Any

from marlenv._warnings import Warner
from marlenv.layout.layout import Layout
from marlenv.layout.leaves import Array
from marlenv.layout.options import Options
from marlenv.layout.survey import Survey
from marlenv.sim.base import Sim
from marlenv.sim.frozen import watch_images
from marlenv.sim.player import RandomPlayer, plain_sim
from marlenv.sim.spares import spare_for
from marlenv.sim.survey import survey_env


def make_sim(env: Any, layout: Layout, row: Array, warner: Warner) -> Sim:
    """The sim for `env`'s API. The row stays as it is until the first reset."""
    sim = plain_sim(env, layout, row, warner)
    watch_images(sim, layout, row, warner)
    return sim


def study(env: Any, options: Options, seed: int | None, *, with_probe: bool) -> Survey:
    """Survey `env`, or a spare in its place."""
    with spare_for(env) as studied:
        survey = survey_env(studied, options, seed)
        if with_probe:
            _probe(studied, survey, options, seed)
    return survey


def _probe(env: Any, survey: Survey, options: Options, seed: int | None) -> None:
    """Play `options.probe_steps` random steps, and add the info keys they show to `survey`."""
    if not options.probe_steps or options.info_spaces is False:
        return
    player = RandomPlayer(env, Layout(survey, options))
    player.sim.watch_infos(survey.learn)
    player.reset(seed)
    for steps_left in reversed(range(options.probe_steps)):
        if player.step() and steps_left:
            player.reset(None)
