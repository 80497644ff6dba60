"""The names by which pickles of earlier releases know classes that lie elsewhere today."""

import functools
import importlib
import sys
from types import ModuleType

_MOVED = {
    "env.table": {"TensorTable": "data.table"},
    "learn.league": {"League": "train.league.league"},
    "learn.lineups": {"Rules": "train.league.lineups"},
    "learn.members": {"Member": "train.league.members"},
    "learn.tournaments": {"TournamentResult": "train.league.tournaments"},
    "sim.leaves": {"Leaf": "data.leaves"},
    "sim.options": {"MarlGroupMapType": "data.options"},
    "env.pickling": {"_make": "collect.env.pickling", "with_options": "collect.env.pickling"},
    "env.single": {"PettingZooEnv": "collect.env.single"},
    "env.vector": {"VectorEnv": "collect.env.vector"},
    "env.specs": {"Spec": "data.specs", "CompositeSpec": "data.specs"},
    "layout.leaves": {"Leaf": "data.leaves", "Role": "data.leaves"},
    "layout.options": {"MarlGroupMapType": "data.options"},
    "league.league": {"League": "train.league.league"},
    "league.lineups": {"Rules": "train.league.lineups"},
    "league.members": {"Member": "train.league.members"},
    "league.register": {"Register": "train.league.register", "Roll": "train.league.register"},
    "league.tournaments": {"TournamentResult": "train.league.tournaments"},
    "learn.advantages": {"Estimator": "train.advantages"},
    "learn.backlog": {"Backlog": "train.backlog"},
    "learn.episodes": {"EpisodeStats": "train.episodes"},
    "learn.transitions": {"AgentTransitions": "train.transitions"},
    "learn.whole": {"WholeEpisodes": "train.whole"},
    "tensors.memory": {"Lender": "data.memory"},
    "tensors.table": {"TensorTable": "data.table"},
    "batched.declaration": {"Declaration": "envs.batched.declaration"},
    "batched.env": {"BatchedEnv": "envs.batched.env"},
    "layout.info_keys": {"Slot": "data.info_keys"},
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
