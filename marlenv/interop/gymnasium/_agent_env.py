"""`AgentEnv`: one agent against policies."""

from typing import Any

from gymnasium.utils import EzPickle

from marlenv._errors import EnvStateError
from marlenv.interop.gymnasium._game import BaseAgentEnv, Game, Outcome
from marlenv.interop.gymnasium._opponents import Opponents
from marlenv.migrate import agent_env_attributes

_LONGEST_WAIT = 100_000  # Steps of the game within one of the agent's. More would look like a hang.


class AgentEnv(BaseAgentEnv, EzPickle):
    """A `gymnasium.Env` for one agent of a game. A step plays on to its next turn, or to the end of the game.

    Its spaces are the agent's own, less any `"action_mask"`, which `action_masks()` gives instead.

    Its info is a copy of all that the game gave the agent. A vector reward is a float64 array. Reward from before the
    agent's first turn is added to its first step. A game that takes 100,000 steps without its turn is an error.

    Args:
        task: As for `PettingZooEnv`.
        agent: The agent to play.
        opponents: A policy for all the others, or `{agent or group: policy}`. It is called on each
            turn of an opponent, with a TensorDict of that agent's own keys and batch size `[1]`,
            and writes `"action"` or `"logits"`. Those without a policy play at random.
        **options: As for `PettingZooEnv`.
    """

    __module__ = "marlenv.interop.gymnasium"  # Where pickles look for it.

    def __init__(self, task: Any, agent: Any, opponents: Any = None, **options: Any) -> None:
        super().__init__(Game(task, options), agent)
        EzPickle.__init__(self, task, agent, opponents, **{"reseed": self._game.driver.layout.options.reseed} | options)
        self._opponents = Opponents(self._game, agent, opponents)
        self._opponents.reset(options.get("seed"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(agent_env_attributes(state))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Play up to the agent's first turn. The seed covers the opponents.

        A game that ends sooner is an episode of one step, whose action is ignored.
        """
        super().reset(seed=seed)
        self._playing = False
        self._game.reset(seed, options)
        self._opponents.reset(seed)
        self._play_on()
        self._playing = True
        return self._player.opening()

    def step(self, action: Any) -> Outcome:
        """Act, and play on until the agent acts again or the game ends. The rewards are summed."""
        self._require_playing()
        if not self._game.is_over:
            self._player.put(action)  # Refuse a bad action before the opponents draw theirs.
            self._playing = False
            self._opponents.act()
            self._player.put(action)
            self._game.step()
            self._play_on()
        self._playing = not self._game.is_over
        return self._player.outcome()

    def render(self) -> Any:
        """What the game's `render` returns."""
        return self._game.env.render()

    def close(self) -> None:
        """Close the game."""
        self._game.env.close()

    def _play_on(self) -> None:
        for _ in range(_LONGEST_WAIT):
            if self._player.acts or self._game.is_over:
                self._legal = self._player.legal()
                return
            self._opponents.act()
            self._game.step()
        raise EnvStateError(
            f"The game went on for {_LONGEST_WAIT:,} steps without a turn for {self._player.agent!r}. "
            "If it has no end, pass max_episode_steps=, or done_on_any=True to end it when an agent finishes."
        )
