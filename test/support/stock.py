"""The stock tasks, with arguments that keep their episodes short."""

from marlenv.envs.tasks import catalog

ENTRIES = {entry.name: entry for entry in catalog.entries() if entry.family != "atari"}


SHORT = {
    "pistonball": {"n_pistons": 4, "max_cycles": 5},
    "cooperative_pong": {"max_cycles": 8},
    "go": {"board_size": 5},
    "pursuit": {"max_cycles": 6},
    "waterworld": {"max_cycles": 20},
    "multiwalker": {"max_cycles": 20},
    "knights_archers_zombies": {"max_cycles": 20},
}


def pairs():
    turn_based = [name for name, entry in ENTRIES.items() if entry.family == "classic" and not name.startswith("rps")]
    return [(name, parallel) for name in ENTRIES for parallel in (False, True) if not (parallel and name in turn_based)]
