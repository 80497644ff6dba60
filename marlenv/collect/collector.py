"""`Collector`: batch after batch of steps."""

from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType, set_interaction_type

from marlenv._errors import ArgumentError, ArgumentTypeError, require_count, require_flag
from marlenv.env.base import EnvBase, driver_of
from marlenv.play.actor import PolicyLike
from marlenv.play.runner import Runner
from marlenv.pool.vector import VectorPool
from marlenv.saving.format import stamp, unstamp
from marlenv.saving.snapshot import as_state, describe, entries_for, from_state, require_same_env, take_snapshot

_STORED = ("env", "ids", "games", "streams", "actor", "goes_on", "batches", "episodes", "current")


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
        self._runner = Runner(self._driver, policy)
        self._runner.require_room(self._steps)
        self._moves: int | None = None  # The env's count when the last batch was complete.
        self._done = 0  # The batches that the latest iterator has yielded.
        self._resumes = False  # The next iterator goes on from those.
        self._episodes = 0
        self._current = torch.zeros(num_envs, 1, dtype=torch.int64)  # The episode that each env is in.

    def __len__(self) -> int:
        """The number of batches."""
        if self._batches is None:
            raise ArgumentTypeError("A collector without total_frames never stops, so it has no length.")
        return self._batches

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[TensorDict]:
        self._done, self._resumes = self._done * self._resumes, False
        return self._iterate(self._done)

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError(
            "A Collector cannot be pickled or copied, since its env would start over. Save collector.state_dict(), "
            "and give that to load_state_dict of a new one."
        )

    def state_dict(self) -> dict[str, Any]:
        """All that shapes later batches, for `torch.save`: the games, the random streams and the policy's memory.

        The policy's weights and torch's generator are yours to save. A PettingZoo env needs `reseed=True`.
        """
        driver = self._driver
        with driver.pool.claim():
            ids, goes_on = driver.everyone.ids, self._moves == driver.pool.moves
            driver.pool.require_idle(ids)
            # Even a game that the next batch will reset holds its env's generator and `set_attr` values.
            ids = ids[driver.pool.has_game(ids)]
            fields = {
                "env": self._describe(),
                "ids": ids.tolist(),
                "games": as_state(take_snapshot(driver, ids)) if len(ids) else None,
                "streams": driver.pool.state_dict(),
                "actor": self._runner.actor.state_dict(),
                "goes_on": goes_on,
                "batches": self._done,
                "episodes": self._episodes,
                "current": self._current.to("cpu", copy=True),
            }
        return stamp("Collector", fields)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go back to a `state_dict`. The next iterator yields the batches that were left then.

        The env may have another seed, device, backend or number of workers. Load only files that you trust.
        """
        driver, state = self._driver, unstamp(state_dict, "Collector", _STORED)
        require_same_env(self._describe(), state["env"], "state")
        ids = np.array(state["ids"], np.intp)
        entries = entries_for(driver, from_state(state["games"]), len(ids)) if len(ids) else None
        with driver.pool.claim():
            driver.pool.require_idle(driver.everyone.ids)
            self._runner.actor.load_state_dict(state["actor"])
            driver.pool.drop(driver.everyone.ids)
            if entries is not None:
                driver.pool.restore(ids, entries)
            driver.pool.load_state_dict(state["streams"])
            driver.pool.starts.seed_afresh(np.setdiff1d(driver.everyone.ids, ids))
            self._done, self._resumes = state["batches"], True
            self._episodes, self._current = state["episodes"], state["current"].clone()
            self._moves = driver.pool.moves if state["goes_on"] else None

    def _describe(self) -> dict[str, Any]:
        driver = self._driver
        sizes = {"num_envs": driver.num_envs, "frames_per_batch": driver.num_envs * self._steps}
        return (
            describe(driver)
            | sizes
            | {"batch size": str(list(driver.everyone.batch_size)), "reseed": bool(driver.layout.options.reseed)}
        )

    def _iterate(self, done: int) -> Iterator[TensorDict]:
        while self._batches is None or done < self._batches:
            batch = self._collect()
            self._done = done = done + 1
            yield batch

    def _collect(self) -> TensorDict:
        driver, runner = self._driver, self._runner
        with driver.pool.claim():
            driver.pool.require_idle(driver.everyone.ids)
            runner.actor.refresh()
            goes_on, self._moves = self._moves == driver.pool.moves, None
            if goes_on:
                runner.restart_finished()
            else:
                runner.start()
            with torch.no_grad(), set_interaction_type(self._exploration):
                if self._asynchronous and isinstance(driver.pool, VectorPool):
                    batch = runner.run_apart(driver.pool, self._steps)
                else:
                    batch = runner.run(self._steps, until_done=False)
            moves = driver.pool.moves
        ids = self._number_episodes(batch["is_init"]).reshape(batch.batch_size)
        if "collector" in driver.group_sizes:  # A group of that name has a row for each agent.
            ids = ids[..., None].repeat_interleave(driver.group_sizes["collector"], -1)
        self._moves = moves
        return batch.set(("collector", "traj_ids"), ids)

    def _number_episodes(self, is_init: torch.Tensor) -> torch.Tensor:
        """Episode ids, counted by the step and then the env at which they start."""
        starts = is_init.reshape(-1, self._steps)
        numbers = starts.T.flatten().cumsum(0).reshape(self._steps, -1).T + (self._episodes - 1)
        ids = torch.where(starts, numbers, self._current.to(starts.device)).cummax(1).values
        self._episodes += int(starts.sum())
        self._current = ids[:, -1:].clone()
        return ids.contiguous()


def _interaction_type(value: Any) -> InteractionType:
    name = str(getattr(value, "name", value)).upper()
    if name not in InteractionType.__members__:
        choices = [name.lower() for name in InteractionType.__members__]
        raise ArgumentError(f"exploration_type must be one of {choices}, not {value!r}.")
    return InteractionType[name]
