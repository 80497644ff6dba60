"""`replay`: play a recorded episode again, and stop where the env differs from the record."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from marlenv._errors import EnvStateError
from marlenv.collect.driver import Driver
from marlenv.collect.env.record import Record
from marlenv.data.frames import NO_IDS
from marlenv.data.selection import Selection
from marlenv.pool.bookkeeping import GAME_COLUMNS, RESTART_COLUMNS, without
from marlenv.pool.pool import Pool

_FIRST = Selection.alone(0)


def replay(driver: Driver, record: Record, options: Any) -> Iterator[TensorDict]:
    """The first input and each outcome of the record, as the driver's first env plays it."""
    with driver.pool.claim():
        _start(driver.pool, record.seed, options)
        _require_same(driver, record, 0)
        frame, moves = driver.inputs(_FIRST), driver.pool.moves
    yield driver.nest(frame, ())
    for step in range(record.length):
        with driver.pool.claim():
            if driver.pool.moves != moves:
                raise EnvStateError("The env was stepped or reset during its replay. Call replay again.")
            driver.pool.require_ready(_FIRST.ids)
            actions = {key: torch.from_numpy(all_steps[step]) for key, all_steps in record.actions.items()}
            driver.load_actions(actions, _FIRST)
            driver.pool.step(_FIRST.ids, autoreset=False)
            _require_same(driver, record, step + 1)
            frame, moves = driver.to_tensors(driver.outcomes(_FIRST, NO_IDS)), driver.pool.moves
        yield driver.nest(frame, ())


def _start(pool: Pool, seed: int, options: Any) -> None:
    """Reset with `seed`, and leave the streams as they were, so that later episodes do not follow from it."""
    pool.require_idle(_FIRST.ids)
    streams = without(pool.book[:1], *GAME_COLUMNS, *RESTART_COLUMNS)
    try:
        pool.seed([seed], _FIRST.ids)
        pool.reset(_FIRST.ids, options)
    finally:
        pool.book[:1] = streams
        # With reseed=False, the env's own generator has been seeded.
        pool.book.seed_afresh(_FIRST.ids, [pool.moves, *pool.sampler.state_dict()["seeds"][:1]])


def _require_same(driver: Driver, record: Record, taken: int) -> None:
    frame = {key: np.asarray(array[0]) for key, array in driver.arrays.items()}
    if difference := next(record.differences(frame, taken), None):
        raise EnvStateError(
            f"The env differs from the record after {f'step {taken - 1}' if taken else 'the reset'}: {difference}. "
            "Give it the task arguments, parallel, group_map, max_episode_steps, done_on_any and reset options that "
            "the episode had. If it has those, it depends on more than its seed and actions, and `marlenv check` "
            "looks for the cause."
        )
