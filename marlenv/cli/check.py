"""`marlenv check`: play an env at random, and tell its author what is wrong."""

import functools
import pickle
import random
import textwrap
import traceback
import zlib
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from marlenv._errors import EnvDataError, MarlEnvError, require_count
from marlenv._warnings import Warner
from marlenv.cli.frames import frame_faults, stray_faults
from marlenv.layout import info_keys
from marlenv.layout.layout import Layout
from marlenv.layout.leaves import Key
from marlenv.layout.options import Options
from marlenv.sim.build import probe
from marlenv.sim.frozen import watch_images
from marlenv.sim.player import RandomPlayer
from marlenv.sim.survey import survey_env
from marlenv.tasks import recipes

Trace = list[dict[Key, int]]
"""For each frame, a checksum of each leaf."""


def check(task: str, settings: dict[str, Any], episodes: int, steps: int) -> int:
    """Print what is wrong with a task. Returns the exit status."""
    parallel, seed = settings.pop("parallel"), require_count("seed", settings.pop("seed"), minimum=0)
    settings.pop("device", None)  # No tensor is made here.
    settings.setdefault("max_episode_steps", steps)
    options = Options.take_from(settings)
    kwargs = recipes.task_arguments(settings.pop("task_kwargs", None), settings)
    inspection = Inspection(recipes.resolve(task, parallel, kwargs), options, seed, episodes)
    try:
        inspection.run()
    except EnvDataError as error:
        inspection.faults.setdefault("stopped", str(error))
    except MarlEnvError:
        raise
    except Exception as error:
        trace = "".join(traceback.format_exception(error, limit=-3))
        inspection.faults["stopped"] = f"The env raised {error!r} in random play with legal actions:\n{trace}"

    for label, messages in (("FAULT", inspection.faults.values()), ("NOTE", inspection.advice)):
        for message in messages:
            print(f"{label}: {textwrap.indent(message, '  ').strip()}\n")
    count = len(inspection.faults)
    print(f"{task}: {count or 'no'} fault{'' if count == 1 else 's'} in {inspection.steps:,} random steps.")
    return 1 if count else 0


class Inspection:
    """Plays the same seeded episodes twice: to look at each frame, then to see that they repeat."""

    def __init__(self, task: recipes.Task, options: Options, seed: int, episodes: int) -> None:
        self.faults: dict[Hashable, str] = {}
        self.advice: list[str] = []
        self.steps = 0
        self._task, self._options = task, options
        self._seeds = [*range(seed, seed + episodes), None]  # The last goes on from the one before.
        self._left_out: dict[Key, str] = {}
        self._infos: dict[Key, list[Any]] = {}

    def run(self) -> None:
        """Fill `faults` and `advice`."""
        untouched = _global_generators()
        first = self._traces(inspect=True)
        second = self._traces(inspect=False)
        if _global_generators() != untouched:
            self.advice.append(
                "The env uses a global random generator, so its copies in one process disturb each other, and seeded "
                "data depends on num_workers. Give it its own: np.random.default_rng(seed)."
            )
        self._advise_on_infos()
        for seed, one, other in zip(self._seeds, first, second, strict=True):
            difference = _first_difference(one, other)
            if difference and seed is not None:
                self.faults["seed"] = (
                    f"Seeds do not repeat: two runs with seed {seed} and the same actions differ in {difference}. "
                    "In reset, make a generator from `seed` when it is not None, and draw everything from that."
                )
                break
            if difference:
                self.advice.append(
                    "A reset without a seed forgets the env's generator, so only a run's first episode repeats. "
                    "Keep the generator when `seed` is None, or pass reseed=True."
                )

    def _traces(self, *, inspect: bool) -> list[Trace]:
        env = self._task.make()
        survey = survey_env(env, self._options, self._seeds[0])
        probe(env, survey, self._options, self._seeds[0])
        warner = Warner(self._note)
        player = RandomPlayer(env, Layout(survey, self._options), warner)
        if inspect:
            player.sim.watch_spaces()
            watch_images(player.sim, player.layout, player.row, warner)
            player.sim.watch_observations(functools.partial(self._inspect_observation, player.layout))
        else:
            player.sim.watch_infos(lambda infos: self._keep_infos(infos, survey.roster.agents))
        traces = [[_checksums(player) for _ in self._frames(player, seed, inspect)] for seed in self._seeds]
        if inspect:
            self._check_reset(player, traces[0])
        env.close()
        return traces

    def _frames(self, player: RandomPlayer, seed: int | None, inspect: bool) -> Iterator[None]:
        player.reset(seed)
        step, ended = 0, False
        while True:
            if inspect:
                for topic, message in frame_faults(player.layout, player.views):
                    self.faults.setdefault(topic, f"At step {step} with seed {seed}: {message}")
            yield
            if ended:
                return
            step, ended = step + 1, player.step()
            self.steps += 1

    def _inspect_observation(self, layout: Layout, agent: Any, observation: Any) -> None:
        what = f"The observation of {agent!r}"
        for topic, message in stray_faults(layout.observation_spaces[agent], observation, what):
            self.faults.setdefault(topic, message)

    def _check_reset(self, player: RandomPlayer, first: Trace) -> None:
        player.reset(self._seeds[0])
        if difference := _first_difference(first[:1], [_checksums(player)]):
            self.faults["seed"] = (
                f"Seeds do not repeat: a second reset with seed {self._seeds[0]} differs in {difference}. "
                "Seed the env's generator in reset, and leave nothing over from the last episode."
            )

    def _note(self, topic: Hashable, message: str) -> None:
        if isinstance(topic, tuple) and topic[0] == "info":
            self._left_out[topic[1]] = message
        else:
            self.faults[topic] = message

    def _keep_infos(self, infos: Mapping[Any, Any], agents: list[Any]) -> None:
        for name, info in infos.items():
            root: Any = () if name in agents else (None,)
            for key, value in info_keys.walk({name: info} if root else info):
                if key in self._left_out:
                    self._infos.setdefault((*root, *key), []).append(value)

    def _advise_on_infos(self) -> None:
        keepable = {key: values for key, values in self._infos.items() if info_keys.declaration({key: values})}
        if keepable:
            self.advice.append(
                "Some info keys are not there at reset, change their form or hold text, so they are left out. "
                "Declare them, here or in PettingZooEnv, with Box and Text from gymnasium.spaces:\n"
                f"info_spaces={info_keys.declaration(keepable)}"
            )
        kept = {key[1:] if key[0] is None else key for key in keepable}
        self.advice += [message for key, message in self._left_out.items() if key not in kept]


def _global_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _checksums(player: RandomPlayer) -> dict[Key, int]:
    layout = player.layout
    keys = [key for key in (*layout.inputs, *layout.rewards) if {"info", "info_mask"}.isdisjoint(key[:2])]
    return {key: zlib.crc32(player.views[key].tobytes()) for key in keys}


def _first_difference(one: Trace, other: Trace) -> str | None:
    for step, (mine, theirs) in enumerate(zip(one, other, strict=False)):
        for key, checksum in mine.items():
            if theirs[key] != checksum:
                return f"{key} at step {step}"
    return None
