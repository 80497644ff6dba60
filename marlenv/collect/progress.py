"""How far a `Collector` has got."""

from dataclasses import dataclass, replace

import numpy as np

from marlenv.collect.remote.flight import Flight
from marlenv.data.leaves import Array
from marlenv.envs.pettingzoo.infos import OtherInfo


@dataclass(frozen=True, eq=False)
class Progress:
    """A collector's counts. They are replaced in one piece, so an interrupt never leaves them half changed.

    Attributes:
        current: The number of the episode that each env is in.
        episodes: The episodes that have started.
        batches: The batches that the latest iterator has yielded.
        moves: The pool's count when the last batch was complete. If it still has that, the next batch goes on.
        renewals: How often a state was loaded, so that envs without a game never get the same seeds twice.
        ahead: The batches that were started in workers, and are yet to be handed out and counted.
        carried: The other infos of resets that were made for the next batch. They are no part of a state.
    """

    current: Array
    episodes: int = 0
    batches: int = 0
    moves: int | None = None
    renewals: int = 0
    ahead: tuple[Flight, ...] = ()
    carried: tuple[OtherInfo, ...] = ()

    def settled(self) -> "Progress":
        """These counts with the batches ahead that have ended, and without one whose start was broken off."""
        ahead = tuple(flight for flight in self.ahead if flight.outcome is not None)
        moves = self.ahead[-1].moves if self.ahead else self.moves
        return replace(self, ahead=ahead, moves=moves)

    def after(self, starts: Array) -> tuple["Progress", Array]:
        """Count the episodes of a batch, by the step and then the env at which they start.

        `starts` is its `[num_envs, T]` `"is_init"`. Returns the new counts, and the episode of each step.
        """
        num_envs, length = starts.shape
        steps, envs = np.divmod(np.flatnonzero(starts.T), num_envs)
        ids = np.zeros(starts.shape, np.int64)
        ids[:, 0] = self.current
        ids.reshape(-1)[envs * length + steps] = np.arange(self.episodes, self.episodes + len(steps))
        np.maximum.accumulate(ids, 1, out=ids)
        return replace(self, current=ids[:, -1].copy(), episodes=self.episodes + len(steps)), ids
