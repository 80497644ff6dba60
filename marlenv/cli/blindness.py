"""Finding out, by trial, whether an env draws its image observations only when it has a render mode."""

import copy
import inspect
import zlib
from typing import Any

import numpy as np
from gymnasium.utils import EzPickle

from marlenv.cli.findings import Findings
from marlenv.data.chance.seeds import GlobalGenerators
from marlenv.data.layout import Layout
from marlenv.data.leaves import Key, Leaf, Role
from marlenv.data.options import MarlGroupMapType, Options
from marlenv.envs.pettingzoo.player import RandomPlayer
from marlenv.envs.pettingzoo.spares import closing_spare
from marlenv.envs.pettingzoo.survey import survey_env
from marlenv.envs.pettingzoo.wrappers import unwrapped

_MODE = "rgb_array"
_TURNS = 12  # Of each agent, in a trial.
_SHORTEST_SIDE = 8  # Of an image that is not made of bytes. Smaller arrays are tables of features.
_OPTIONS = Options(MarlGroupMapType.ONE_GROUP_PER_AGENT, observe="acting", info_spaces=False, max_length=256)


def check_images(env: Any, layout: Layout, findings: Findings) -> None:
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
