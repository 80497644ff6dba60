"""Keeping marlenv's own kernels on disk, under names that change with their sources, numba's settings and the versions.

numba's own cache notices a change to a kernel's file only, and none to its settings. A kernel of marlenv's is made from
its file and the files of marlenv's that this imports, directly or not. Anyone else's can be made from anything, such as
an environment variable or a data file, so it is never kept.

numba can crash on a recursive kernel that it has loaded from disk, so none of marlenv's is recursive.
"""

import ast
import contextlib
import functools
import glob
import hashlib
import importlib.util
import sys
import time
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np

_PACKAGE = Path(__file__).parent
_VERSIONS = sys.version, numba.__version__, llvmlite.__version__, np.__version__
_NOT_COMPILED_IN = {"CACHE_DIR", "DEBUG_CACHE", "NUMBA_DEFAULT_NUM_THREADS", "NUMBA_NUM_THREADS"}
_DIGITS = 12
_OTHERS_KEPT = 3  # Programs with other settings or another Python can share the folder.


class _Process:
    """What has happened in this process that bears on all kernels, since each takes in the code of those it calls."""

    def __init__(self) -> None:
        self._settings: list[str] = []
        self._globals: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {}
        self.follows_sources = True

    def note_import(self, module_globals: dict[str, Any], files: list[Path]) -> None:
        """Remember a module's globals. A file that was written after marlenv's import may not be the one that ran."""
        self._globals[module_globals["__name__"]] = module_globals, dict(module_globals)
        imported_at = sys.modules[_PACKAGE.name]._IMPORTED_AT
        if any(imported_at < file.stat().st_mtime <= time.time() for file in files):
            self.follows_sources = False

    def note_compile(self) -> list[str]:
        """Look for a global that was replaced, and return each state that numba's settings have been in."""
        for now, before in list(self._globals.values()):
            if any(now.get(name) is not value for name, value in before.items() if not name.startswith("__")):
                self.follows_sources = False
        config: Any = numba.config
        config.reload_config()  # As the compiler will.
        names = sorted(filter(str.isupper, vars(config).keys() - _NOT_COMPILED_IN))
        if self._settings[-1:] != [settings := repr([(name, getattr(config, name)) for name in names])]:
            self._settings.append(settings)
        return self._settings


_PROCESS = _Process()


def keep_on_disk(kernel: Any) -> None:
    """Have a numba dispatcher cache what it compiles, if it is one of marlenv's own."""
    function, compile_now = kernel.py_func, kernel.compile
    name, module = function.__qualname__, function.__globals__.get("__name__", "")
    if not name.isidentifier() or not (files := source_files(module)):
        return
    _PROCESS.note_import(function.__globals__, files)
    sources = [_read(file)[0] for file in files]

    def compile_cached(signature: Any) -> Any:
        if signature not in kernel.overloads:
            settings = _PROCESS.note_compile()
            if _PROCESS.follows_sources:
                _name_cache(kernel, name, _digest([sources, settings, _VERSIONS]), signature)
            else:
                kernel._cache.disable()
        return compile_now(signature)

    kernel.compile = compile_cached


def source_files(module: str) -> list[Path]:
    """The file of a module of marlenv's, and all of marlenv's that it imports, directly or not. Another has none."""
    files = [file] if (file := _file_of(module)) else []
    for file in files:
        files += [imported for imported in _read(file)[1] if imported not in files]
    return files


@functools.cache
def _file_of(module: str) -> Path | None:
    package, *parts = module.split(".")
    path = _PACKAGE.joinpath(*parts)
    files = (path / "__init__.py", path.with_suffix(".py")) if package == _PACKAGE.name else ()
    # The name of a class can differ from a file's by case alone, which some file systems ignore.
    return next((file for file in files if module.islower() and file.is_file()), None)


@functools.cache
def _read(file: Path) -> tuple[str, list[Path]]:
    """A file's checksum, and the files of marlenv's that it imports anywhere in it."""
    source, package = file.read_bytes(), ".".join(file.parent.relative_to(_PACKAGE.parent).parts)
    modules: set[str] = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            home = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            modules.update([home], (f"{home}.{alias.name}" for alias in node.names))
    return _digest(source), sorted(filter(None, map(_file_of, modules)))


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:_DIGITS]


def _name_cache(kernel: Any, name: str, version: str, signature: Any) -> None:
    """Each signature has files of its own, so no program has to unpickle the types of another's arguments."""
    function = kernel.py_func
    function.__qualname__ = f"{name}-{version}-{_digest(signature)}"  # numba names the files after it.
    try:
        kernel.enable_caching()
    except RuntimeError:  # There is no folder for the cache.
        kernel._cache.disable()
        return
    finally:
        function.__qualname__ = name
    prefix = f"{Path(function.__code__.co_filename).stem}.{name}-"
    with contextlib.suppress(OSError):  # Another process is at it too, or the files are another user's.
        _drop_old_versions(Path(kernel.stats.cache_path), prefix, version)


def _drop_old_versions(folder: Path, prefix: str, current: str) -> None:
    versions: dict[str, list[Path]] = {}
    for file in sorted(folder.glob(f"{glob.escape(prefix)}*.nb[ic]"), key=lambda file: -file.stat().st_mtime):
        versions.setdefault(file.name.removeprefix(prefix)[:_DIGITS], []).append(file)
    versions.pop(current, None)
    for files in list(versions.values())[_OTHERS_KEPT:]:
        for file in files:
            file.unlink()
