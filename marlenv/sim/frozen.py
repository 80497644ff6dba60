"""The warning for images that stay frozen because the env has no render mode."""

import copy
import functools
import inspect
import weakref
import zlib
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.utils import EzPickle

from marlenv._warnings import Warner
from marlenv.layout.layout import Layout
from marlenv.layout.leaves import Array, Key
from marlenv.sim.base import Sim
from marlenv.sim.drawing import MODE, image_keys, needs_render_mode

_SUSPECT = 4  # Turns without a change, after which copies of the env are put on trial.
_SURE = 50  # Turns without a change that earn the warning where no trial is possible.
_DEEPEST_STACK = 16  # A stack of frames changes while it fills, even if they are all alike.
_MOST_CHANGES = 64  # Over episodes too short to tell a filling stack from movement.

# One trial serves all the envs that share a warner.
_verdicts: weakref.WeakKeyDictionary[Warner, bool | None] = weakref.WeakKeyDictionary()


def watch_images(sim: Sim, layout: Layout, row: Array, warner: Warner) -> None:
    """Have `sim` warn if its images stay frozen. Nothing is added to a sim whose env is above suspicion."""
    keys = image_keys(layout)
    if not keys:
        return
    env = getattr(sim.env, "unwrapped", sim.env)
    offered = MODE in (getattr(env, "metadata", None) or {}).get("render_modes", ())
    if getattr(env, "render_mode", None) is None and (offered or "render_mode" in _parameters(env)):
        sim.step = _Watcher(sim, env, keys, layout.views(row), warner)  # type: ignore[method-assign]


@dataclass
class _History:
    """What one agent's image has done from each of its turns to the next."""

    checksum: int | None = None
    turn: int = 0  # Of this episode.
    changes: int = 0
    repeats: int = 0
    settled: bool = False  # It has repeated in this episode, so any stack of frames is full.

    def start_episode(self) -> None:
        self.checksum, self.turn, self.settled = None, 0, False

    def moves_to(self, image: Array) -> bool:
        """Take in the next image, and say whether it shows real movement."""
        before, self.checksum = self.checksum, zlib.crc32(image.data)
        self.turn += 1
        if before is None:
            return False
        if before == self.checksum:
            self.repeats, self.settled = self.repeats + 1, True
            return False
        self.changes += 1
        return self.settled or self.turn > _DEEPEST_STACK or self.changes > _MOST_CHANGES


class _Watcher:
    """Stands in for a sim's `step` and looks at each frame first, until the matter is settled."""

    def __init__(self, sim: Sim, env: Any, keys: list[Key], views: dict[Key, Array], warner: Warner) -> None:
        self._sim, self._step = sim, sim.step
        self._env, self._views, self._warner = env, views, warner
        self._unmoved: dict[Key, dict[int, _History]] = {key: defaultdict(_History) for key in keys}

    def __call__(self) -> bool:
        for key in list(self._unmoved):
            if self._has_moved(key) or self._judge(key):
                del self._unmoved[key]
        if not self._unmoved and self._sim.step is self:
            self._sim.step = self._step  # type: ignore[method-assign]
        return self._step()

    def _has_moved(self, key: Key) -> bool:
        histories = self._unmoved[key]
        if self._views[("is_init",)][0]:
            for history in histories.values():
                history.start_episode()
        acting = np.flatnonzero(self._views[key[0], "mask"]).tolist()
        return any(histories[index].moves_to(self._views[key][index]) for index in acting)

    def _judge(self, key: Key) -> bool:
        """Warn if a render mode is what the images lack. Says whether there is a verdict."""
        repeats = min((history.repeats for history in self._unmoved[key].values()), default=0)
        if repeats < _SUSPECT:
            return False
        if self._warner not in _verdicts:
            remake = functools.partial(_remake, self._env)
            _verdicts[self._warner] = needs_render_mode(lambda: remake(None), lambda: remake(MODE))
        needed = _verdicts[self._warner]
        if needed is None and repeats < _SURE:
            return False
        if needed is not False:
            self._warner.warn(
                "frozen images",
                f"The images under {key} do not change from step to step: the env {'' if needed else 'probably '}"
                f"draws them only when it has a render_mode. Make it with render_mode={MODE!r}, which opens no window.",
            )
        return True


def _parameters(env: Any) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(env.__init__).parameters)


def _remake(env: Any, render_mode: str | None) -> Any:
    """A new env of `env`'s class, from the arguments that it recorded or kept as attributes."""
    parameters = _parameters(env)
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
