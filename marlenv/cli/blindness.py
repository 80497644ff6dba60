"""Whether images that stay frozen in `marlenv check` do so for want of a render mode."""

import copy
import functools
import inspect
from typing import Any

from gymnasium.utils import EzPickle

from marlenv.cli.findings import Findings
from marlenv.sim.drawing import MODE, needs_render_mode
from marlenv.sim.frozen import ImageWatch, frozen_message, suspect_images
from marlenv.sim.player import RandomPlayer
from marlenv.sim.wrappers import unwrapped


class Blindness:
    """Follows each of a player's images. Once one looks frozen, spare envs of the same class are put on trial."""

    def __init__(self, player: RandomPlayer, findings: Findings) -> None:
        self._remake, self._findings = functools.partial(_remake, unwrapped(player.sim.env)), findings
        keys = suspect_images(player.sim.env, player.layout)
        self._watches = {key: ImageWatch(player.layout, player.views, [key]) for key in keys}

    def look(self) -> None:
        """Take in the player's frame."""
        for key, watch in list(self._watches.items()):
            if is_frozen := watch.look():
                needed = needs_render_mode(lambda: self._remake(None), lambda: self._remake(MODE))
                if needed is not False:
                    self._findings.add_fault("frozen images", frozen_message(key, is_sure=bool(needed)))
                self._watches = {}
                return
            if is_frozen is not None:
                del self._watches[key]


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
