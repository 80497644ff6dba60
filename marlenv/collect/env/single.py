"""`PettingZooEnv`: one env."""

import functools
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch

from marlenv._warnings import Warner
from marlenv.collect.driver import Driver
from marlenv.collect.env.base import EnvBase
from marlenv.data.chance.seeds import seeds_for
from marlenv.data.options import GroupMapLike, InfoSpacesLike, Options
from marlenv.data.tensors import usable_device
from marlenv.envs.tasks import recipes
from marlenv.pool.dispatch import Dispatcher
from marlenv.pool.host import Host
from marlenv.pool.pool import Pool
from marlenv.pool.settings import objects


class PettingZooEnv(EnvBase):
    """One PettingZoo env, AEC or Parallel, that speaks TensorDicts of a fixed structure.

    Args:
        task: A name such as `"tictactoe_v3"`, a path such as `"my_pkg.my_env:make"` or
            `"envs/duel.py:Duel"`, a class, function or module that makes an env, or an env, which
            is used itself. The env is PettingZoo's kind, Gymnasium's with Tuple or Dict spaces,
            RLlib's or a `BatchedEnv`. `"gym/my_pkg:Id-v0"` names one in Gymnasium's registry.
        parallel: The API to use. None takes Parallel if the task has it. Converts where
            PettingZoo can.
        group_map: A `MarlGroupMapType`, or `{group: [agents]}`. By default `name_0` and `name_1`
            form the group `name`.
        categorical_actions: Discrete actions are indices. If False, they are one-hot.
        use_mask: If False, `"mask"` is left out of the output.
        use_action_mask: If False, `"action_mask"` is left out of the output.
        return_state: Add the env's global `state()` as `"state"`.
        done_on_any: End the episode when the first agent finishes.
        observe: In AEC, `"acting"` observes only the agent whose turn it is. The others are zeros.
        max_episode_steps: Truncate episodes after this many steps.
        info_spaces: Info keys to keep besides those seen while building, such as
            `{"won": bool}`. False turns infos off.
        probe_steps: How many random steps a spare env plays, to find the info keys. By default it plays one
            episode, of at most 200 steps. With 0 there is no spare, and the env is reset once as it is
            built. So is an env that you have built, which is played only if you give a number.
        max_length: The most items that a Sequence or Graph can hold.
        seed: Goes to PettingZoo at the first `reset`, and seeds `rand_action`.
        reseed: Give every episode a seed, derived from `seed` or else from entropy. If False, the env goes on with its
            own generator, as in PettingZoo's loop.
        device: Where to put tensors.
        task_kwargs: Arguments for the task whose names clash with these.
        **kwargs: Arguments for the task.
    """

    __module__ = "marlenv"  # Where pickles look for it.

    def __init__(
        self,
        task: Any,
        parallel: bool | None = None,
        *,
        group_map: GroupMapLike = None,
        categorical_actions: bool = True,
        use_mask: bool = True,
        use_action_mask: bool = True,
        return_state: bool = False,
        done_on_any: bool = False,
        observe: Literal["all", "acting"] = "all",
        max_episode_steps: int | None = None,
        info_spaces: InfoSpacesLike = None,
        probe_steps: int | None = None,
        max_length: int | None = None,
        seed: int | None = None,
        reseed: bool = True,
        device: torch.device | str = "cpu",
        task_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        options = Options(
            group_map=group_map,
            categorical_actions=categorical_actions,
            use_mask=use_mask,
            use_action_mask=use_action_mask,
            return_state=return_state,
            done_on_any=done_on_any,
            observe=observe,
            max_episode_steps=max_episode_steps,
            info_spaces=info_spaces,
            probe_steps=probe_steps,
            max_length=max_length,
            reseed=reseed,
        )
        device, kwargs = usable_device(device), recipes.task_arguments(task_kwargs, kwargs)
        recipe = recipes.resolve(task, parallel, kwargs)
        seeds, warner = seeds_for(seed, np.arange(1), 1), Warner()
        dispatcher = Dispatcher(host := Host(warner=warner), range(1), warner)
        pool = Pool.build(dispatcher, objects([recipe]), options, seeds, borrowed=recipes.is_built(task))
        self._env = host.block.unwrapped()
        remake = functools.partial(PettingZooEnv, task, parallel, device=device, task_kwargs=kwargs, **vars(options))
        super().__init__(Driver(pool, [recipe], device), seed, remake)

    @property
    def unwrapped(self) -> Any:
        """The env beneath all its wrappers."""
        return self._env

    def get_attr(self, name: str) -> Any:
        """An attribute, from the outermost wrapper or env that itself defines it."""
        with self._driver.pool.claim():
            return self._driver.pool.ask("get_attr", self._driver.everyone.ids, name=name)[0]

    def render(self) -> Any:
        """What the env's `render` returns. Build it with `render_mode=` for that."""
        with self._driver.pool.claim():
            return self._driver.pool.ask("call", self._driver.everyone.ids, name="render", args=(), kwargs={})[0]
