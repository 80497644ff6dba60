"""What `marlenv check` does with a PettingZoo env."""

import copy
import functools
import inspect
import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.utils import EzPickle

from marlenv._warnings import Warner
from marlenv.cli.checker import Checker, Trace, first_difference, global_generators
from marlenv.cli.findings import Findings, stray_faults
from marlenv.data import info_keys
from marlenv.data.chance.seeds import GlobalGenerators
from marlenv.data.layout import Layout
from marlenv.data.leaves import Key, Leaf, Role
from marlenv.data.options import MarlGroupMapType, Options
from marlenv.envs.pettingzoo.infos import Found
from marlenv.envs.pettingzoo.player import RandomPlayer
from marlenv.envs.pettingzoo.spares import closing_spare, survey_by_trial
from marlenv.envs.pettingzoo.survey import survey_env
from marlenv.envs.pettingzoo.wrappers import unwrapped
from marlenv.envs.tasks.recipes import Task

_MODE = "rgb_array"
_TURNS = 12  # Of each agent, in a trial.
_SHORTEST_SIDE = 8  # Of an image that is not made of bytes. Smaller arrays are tables of features.
_OPTIONS = Options(MarlGroupMapType.ONE_GROUP_PER_AGENT, observe="acting", info_spaces=False, max_length=256)


class PettingZooChecker(Checker):
    """Repeats the episodes on the used env, after other pasts, and then on a new one."""

    def __init__(self, task: Task, options: Options, seeds: list[int], findings: Findings) -> None:
        super().__init__(task, options, seeds, findings)
        # An episode without a seed goes on from the one before.
        self._seeds: list[int | None] = [*seeds] if options.reseed else [*seeds, None]
        self._generators_before = global_generators()
        self._others: Found = {}
        self._infos: dict[Key, list[Any]] = {}

    def _play_first(self, env: Any) -> list[Trace]:
        with self.findings.closing(env):
            player = self._player(env)
            player.sim.watch_spaces()
            player.sim.keep_other_infos(self._others)
            player.sim.watch_observations(functools.partial(self._inspect_observation, player.layout))
            with self.inspecting(player.layout):
                traces = [self._episode(player, seed) for seed in self._seeds]
            self._check_reset(player, traces[0])
            self._check_leftovers(player, traces)
            _check_images(env, player.layout, self.findings)
        return traces

    def _repeat(self, traces: list[Trace]) -> None:
        with self.findings.closing(self.task.make()) as env:
            player = self._player(env)
            player.sim.watch_infos(lambda infos: self._keep_infos(infos, player.layout.env_spec.agents))
            again = [self._episode(player, seed) for seed in self._seeds]
        if global_generators() != self._generators_before:
            self.findings.add_note(
                "generator",
                "The env uses a global random generator, so its copies in one process disturb each other, and seeded "
                "data depends on num_workers. Give it its own: np.random.default_rng(seed).",
            )
        self._advise_on_infos()
        for seed, one, other in zip(self._seeds, traces, again, strict=True):
            difference = first_difference(one, other)
            if difference and seed is None:
                self.findings.add_note(
                    "reseed",
                    "A reset without a seed forgets the env's generator, so with reseed=False only a run's first "
                    "episode repeats. Keep the generator when `seed` is None, or leave that option out.",
                )
            elif difference:
                self.findings.faults["seed"] = (
                    f"Seeds do not repeat: two runs with seed {seed} and the same actions differ in {difference}. "
                    "In reset, make a generator from `seed` when it is not None, and draw everything from that."
                )
                break
        if "seed" in self.findings.faults:  # Then no episode repeats, whatever came before it.
            self.findings.faults.pop("leftovers", None)

    def _player(self, env: Any) -> RandomPlayer:
        layout = Layout(survey_by_trial(env, self.options), self.options)
        return RandomPlayer(env, layout, Warner(self.findings.add_fault))

    def _episode(self, player: RandomPlayer, seed: int | None, most_frames: float = math.inf) -> Trace:
        """Play an episode, or its beginning."""
        trace: Trace = []
        player.reset(seed)
        ended = False
        while True:
            self.record(trace, player.layout, player.views, game=0, seed=seed, asked=player.sim.asked)
            if ended or len(trace) >= most_frames:
                return trace
            ended = player.step()
            self.findings.steps += 1

    def _inspect_observation(self, layout: Layout, agent: Any, observation: Any) -> None:
        what = f"The observation of {agent!r}"
        for topic, message in stray_faults(layout.observation_spaces[agent], observation, what):
            self.findings.add_fault(topic, message)

    def _check_reset(self, player: RandomPlayer, first: Trace) -> None:
        if difference := first_difference(first, self._episode(player, self._seeds[0], 1)):
            self.findings.faults["seed"] = (
                f"Seeds do not repeat: a second reset with seed {self._seeds[0]} differs in {difference}. Either reset "
                "does not seed the env's generator, or something outlives reset. Seed it there, and leave nothing over "
                "from the last episode."
            )

    def _check_leftovers(self, player: RandomPlayer, traces: list[Trace]) -> None:
        """Play each episode again after another past, which ends in an episode that is broken off."""
        for count, (seed, trace) in enumerate(zip(self._seeds, traces, strict=True), 2):
            if seed is None:
                return
            self._episode(player, seed, count)
            if difference := first_difference(trace, self._episode(player, seed)):
                self.findings.faults["leftovers"] = (
                    f"Something outlives reset: the episode with seed {seed} differs in {difference} when other "
                    "episodes come before it. A snapshot replays one episode, so snapshots of this env cannot be "
                    "trusted. Have reset set every counter and list that play changes."
                )
                return

    def _other_keys(self) -> list[Key]:
        """The info keys that had no place in the tensors. The empty one stands for an info that is no dict."""
        return list(dict.fromkeys((key,) if isinstance(key, str) else key or () for *_, key in self._others))

    def _keep_infos(self, infos: Mapping[Any, Any], agents: list[Any]) -> None:
        other_keys = self._other_keys()
        for name, info in infos.items():
            root: Any = () if name in agents else (None,)
            for key, value in info_keys.walk({name: info} if root else info):
                if key in other_keys:
                    self._infos.setdefault((*root, *key), []).append(value)

    def _advise_on_infos(self) -> None:
        keepable = {key: values for key, values in self._infos.items() if info_keys.declaration({key: values})}
        if keepable:
            self.findings.add_note(
                "infos",
                "Some info keys come late, change their form or hold text, so they are only in env.other_infos(). "
                "To have them in the tensors, declare them, here or in PettingZooEnv, with Box and Text from "
                "gymnasium.spaces:\n"
                f"info_spaces={info_keys.declaration(keepable)}",
            )
        kept = {key[1:] if key[0] is None else key for key in keepable}
        for key in self._other_keys():
            if key not in kept:
                what = f"Info {key[0] if len(key) == 1 else key!r}" if key else "An info that is no dict"
                self.findings.add_note(("info", key), f"{what} cannot be stored as a tensor. See env.other_infos().")


