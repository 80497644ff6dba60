"""A `Collector`'s state: how far it has got, what it saves, and how that goes into an env."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import torch
from tensordict import TensorDict

from marlenv._errors import EnvStateError, MarlEnvError
from marlenv.collect.driver import Driver
from marlenv.collect.play.actor import Actor, PolicyActor
from marlenv.collect.saving.description import describe, other_tasks, require_same_env, require_same_infos
from marlenv.collect.saving.format import stamp, unstamp
from marlenv.collect.saving.snapshot import loaded_entries, stored_entries
from marlenv.collect.saving.trust import own_entries, own_pickle, own_pickles
from marlenv.collect.usage import Bookmark, games_if_possible, usage_of
from marlenv.collect.workers.pending import PendingBatch
from marlenv.data.leaves import Array, Key, Role
from marlenv.data.tensors import as_bytes, flatten, to_array
from marlenv.data.transfer import CPU, move
from marlenv.envs.pettingzoo.infos import OtherInfo
from marlenv.pool.pool import Pool

_FIELDS = ("env", "ids", "games", "streams", "actor", "goes_on", "batches", "episodes", "current")
_TASKS = "the tasks of its other envs"


class Tool(Protocol):
    """What a collector passes each batch through before it hands that out."""

    def state_dict(self) -> dict[str, Any]:
        """A copy of what it carries from batch to batch."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take up a `state_dict`, or refuse it."""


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
        tools: The collector's tools by name, as the batches that were handed out have left them.
    """

    current: Array
    episodes: int = 0
    batches: int = 0
    moves: int | None = None
    renewals: int = 0
    ahead: tuple[PendingBatch, ...] = ()
    carried: tuple[OtherInfo, ...] = ()
    tools: Mapping[str, Tool] = field(default_factory=dict)

    def settled(self) -> "Progress":
        """These counts with the batches ahead that have ended, and without one whose start was broken off."""
        ahead = tuple(pending for pending in self.ahead if pending.outcome is not None)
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


def save(kind: str, driver: Driver, actor: Actor, steps: int, progress: Progress, games: bool) -> dict[str, Any]:
    """The state of a collector whose batches have `steps` steps."""
    pool, usage, saved = driver.pool, usage_of(driver), None
    pool.settings.state_dict()  # What is wrong with these would not be mended by leaving out the games.
    if games:
        # Even a game that the next batch will reset holds its env's generator.
        with _or_without_games(pool, "state_dict(games=False)"):
            if not pool.layout.env_spec.restorable:
                raise EnvStateError("The env has restorable=False, so its games cannot be saved.")
            saved = pool.save_games()
    fields = {
        "env": _describe(driver, steps),
        "ids": [] if saved is None else saved[0].tolist(),
        "games": None if saved is None else stored_entries(own_entries(saved[1], trusted=True)),
        "streams": usage.streams or pool.state_dict(),
        "actor": actor.state_dict(),
        "goes_on": progress.moves == pool.moves,
        "batches": progress.batches,
        "episodes": max(progress.episodes, usage.episodes),
        "current": torch.from_numpy(progress.current[:, None].copy()),
        "renewals": progress.renewals,
        "ahead": [_stored(pending.outcome) for pending in progress.ahead if isinstance(pending.outcome, TensorDict)],
    }
    if progress.tools:
        fields["tools"] = {name: tool.state_dict() for name, tool in progress.tools.items()}
    return stamp(kind, fields)


class Checkpoint:
    """A state that is whole, fits this env, and runs no code from a file unless it is `trusted`.

    Args:
        tools: New tools, which take up their parts of the state.
    """

    def __init__(
        self,
        kind: str,
        state: Mapping[str, Any],
        driver: Driver,
        steps: int,
        tools: Mapping[str, Tool],
        *,
        games: bool,
        trusted: bool,
    ) -> None:
        self._fields = fields = unstamp(state, kind, _FIELDS)
        ours, self._usage = _describe(driver, steps), usage_of(driver)
        theirs = {_TASKS: ours[_TASKS]} | fields["env"]  # Format 1 knows only the first task.
        if theirs[_TASKS] == other_tasks(driver, with_defaults=True):  # As format 2 has them.
            theirs[_TASKS] = ours[_TASKS]
        require_same_env(ours, theirs, "state")
        knows_infos = state["format_version"] > 2
        if knows_infos:  # The releases that wrote 1 and 2 found info keys without playing a spare.
            require_same_infos(ours, theirs)
        self._streams = streams = fields["streams"] | {"options": own_pickle(fields["streams"]["options"], trusted)}
        if "settings" in streams:
            streams["settings"] = own_pickles(streams["settings"], trusted)
        self._games, self._with_games = None, games and bool(fields["ids"])
        if fields["ids"] and (games or "settings" not in streams):  # Format 1 has the settings in its games.
            self._games = np.array(fields["ids"], np.intp), own_entries(loaded_entries(fields["games"]), trusted)
        current = to_array(fields["current"])[:, 0].copy()
        for name, tool in tools.items():
            tool.load_state_dict(fields["tools"][name])
        ahead = tuple(PendingBatch(_batch(stored, driver, steps, knows_infos)) for stored in fields.get("ahead", ()))
        self._progress = Progress(
            current, fields["episodes"], fields["batches"], None, fields.get("renewals", 0) + 1, ahead, tools=tools
        )

    def put_into(self, pool: Pool, actor: Actor) -> Progress:
        """Load it, and return the counts to go on with. If a game or the actor's part is refused, all is put back."""
        if ("league" in self._fields["actor"]) == isinstance(actor, PolicyActor):
            actor.load_state_dict(self._fields["actor"])  # It refuses the other kind's state, while no game has ended.
        progress, before = self._progress, Bookmark(pool, games_if_possible(pool))
        try:
            self._load_envs(pool)
            actor.load_state_dict(self._fields["actor"])
        except Exception:
            with contextlib.suppress(MarlEnvError):  # An env that cannot repeat its own games starts new ones.
                before.put_back()
            # With reseed=False, an env whose game is gone would draw on from the generator of the refused one.
            ids, actions = np.arange(pool.num_envs), pool.sampler.state_dict()
            pool.book.seed_afresh(
                ids[~pool.has_game(ids)], [self._usage.episodes, *actions["seeds"], *actions["taken"]]
            )
            raise
        if not self._with_games or not self._fields["goes_on"]:
            return progress
        return replace(
            progress, moves=pool.moves, ahead=tuple(PendingBatch(one.outcome, pool.moves) for one in progress.ahead)
        )

    def _load_envs(self, pool: Pool) -> None:
        progress, everyone = self._progress, np.arange(pool.num_envs)
        entropy = [progress.renewals, progress.episodes, progress.batches, *self._streams["actions"]["seeds"]]
        pool.load_state_dict(self._streams, self._games)
        try:
            if self._with_games and self._games is not None:
                with _or_without_games(pool, "load_state_dict(state, games=False)"):
                    pool.restore(*self._games)
        finally:
            pool.book.seed_afresh(everyone[~pool.has_game(everyone)], entropy)


