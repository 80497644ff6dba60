"""The names by which pickles of earlier releases know classes that lie elsewhere today."""

import functools
import importlib
import sys
from types import ModuleType

_MOVED = {
    "env.table": {"TensorTable": "tensors.table"},
    "learn.league": {"League": "league.league"},
    "learn.lineups": {"Rules": "league.lineups"},
    "learn.members": {"Member": "league.members"},
    "learn.tournaments": {"TournamentResult": "league.tournaments"},
    "sim.leaves": {"Leaf": "layout.leaves"},
    "sim.options": {"MarlGroupMapType": "layout.options"},
}


def keep_old_names() -> None:
    """Stand in for each old module. A class is imported only when a pickle asks for it."""
    for old, homes in _MOVED.items():
        module = sys.modules[f"marlenv.{old}"] = ModuleType(f"marlenv.{old}")
        vars(module)["__getattr__"] = functools.partial(_find, homes)


def _find(homes: dict[str, str], name: str) -> object:
    if name not in homes:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"marlenv.{homes[name]}"), name)
