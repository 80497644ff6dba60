"""Classes with the arguments, keys and specs of TorchRL's `PettingZooWrapper` and `PettingZooEnv`."""

import functools
from types import ModuleType
from typing import Any

import numpy as np
import pettingzoo

from marlenv._errors import ArgumentError, ArgumentTypeError, require_flag
from marlenv.collect.env import single
from marlenv.collect.env.base import driver_of
from marlenv.data.layout import FLAGS, Layout
from marlenv.data.leaves import MASK, Role
from marlenv.data.options import GroupMapLike, MarlGroupMapType, Options
from marlenv.data.tensors import Tensors
from marlenv.envs.batched.env import BatchedEnv, declaration_of
from marlenv.envs.pettingzoo.wrappers import is_parallel
from marlenv.envs.tasks import catalog, recipes
from marlenv.interop.torchrl._env import TorchRLEnv
from marlenv.interop.torchrl._views import LeafViews, as_features, as_float


class _TaskNames:
    """A list that is read from the class as well as from its instances, and found only then."""

    def __get__(self, instance: object, owner: type) -> list[str]:
        return [entry.full_name for entry in catalog.entries()]


class PettingZooWrapper(TorchRLEnv):
    """Stands in for `torchrl.envs.PettingZooWrapper`. Names it lacks are read from the env.

    Args:
        env: A PettingZoo env, or a `BatchedEnv`.
        return_state: Add the env's global `state()` as `"state"`.
        group_map: By default one group for each agent in AEC, and groups by name in Parallel.
        use_mask: Add each group's `"mask"`.
        categorical_actions: Discrete actions are indices. If False, they are one-hot.
        seed: Resets the env with this seed now, as TorchRL does.
        done_on_any: The root flags are set as soon as any agent's are. By default, in Parallel.
        **kwargs: `device`, `frame_skip=1`, and the other options of `marlenv.PettingZooEnv`. `reseed` is False
            by default, so that a seed gives the episodes that it gives in TorchRL.
    """

    __module__ = "marlenv.interop.torchrl"  # Where pickles look for it.

    available_envs = _TaskNames()
    lib: ModuleType = pettingzoo

    def __init__(
        self,
        env: Any = None,
        return_state: bool = False,
        group_map: GroupMapLike = None,
        use_mask: bool = False,
        categorical_actions: bool = True,
        seed: int | None = None,
        done_on_any: bool | None = None,
        **kwargs: Any,
    ) -> None:
        if not recipes.is_built(env):
            raise ArgumentTypeError(f"env must be a PettingZoo env or a BatchedEnv, not {type(env).__name__}.")
        if len(kwargs.pop("batch_size", None) or ()):
            raise ArgumentError("This is one env and takes no batch_size. For many, use to_torchrl(VectorEnv(...)).")
        arguments = (env, return_state, group_map, use_mask, categorical_actions, seed, done_on_any)
        remake = functools.partial(PettingZooWrapper, *arguments, **kwargs)
        require_flag("done_on_any", done_on_any)
        if (frame_skip := kwargs.pop("frame_skip", 1)) != 1:
            raise ArgumentError(
                f"frame_skip must be 1, not {frame_skip!r}. To repeat actions, use TorchRL's FrameSkipTransform."
            )
        device = kwargs.pop("device", None)
        parallel = not declaration_of(env).turn_based if isinstance(env, BatchedEnv) else is_parallel(env)
        source = single.PettingZooEnv(
            env,
            group_map=MarlGroupMapType.ONE_GROUP_PER_AGENT if group_map is None and not parallel else group_map,
            return_state=return_state,
            use_mask=use_mask,
            categorical_actions=categorical_actions,
            seed=seed,
            device="cpu" if device is None else device,
            reseed=kwargs.pop("reseed", False),
            **kwargs,
        )
        source.reset()
        layout = driver_of(source).layout
        has_action_mask = {
            group: not layout.masked_agents.isdisjoint(members) for group, members in layout.groups.items()
        }
        views = _their_views(layout, has_action_mask)
        super().__init__(source, views, group_flags_are_done=True)
        self._env, self._remake = env, remake
        self.has_action_mask, self.parallel = has_action_mask, parallel
        self.return_state, self.use_mask, self.categorical_actions = return_state, use_mask, categorical_actions
        self.seed, self.done_on_any = seed, parallel if done_on_any is None else done_on_any
        self.frame_skip = getattr(env, "frame_skip", 1)
        self._masked_groups = [
            group for group in layout.groups if (group, MASK) in views and layout.choices[group, "action"].ndim == 2
        ]

    def close(self, *, raise_if_closed: bool = True) -> None:
        """Close the PettingZoo env. As in TorchRL, it can be used again if that env allows it."""
        self._env.close()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or "_env" not in vars(self):
                raise
            return getattr(self._env, name)

    def _set_seed(self, seed: int | None) -> None:
        self.seed = seed
        self.reset(seed=seed)

    def _present(self, tensors: Tensors, were_alive: Tensors) -> Tensors:
        tensors = super()._present(tensors, were_alive)
        if self.done_on_any and self._driver.pool.all_ready():
            views = self._driver.arrays
            for flag in FLAGS:
                if any(np.count_nonzero(views[group, flag]) for group in self.group_map):
                    tensors[(flag,)].fill_(True)
        for group in self._masked_groups:  # So that drawing from the group's spec is legal, as in TorchRL.
            spec = self.full_action_spec  # Looked up each time, since `to` replaces it.
            spec.follows_masks = True
            spec[group, "action"].mask = tensors[group, MASK].to(self.device, copy=True)
        return tensors


