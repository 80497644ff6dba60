"""`AgentEnv`: one agent against policies."""

from typing import Any

from gymnasium.utils import EzPickle

from marlenv.interop.gymnasium._game import Game, Outcome, PlayerEnv
from marlenv.interop.gymnasium._opponents import Opponents


class AgentEnv(PlayerEnv, EzPickle):
    """A `gymnasium.Env` for one agent of a game. A step plays on to its next turn.

    Its spaces are the agent's own, less any `"action_mask"`, which `action_masks()` gives instead.

    Args:
        task: As for `PettingZooEnv`.
        agent: The agent to play.
        opponents: A policy for all the others, or `{agent or group: policy}`. It is called on each
            turn of an opponent, with a TensorDict of that agent's own keys and batch size `[1]`,
            and writes `"action"`. Those without a policy play at random.
        **options: As for `PettingZooEnv`.
    """

    def __init__(self, task: Any, agent: Any, opponents: Any = None, **options: Any) -> None:
        super().__init__(Game(task, options), agent)
        EzPickle.__init__(self, task, agent, opponents, **options)
        self._opponents = Opponents(self._game, agent, opponents)
        self._opponents.reset(options.get("seed"))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Play up to the agent's first turn. The seed covers the opponents.

        Games that end sooner are skipped. `info["skipped_games"]` counts them, and
        `info["skipped_reward"]` is what the agent earned in them.
        """
        super().reset(seed=seed)
        while True:
            self._playing = False
            self._game.reset(seed, options)
            self._opponents.reset(seed)
            self._play_on()
            if self._playing:
                return self._player.opening()
            self._player.skip()
            seed = None

    def step(self, action: Any) -> Outcome:
        """Act, and play on until the agent acts again or finishes. The rewards are summed."""
        self._require_playing()
        self._player.put(action)  # Refuse a bad action before the opponents draw theirs.
        self._playing = False
        self._opponents.act()
        self._player.put(action)
        self._game.step()
        self._play_on()
        return self._player.outcome()

    def render(self) -> Any:
        """What the game's `render` returns."""
        return self._game.env.render()

    def close(self) -> None:
        """Close the game."""
        self._game.env.close()

    def _play_on(self) -> None:
        player = self._player
        while not (player.acts or player.done):
            self._opponents.act()
            self._game.step()
        self._playing, self._legal = player.acts, player.legal()
