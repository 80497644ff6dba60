"""Finding the ROMs of the Atari tasks."""

import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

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
