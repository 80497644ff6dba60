"""A `Collector`'s state: what it holds, and how it goes into an env."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from marlenv._errors import MarlEnvError
from marlenv.collect.progress import Progress
from marlenv.layout.leaves import Key
from marlenv.play.actor import Actor
from marlenv.pool.base import Pool
from marlenv.remote.flight import Flight
from marlenv.saving.description import describe, other_tasks, require_same_env
from marlenv.saving.format import stamp, unstamp
from marlenv.saving.snapshot import loaded_entries, stored_entries
from marlenv.tensors.driver import Driver
from marlenv.tensors.flat import as_bytes, flatten, to_array
from marlenv.tensors.transfer import CPU, move

_FIELDS = ("env", "ids", "games", "streams", "actor", "goes_on", "batches", "episodes", "current")
_TASKS = "the tasks of its other envs"


def save(driver: Driver[Pool], actor: Actor, steps: int, progress: Progress, games: bool) -> dict[str, Any]:
    """The state of a collector whose batches have `steps` steps."""
    pool, saved = driver.pool, None
    pool.settings.state_dict()  # What is wrong with these would not be mended by leaving out the games.
    if games:
        # Even a game that the next batch will reset holds its env's generator.
        with _or_without_games(pool, "state_dict(games=False)"):
            saved = pool.save_games()
        _warn_if_short_lived(pool)
    fields = {
        "env": _describe(driver, steps),
        "ids": [] if saved is None else saved[0].tolist(),
        "games": None if saved is None else stored_entries(saved[1]),
        "streams": pool.state_dict(),
        "actor": actor.state_dict(),
        "goes_on": progress.moves == pool.moves,
        "batches": progress.batches,
        "episodes": progress.episodes,
        "current": torch.from_numpy(progress.current[:, None].copy()),
        "renewals": progress.renewals,
        "ahead": [_stored(flight.outcome) for flight in progress.ahead if isinstance(flight.outcome, TensorDict)],
    }
    return stamp("Collector", fields)


class Checkpoint:
    """A state that is whole, and fits this env.

    Attributes:
        actor: The state of the collector's actor.
        progress: Its counts. With them, the next batch starts with a reset.
    """

    def __init__(self, state: Mapping[str, Any], driver: Driver[Pool], steps: int) -> None:
        self._fields = fields = unstamp(state, "Collector", _FIELDS)
        ours = _describe(driver, steps)
        require_same_env(ours, {_TASKS: ours[_TASKS]} | fields["env"], "state")  # Format 1 knows only the first task.
        if ours["keys"] != fields["env"]["keys"]:
            warnings.warn(
                "The state is from an env that found other info keys as it was built, so later batches will have "
                "other keys than earlier ones. Declare them with info_spaces=.",
                stacklevel=3,
            )
        self.actor: dict[str, Any] = fields["actor"]
        current = to_array(fields["current"])[:, 0].copy()
        ahead = tuple(Flight(_batch(stored, driver, steps)) for stored in fields.get("ahead", ()))
        self.progress = Progress(
            current, fields["episodes"], fields["batches"], None, fields.get("renewals", 0) + 1, ahead
        )

    def put_into(self, pool: Pool, games: bool) -> Progress:
        """Load the envs' part, and return the counts to go on with. If a game is refused, all else stays loaded."""
        fields, progress, everyone = self._fields, self.progress, np.arange(pool.num_envs)
        saved = (np.array(fields["ids"], np.intp), loaded_entries(fields["games"])) if fields["ids"] else None
        entropy = [progress.renewals, progress.episodes, progress.batches, *fields["streams"]["actions"]["seeds"]]
        pool.load_state_dict(fields["streams"], saved)
        try:
            if games and saved is not None:
                with _or_without_games(pool, "load_state_dict(state, games=False)"):
                    pool.restore(*saved)
        finally:
            pool.starts.seed_afresh(everyone[~pool.has_game(everyone)], entropy)
        if not games or saved is None or not fields["goes_on"]:
            return progress
        return replace(
            progress, moves=pool.moves, ahead=tuple(Flight(one.outcome, pool.moves) for one in progress.ahead)
        )


def _stored(batch: TensorDict) -> dict[Key, Any]:
    """A copy of a batch, as bytes, since torch cannot unpickle every dtype."""
    tensors = move(flatten(batch), CPU)
    return {key: (str(one.dtype), list(one.shape), as_bytes(one).clone()) for key, one in tensors.items()}


def _batch(stored: Mapping[Key, Any], driver: Driver[Pool], steps: int) -> TensorDict:
    tensors = {
        key: raw.clone().view(getattr(torch, dtype.removeprefix("torch."))).view(shape)
        for key, (dtype, shape, raw) in stored.items()
    }
    return driver.nest_steps(tensors, steps)


def _describe(driver: Driver[Pool], steps: int) -> dict[str, Any]:
    return describe(driver) | {
        "num_envs": driver.num_envs,
        "frames_per_batch": driver.num_envs * steps,
        "batch size": str(list(driver.everyone.batch_size)),
        "reseed": bool(driver.layout.options.reseed),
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


def _warn_if_short_lived(pool: Pool) -> None:
    roster = pool.layout.roster
    if not roster.restorable:
        problem = "the env has restorable=False, so later ones will be refused. Pass"
    elif not roster.batched and not pool.layout.options.reseed:
        problem = (
            "later ones will be refused, since their episodes have no seed. Build the env with reseed=True, or pass"
        )
    else:
        return
    pool.warner.warn("short-lived state", f"This state could be taken, but {problem} games=False.")