def _stored(batch: TensorDict) -> dict[Key, Any]:
    """A copy of a batch, as bytes, since torch cannot unpickle every dtype."""
    tensors = move(flatten(batch), CPU)
    return {key: (str(one.dtype), list(one.shape), as_bytes(one).clone()) for key, one in tensors.items()}


def _batch(stored: Mapping[Key, Any], driver: Driver, steps: int, knows_infos: bool) -> TensorDict:
    tensors = {
        key: raw.clone().view(getattr(torch, dtype.removeprefix("torch."))).view(shape)
        for key, (dtype, shape, raw) in stored.items()
    }
    infos = {} if knows_infos else driver.layout.with_role(Role.INFO, Role.INFO_MASK)
    for key, leaf in infos.items():  # An old state may lack some.
        for place in {key, ("next", *key)} - tensors.keys():
            tensors[place] = torch.from_numpy(np.zeros((*driver.everyone.batch_size, steps, *leaf.shape), leaf.dtype))
    return driver.nest_steps(tensors, steps)


def _describe(driver: Driver, steps: int) -> dict[str, Any]:
    return describe(driver) | {
        "num_envs": driver.num_envs,
        "frames_per_batch": driver.num_envs * steps,
        "batch size": str(list(driver.everyone.batch_size)),
        _TASKS: other_tasks(driver),
    }


@contextlib.contextmanager
def _or_without_games(pool: Pool, call: str) -> Iterator[None]:
    try:
        yield
    except MarlEnvError as error:
        if not pool.is_closing:
            error.args = (f"{error} To go on with new episodes in place of the games in progress, call {call}.",)
        raise