class PettingZooEnv(PettingZooWrapper):
    """Stands in for `torchrl.envs.PettingZooEnv`.

    Args:
        task: A task name, or anything else that `marlenv.PettingZooEnv` takes.
        parallel: Whether to use the Parallel API.
        return_state: As for `PettingZooWrapper`.
        group_map: As for `PettingZooWrapper`.
        use_mask: As for `PettingZooWrapper`.
        categorical_actions: As for `PettingZooWrapper`.
        seed: As for `PettingZooWrapper`.
        done_on_any: As for `PettingZooWrapper`.
        **kwargs: As for `PettingZooWrapper`, and arguments for the task.
    """

    __module__ = "marlenv.interop.torchrl"  # Where pickles look for it.

    def __init__(
        self,
        task: Any,
        parallel: bool,
        return_state: bool = False,
        group_map: GroupMapLike = None,
        use_mask: bool = False,
        categorical_actions: bool = True,
        seed: int | None = None,
        done_on_any: bool | None = None,
        **kwargs: Any,
    ) -> None:
        arguments = (return_state, group_map, use_mask, categorical_actions, seed, done_on_any)
        remake = functools.partial(PettingZooEnv, task, parallel, *arguments, **kwargs)
        ours = {name: kwargs.pop(name) for name in ("device", "batch_size", *vars(Options())) if name in kwargs}
        require_flag("parallel", parallel)
        super().__init__(_make(task, parallel, kwargs), *arguments, **ours)
        self.task_name, self._remake = task, remake


def _make(task: Any, parallel: bool, arguments: dict[str, Any]) -> Any:
    """The task's env. `frame_skip=1` is TorchRL's default, so a task need not take it."""
    try:
        return recipes.resolve(task, parallel, arguments).make()
    except (TypeError, ArgumentError) as error:
        if arguments.get("frame_skip") != 1 or "frame_skip" not in str(error):
            raise
    return _make(task, parallel, {name: value for name, value in arguments.items() if name != "frame_skip"})


def _their_views(layout: Layout, has_action_mask: dict[str, bool]) -> LeafViews:
    """The leaves that TorchRL's wrapper has, in its forms."""
    views: LeafViews = {}
    for key, leaf in layout.inputs.items():
        if leaf.role in (Role.OBSERVATION, Role.STATE):
            views[key] = as_features(leaf)
        elif leaf.role is Role.INFO and leaf.group is not None:
            views[key] = as_float((leaf, None))
        elif leaf.role in (Role.ENDING, Role.ACTS) or (leaf.role is Role.LEGAL and has_action_mask[str(leaf.group)]):
            views[key] = leaf, None
    return views
