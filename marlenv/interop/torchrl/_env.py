"""A marlenv env behind TorchRL's `EnvBase`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torchrl.envs
from tensordict import TensorDict, TensorDictBase

from marlenv._errors import ArgumentError, ArgumentTypeError, EnvStateError
from marlenv.collect.env.base import EnvBase, driver_of
from marlenv.collect.env.pickling import pickled_as
from marlenv.data.leaves import Leaves, Role
from marlenv.data.selection import Selection
from marlenv.data.specs import leaf_on
from marlenv.data.tensors import Tensors, nest, per_row, to_array, usable_device
from marlenv.data.transfer import CPU, move
from marlenv.interop.torchrl._action_spec import ActionSpec, on_cpu
from marlenv.interop.torchrl._specs import composite
from marlenv.interop.torchrl._views import LeafViews


def to_torchrl(env: EnvBase) -> torchrl.envs.EnvBase:
    """A real `torchrl.envs.EnvBase` with the keys of `env`, for TorchRL's collectors and transforms.

    Only the root flags are its done keys. The groups' flags are observations, since TorchRL would
    otherwise start a new trajectory at every step on which an agent is dead. Closing it closes `env`.

    Random play is legal, and draws from the env's own stream, also under transforms that rename, encode or mask the
    action. Under one that makes another kind of action, it keeps only to that transform's spec. A mask that is put on
    the action spec before play begins holds for all random play, and a later one until the next step or reset.

    Args:
        env: A `marlenv.PettingZooEnv` or `marlenv.VectorEnv`.
    """
    if not isinstance(env, EnvBase):
        raise ArgumentTypeError(f"to_torchrl takes a marlenv PettingZooEnv or VectorEnv, not {type(env).__name__}.")
    return TorchRLEnv(
        env, {key: (leaf, None) for key, leaf in driver_of(env).layout.inputs.items()}, group_flags_are_done=False
    )


to_torchrl.__module__ = "marlenv.interop.torchrl"  # Where pickles look for it.


class TorchRLEnv(torchrl.envs.EnvBase):  # type: ignore[misc]
    """Shows TorchRL some of an env's leaves, each as its view says, and `actions` in place of its own."""

    __module__ = "marlenv.migrate"  # Where pickles look for it.

    # It must be TorchRL's own function, or transforms refuse the env. `ActionSpec` makes it legal.
    rand_action = torchrl.envs.EnvBase.rand_action

    def __init__(
        self, env: EnvBase, views: LeafViews, actions: Leaves | None = None, *, group_flags_are_done: bool
    ) -> None:
        super().__init__(device=env.device, batch_size=env.batch_size, allow_done_after_reset=group_flags_are_done)
        self._source, self._driver = env, driver_of(env)
        self._remake = functools.partial(TorchRLEnv, env, views, actions, group_flags_are_done=group_flags_are_done)
        self.group_map = env.group_map
        driver, layout = self._driver, self._driver.layout
        leaves = {key: leaf for key, (leaf, _) in views.items()}
        self._conversions = {key: convert for key, (_, convert) in views.items() if convert}
        own = {key: layout.leaves[key] for key in views}
        _refuse_private_keys(own)
        self._one_hot_views = {
            key: leaf.group
            for key, leaf in own.items()
            if key in self._conversions and leaf.group and leaf.role is Role.OBSERVATION and leaf.kind == "discrete"
        }
        self._idle_means_unobserved = {  # Elsewhere an agent may be waiting its turn, or have no legal action.
            group
            for group, members in layout.groups.items()
            if layout.env_spec.parallel and layout.masked_agents.isdisjoint(members)
        }
        flags = {
            key: leaves[key]
            for key, leaf in own.items()
            if leaf.role is Role.ENDING and (leaf.group is None or group_flags_are_done)
        }
        self._observed = {key: leaf for key, leaf in leaves.items() if key not in flags}
        self._actions = actions or layout.actions
        self._specify(self.device)
        self.full_reward_spec = composite(driver, layout.rewards, self.device)
        self.full_done_spec = composite(driver, flags, self.device)
        self._input_keys = list(leaves)
        self._outcome_keys = [*self._input_keys, *layout.rewards]
        self._moves: int | None = None  # The pool's count after this adapter's last call.
        self.is_closed = False

    def to(self, device: Any) -> Any:
        """Move the specs, and all that is returned from now on. They are made anew if that changes their dtypes."""
        target, leaves = usable_device(device), (*self._observed.values(), *self._actions.values())
        if any(leaf_on(leaf, self.device).dtype != leaf_on(leaf, target).dtype for leaf in leaves):
            super().to(CPU)
            self._specify(CPU, like=target)
        return super().to(device)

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
        return pickled_as(functools.partial(_remade, self._remake, self.device))

    def _specify(self, device: torch.device, like: torch.device | None = None) -> None:
        """Make the specs that may hold float64, with the dtypes that they have on the device `like`."""
        observed, actions = (
            composite(self._driver, {key: leaf_on(leaf, like or device) for key, leaf in leaves.items()}, device)
            for leaves in (self._observed, self._actions)
        )
        tied = ActionSpec.of(actions, self._driver)
        self.full_observation_spec, self.full_action_spec, self._expire_masks = observed, tied, tied.expire_masks

    def _set_seed(self, seed: int | None) -> None:
        self._source.set_seed(seed)

    def _reset(self, tensordict: TensorDictBase | None = None, *, seed: Any = None, options: Any = None) -> TensorDict:
        driver = self._driver
        with driver.pool.claim():
            ids, goes_on = self._chosen(tensordict, "_reset").ids, self._moves == driver.pool.moves
            driver.pool.require_idle(ids)
            driver.pool.seed(seed, ids)
            self._expire_masks()
            driver.pool.reset(ids, options, automatic=tensordict is not None)  # TorchRL's own resets pass one.
            if len(ids) == driver.num_envs or goes_on:
                self._moves = driver.pool.moves
            return self._nest(self._present(on_cpu(driver, self._input_keys), {}))

    def _step(self, tensordict: TensorDictBase) -> TensorDict:
        with self._driver.pool.claim():
            return self._step_chosen(tensordict)

    def _step_chosen(self, tensordict: TensorDictBase) -> TensorDict:
        driver, chosen = self._driver, self._chosen(tensordict, "_step")
        driver.pool.require_ready(chosen.ids)
        partial = chosen is not driver.everyone
        given = tensordict[torch.from_numpy(chosen.ids)] if partial and self.batch_size else tensordict
        if self._moves != driver.pool.moves:
            self._require_latest(tensordict)
        were_alive = self._alive()
        if len(chosen.ids):
            driver.load_actions({key: given.get(key, None) for key in driver.layout.actions}, chosen)
            self._expire_masks()
            driver.pool.step(chosen.ids, autoreset=False)
        outcome, self._moves = on_cpu(driver, self._outcome_keys), driver.pool.moves
        if partial:  # The other envs stay as they are, and earn nothing.
            idle = ~tensordict["_step"].reshape(self.batch_size).cpu()
            for key in driver.layout.rewards:
                outcome[key][idle] = 0
        return self._nest(self._present(outcome, were_alive))

    def _require_latest(self, tensordict: TensorDictBase) -> None:
        """Refuse an input from before something else played in the env, since the step would join two games."""
        for key, own in on_cpu(self._driver, self._driver.layout.with_role(Role.EPISODE)).items():
            if (given := tensordict.get(key, None)) is not None and not torch.equal(
                given.cpu().reshape(own.shape), own
            ):
                raise EnvStateError(
                    "Something else has played in this env since TorchRL got this input, such as evaluate or rollout. "
                    "Reset TorchRL's env or collector first, or give each use an env of its own."
                )

    def _nest(self, tensors: Tensors) -> TensorDict:
        """A frame on this env's device, which `to` may have made another than the driver's."""
        device = self.device
        return nest(move(tensors, device), self.batch_size, self._driver.group_sizes, device)

    def _present(self, tensors: Tensors, were_alive: Tensors) -> Tensors:
        """A frame as TorchRL is to see it, but still on the CPU."""
        for key, convert in self._conversions.items():
            tensors[key] = convert(tensors[key])
        alive = self._alive()
        for key, group in self._one_hot_views.items():  # An agent with no observation shows zeros, not a one-hot 0.
            is_alive = alive[group, "alive"]
            observed = is_alive | were_alive.get((group, "alive"), False)
            if group in self._idle_means_unobserved:
                observed &= on_cpu(self._driver, [(group, "mask")])[group, "mask"] | ~is_alive
            tensors[key] *= per_row(observed, tensors[key])
        return tensors

    def _alive(self) -> Tensors:
        """Who is alive, in the groups that have one-hot observations."""
        return on_cpu(self._driver, [(group, "alive") for group in self._one_hot_views.values()])

    def _chosen(self, tensordict: TensorDictBase | None, key: str) -> Selection:
        """The envs that one of TorchRL's masks picks."""
        mask: torch.Tensor | None = None if tensordict is None else tensordict.get(key, None)
        if mask is None or mask.all():
            return self._driver.everyone
        return Selection.of(to_array(mask).reshape(-1).nonzero()[0])


def _remade(remake: Callable[[], TorchRLEnv], device: torch.device) -> Any:
    return remake().to(device)


_remade.__module__ = "marlenv.migrate"  # Where pickles look for it.


def _refuse_private_keys(leaves: Leaves) -> None:
    private = [
        key
        for key, leaf in leaves.items()
        if leaf.role in (Role.OBSERVATION, Role.STATE, Role.INFO) and any(name.startswith("_") for name in key)
    ]
    if private:
        raise ArgumentError(
            f"TorchRL's collectors drop every key with a name that starts with '_', so their batches would lack "
            f"{private}. Rename these in the env, or use marlenv's own envs and Collector. For an info, you can also "
            "pass info_spaces=False."
        )
