"""A marlenv env behind TorchRL's `EnvBase`."""

import functools
from typing import Any

import torch
import torchrl.envs
from tensordict import TensorDict, TensorDictBase

from marlenv._errors import ArgumentTypeError
from marlenv.env.base import EnvBase
from marlenv.env.engine import Selection
from marlenv.env.pickling import pickled_as
from marlenv.env.tensors import Tensors, per_row
from marlenv.interop.torchrl._forms import Forms
from marlenv.interop.torchrl._specs import composite
from marlenv.layout.layout import FLAGS
from marlenv.layout.leaves import Leaves


def to_torchrl(env: EnvBase) -> torchrl.envs.EnvBase:
    """A real `torchrl.envs.EnvBase` with the keys of `env`, for TorchRL's collectors and transforms.

    Only the root flags are its done keys. The groups' flags are observations, since TorchRL would
    otherwise start a new trajectory at every step on which an agent is dead. Closing it closes `env`.

    Args:
        env: A `marlenv.PettingZooEnv` or `marlenv.VectorEnv`.
    """
    if not isinstance(env, EnvBase):
        raise ArgumentTypeError(f"to_torchrl takes a marlenv PettingZooEnv or VectorEnv, not {type(env).__name__}.")
    return Adapter(
        env, {key: (leaf, None) for key, leaf in env._engine.layout.inputs.items()}, group_flags_are_done=False
    )


class Adapter(torchrl.envs.EnvBase):  # type: ignore[misc]
    """Shows TorchRL some of an env's leaves, each as its view says, and `actions` in place of its own."""

    def __init__(
        self, env: EnvBase, views: Forms, actions: Leaves | None = None, *, group_flags_are_done: bool
    ) -> None:
        super().__init__(device=env.device, batch_size=env.batch_size, allow_done_after_reset=group_flags_are_done)
        self._source, self._engine = env, env._engine
        self._remake = functools.partial(Adapter, env, views, actions, group_flags_are_done=group_flags_are_done)
        self.group_map = env.group_map
        engine, layout = self._engine, self._engine.layout
        leaves = {key: leaf for key, (leaf, _) in views.items()}
        self._conversions = {key: convert for key, (_, convert) in views.items() if convert}
        self._one_hot_views = [
            key for key in self._conversions if key[1:2] == ("observation",) and layout.leaves[key].kind == "discrete"
        ]
        nodes = [(), *((group,) for group in layout.groups if group_flags_are_done)]
        flags = {(*node, flag): leaves[(*node, flag)] for node in nodes for flag in FLAGS}
        self.full_observation_spec = composite(engine, {key: leaf for key, leaf in leaves.items() if key not in flags})
        self.full_action_spec = composite(engine, actions or layout.actions)
        self.full_reward_spec = composite(engine, layout.rewards)
        self.full_done_spec = composite(engine, flags)
        self._input_keys = list(leaves)
        self._outcome_keys = [*self._input_keys, *layout.rewards]
        self.is_closed = False

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Write random legal actions."""
        if tensordict is None:
            tensordict = TensorDict(batch_size=self.batch_size, device=self.device)
        engine = self._engine
        actions = engine.to_tensors(engine.random_actions(engine.everyone, {}))
        return tensordict.update(engine.nest(actions, self.batch_size))

    def render(self, *args: Any) -> Any:
        """What the env's `render` returns."""
        return self._source.render(*args)  # type: ignore[attr-defined]

    def close(self, *, raise_if_closed: bool = True) -> None:
        """Close the env."""
        self.is_closed = True
        self._source.close()

    def __del__(self) -> None:
        """Leave the env open, where TorchRL would close it: its maker may still be using it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return pickled_as(self._remake)

    def _set_seed(self, seed: int | None) -> None:
        self._source.set_seed(seed)

    def _reset(self, tensordict: TensorDictBase | None = None, *, seed: Any = None, options: Any = None) -> TensorDict:
        engine = self._engine
        ids = self._chosen(tensordict, "_reset").ids
        engine.seed(seed, ids)
        engine.reset(ids, options)
        return engine.nest(self._present(engine.read(self._input_keys, engine.everyone), {}), self.batch_size)

    def _step(self, tensordict: TensorDictBase) -> TensorDict:
        engine, chosen = self._engine, self._chosen(tensordict, "_step")
        engine.require_ready(chosen.ids)
        partial = chosen is not engine.everyone
        given = tensordict[chosen.ids] if partial and self.batch_size else tensordict
        were_alive = self._alive()
        if chosen.ids:
            engine.load_actions({key: given.get(key, None) for key in engine.layout.actions}, chosen)
            engine.step(chosen.ids, autoreset=False)
        outcome = engine.read(self._outcome_keys, engine.everyone)
        if partial:  # The other envs stay as they are, and earn nothing.
            for key in engine.layout.rewards:
                outcome[key][~tensordict["_step"].reshape(self.batch_size)] = 0
        return engine.nest(self._present(outcome, were_alive), self.batch_size)

    def _present(self, tensors: Tensors, were_alive: Tensors) -> Tensors:
        """A frame as TorchRL is to see it."""
        for key, convert in self._conversions.items():
            tensors[key] = convert(tensors[key])
        alive = self._alive()
        for key in self._one_hot_views:  # An agent that is not in the game shows zeros, not a one-hot 0.
            tensors[key] *= per_row(alive[key[0], "alive"] | were_alive.get((key[0], "alive"), False), tensors[key])
        return tensors

    def _alive(self) -> Tensors:
        """Who is alive, in the groups that have one-hot observations."""
        return self._engine.read([(key[0], "alive") for key in self._one_hot_views], self._engine.everyone)

    def _chosen(self, tensordict: TensorDictBase | None, key: str) -> Selection:
        """The envs that one of TorchRL's masks picks."""
        mask: torch.Tensor | None = None if tensordict is None else tensordict.get(key, None)
        if mask is None or mask.all():
            return self._engine.everyone
        return Selection.of(mask.reshape(-1).nonzero()[:, 0].tolist())
