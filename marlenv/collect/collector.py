"""`Collector`: batch after batch of steps."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType, set_interaction_type

from marlenv._errors import ArgumentError, ArgumentTypeError, require_count, require_flag
from marlenv.collect import checkpoint
from marlenv.collect.progress import Progress
from marlenv.env.base import EnvBase, driver_of
from marlenv.play.actor import PolicyLike
from marlenv.play.runner import Runner
from marlenv.pool.vector import VectorPool
from marlenv.tensors.flat import to_array


class Collector:
    """Yields batches of `[num_envs, T]` steps, or `[T]` for one env, each going on from the last.

    The policy is called as it is, so new weights take effect with the next batch. Between batches
    no env is running, so a loop can `break` at any time. The env stays yours to close. If something
    else steps or resets it, the next batch starts with a reset.

    Args:
        env: A `PettingZooEnv` or a `VectorEnv`.
        policy: As for `rollout`, a `League` included. A module gets its input on the device of its weights.
        frames_per_batch: `num_envs * T`.
        total_frames: Stop after this many steps, rounded up to whole batches. None never stops.
        asynchronous: Let each env of a `VectorEnv` fill its row at its own pace. The policy then
            gets the rows that are ready, with their `"env_id"`.
        exploration_type: The tensordict `InteractionType`, or its name, that the policy runs
            under. It also runs under `no_grad`.
    """

    def __init__(
        self,
        env: EnvBase,
        policy: PolicyLike = None,
        *,
        frames_per_batch: int,
        total_frames: int | None = None,
        asynchronous: bool = False,
        exploration_type: InteractionType | str = "random",
    ) -> None:
        self._driver = driver_of(env)
        frames, num_envs = require_count("frames_per_batch", frames_per_batch), self._driver.num_envs
        self._steps, rest = divmod(frames, num_envs)
        if rest:
            raise ArgumentError(
                f"frames_per_batch={frames} is no multiple of the {num_envs} envs. Try {frames - rest + num_envs}."
            )
        self._batches = None if total_frames is None else -(-require_count("total_frames", total_frames) // frames)
        self._asynchronous = require_flag("asynchronous", asynchronous)
        self._exploration = _interaction_type(exploration_type)
        with self._driver.pool.claim():
            self._runner = Runner(self._driver, policy)
        self._runner.require_room(self._steps)
        self._progress = Progress(current=np.zeros(num_envs, np.int64))
        self._resumes = False  # The next iterator goes on from the batches that are counted.

    def __len__(self) -> int:
        """The number of batches."""
        if self._batches is None:
            raise ArgumentTypeError("A collector without total_frames never stops, so it has no length.")
        return self._batches

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[TensorDict]:
        with self._driver.pool.claim():
            self._progress, self._resumes = (
                replace(self._progress, batches=self._progress.batches * self._resumes),
                False,
            )
            return self._iterate(self._progress.batches)

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError(
            "A Collector cannot be pickled or copied, since its env would start over. Save collector.state_dict(), "
            "and give that to load_state_dict of a new one."
        )

    def state_dict(self, *, games: bool = True) -> dict[str, Any]:
        """All that shapes later batches, for `torch.save`. It can be taken at any moment, and from any thread.

        The policy's weights and torch's generator are yours to save.

        Args:
            games: Save the games in progress too. A PettingZoo env needs `reseed=True` for that.
        """
        # A signal handler or the policy itself may ask in the middle of another call, when no env can answer.
        games = require_flag("games", games) and not self._driver.pool.lock.is_held_here()
        with self._driver.pool.claim():
            return checkpoint.save(self._driver, self._runner.actor, self._steps, self._progress, games)

    def load_state_dict(self, state_dict: Mapping[str, Any], *, games: bool = True) -> None:
        """Go back to a `state_dict`. The next iterator yields the batches that were left then.

        The env may have another seed, device, backend or number of workers. Load only files that you trust.

        Args:
            state_dict: What `state_dict` returned.
            games: Restore its games too. If False, every env starts a new episode, and all else goes on.
        """
        games, saved = require_flag("games", games), checkpoint.Checkpoint(state_dict, self._driver, self._steps)
        with self._driver.pool.claim():
            self._driver.pool.require_idle(self._driver.everyone.ids)
            self._runner.actor.load_state_dict(saved.actor)
            self._progress, self._resumes = saved.progress, True
            self._progress = saved.put_into(self._driver.pool, games)

    def _iterate(self, done: int) -> Iterator[TensorDict]:
        while self._batches is None or done < self._batches:
            yield self._next(done := done + 1)

    def _next(self, number: int) -> TensorDict:
        """Collect a batch and count it, with no other thread in between."""
        driver = self._driver
        with driver.pool.claim():
            driver.pool.require_idle(driver.everyone.ids)
            goes_on, self._progress = self._progress.moves == driver.pool.moves, replace(self._progress, moves=None)
            batch = self._collect(goes_on)
            progress, ids = self._progress.after(to_array(batch["is_init"]).reshape(-1, self._steps))
            ids = ids.reshape(batch.batch_size)
            if "collector" in driver.group_sizes:  # A group of that name has a row for each agent.
                ids = ids[..., None].repeat(driver.group_sizes["collector"], -1)
            batch.set(("collector", "traj_ids"), torch.from_numpy(ids))
            self._progress = replace(progress, batches=number, moves=driver.pool.moves)
            return batch

    def _collect(self, goes_on: bool) -> TensorDict:
        pool, runner = self._driver.pool, self._runner
        runner.actor.refresh()
        if goes_on:
            runner.restart_finished()
        else:
            runner.start()
        with torch.no_grad(), set_interaction_type(self._exploration):
            if self._asynchronous and isinstance(pool, VectorPool):
                return runner.run_apart(pool, self._steps)
            return runner.run(self._steps, until_done=False)


def _interaction_type(value: Any) -> InteractionType:
    name = str(getattr(value, "name", value)).upper()
    if name not in InteractionType.__members__:
        choices = [name.lower() for name in InteractionType.__members__]
        raise ArgumentError(f"exploration_type must be one of {choices}, not {value!r}.")
    return InteractionType[name]
