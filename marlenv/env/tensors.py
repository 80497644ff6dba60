"""Between TensorDicts and flat dicts of tensors, which are much faster to work on."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection
from tensordict.utils import is_non_tensor

from marlenv._errors import ArgumentTypeError
from marlenv.sim.leaves import Array, Key

Tensors = dict[Key, torch.Tensor]


def nest(
    tensors: Mapping[Key, torch.Tensor],
    batch_size: Sequence[int],
    group_sizes: Mapping[str, int],
    device: torch.device | None,
    names: Sequence[str | None] | None = None,
) -> TensorDict:
    """A TensorDict of `tensors`, which must already fit it. Groups get their agent dimension."""
    root: dict[str, Any] = {}
    nodes: dict[Key, dict[str, Any]] = {(): root}
    for key, tensor in tensors.items():
        path = key[:-1]
        node = nodes.get(path)
        if node is None:
            for depth in range(1, len(key)):
                node = nodes.setdefault(key[:depth], {})
        node[key[-1]] = tensor  # type: ignore[index]

    shape = torch.Size(batch_size)
    for path, node in reversed(nodes.items()):  # Children come before their parents.
        size = group_sizes.get(path[1 if path[0] == "next" and len(path) > 1 else 0]) if path else None
        # The public constructor checks every tensor again, which takes ten times as long.
        result: TensorDict = TensorDict._new_unsafe(
            node,
            batch_size=shape if size is None else torch.Size((*shape, size)),
            device=device,
            names=names and ([*names] if size is None else [*names, None]),
            nested=False,
        )
        if path:
            nodes[path[:-1]][path[-1]] = result
    return result


def flatten(tensordict: TensorDictBase, path: Key = ()) -> Tensors:
    """The tensors of a TensorDict by their full keys."""
    tensors = {}
    for name, value in tensordict.items():
        if isinstance(value, torch.Tensor):
            tensors[(*path, name)] = value
        elif type(value) is TensorDict or (is_tensor_collection(value) and not is_non_tensor(value)):
            tensors |= flatten(value, (*path, name))
        else:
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


def per_row(flags: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """`flags`, which cover the first dimensions of `like`, shaped to broadcast over it."""
    return flags.to(like.device).reshape((*flags.shape, *[1] * (like.ndim - flags.ndim)))
