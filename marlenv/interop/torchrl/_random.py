"""A random policy for TorchRL's collectors and batched envs."""

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torchrl.data import OneHot

from marlenv._errors import ArgumentError
from marlenv.data.layout import mask_key
from marlenv.data.leaves import MASK


class LegalRandomPolicy(TensorDictModuleBase):
    """Picks uniformly among the actions that `"action_mask"` allows, with torch's global generator.

    TorchRL's `SerialEnv` and `ParallelEnv` draw from a copy of the action spec, and so play illegal moves. Pass them
    this instead. It refuses an env with a joint mask.

    Args:
        env: The TorchRL env to play in. It may be transformed or batched.
    """

    __module__ = "marlenv.interop.torchrl"  # Where pickles look for it.

    def __init__(self, env: Any) -> None:
        super().__init__()
        observed = set(env.full_observation_spec.keys(True, True))
        self._env_dims = len(env.batch_size)
        self._actions: list[tuple[Any, Any, Any]] = [
            (key, spec.clone(), mask_key(key) if mask_key(key) in observed else None)
            for key, spec in env.full_action_spec.items(True, True)
        ]
        for key, spec, _ in self._actions:  # Any other mask has been moved out of these two places.
            if not spec.dtype.is_floating_point and observed & {(key[0], "observation", MASK), (key[0], "info", MASK)}:
                raise ArgumentError(
                    f"Group {key[0]!r} has a joint mask, which LegalRandomPolicy cannot keep to. Give no policy: "
                    "to_torchrl(env) draws legal actions by itself."
                )
        self.in_keys = [mask for _, _, mask in self._actions if mask]
        self.out_keys = [key for key, _, _ in self._actions]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Write an action for every agent."""
        for key, spec, mask in self._actions:
            if mask is None:
                action = spec.rand(tensordict.shape[: max(0, tensordict.ndim - self._env_dims)])
            else:
                legal = tensordict.get(mask)
                action = (torch.rand(legal.shape, dtype=torch.float32, device=legal.device) * 0.5 + legal).argmax(-1)
                if isinstance(spec, OneHot):
                    action = torch.nn.functional.one_hot(action, legal.shape[-1])
            tensordict.set(key, action)
        return tensordict
