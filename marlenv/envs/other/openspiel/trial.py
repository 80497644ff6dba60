"""A script that loads a game and makes its first moves, in a process that may die of it.

OpenSpiel answers bad parameters by printing to stderr, and some games abort or crash. The script
reads a pickled name and parameters, and imports nothing of marlenv, so that it starts quickly.
"""

import pickle
import sys
from typing import Any

_MOVES = 4


def try_game(name: str, parameters: dict[str, Any]) -> None:
    """Do to the game what an env first does. A game that marlenv refuses by its type is only loaded."""
    import pyspiel

    if name not in pyspiel.registered_names():
        return  # It is written in Python, so it raises as other envs do.
    game = pyspiel.load_game(name, parameters)
    kind = game.get_type()
    has_tensor = kind.provides_information_state_tensor or kind.provides_observation_tensor
    if not has_tensor or kind.dynamics == pyspiel.GameType.Dynamics.MEAN_FIELD:
        return
    state, players = game.new_initial_state(), range(game.num_players())
    for move in range(_MOVES):
        while state.is_chance_node():
            outcomes = state.chance_outcomes()
            state.apply_action(outcomes[state.move_number() % len(outcomes)][0])
        if state.is_terminal():
            return
        look = state.information_state_tensor if kind.provides_information_state_tensor else state.observation_tensor
        for player in players:
            look(player)
        if state.is_simultaneous_node():
            state.apply_actions([(state.legal_actions(player) or [pyspiel.INVALID_ACTION])[0] for player in players])
        else:
            legal = state.legal_actions()
            state.apply_action(legal[(move + 1) % len(legal)])


if __name__ == "__main__":
    try:
        try_game(*pickle.load(sys.stdin.buffer))
    except Exception as error:
        print(error)
        sys.exit(1)
