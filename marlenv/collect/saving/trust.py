"""Reading the pickles in a file without running its code.

Reset options and `set_attr` values are stored as pickles. One that this process did not make is read here, with
stand-ins for the few functions that plain data needs, and is pickled again. Envs and workers get only that new pickle.
"""

import collections
import functools
import io
import math
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from marlenv._errors import ArgumentError
from marlenv.envs.block import Entries, OwnPickle, pickled
from marlenv.pool.settings import objects


def own_pickle(stored: Any, trusted: bool) -> OwnPickle:
    """A pickle of the same value that is safe to read. Unless it is `trusted`, one that needs code is refused."""
    if isinstance(stored, OwnPickle) or trusted:
        return OwnPickle(stored)
    try:
        return pickled(_PlainUnpickler(io.BytesIO(stored)).load())
    except Exception as error:
        raise ArgumentError(
            f"The saved reset options or set_attr values are not all plain data, NumPy arrays or tensors: {error}. "
            "Loading them would run code from the file. If you trust the file, pass trusted=True."
        ) from None


def own_pickles(stored: list[Any], trusted: bool) -> list[Any]:
    """`own_pickle` for each that is not None. Equal pickles are read once."""
    read = functools.lru_cache(maxsize=None, typed=True)(own_pickle)
    return [None if one is None else read(one, trusted) for one in stored]


def own_entries(entries: Entries, trusted: bool) -> Entries:
    """Saved games whose pickles are all safe to read."""
    arrays = dict(entries.arrays)
    for key, array in entries.arrays.items():
        if array.dtype == object and {*map(type, array)} != {OwnPickle}:
            arrays[key] = objects(own_pickles(array.tolist(), trusted))
    return Entries(arrays)


class _Dtype:
    """Stands in for a dtype. NumPy believes a pickled one's flags, so it is built again from its description."""

    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        order, subarray, names, fields, size = state[1:6]
        if names is not None:
            formats, offsets = [fields[name][0].dtype for name in names], [fields[name][1] for name in names]
            self.dtype = np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
        elif subarray is not None:
            self.dtype = np.dtype((subarray[0].dtype, subarray[1]))
        elif self.dtype.kind in "mM":
            unit, count = state[8][1][:2]
            self.dtype = np.dtype(f"{order}{self.dtype.kind}8[{count}{unit.decode()}]")
        else:
            self.dtype = self.dtype.newbyteorder(order)

    def __reduce__(self) -> Any:
        return self.dtype.__reduce__()


class _Array:
    """Stands in for an array, which may hold other objects. Those are read as plain data too."""

    def __init__(self, *_: Any) -> None:
        self.array = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        version, shape, dtype, is_fortran, data = state
        if dtype.dtype.hasobject and len(data) != math.prod(shape):
            raise pickle.UnpicklingError("an array is cut short")
        self.array = np.empty(0)
        self.array.__setstate__((version, shape, dtype.dtype, is_fortran, data))

    def __reduce__(self) -> Any:
        return self.array.__reduce__()


def _array(data: bytes, dtype: _Dtype, *layout: Any) -> Any:
    from_buffer: Any = np.zeros(1).__reduce_ex__(5)[0]
    return from_buffer(bytearray(data), dtype.dtype, *layout)


def _scalar(dtype: _Dtype, data: bytes) -> Any:
    if dtype.dtype.hasobject:
        raise pickle.UnpicklingError("a NumPy scalar holds an object")
    scalar: Any = np.int8().__reduce__()[0]
    return scalar(dtype.dtype, data)


def _storage(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), weights_only=True)  # Torch's own function would unpickle anything.


_BUILDERS: dict[str, Callable[..., Any]] = {
    **{f"builtins.{kind.__name__}": kind for kind in (bytearray, complex, frozenset, range, set, slice)},
    **{f"collections.{name}": getattr(collections, name) for name in ("Counter", "OrderedDict", "deque")},
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _array,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "torch.storage._load_from_bytes": _storage,
    "torch._utils._rebuild_parameter": torch._utils._rebuild_parameter,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch._utils._rebuild_tensor_v3": torch._utils._rebuild_tensor_v3,
}


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """What to call for a name. It is wrapped, since a pickle can set attributes of what it is given."""
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if (builder := _BUILDERS.get(f"{module}.{name}".replace("numpy._core.", "numpy.core."))) is None:
            raise pickle.UnpicklingError(f"they need {module}.{name}")
        return functools.partial(builder)
