"""For batched envs written with numba: a decorator that compiles, and each env's random generator.

`random`, `integers` and `shuffle` work inside compiled functions, on one row of `BatchedEnv.rng`.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from marlenv._errors import ArgumentError, MissingPackageError
from marlenv.data.chance.pcg import HAS_SPARE, HIGH, LOW, LOW_HALF, MULTIPLIER, SPARE, STEP_HIGH, STEP_LOW
from marlenv.data.leaves import Array

try:
    import numba
    from llvmlite import ir
    from numba.extending import intrinsic

    from marlenv._kernel_cache import keep_on_disk
except ImportError as error:
    raise MissingPackageError.of("A compiled env", error, "numba") from error

__all__ = ["integers", "kernel", "random", "shuffle"]

_Function = TypeVar("_Function", bound=Callable[..., Any])

_TIMES_HIGH, _TIMES_LOW = map(np.uint64, divmod(MULTIPLIER, 1 << 64))
_0, _11, _32, _58, _63 = map(np.uint64, (0, 11, 32, 58, 63))


def kernel(function: _Function) -> _Function:
    """Compile a function with `numba.njit`, at its first call in each process.

    As in NumPy, a division by zero gives infinity or NaN. Indices are not checked. Only marlenv's own kernels are
    kept on disk, since no cache can watch all that yours may be made from. With `NUMBA_DISABLE_JIT=1` it runs as plain
    Python, with the same draws, but a sum of small integers such as `int8` can then wrap round.
    """
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        return _uncompiled(function)  # type: ignore[return-value]
    compiled = numba.njit(function, error_model="numpy")
    keep_on_disk(compiled)
    return compiled  # type: ignore[no-any-return]


def _uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as plain Python, in which small integers widen and large ones wrap round, as compiled ones do."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        with np.errstate(all="ignore"):
            return function(*map(_widened, args), **{name: _widened(value) for name, value in kwargs.items()})

    return run


def _widened(value: Any) -> Any:
    return np.int64(value) if isinstance(value, np.integer) and value.itemsize < 8 else value


def _upper_product(one: Any, other: Any) -> Any:
    """The upper half of the 128-bit product of two uint64."""
    return np.uint64(int(one) * int(other) >> 64)


@intrinsic
def _upper_product_instruction(_context: Any, _one: Any, _other: Any) -> Any:
    def emit(_target: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(*(builder.zext(argument, wide) for argument in arguments))
        return builder.trunc(builder.lshr(product, wide(64)), ir.IntType(64))

    return numba.uint64(numba.uint64, numba.uint64), emit


if not numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
    _upper_product = _upper_product_instruction  # type: ignore[assignment]


@kernel
def _advanced(high: Any, low: Any, step_high: Any, step_low: Any) -> tuple[Any, Any, Any]:
    """PCG64's next state, and the 64 bits that it gives."""
    new_low = low * _TIMES_LOW + step_low
    carry = _upper_product(low, _TIMES_LOW) + np.uint64(new_low < step_low)
    new_high = high * _TIMES_LOW + low * _TIMES_HIGH + step_high + carry
    mixed, turn = new_high ^ new_low, new_high >> _58
    return new_high, new_low, mixed >> turn | mixed << ((_0 - turn) & _63)


@kernel
def _bits(rng: Array) -> Any:
    rng[HIGH], rng[LOW], bits = _advanced(rng[HIGH], rng[LOW], rng[STEP_HIGH], rng[STEP_LOW])
    return bits


@kernel
def _half(rng: Array) -> Any:
    """32 bits: the spare ones, or else the lower half of a new draw."""
    half, rng[SPARE] = rng[SPARE], _0
    if half == _0:
        half = _bits(rng)
        rng[SPARE] = half >> _32 | HAS_SPARE
    return half & LOW_HALF


@kernel
def random(rng: Array) -> float:
    """The env's next draw from [0, 1), as `default_rng(seed).random()` gives."""
    return np.int64(_bits(rng) >> _11) * 2.0**-53


@kernel
def integers(rng: Array, limit: int) -> int:
    """The env's next draw from 0 to `limit - 1`, as `default_rng(seed).integers(limit)` gives, up to 2**32."""
    if not 1 <= limit <= 2**32 or limit % 1:
        raise ArgumentError("The limit of jit.integers must be a whole number from 1 to 2**32.")
    return _below(rng, limit)


@kernel
def _below(rng: Array, limit: int) -> int:
    """`integers` for a limit that is known to be in range. A kernel that cannot raise is quicker to call."""
    size = np.uint64(limit)
    while limit > 1:
        scaled = _half(rng) * size
        if scaled & LOW_HALF >= HAS_SPARE % size:
            return np.int64(scaled >> _32)  # type: ignore[return-value]
    return 0


@kernel
def shuffle(rng: Array, array: Array) -> None:
    """Shuffle an array in place along its first dimension, as `default_rng(seed).shuffle(array)` does."""
    bits = 2**32 - 1
    for last in range(len(array) - 1, 0, -1):
        while bits >> 1 >= last:
            bits >>= 1
        other = last + 1
        while other > last:  # Keep as many bits as `last` has, and reject what is too large.
            other = np.int64(_half(rng)) & bits  # type: ignore[assignment]
        if array.ndim == 1:
            array[last], array[other] = array[other], array[last]
        else:
            array[last], array[other] = array[other].copy(), array[last].copy()
