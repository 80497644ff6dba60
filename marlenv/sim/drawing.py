"""Finding out, by trial, whether an env draws its image observations only when it has a render mode."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from marlenv.layout.layout import Layout
from marlenv.layout.leaves import Key, Leaf, Role, describe
from marlenv.layout.options import MarlGroupMapType, Options
from marlenv.sim.player import RandomPlayer
from marlenv.sim.spares import throwaway
from marlenv.sim.survey import survey_env

MODE = "rgb_array"
"""The render mode that draws without opening a window."""

_TURNS = 12  # Of each agent, in a trial.
_SHORTEST_SIDE = 8  # Of an image that is not made of bytes. Smaller arrays are tables of features.
_OPTIONS = Options(MarlGroupMapType.ONE_GROUP_PER_AGENT, observe="acting", info_spaces=False, max_length=256)


def image_keys(layout: Layout) -> list[Key]:
    """The observation leaves that hold an image for each agent of a group."""
    return [key for key, leaf in layout.with_role(Role.OBSERVATION).items() if _is_image(leaf, leaf.shape[1:])]


def needs_render_mode(make_plain: Callable[[], Any], make_drawing: Callable[[], Any]) -> bool | None:
    """Whether an image is frozen in an env made without a render mode, and moves in one made with `MODE`.

    The envs are thrown away, and one without images is never reset. The answer is None if there
    are no images or an env raises: its errors are for whoever builds it in earnest.
    """
    try:
        with throwaway(make_plain) as env:
            if not _has_images(env):
                return None
            frozen = _frozen_images(env)
        if not frozen:
            return False
        with throwaway(make_drawing) as env:
            return bool(frozen - _frozen_images(env))
    except Exception:
        return None


def _is_image(leaf: Leaf, shape: tuple[int, ...]) -> bool:
    if leaf.kind != "box" or leaf.dtype in (bool, np.int8):  # Board games' planes have these.
        return False
    shortest = 2 if leaf.dtype == np.uint8 else _SHORTEST_SIDE
    return sum(side >= shortest for side in shape) >= 2


def _has_images(env: Any) -> bool:
    spaces = {id(space): space for space in map(env.observation_space, env.possible_agents)}
    described = (describe(space, _OPTIONS.max_length, "observation space") for space in spaces.values())
    return any(_is_image(leaf, leaf.shape) for leaves in described for leaf in leaves.values())


def _frozen_images(env: Any) -> set[Key]:
    """The images that random play never changes within an episode."""
    player = RandomPlayer(env, Layout(survey_env(env, _OPTIONS, 0), _OPTIONS))
    roster, frozen = player.layout.roster, set(image_keys(player.layout))
    first: dict[Key, int] = {}

    def look(keys: list[Key]) -> None:
        for key in keys:
            checksum = zlib.crc32(player.views[key].data)
            if first.setdefault(key, checksum) != checksum:
                frozen.remove(key)

    player.reset(0)
    for _ in range(_TURNS * (1 if roster.parallel else len(roster.agents))):
        look([key for key in frozen if player.views[key[0], "mask"][0]])
        if not frozen:
            break
        if player.step():
            look([key for key in frozen if player.views[key].any()])  # An episode may be over after one step.
            first.clear()
            player.reset(None)
    return frozen
