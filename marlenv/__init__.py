"""Any PettingZoo env, turn-based or simultaneous, as fixed-structure TensorDicts.

The names below, `marlenv.jit` and the modules of `marlenv.interop` are the public API. They load on first use,
so that workers and the command line do not pay for importing torch.
"""

import importlib
import sys
import time
from typing import TYPE_CHECKING

from marlenv.migrate import OldModules

if TYPE_CHECKING:
    from marlenv._errors import MarlEnvError, WorkerError
    from marlenv.cli.settings import read_settings
    from marlenv.collect.collector import Collector
    from marlenv.collect.env.base import EnvBase, check_env_specs
    from marlenv.collect.env.single import PettingZooEnv
    from marlenv.collect.env.vector import VectorEnv
    from marlenv.collect.saving.snapshot import Snapshot
    from marlenv.data.options import MarlGroupMapType
    from marlenv.data.tensors import step_mdp
    from marlenv.envs.batched.env import BatchedEnv
    from marlenv.train.advantages import gae
    from marlenv.train.episodes import EpisodeStats
    from marlenv.train.evaluation import evaluate
    from marlenv.train.league.league import League
    from marlenv.train.league.tournaments import tournament
    from marlenv.train.sequences import agent_sequences
    from marlenv.train.transitions import AgentTransitions
    from marlenv.train.turn_collector.collector import TurnCollector
    from marlenv.train.whole import WholeEpisodes

__version__ = "0.4.0"

__all__ = [
    "AgentTransitions",
    "BatchedEnv",
    "Collector",
    "EnvBase",
    "EpisodeStats",
    "League",
    "MarlEnvError",
    "MarlGroupMapType",
    "PettingZooEnv",
    "Snapshot",
    "TurnCollector",
    "VectorEnv",
    "WholeEpisodes",
    "WorkerError",
    "agent_sequences",
    "check_env_specs",
    "evaluate",
    "gae",
    "read_settings",
    "step_mdp",
    "tournament",
]

_MODULES = {
    "AgentTransitions": "train.transitions",
    "BatchedEnv": "envs.batched.env",
    "Collector": "collect.collector",
    "EnvBase": "collect.env.base",
    "EpisodeStats": "train.episodes",
    "League": "train.league.league",
    "MarlEnvError": "_errors",
    "MarlGroupMapType": "data.options",
    "PettingZooEnv": "collect.env.single",
    "Snapshot": "collect.saving.snapshot",
    "TurnCollector": "train.turn_collector.collector",
    "VectorEnv": "collect.env.vector",
    "WholeEpisodes": "train.whole",
    "WorkerError": "_errors",
    "agent_sequences": "train.sequences",
    "check_env_specs": "collect.env.base",
    "evaluate": "train.evaluation",
    "gae": "train.advantages",
    "read_settings": "cli.settings",
    "step_mdp": "data.tensors",
    "tournament": "train.league.tournaments",
}

_IMPORTED_AT = time.time()  # The kernel cache does not trust a source file that was written later.

sys.meta_path.append(OldModules())

if not TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept any name.

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'marlenv' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"marlenv.{_MODULES[name]}"), name)
        globals()[name].__module__ = __name__  # Where pickles look for it.
        if "torch" in sys.modules:  # From now on, `torch.load` must know snapshots.
            importlib.import_module("marlenv.collect.saving.snapshot")
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
