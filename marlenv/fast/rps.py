"""The twin of `rps_v2`: rock, paper, scissors, with any odd number of signs."""

import numbers
from typing import Any

from gymnasium import spaces

from marlenv._errors import ArgumentError, require_count
from marlenv.data.leaves import Array
from marlenv.fast.twin import Twin
from marlenv.jit import kernel


class RockPaperScissors(Twin):
    """Both players show a sign at once. Nothing is drawn, so `screen_height` has no effect.

    Attributes:
        cycles: The rounds of the episode so far.
        signs: What each player has chosen.
    """

    cycles: Array
    signs: Array
    _takes_turns = False

    def __init__(self, num_actions: int = 3, max_cycles: int = 15, screen_height: int | None = 800) -> None:
        self._no_sign = signs = require_count("num_actions", num_actions, minimum=3)
        if signs % 2 == 0:
            raise ArgumentError(f"num_actions must be odd, so that each sign beats half of the others, not {signs}.")
        self._check_setting("max_cycles", max_cycles)
        self.max_cycles = max_cycles
        super().__init__(
            ["player_0", "player_1"],
            spaces.Discrete(signs + 1),
            spaces.Discrete(signs),
            arrays={"cycles": 0, "signs": [signs, signs]},
            turn_based=self._takes_turns,
            compiled=True,
        )

    def reset(self, ids: Array, options: Any) -> None:
        """Start new episodes, in which nobody has seen a sign yet."""
        self.cycles[ids] = 0
        self.observation[ids] = self.signs[ids] = self._no_sign

    def step(self, ids: Array) -> None:
        """Play a round."""
        self._reveal(ids, self.action)

    def _reveal(self, ids: Array, signs: Array) -> None:
        _reveal(ids, signs, self.cycles, self.observation, self.reward, self.truncated, float(self.max_cycles))

    def _check_setting(self, name: str, value: Any) -> None:
        if name == "max_cycles" and not isinstance(value, numbers.Real):
            raise ArgumentError(f"max_cycles must be a number, not {value!r}.")


class RockPaperScissorsInTurns(RockPaperScissors):
    """The players choose one after the other, and neither sign is shown until both have."""

    _takes_turns = True

    def step(self, ids: Array) -> None:
        """Choose a sign, and play the round if it is the second."""
        movers = self.turn[ids]
        self.signs[ids, movers] = self.action[ids, movers]
        self.turn[ids] = 1 - movers
        self._reveal(ids[movers == 1], self.signs)


env, parallel_env = RockPaperScissorsInTurns, RockPaperScissors


@kernel
def payoff(own: int, other: int) -> int:
    """1 for a win and -1 for a loss. The higher sign wins if the two are an odd number apart, and else the lower."""
    if own == other:
        return 0
    return 1 if (own > other) == ((own - other) % 2 == 1) else -1


@kernel
def _reveal(
    ids: Array, signs: Array, cycles: Array, observation: Array, reward: Array, truncated: Array, max_cycles: float
) -> None:
    for game in ids:
        cycles[game] += 1
        for player in range(2):
            observation[game, player] = signs[game, 1 - player]
            reward[game, player] = payoff(signs[game, player], signs[game, 1 - player])
            truncated[game, player] = cycles[game] >= max_cycles
