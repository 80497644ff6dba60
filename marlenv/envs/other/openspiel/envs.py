"""An OpenSpiel game behind each of PettingZoo's two APIs."""

import functools
import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

from marlenv._errors import ActionError, ArgumentError, EnvDataError
from marlenv.data.leaves import MASK, Array
from marlenv.envs.other.openspiel import games

_CHANCE, _SIMULTANEOUS, _TERMINAL = -1, -2, -4  # OpenSpiel's `PlayerId`s.
_NO_ACTION = -1
_RENDER_MODES = ["ansi", "human"]


class _Game:
    """What the two APIs share. Chance moves at once, so a player is always to move until the game is over.

    Attributes:
        game: The `pyspiel.Game`.
        game_state: The `pyspiel.State` of the episode.
    """

    game_state: Any

    def __init__(self, parameters: games.Parameters, game: Any, render_mode: str | None) -> None:
        self.game, self.render_mode = game, render_mode
        self.metadata = {"name": games.PREFIX + parameters["name"], "render_modes": _RENDER_MODES}
        self.possible_agents = [f"player_{player}" for player in range(game.num_players())]
        self.agents: list[str] = []
        self._players = {agent: player for player, agent in enumerate(self.possible_agents)}
        self._to_reload = parameters if games.has_generator(parameters) else None
        self._chance = random.Random()
        self._recalls = game.get_type().provides_information_state_tensor
        size = game.information_state_tensor_size() if self._recalls else game.observation_tensor_size()
        self._num_actions = game.num_distinct_actions()
        self.observation_spaces = dict.fromkeys(self._players, spaces.Box(-np.inf, np.inf, (size,), np.float32))
        self.action_spaces = {agent: spaces.Discrete(self._num_actions) for agent in self._players}
        self._legal: dict[str, list[int]] = {}  # Of the agents that move now. Empty once the game is over.
        self._is_joint = False  # Whether they move at once.
        self._paid: list[float] = []

    def observation_space(self, agent: str) -> spaces.Box:
        """The flat information state, or the flat observation where the game has none."""
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space[Any]:
        """OpenSpiel's action ids."""
        return self.action_spaces[agent]

    def observe(self, agent: str) -> Array:
        """What the agent knows now."""
        state, player = self.game_state, self._players[agent]
        seen = state.information_state_tensor(player) if self._recalls else state.observation_tensor(player)
        return np.array(seen, np.float32)

    def render(self) -> str | None:
        """The whole state as text, hidden cards included. It is printed under the mode "human"."""
        if self.render_mode == "human":
            print(self.game_state)
        return str(self.game_state) if self.render_mode == "ansi" else None

    def close(self) -> None:
        """Do nothing. PettingZoo asks this method of an env that renders."""

    def _start(self, seed: int | None) -> None:
        if seed is not None:
            self._chance.seed(int(seed))
        if self._to_reload is not None:
            self.game = games.load(games.seeded(self._to_reload, int(self._chance.random() * 2**30)))
        self.game_state = self.game.new_initial_state()
        self.agents = list(self.possible_agents)
        self._paid = [0.0] * len(self.agents)
        self._find_movers()
        if not self._legal:
            raise EnvDataError(f"{self.game} was over before any player moved. Choose other parameters.")

    def _checked(self, agent: str, action: Any) -> int:
        """Games do not all check a move, and some crash on an illegal one."""
        if action not in self._legal[agent]:
            raise ActionError(
                f"Agent {agent!r} chose action {action}, but only {self._legal[agent]} are legal. "
                f"Have the policy follow {MASK!r}."
            )
        return int(action)

    def _play(self, actions: Mapping[str, int]) -> dict[str, float]:
        """Make the movers' moves. Returns what they and the chance after them added to each return."""
        if self._is_joint:
            self.game_state.apply_actions([actions.get(agent, _NO_ACTION) for agent in self._players])
        else:
            self.game_state.apply_action(*actions.values())
        self._find_movers()
        before, self._paid = self._paid, self.game_state.returns()
        return {agent: self._paid[player] - before[player] for agent, player in self._players.items()}

    def _find_movers(self) -> None:
        state = self.game_state
        while (mover := state.current_player()) == _CHANCE:
            state.apply_action(_draw(state.chance_outcomes(), self._chance.random()))
        self._is_joint = mover == _SIMULTANEOUS
        if self._is_joint:
            self._legal = {a: legal for a, player in self._players.items() if (legal := state.legal_actions(player))}
        elif mover == _TERMINAL or state.is_terminal():
            self._legal = {}
        else:
            self._legal = {self.possible_agents[mover]: state.legal_actions()}

    def _infos(self) -> dict[str, dict[str, Array]]:
        infos = {}
        for agent in self._players:
            mask = np.zeros(self._num_actions, np.int8)
            if agent in self._legal:
                mask.put(self._legal[agent], 1)
            infos[agent] = {MASK: mask}
        return infos


