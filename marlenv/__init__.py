"""Any PettingZoo env, turn-based or simultaneous, as fixed-structure TensorDicts.

The names below, `marlenv.jit` and the modules of `marlenv.interop` are the public API. They load on first use,
so that workers and the command line do not pay for importing torch.
"""

import importlib
import sys
import time
from typing import TYPE_CHECKING

from marlenv._moved import keep_old_names

if TYPE_CHECKING:
    from marlenv._errors import MarlEnvError, WorkerError
    from marlenv.batched.env import BatchedEnv
    from marlenv.collect.collector import Collector
    from marlenv.collect.evaluation import evaluate
    from marlenv.env.base import EnvBase
    from marlenv.env.checks import check_env_specs
    from marlenv.env.mdp import step_mdp
    from marlenv.env.single import PettingZooEnv
    from marlenv.env.vector import VectorEnv
    from marlenv.layout.options import MarlGroupMapType
    from marlenv.league.league import League
    from marlenv.league.tournaments import tournament
    from marlenv.learn.advantages import gae
    from marlenv.learn.episodes import EpisodeStats
    from marlenv.learn.sequences import agent_sequences
    from marlenv.learn.transitions import AgentTransitions
    from marlenv.learn.whole import WholeEpisodes
    from marlenv.saving.snapshot import Snapshot

__version__ = "0.3.0"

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
    "VectorEnv",
    "WholeEpisodes",
    "WorkerError",
    "agent_sequences",
    "check_env_specs",
    "evaluate",
    "gae",
    "step_mdp",
    "tournament",
]

_MODULES = {
    "AgentTransitions": "learn.transitions",
    "BatchedEnv": "batched.env",
    "Collector": "collect.collector",
    "EnvBase": "env.base",
    "EpisodeStats": "learn.episodes",
    "League": "league.league",
    "MarlEnvError": "_errors",
    "MarlGroupMapType": "layout.options",
    "PettingZooEnv": "env.single",
    "Snapshot": "saving.snapshot",
    "VectorEnv": "env.vector",
    "WholeEpisodes": "learn.whole",
    "WorkerError": "_errors",
    "agent_sequences": "learn.sequences",
    "check_env_specs": "env.checks",
    "evaluate": "collect.evaluation",
    "gae": "learn.advantages",
    "step_mdp": "env.mdp",
    "tournament": "league.tournaments",
}

_IMPORTED_AT = time.time()  # The kernel cache does not trust a source file that was written later.

keep_old_names()

if not TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept any name.

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'marlenv' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"marlenv.{_MODULES[name]}"), name)
        if "torch" in sys.modules:  # From now on, `torch.load` must know snapshots.
            importlib.import_module("marlenv.saving.snapshot")
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
