"""Taking TensorDicts apart and building them, through flat dicts of tensors, which are much faster to work on."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection
from tensordict.utils import is_non_tensor

from marlenv._errors import ArgumentError, ArgumentTypeError
from marlenv.data.groups import ROOT_KEYS
from marlenv.data.leaves import Array, Key

Tensors = dict[Key, torch.Tensor]

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def nest(
    tensors: Mapping[Key, torch.Tensor],
    batch_size: Sequence[int],
    group_sizes: Mapping[str, int],
    device: torch.device | None,
    names: Any = None,
) -> TensorDict:
    """A TensorDict of `tensors`, which must already fit it. Groups get their agent dimension."""
    built: dict[Key, Any] = dict(tensors)
    names = names and [*names, None]  # The agent dimension has none.
    for path, children, shape in _plan(tuple(tensors), tuple(batch_size), tuple(group_sizes.items())):
        # The public constructor checks every tensor again, which takes ten times as long.
        built[path] = TensorDict._new_unsafe(
            {name: built[key] for name, key in children},
            batch_size=shape,
            device=device,
            names=names and names[: len(shape)],
            nested=False,
        )
    root: TensorDict = built[()]
    return root


@functools.lru_cache(maxsize=256)
def _plan(
    keys: tuple[Key, ...], batch_size: tuple[int, ...], group_sizes: tuple[tuple[str, int], ...]
) -> list[tuple[Key, list[tuple[str, Key]], torch.Size]]:
    """The path, children and batch size of each TensorDict that holds `keys`, children first."""
    nodes: dict[Key, dict[str, Key]] = {(): {}}
    for key in keys:
        for depth, name in enumerate(key):
            nodes.setdefault(key[:depth], {})[name] = key[: depth + 1]
    agents: dict[Key, tuple[int, ...]] = {
        (*root, group): (size,) for group, size in group_sizes for root in ((), ("next",))
    }
    return [
        (path, [*children.items()], torch.Size(batch_size + agents.get(path[:1], agents.get(path[:2], ()))))
        for path, children in reversed(nodes.items())
    ]


def flatten(tensordict: Any, path: Key = (), *, strict: bool = True) -> Tensors:
    """The tensors of a TensorDict by their full keys. Other entries are refused if `strict`, or else left out."""
    tensors = {}
    for name, value in tensordict.items():
        if isinstance(value, torch.Tensor):
            tensors[(*path, name)] = value
        elif type(value) is TensorDict or (is_tensor_collection(value) and not is_non_tensor(value)):
            tensors |= flatten(value, (*path, name), strict=strict)
        elif strict:
            raise ArgumentTypeError(f"The key {(*path, name)} holds no tensor. Only tensors can be recorded.")
    return tensors


def require_tensordict(value: object, what: str) -> None:
    """Refuse anything but a TensorDict."""
    if not isinstance(value, TensorDictBase):
        hint = " For {agent: action} dicts, use env.set_actions." if isinstance(value, dict | list) else ""
        raise ArgumentTypeError(f"{what} must be a TensorDict, not {type(value).__name__}.{hint}")


def to_array(tensor: torch.Tensor) -> Array:
    """A tensor from any device as an array, which may share its memory."""
    try:
        return tensor.numpy()
    except (TypeError, RuntimeError):
        return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    """Torch's name for one of NumPy's dtypes."""
    return torch.from_numpy(np.empty(0, dtype)).dtype


def assign(target: torch.Tensor, index: Any, value: torch.Tensor | int) -> None:
    """`target[index] = value`, which torch lacks for the wider unsigned dtypes."""
    if signed := _SIGNED.get(target.dtype):
        target, value = target.view(signed), value.view(signed) if isinstance(value, torch.Tensor) else value
    target[index] = value


def per_row(flags: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """`flags`, which cover the first dimensions of `like`, shaped to broadcast over it."""
    return flags.to(like.device).reshape((*flags.shape, *[1] * (like.ndim - flags.ndim)))


def usable_device(device: torch.device | str | int) -> torch.device:
    """`device` with its index filled in, if tensors can be put there."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ArgumentError(f"device={device!r} cannot be used here ({error}). Pass device='cpu'.") from error


def as_path(key: Any) -> Key:
    """A name, or a nested tuple of names, as a flat tuple."""
    return tuple(name for part in key for name in as_path(part)) if isinstance(key, tuple) else (key,)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's values as a vector of bytes."""
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def step_mdp(tensordict: TensorDictBase) -> TensorDict:
    """The input that follows a step: a copy of its `"next"`, without the rewards.

    Args:
        tensordict: What `env.step` returned, or one step of a rollout.
    """
    require_tensordict(tensordict, "The input of step_mdp")
    following = tensordict.get("next", None)
    if following is None:
        raise ArgumentError("The TensorDict has no 'next'. Pass step_mdp what env.step returned.")
    sizes = group_sizes(following)
    tensors = {
        key: value.clone() for key, value in flatten(following).items() if key[1:] != ("reward",) or key[0] not in sizes
    }
    names = following.names if any(following.names) else None
    return nest(tensors, following.batch_size, sizes, following.device, names)


def group_sizes(tensordict: TensorDictBase) -> dict[str, int]:
    """The groups in a step or a batch, with the number of agents in each."""
    dims = len(tensordict.batch_size)
    return {
        name: child.batch_size[dims]
        for name, child in tensordict.items()
        if name not in ROOT_KEYS and isinstance(child, TensorDictBase) and len(child.batch_size) > dims
    }
