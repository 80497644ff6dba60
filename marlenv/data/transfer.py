"""Moving many tensors between devices in one copy. Each copy makes the host wait, however small it is."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from marlenv.data.leaves import Array
from marlenv.data.tensors import as_bytes, to_array

CPU = torch.device("cpu")

Name = TypeVar("Name")

_LARGE = 4 << 20  # Bytes from which a tensor travels alone, since joining it to others would cost more than the wait.


@functools.cache
def has_float64(device: torch.device) -> bool:
    """Whether `device` can hold and compute float64, which Apple's GPUs cannot."""
    ones = torch.ones(1, dtype=torch.float32, device=device)  # Any other trouble with the device shows here.
    try:
        ones.double().add(1)
    except (TypeError, RuntimeError):
        return False
    return True


def move(tensors: Mapping[Name, Tensor], device: torch.device) -> dict[Name, Tensor]:
    """`tensors` on `device`. Those already there are not copied. If it has no float64, they come as float32."""
    moved: dict[Name, Tensor] = dict(tensors)
    parcels: dict[torch.device, list[Name]] = {}
    for name, tensor in tensors.items():
        if tensor.device == device:
            continue
        if tensor.dtype is torch.float64 and not has_float64(device):
            tensor = moved[name] = tensor.float()
        if tensor.requires_grad or tensor.nbytes >= _LARGE:
            moved[name] = tensor.to(device)
        elif not tensor.nbytes:
            moved[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        else:
            parcels.setdefault(tensor.device, []).append(name)
    for names in parcels.values():
        names.sort(key=lambda name: -moved[name].itemsize)  # So that each starts at a multiple of its item size.
        parts = [moved[name] for name in names]
        parcel = torch.cat([as_bytes(part) for part in parts]).to(device)
        bounds = itertools.pairwise([0, *itertools.accumulate(part.nbytes for part in parts)])
        for name, part, (start, end) in zip(names, parts, bounds, strict=True):
            # Each gets memory of its own: `torch.save` refuses one storage with several dtypes.
            moved[name] = parcel[start:end].view(part.dtype).reshape(part.shape).clone()
    return moved


def upload(arrays: Mapping[Name, Array], device: torch.device) -> dict[Name, Tensor]:
    """Arrays that nothing else uses, as tensors on `device`."""
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return tensors if device == CPU else move(tensors, device)


def upload_all(parts: Sequence[Mapping[Name, Array]], device: torch.device) -> list[dict[Name, Tensor]]:
    """`upload` for several dicts, in one copy."""
    if device == CPU:
        return [upload(part, device) for part in parts]
    sent = upload({(place, name): array for place, part in enumerate(parts) for name, array in part.items()}, device)
    return [{name: sent[place, name] for name in part} for place, part in enumerate(parts)]


def index_on(index: Any, device: torch.device) -> Any:
    """An index with its arrays on `device`. Otherwise they would be copied again for each tensor that it indexes."""
    if device == CPU:
        return index
    parts = index if isinstance(index, tuple) else (index,)
    sent = upload({place: part.copy() for place, part in enumerate(parts) if isinstance(part, np.ndarray)}, device)
    return tuple(sent.get(place, part) for place, part in enumerate(parts))


def download(tensors: Mapping[Name, Tensor]) -> dict[Name, Array]:
    """Tensors from any device as arrays, which may share their memory."""
    try:
        return {name: tensor.numpy() for name, tensor in tensors.items()}
    except (TypeError, RuntimeError):
        tensors = move({name: tensor.detach() for name, tensor in tensors.items()}, CPU)
    return {name: to_array(tensor) for name, tensor in tensors.items()}
