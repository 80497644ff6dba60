"""What a block is: a run of envs that one call resets or steps. Ids count from the block's first env."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from marlenv.data.frames import Buffers
from marlenv.data.leaves import Array
from marlenv.data.survey import Survey
from marlenv.envs.entries import Entries

OnError = Callable[[Array, Exception], None]
"""Hears of the envs that an exception came from. Unless it raises, the block goes on with the others."""

Maker = Callable[[], Any]


class Block(Protocol):
    """Envs that read their actions from `Buffers`, and write there what follows.

    An exception that leaves a method counts against all the ids of that call.
    """

    def build(self, ids: Array, makers: Sequence[Maker], seeds: Array) -> Survey | None:
        """Make these envs, or make them again, and say what they are like. None if one failed."""

    def attach(self, ids: Array, buffers: Buffers) -> None:
        """Give built envs their place. It stays as it is until their first reset."""

    def reset(self, ids: Array, seeds: Array | None, options: Callable[[], Any]) -> None:
        """Start new episodes. `options` gives the options for one reset."""

    def step(self, ids: Array) -> Array:
        """Take one step, and return the ids whose episode ended."""

    def keep_final(self, ids: Array) -> None:
        """Keep these envs' current frames as the final ones of their episodes."""

    def get_attr(self, ids: Array, name: str) -> list[Any]:
        """An attribute of each env."""

    def set_attr(self, ids: Array, name: str, value: Any, for_all: bool) -> None:
        """Set an attribute of each env. `for_all` says that all envs of all blocks are getting it."""

    def tell(self, ids: Array, values: Mapping[str, Any], names: set[str]) -> None:
        """Give envs that are about to be reset these `set_attr` values. The other `names` become as at first."""

    def call(self, ids: Array, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """What a method returns for each env."""

    def snapshot(self, ids: Array, afresh: bool) -> Entries:
        """The games of these envs. With `afresh`, a batched env's show what its arrays hold, not its last frames."""

    def restore(self, ids: Array, entries: Entries, seeds: Array | None, shared: Mapping[str, Any] | None) -> None:
        """Put these envs into saved games. A batched env gets the `seeds` and `shared` attributes that are not None.

        It raises `ArgumentError` only before anything changes.
        """

    def unwrapped(self) -> Any:
        """The first env, beneath all its wrappers."""

    def close(self) -> None:
        """Close the envs."""
