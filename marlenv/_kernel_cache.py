"""Keeping compiled kernels on disk, under names that change with all that was compiled into them.

numba's own cache notices a change to a kernel's file only. It misses one to a kernel or a constant of another file, and
it loads what was compiled when the file had another module name, which then cannot be imported.
"""

import contextlib
import dis
import enum
import glob
import hashlib
import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.extending import is_jitted

_OTHERS_KEPT = 3  # One file can be a script, a module and a file task by turns.
_LIBRARIES = {"numpy", "numba", "llvmlite", "builtins", "math", "cmath", "operator", "random"}
_PLAIN = int | float | complex | str | bytes | enum.Enum | np.dtype | numba.types.Type
_CACHE_FILE = re.compile(r"(.*?)\.(nbi|\d+\.nbc)")


def keep_on_disk(kernel: Any) -> None:
    """Have a numba dispatcher cache what it compiles. It is named only then, when all that it uses is defined."""
    compile_now = kernel.compile

    def compile_cached(signature: Any) -> Any:
        if signature not in kernel.overloads and kernel.py_func.__module__ in sys.modules:
            _name_cache(kernel)
        return compile_now(signature)

    kernel.compile = compile_cached


def _name_cache(kernel: Any) -> None:
    function, name = kernel.py_func, kernel.py_func.__qualname__
    try:
        checksum = kernel.checksum = _checksum(kernel)
    except RecursionError:  # numba can crash as it runs a recursive kernel that it has loaded from disk.
        return
    function.__qualname__ = f"{name}-{checksum}"  # numba names the files after it.
    try:
        kernel.enable_caching()
    except RuntimeError:  # The function has no file, or there is no folder for the cache.
        return
    finally:
        function.__qualname__ = name
    prefix = re.sub("[<>]", "", f"{Path(inspect.getfile(function)).stem}.{name}-")
    with contextlib.suppress(OSError):  # Another process is at it too, or the files are another user's.
        _drop_old_versions(Path(kernel.stats.cache_path), prefix, checksum)


def _drop_old_versions(folder: Path, prefix: str, current: str) -> None:
    versions: dict[str, list[Path]] = {}
    for file in sorted(folder.glob(f"{glob.escape(prefix)}*.nb[ic]"), key=lambda file: -file.stat().st_mtime):
        if (match := _CACHE_FILE.fullmatch(file.name)) and not file.name.startswith(prefix + current):
            versions.setdefault(match[1], []).append(file)
    for files in list(versions.values())[_OTHERS_KEPT:]:
        for file in files:
            file.unlink()


def _checksum(kernel: Any, callers: tuple[Any, ...] = ()) -> str:
    """Of what the kernel would be compiled from now, and of what it has been: that code goes on running."""
    if kernel in callers:
        raise RecursionError
    options = sorted((option, repr(setting)) for option, setting in kernel.targetoptions.items())
    parts = list(_described(kernel.py_func, (), (*callers, kernel), set()))
    now = hashlib.sha256(repr([options, parts]).encode()).hexdigest()[:12]
    before = getattr(kernel, "checksum", now)
    return now if before == now else hashlib.sha256(f"{before}{now}".encode()).hexdigest()[:12]


def _described(value: Any, names: tuple[str, ...], callers: tuple[Any, ...], seen: set[object]) -> Iterator[object]:
    """All of `value` that numba can compile in, in terms that are the same in each process.

    Args:
        value: A kernel's function, or something that it uses.
        names: The names in the code that uses `value`, which say what it reads of a module.
        callers: The kernels on the way here.
        seen: The functions and modules that have been described.
    """
    yield type(value).__name__
    if is_jitted(value):
        yield _checksum(value, callers)
    elif isinstance(value, _PLAIN):
        yield repr(value)
    elif isinstance(value, np.ndarray | np.generic):
        yield value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names, value.co_varnames
    elif isinstance(value, frozenset):
        yield sorted(map(repr, value))
    else:
        yield [getattr(value, name, None) for name in ("__module__", "__name__", "_fields")]
    if isinstance(value, FunctionType):
        names = tuple(name for code in _codes(value.__code__) for name in code.co_names)
    if isinstance(value, FunctionType | ModuleType):
        if (value, names) in seen:
            return
        seen.add((value, names))
    for part in _parts(value, names):
        yield list(_described(part, names, callers, seen))


def _parts(value: Any, names: tuple[str, ...]) -> list[Any]:
    if isinstance(value, tuple | enum.EnumMeta):
        return list(value)
    if isinstance(value, CodeType):
        return list(value.co_consts)
    if isinstance(value, ModuleType):
        return [] if _is_library(value) else [vars(value).get(name) for name in names]
    if is_jitted(value) or not callable(value) or _is_library(inspect.getmodule(value)):
        return []
    if not isinstance(value, FunctionType):
        return [getattr(value, "__wrapped__", None)]  # An intrinsic or a ufunc of numba's.
    steps = (step for code in _codes(value.__code__) for step in dis.get_instructions(code))
    used = [value.__globals__.get(step.argval) for step in steps if step.opname == "LOAD_GLOBAL"]
    return [value.__code__, value.__defaults__, *(cell.cell_contents for cell in value.__closure__ or ()), *used]


def _is_library(module: ModuleType | None) -> bool:
    return module is not None and module.__name__.partition(".")[0] in _LIBRARIES


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)
