"""Task names: which exist, and the function that makes each.

Names are listed without importing any family. They come from PettingZoo's registry where there
is one, and from the files of each family's package where there is not.
"""

import difflib
import functools
import importlib
import importlib.util
import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pettingzoo

from marlenv._errors import ArgumentError, MissingPackageError
from marlenv.envs.other.openspiel import games as openspiel

Factory = Callable[..., Any]

_FAMILIES = ("atari", "butterfly", "classic", "mpe", "sisl")
_MPE_NAME = re.compile(r"(mpe/.*|simple(_\w+)?|collect_treasure(_v\d+)?)")
_VERSION = re.compile(r"[-_]v(\d+)$")


@dataclass(frozen=True)
class CatalogEntry:
    """A task that can be made by name."""

    family: str
    name: str
    module: str | None  # Holds `env` and `parallel_env`. None for a task known only to the registry.

    @property
    def full_name(self) -> str:
        """The name with its family, such as `classic/tictactoe_v3`."""
        return f"{self.family}/{self.name}" if self.family else self.name

    @property
    def package(self) -> str | None:
        """What to `pip install` for it, if that is known."""
        if self.module is None:
            return None
        if self.family == "atari":
            return "'pettingzoo[atari]' ale-py"
        return "mpe2" if self.module.startswith("mpe2") else f"'pettingzoo[{self.family}]'"

    def missing(self, cause: ImportError) -> MissingPackageError:
        """The error for this task's family not being installed."""
        package = self.package or (cause.name or self.family).partition(".")[0]
        return MissingPackageError.of(f"Task {self.name!r}", cause, package)

    def factories(self) -> tuple[Factory | None, Factory | None]:
        """The functions that make the AEC and the Parallel env, where each exists."""
        aec, parallel = self._own_factories()
        if self.family != "atari":
            return aec, parallel
        return aec and functools.partial(make_with_roms, aec), parallel and functools.partial(make_with_roms, parallel)

    def _own_factories(self) -> tuple[Factory | None, Factory | None]:
        if self.package == "mpe2":
            importlib.import_module("mpe2")  # It registers its tasks on import.
        aec, parallel = (specs.get(self.full_name) for specs in _registries())
        if aec or parallel or self.module is None:
            return aec and aec.make, parallel and parallel.make
        return module_factories(importlib.import_module(self.module))


def module_factories(module: object) -> tuple[Factory | None, Factory | None]:
    """The `env` and `parallel_env` of a module laid out as PettingZoo's are."""
    return getattr(module, "env", None), getattr(module, "parallel_env", None)


def entries() -> list[CatalogEntry]:
    """Every task that can be asked for by name, sorted by family."""
    found: dict[str, CatalogEntry] = {}
    for registry in _registries():
        for full_name in registry:
            family, _, name = full_name.rpartition("/")
            found[full_name] = CatalogEntry(family, name, None)
    root = Path(pettingzoo.__file__).parent
    packages = [(family, f"pettingzoo.{family}", [str(root / family)]) for family in _FAMILIES]
    if mpe2 := importlib.util.find_spec("mpe2"):
        packages.append(("mpe", "mpe2", list(mpe2.submodule_search_locations or ())))
    for family, package, path in packages:
        for module in pkgutil.iter_modules(path):
            if _VERSION.search(module.name):
                entry = CatalogEntry(family, module.name, f"{package}.{module.name}")
                found[entry.full_name] = entry
    return [found[full_name] for full_name in sorted(found)]


def find(task: str) -> CatalogEntry:
    """The entry for a name such as `tictactoe_v3`, `classic/tictactoe-v3` or `tictactoe`."""
    wanted = underscored(task.strip())
    known = entries()
    name_of = {entry: entry.full_name if "/" in wanted else entry.name for entry in known}
    exact = [entry for entry in known if wanted in (entry.full_name, name_of[entry])]
    if len(exact) > 1:
        exact = [entry for entry in exact if entry.full_name == wanted] or exact
    if len(exact) > 1:
        names = " or ".join(repr(entry.full_name) for entry in exact)
        raise ArgumentError(f"Several tasks are called {task!r}. Say which: {names}.")
    if exact:
        return exact[0]

    versions = [entry for entry in known if stem(name_of[entry]) == stem(wanted)]
    if versions:
        latest = max(versions, key=lambda entry: _version(entry.name))
        if wanted == stem(wanted):
            return latest
        raise ArgumentError(f"No task {task!r}. Did you mean {name_of[latest]!r}?")
    if _MPE_NAME.fullmatch(wanted) and all(entry.family != "mpe" for entry in known):
        raise MissingPackageError.of(f"Task {task!r}", ImportError("No module named 'mpe2'"), "mpe2")
    close = difflib.get_close_matches(wanted, name_of.values()) or [
        entry.name for entry in known if entry.name == wanted.rpartition("/")[2]
    ]
    if (game := wanted.rpartition("/")[2]) in openspiel.names():
        close.insert(0, openspiel.PREFIX + game)
    if close:
        raise ArgumentError(f"No task {task!r}. Did you mean {' or '.join(map(repr, close))}?")
    raise ArgumentError(f"No task {task!r}. `marlenv list` shows the names; give your own env as 'my_pkg.my_env:make'.")


def _registries() -> list[dict[str, Any]]:
    """The AEC and the Parallel registry by our spelling of names. Empty on releases without them."""
    return [
        {underscored(name): spec for name, spec in getattr(pettingzoo, registry, {}).items()}
        for registry in ("aec_registry", "parallel_registry")
    ]


def underscored(name: str) -> str:
    """A name with its version spelled `_v3`."""
    return _VERSION.sub(r"_v\1", name)


def stem(name: str) -> str:
    """A name without its version."""
    return _VERSION.sub("", name)


def _version(name: str) -> int:
    match = _VERSION.search(name)
    return int(match[1]) if match else 0


_PLACES = ("*.bin", "roms/*.bin", "ROM/*/*.bin")  # Where PettingZoo looks.


def make_with_roms(factory: Callable[..., Any], /, **kwargs: Any) -> Any:
    """Make an Atari env with the ROMs in the ale-py wheel, unless the user has installed or named others."""
    if kwargs.get("auto_rom_install_path") is None and not _has_roms(_folder("multi_agent_ale_py")):
        kwargs["auto_rom_install_path"] = str(_folder("ale_py"))
    return factory(**kwargs)


def _has_roms(folder: Path) -> bool:
    return any(any(folder.glob(place)) for place in _PLACES)


def _folder(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"No module named {package!r}", name=package)
    return Path(spec.origin).parent