def _check_images(env: Any, layout: Layout, findings: Findings) -> None:
    """Add a fault if the env has no render mode, and its images are frozen for want of one."""
    core, keys = unwrapped(env), _image_keys(layout)
    if not keys or not _lacks_render_mode(core):
        return
    before = GlobalGenerators()
    try:
        is_blind, how = _needs_render_mode(core), "draws"
    except Exception:  # It cannot be made again, so there is nothing to compare it with.
        is_blind, how = bool(_frozen_images(env)), "probably draws"
    before.put_back()
    if is_blind:
        findings.add_fault(
            "frozen images",
            f"The images under {keys[0]} do not change from step to step: the env {how} them only when it has a "
            f"render_mode. Make it with render_mode={_MODE!r}, which opens no window.",
        )


def _lacks_render_mode(core: Any) -> bool:
    """Whether the env could have a render mode, and has none."""
    if getattr(core, "render_mode", None) is not None:
        return False
    offered = (getattr(core, "metadata", None) or {}).get("render_modes", ())
    return _MODE in offered or "render_mode" in inspect.signature(core.__init__).parameters


def _needs_render_mode(core: Any) -> bool:
    """Whether an image is frozen in such an env without a render mode, and moves in one with it."""
    with closing_spare(_remake(core, None)) as plain:
        frozen = _frozen_images(plain)
    if not frozen:
        return False
    with closing_spare(_remake(core, _MODE)) as drawing:
        return bool(frozen - _frozen_images(drawing))


def _image_keys(layout: Layout) -> list[Key]:
    """The observation leaves that hold an image for each agent of a group."""
    return [key for key, leaf in layout.with_role(Role.OBSERVATION).items() if _is_image(leaf)]


def _is_image(leaf: Leaf) -> bool:
    if leaf.kind != "box" or leaf.dtype in (bool, np.int8):  # Board games' planes have these.
        return False
    shortest = 2 if leaf.dtype == np.uint8 else _SHORTEST_SIDE
    return sum(side >= shortest for side in leaf.shape[1:]) >= 2


def _frozen_images(env: Any) -> set[Key]:
    """The images that random play never changes within an episode."""
    player = RandomPlayer(env, Layout(survey_env(env, _OPTIONS, 0), _OPTIONS))
    env_spec, frozen = player.layout.env_spec, set(_image_keys(player.layout))
    first: dict[Key, int] = {}

    def look(keys: list[Key]) -> None:
        for key in keys:
            checksum = zlib.crc32(player.views[key].data)
            if first.setdefault(key, checksum) != checksum:
                frozen.remove(key)

    player.reset(0)
    for _ in range(_TURNS * (1 if env_spec.parallel else len(env_spec.agents))):
        look([key for key in frozen if player.views[key[0], "mask"][0]])
        if not frozen:
            break
        if player.step():
            look([key for key in frozen if player.views[key].any()])  # An episode may be over after one step.
            first.clear()
            player.reset(None)
    return frozen


def _remake(env: Any, render_mode: str | None) -> Any:
    """A new env of `env`'s class, from the arguments that it recorded or kept as attributes."""
    parameters = inspect.signature(env.__init__).parameters
    if isinstance(env, EzPickle):
        args, kwargs = env._ezpickle_args, env._ezpickle_kwargs
    else:
        args, kwargs = (), {name: value for name, value in vars(env).items() if name in parameters}
    args, kwargs = copy.deepcopy((args, kwargs))
    if "render_mode" in parameters or any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
        by_name = dict(zip(parameters, args, strict=False)) | kwargs
        return type(env)(**by_name | {"render_mode": render_mode})
    remade = type(env)(*args, **kwargs)
    remade.render_mode = render_mode
    return remade