class OpenSpielAEC(_Game, AECEnv):  # type: ignore[misc]
    """Players who move at once choose in turn, and none sees another's choice."""

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        """Start a game."""
        self._start(seed)
        self.rewards = dict.fromkeys(self.agents, 0.0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = self._infos()
        self.agent_selection = next(iter(self._legal))
        self._chosen: dict[str, int] = {}

    def step(self, action: Any) -> None:
        """Take the selected agent's action."""
        agent = self.agent_selection
        if not self._legal:
            self._was_dead_step(action)
            return
        self._chosen[agent] = self._checked(agent, action)
        self._cumulative_rewards[agent] = 0.0
        if len(self._chosen) < len(self._legal):
            self._clear_rewards()
            self.agent_selection = list(self._legal)[len(self._chosen)]
            return
        self.rewards, self._chosen = self._play(self._chosen), {}
        self._accumulate_rewards()
        self.infos = self._infos()
        self.agent_selection = next(iter(self._legal or self.agents))
        if not self._legal:
            self.terminations = dict.fromkeys(self.agents, True)


class OpenSpielParallel(_Game, ParallelEnv):  # type: ignore[misc]
    """A player who has no move in a step has no legal action, and whatever it sends is ignored."""

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Array], dict[str, Any]]:
        """Start a game."""
        self._start(seed)
        return self._observations(), self._infos()

    def step(self, actions: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
        """Take the actions of the agents that move."""
        rewards = self._play({agent: self._checked(agent, actions.get(agent)) for agent in self._legal})
        if is_over := not self._legal:
            self.agents = []
        terminations, truncations = dict.fromkeys(self._players, is_over), dict.fromkeys(self._players, False)
        return self._observations(), rewards, terminations, truncations, self._infos()

    def _observations(self) -> dict[str, Array]:
        return {agent: self.observe(agent) for agent in self._players}


def make(text: str, parallel: bool | None, /, render_mode: str | None = None, **arguments: Any) -> _Game:
    """The env for the game that `text` names."""
    if render_mode not in (None, *_RENDER_MODES):
        raise ArgumentError(f"OpenSpiel's games are shown as text. Pass render_mode='ansi', not {render_mode!r}.")
    parameters = games.parse(text, arguments)
    game = games.load(parameters)
    api = OpenSpielParallel if parallel is not False and games.is_simultaneous(game) else OpenSpielAEC
    return api(parameters, game, render_mode)


def find_game(task: str, parallel: bool | None, arguments: Mapping[str, Any]) -> Callable[..., _Game]:
    """The factory for a task's name. A game that cannot be played with these arguments is refused here, once."""
    text = task.strip().removeprefix(games.PREFIX)
    games.require_playable(games.parse(text, {key: value for key, value in arguments.items() if key != "render_mode"}))
    return functools.partial(make, text, parallel)


def _draw(outcomes: list[tuple[int, float]], uniform: float) -> int:
    for outcome, probability in outcomes:
        uniform -= probability
        if uniform < 0:
            return outcome
    return max(outcomes, key=lambda pair: pair[1])[0]  # Rounding left the sum short of 1.
