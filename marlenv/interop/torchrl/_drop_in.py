"""Classes with the arguments, keys and specs of TorchRL's `PettingZooWrapper` and `PettingZooEnv`."""

import functools
from typing import Any

import numpy as np
from pettingzoo import ParallelEnv

from marlenv._errors import ArgumentError, ArgumentTypeError
from marlenv.env import single
from marlenv.env.tensors import Tensors
from marlenv.interop.torchrl._adapter import Adapter
from marlenv.interop.torchrl._forms import Forms, as_features, as_float
from marlenv.layout.layout import FLAGS, Layout
from marlenv.layout.leaves import MASK
from marlenv.layout.options import GroupMapLike, MarlGroupMapType, Options
from marlenv.sim.api import is_env
from marlenv.tasks import catalog, recipes


class _TaskNames:
    """A list that is read from the class as well as from its instances, and found only then."""

    def __get__(self, instance: object, owner: type) -> list[str]:
        return [entry.full_name for entry in catalog.entries()]


class PettingZooWrapper(Adapter):
    """Stands in for `torchrl.envs.PettingZooWrapper`. Names it lacks are read from the env.

    Args:
        env: A PettingZoo env.
        return_state: Add the env's global `state()` as `"state"`.
        group_map: By default one group for each agent in AEC, and groups by name in Parallel.
        use_mask: Add each group's `"mask"`.
        categorical_actions: Discrete actions are indices. If False, they are one-hot.
        seed: Resets the env with this seed now, as TorchRL does.
        done_on_any: The root flags are set as soon as any agent's are. By default, in Parallel.
        **kwargs: `device`, and the other options of `marlenv.PettingZooEnv`.
    """

    available_envs = _TaskNames()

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
        if not is_env(env):
            raise ArgumentTypeError(f"env must be a PettingZoo env, not {type(env).__name__}.")
        if len(kwargs.pop("batch_size", None) or ()):
            raise ArgumentError("This is one env and takes no batch_size. For many, use to_torchrl(VectorEnv(...)).")
        arguments = (env, return_state, group_map, use_mask, categorical_actions, seed, done_on_any)
        remake = functools.partial(PettingZooWrapper, *arguments, **kwargs)
        parallel = isinstance(env, ParallelEnv)
        source = single.PettingZooEnv(
            env,
            group_map=MarlGroupMapType.ONE_GROUP_PER_AGENT if group_map is None and not parallel else group_map,
            return_state=return_state,
            use_mask=use_mask,
            categorical_actions=categorical_actions,
            seed=seed,
            device=kwargs.pop("device", None) or "cpu",
            **kwargs,
        )
        source.reset()
        layout = source._engine.layout
        has_action_mask = {
            group: not layout.masked_agents.isdisjoint(members) for group, members in layout.groups.items()
        }
        views = _their_views(layout, has_action_mask)
        super().__init__(source, views, group_flags_are_done=True)
        self._env, self._remake = env, remake
        self.has_action_mask, self.parallel = has_action_mask, parallel
        self.return_state, self.use_mask, self.categorical_actions = return_state, use_mask, categorical_actions
        self.seed, self.done_on_any = seed, parallel if done_on_any is None else done_on_any
        self._masked_specs = [
            ((group, MASK), self.full_action_spec[group, "action"])
            for group in layout.groups
            if (group, MASK) in views and layout.choices[group, "action"].ndim == 2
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
        if self.done_on_any and not self._engine.unready:
            views = self._engine.buffers.views
            for flag in FLAGS:
                if any(np.count_nonzero(views[group, flag]) for group in self.group_map):
                    tensors[(flag,)].fill_(True)
        for key, spec in self._masked_specs:  # So that drawing from the spec is legal, as in TorchRL.
            spec.mask = tensors[key].clone()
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
        env = recipes.resolve(task, parallel, kwargs).make()
        super().__init__(env, *arguments, **ours)
        self.task_name, self._remake = task, remake


def _their_views(layout: Layout, has_action_mask: dict[str, bool]) -> Forms:
    """The leaves that TorchRL's wrapper has, in its forms."""
    views: Forms = {}
    for key, leaf in layout.inputs.items():
        grouped = key[0] in layout.groups
        name = key[grouped]
        if name in ("observation", "state"):
            views[key] = as_features(leaf, grouped)
        elif name == "info" and grouped:
            views[key] = as_float((leaf, None))
        elif name in (*FLAGS, "mask") or (name == MASK and has_action_mask[key[0]]):
            views[key] = leaf, None
    return views
