"""The warning for images that stay frozen in an env without a render mode. It only looks at the frames in play."""

import inspect
import zlib
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from marlenv._warnings import Warner
from marlenv.layout.layout import Layout
from marlenv.layout.leaves import Array, Arrays, Key
from marlenv.sim.base import Sim
from marlenv.sim.drawing import MODE, image_keys
from marlenv.sim.wrappers import unwrapped

_TOPIC = "frozen images"
_SUSPECT = 6  # Turns without a change that earn the warning, if the game is seen to go on meanwhile.
_SURE = 200  # Those that earn it in any case.
_DEEPEST_STACK = 16  # A stack of frames changes while it fills, even if they are all alike.
_MOST_CHANGES = 64  # Over episodes too short to tell a filling stack from movement.


def suspect_images(env: Any, layout: Layout) -> list[Key]:
    """The images of an env that could have a render mode and has none."""
    core, keys = unwrapped(env), image_keys(layout)
    if not keys or getattr(core, "render_mode", None) is not None:
        return []
    offered = MODE in (getattr(core, "metadata", None) or {}).get("render_modes", ())
    return keys if offered or "render_mode" in inspect.signature(core.__init__).parameters else []


def frozen_message(key: Key, *, is_sure: bool) -> str:
    """What to say of images that do not change."""
    return (
        f"The images under {key} do not change from step to step: the env {'' if is_sure else 'probably '}draws them "
        f"only when it has a render_mode. Make it with render_mode={MODE!r}, which opens no window."
    )


def watch_images(sim: Sim, layout: Layout, row: Array, warner: Warner) -> None:
    """Have `sim` look at each frame until an image moves, here or in an env with the same warner, or it has warned."""
    if not (keys := suspect_images(sim.env, layout)):
        return
    watch, step = ImageWatch(layout, layout.views(row), keys), sim.step

    def look_and_step() -> bool:
        if _TOPIC in warner:
            del sim.step
        elif is_frozen := watch.look():
            warner.warn(_TOPIC, f"{frozen_message(keys[0], is_sure=False)} `marlenv check` finds out by trial.")
        elif is_frozen is not None:
            warner.dismiss(_TOPIC)
        return step()

    sim.step = look_and_step  # type: ignore[method-assign]


class ImageWatch:
    """Follows some images of one env from frame to frame."""

    def __init__(self, layout: Layout, views: Arrays, keys: list[Key]) -> None:
        self._views, self._keys = views, keys
        self._actions, self._rewards = ([views[key] for key in own] for own in (layout.actions, layout.rewards))
        self._histories: dict[tuple[Key, int], _History] = defaultdict(_History)
        self._plays: set[bytes] = set()  # The different actions and rewards, up to two.
        self._had_outcome = False  # A reward, or the end of an episode.

    def look(self) -> bool | None:
        """Take in a frame. Says True if the images are frozen, False if one has moved, and None if it is too soon."""
        if self._views[("is_init",)][0]:
            self._had_outcome |= bool(self._histories)
            for history in self._histories.values():
                history.start_episode()
        else:
            self._had_outcome = self._had_outcome or any(reward.any() for reward in self._rewards)
            if len(self._plays) < 2:
                self._plays.add(b"".join(view.tobytes() for view in (*self._actions, *self._rewards)))
        for key in self._keys:
            for index in np.flatnonzero(self._views[key[0], "mask"]).tolist():
                if self._histories[key, index].moves_to(self._views[key][index]):
                    return False
        # A title screen stands still too, and so do the views of agents that do.
        goes_on = self._had_outcome and len(self._plays) > 1
        repeats = min((history.repeats for history in self._histories.values()), default=0)
        return repeats >= (_SUSPECT if goes_on else _SURE) or None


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
