"""A BenchMARL task for any Parallel PettingZoo env."""

import functools
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from marlenv._errors import ArgumentError, MissingPackageError, require_count
from marlenv._pickling import dumps

try:
    from benchmarl.environments import TaskClass
    from torchrl.data import Composite
except ImportError as error:
    raise MissingPackageError.of("marlenv.interop.benchmarl", error, "benchmarl") from error

from marlenv.collect.env.base import driver_of
from marlenv.collect.env.vector import VectorEnv
from marlenv.data.layout import Layout
from marlenv.data.leaves import MASK, Leaf, Role
from marlenv.interop.torchrl._env import TorchRLEnv
from marlenv.interop.torchrl._views import LeafViews, as_features, as_float
from marlenv.migrate import benchmarl_attributes

__all__ = ["PettingZooTask"]


class PettingZooTask(TaskClass):  # type: ignore[misc]
    """A task to pass to `benchmarl.experiment.Experiment`. Its envs are collected through `VectorEnv`.

    Observations and the state reach BenchMARL as float32, and discrete ones as one-hot. The env's
    own action space decides between discrete and continuous algorithms.

    Args:
        task: As for `VectorEnv`. It must have a Parallel form.
        max_steps: The length of an evaluation. By default `max_episode_steps`, or the env's `max_cycles`.
        name: The name in logs and folders. By default the task's.
        **options: As for `VectorEnv`, such as `num_workers=2` or `return_state=True`, and arguments
            for the task.
    """

    def __init__(self, task: Any, *, max_steps: int | None = None, name: str | None = None, **options: Any) -> None:
        options = {"parallel": True} | options
        # BenchMARL saves its task with plain pickle, which cannot take a lambda.
        self._call = dumps(functools.partial(VectorEnv, task, **options))
        here: dict[str, Any] = options | {"num_workers": 0}
        with VectorEnv(task, 1, **here) as sample:
            layout = driver_of(sample).layout
            _require_supported(layout)
            self._kinds = {leaf.kind for leaf in layout.actions.values()}
            self._max_steps = require_count(
                "max_steps", max_steps or options.get("max_episode_steps") or _cycles(sample)
            )
            self._renders = options.get("render_mode") == "rgb_array"
            self._masked = bool(layout.masked_agents) or any(not own.all() for own in layout.choices.values())
            name = name or "".join(c if c.isalnum() else "_" for c in driver_of(sample).tasks[0].name)
        super().__init__(
            name,
            {key: value if isinstance(value, int | float | str) else repr(value) for key, value in options.items()},
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(benchmarl_attributes(state, dumps))

    def get_env_fun(self, num_envs: int, continuous_actions: bool, seed: int | None, device: Any) -> Callable[[], Any]:
        """A function that makes the batched TorchRL env."""
        return functools.partial(_make_env, self._call, num_envs, seed, device)

    def supports_continuous_actions(self) -> bool:
        """Whether the actions are Boxes."""
        return self._kinds == {"box"}

    def supports_discrete_actions(self) -> bool:
        """Whether the actions are Discrete."""
        return self._kinds == {"discrete"}

    def max_steps(self, env: Any) -> int:
        """The length of an evaluation."""
        return self._max_steps

    def has_render(self, env: Any) -> bool:
        """Whether the task was given `render_mode="rgb_array"`."""
        return self._renders

    def group_map(self, env: Any) -> dict[str, list[str]]:
        """The agents of each group."""
        return {group: list(map(str, members)) for group, members in env.group_map.items()}

    def observation_spec(self, env: Any) -> Any:
        """The observations alone: BenchMARL feeds every leaf of this to its models."""
        return _of_groups(env, "observation")

    def info_spec(self, env: Any) -> Any:
        """The groups' infos, if there are any."""
        return _of_groups(env, "info")

    def state_spec(self, env: Any) -> Any:
        """The global state, with `return_state=True`."""
        spec = env.full_observation_spec_unbatched
        return Composite(state=spec["state"].clone(), device=spec.device) if "state" in spec.keys() else None

    def action_spec(self, env: Any) -> Any:
        """The actions."""
        return env.full_action_spec_unbatched.clone()

    def action_mask_spec(self, env: Any) -> Any:
        """The action masks, if the env gives any or a group's actions are padded."""
        return _of_groups(env, MASK) if self._masked else None

    @staticmethod
    def env_name() -> str:
        """The name of this family of tasks."""
        return "marlenv"


def _make_env(call: bytes, num_envs: int, seed: int | None, device: torch.device | str) -> TorchRLEnv:
    env = pickle.loads(call)(num_envs, seed=seed, device=device)
    layout = driver_of(env).layout
    views: LeafViews = {}
    for key, leaf in layout.inputs.items():
        nested_info = leaf.role is Role.INFO and len(key) > 2 + (leaf.group is not None)  # Its logger cannot take one.
        if leaf.role in (Role.OBSERVATION, Role.STATE):
            views[key] = as_float(as_features(leaf))
        elif leaf.role is not Role.INFO_MASK and not nested_info:
            views[key] = leaf, None
    actions = {
        key: Leaf.of("box", leaf.shape, np.float32, leaf.low, leaf.high) if leaf.dtype.kind == "f" else leaf
        for key, leaf in layout.actions.items()
    }
    return TorchRLEnv(env, views, actions, group_flags_are_done=False)


_make_env.__module__ = "marlenv.migrate"  # Where pickles look for it.


def _of_groups(env: Any, name: str) -> Any:
    spec = env.full_observation_spec_unbatched
    groups = {
        group: Composite({name: spec[group, name].clone()}, shape=spec[group].shape, device=spec.device)
        for group in env.group_map
        if name in spec[group].keys()
    }
    return Composite(groups, device=spec.device) if groups else None


def _cycles(sample: VectorEnv) -> Any:
    try:
        return sample.get_attr("max_cycles")[0]
    except AttributeError:
        raise ArgumentError("BenchMARL needs to know how long an episode can be. Pass max_steps=.") from None


def _require_supported(layout: Layout) -> None:
    if not layout.env_spec.parallel:
        raise ArgumentError("BenchMARL needs every agent to act on every step. Leave parallel=True.")
    if not layout.options.use_action_mask:
        raise ArgumentError("BenchMARL's policies need the action masks. Leave use_action_mask=True.")
    for key, leaf in layout.actions.items():
        bounded = np.isfinite(leaf.low).all() and np.isfinite(leaf.high).all()
        if len(key) > 2 or not bounded or (leaf.kind, len(leaf.shape)) not in (("discrete", 1), ("box", 2)):
            raise ArgumentError(
                f"BenchMARL takes one Discrete or flat, bounded Box for each agent, with categorical_actions=True, "
                f"but group {leaf.group!r} acts in {layout.env_spec.action_spaces[layout.groups[str(leaf.group)][0]]}."
            )
    if len({leaf.kind for leaf in layout.actions.values()}) > 1:
        raise ArgumentError("BenchMARL needs all groups' actions to be discrete, or all continuous.")
    if any(leaf.shape[-1] > 1 for leaf in layout.rewards.values()):
        raise ArgumentError(
            "BenchMARL learns from one reward for each agent, but this env pays a vector. "
            "Wrap it so that it pays one number, such as a weighted sum."
        )
    if len(layout.with_role(Role.STATE)) > 1:
        raise ArgumentError("BenchMARL takes a state of one array. Flatten it, or pass return_state=False.")
