"""The twin of simple_speaker_listener: a speaker who cannot move tells a listener which landmark is the goal."""

from dataclasses import dataclass

import numpy as np

from marlenv.data.leaves import Array
from marlenv.fast.particles.physics import Body
from marlenv.fast.particles.views import View
from marlenv.fast.particles.world import Particles

_SPEAKER, _LISTENER, _LANDMARKS, _GOAL = 0, 1, range(2, 5), 5
_WORDS = 3
_COLOURS = np.where(np.eye(3), 0.65, 0.15)  # By landmark.


@dataclass(eq=False, repr=False, kw_only=True)
class SimpleSpeakerListener(Particles):
    """Both pay the square of the listener's distance from the goal."""

    def __post_init__(self) -> None:
        self._declare(
            {"speaker_0": Body(), "listener_0": Body(thrust=5.0)},
            [Body()] * 4,
            [View(_SPEAKER).blank(3), View(_LISTENER).velocity().offsets(_LANDMARKS).message(_SPEAKER, _WORDS)],
            speakers=[_SPEAKER],
            words=_WORDS,
        )

    def _set_up(self, ids: Array) -> None:
        goal = self._choose(ids, len(_LANDMARKS))
        self._scatter(ids, range(_GOAL))
        self._points[ids, _GOAL] = self._points[ids, _LANDMARKS.start + goal]
        self.observation[ids, _SPEAKER, :3] = _COLOURS[goal]

    def _pay(self, ids: Array) -> None:
        self.reward[ids] = -self._squared_distance(ids, _LISTENER, _GOAL)[:, None]


parallel_env = SimpleSpeakerListener
