"""`Collector`: batch after batch of steps."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar, NoReturn, cast

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType

from marlenv._errors import ArgumentError, ArgumentTypeError, MarlEnvError, require_count, require_flag
from marlenv.collect import checkpoint
from marlenv.collect.checkpoint import Progress, Tool
from marlenv.collect.env.base import EnvBase, driver_of
from marlenv.collect.play.actor import PolicyLike, make_actor, policies_in
from marlenv.collect.play.modes import exploring
from marlenv.collect.play.runner import Runner
from marlenv.collect.usage import usage_of
from marlenv.collect.workers.check import CopyChecker
from marlenv.collect.workers.pending import PendingBatch
from marlenv.collect.workers.pickling import HoldsEnv
from marlenv.collect.workers.saved_policy import require_copyable
from marlenv.collect.workers.shared_memory import own_forms
from marlenv.collect.workers.tensors import Form
from marlenv.data.leaves import Key
from marlenv.data.memory import no_room
from marlenv.data.tensors import to_array
from marlenv.pool.pool import Pool


class Collector(HoldsEnv):
    """Yields batches of `[num_envs, T]` steps, or `[T]` for one env, each going on from the last.

    A batch is played by the policy as it is when the batch starts, so new weights need no call. A loop can `break` at
    any time. The env stays yours to close. If something else steps or resets it, the next batch starts with a reset.
    `evaluate` and `tournament` do not disturb it. The collectors of one env never give two episodes the same number.

    Args:
        env: A `PettingZooEnv` or a `VectorEnv`.
        policy: As for `rollout`, a `League` included. A module gets its input on the device of its weights.
        frames_per_batch: `num_envs * T`.
        total_frames: Each loop stops after this many steps, rounded up to whole batches. None never stops.
        asynchronous: Let each env of a `VectorEnv` fill its row at its own pace. The policy then
            gets the rows that are ready, with their `"env_id"`.
        exploration_type: The tensordict `InteractionType`, or its name, that the policy runs
            under. It also runs under `no_grad`.
        policy_in_workers: Each worker of a `VectorEnv` plays its envs for a whole batch, with a copy of the policy on
            its CPU.
        lag: With 1, handing out a batch starts the next, which the workers play while you learn. So that one is played
            by the policy from before you learnt.
    """

    _KIND: ClassVar[str] = "Collector"  # The name in its saved states.

    def __init__(
        self,
        env: EnvBase,
        policy: PolicyLike = None,
        *,
        frames_per_batch: int,
        total_frames: int | None = None,
        asynchronous: bool = False,
        exploration_type: InteractionType | str = "random",
        policy_in_workers: bool = False,
        lag: int = 0,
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
        self._lag = _checked_lag(
            self._driver.pool, require_flag("policy_in_workers", policy_in_workers), lag, self._asynchronous
        )
        with self._driver.pool.claim():
            self._runner = self._make_runner(policy)
        self._checker: CopyChecker | None = None  # Only with the policy in workers.
        if policy_in_workers:
            require_copyable(policies_in(policy))
            board = self._driver.pool.dispatcher.backend.board
            self._checker = CopyChecker(self._driver.device, self._exploration, bool(self._lag), board)
            self._forms, self._driver.pool.may_have_pending = self._known_forms(), True
        # With a lag, the loop holds one batch while it is handed the next and a third is started.
        self._runner.require_room(self._steps, min(3, self._batches or 3) if self._lag else 1, self._step_size())
        self._progress = Progress(current=np.zeros(num_envs, np.int64), tools=self._make_tools())
        self._resumes = False  # The next iterator goes on from the batches that are counted.
        self._policy, self._usage = policy, usage_of(self._driver)
        self._usage.collectors.add(self)

    def __len__(self) -> int:
        """The number of batches."""
        if self._batches is None:
            raise ArgumentTypeError("A collector without total_frames never stops, so it has no length.")
        return self._batches

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[TensorDict]:
        with self._driver.pool.lock.claim():
            done = self._progress.batches if self._resumes else 0
            self._progress, self._resumes = replace(self._progress, batches=done), False
        return self._iterate(done)

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError(
            f"A {self._KIND} cannot be pickled or copied, since its env would start over. Save collector.state_dict(), "
            "and give that to load_state_dict of a new one."
        )

    def state_dict(self, *, games: bool = True) -> dict[str, Any]:
        """All that shapes later batches, for `torch.save`. It can be taken at any moment, and from any thread.

        The policy's weights and torch's generator are yours to save.

        Args:
            games: Save the games in progress too.
        """
        # A signal handler or the policy itself may ask in the middle of another call, when no env can answer.
        pool, games = self._driver.pool, require_flag("games", games)
        if pool.lock.is_held_further_up():
            return self._save(games=False)
        with pool.claim():
            return self._save(games)

    def load_state_dict(self, state_dict: Mapping[str, Any], *, games: bool = True, trusted: bool = False) -> None:
        """Go back to a `state_dict`. The next iterator yields the batches that were left then.

        The env may have another seed, device, backend, `reseed` or number of workers. A refusal changes nothing.

        Args:
            state_dict: What `state_dict` returned.
            games: Restore its games too. If False, every env starts a new episode, and all else goes on.
            trusted: Load reset options and `set_attr` values of any kind from a file, as for `restore`.
        """
        games, trusted = require_flag("games", games), require_flag("trusted", trusted)
        saved = checkpoint.Checkpoint(
            self._KIND, state_dict, self._driver, self._steps, self._make_tools(), games=games, trusted=trusted
        )
        with self._driver.pool.claim():
            self._driver.pool.require_idle(self._driver.everyone.ids)
            progress = saved.put_into(self._driver.pool, self._runner.actor)
            self._progress, self._resumes, self._usage.episodes = progress, True, progress.episodes

    def _make_runner(self, policy: PolicyLike) -> Runner:
        return Runner(self._driver, make_actor(self._driver, policy))

    def _known_forms(self) -> dict[Key, Form]:
        """The keys that the runner's batches are known to have before there is one."""
        return own_forms(self._driver.layout, self._steps)

    def _step_size(self) -> int | None:
        """See `Runner.require_room`."""
        return None

    def _make_tools(self) -> Mapping[str, Tool]:
        """The tools for `_convert`, as they are before the first batch."""
        return {}

    def _convert(self, batch: TensorDict, tools: Mapping[str, Any]) -> tuple[Any, Mapping[str, Tool]]:
        """What to hand out for a batch, and the tools for the next one. The given ones must stay as they are."""
        return batch, tools

    def _save(self, games: bool) -> dict[str, Any]:
        progress = self._progress.settled()
        return checkpoint.save(self._KIND, self._driver, self._runner.actor, self._steps, progress, games)

    def _is_finished(self) -> bool:
        """Whether its latest loop has had all its batches."""
        return self._progress.batches == self._batches

    def _iterate(self, done: int) -> Iterator[Any]:
        while self._batches is None or done < self._batches:
            try:
                yield self._next(done := done + 1)
            except MarlEnvError:
                raise
            except MemoryError as error:
                raise no_room(error) from error

    def _next(self, number: int) -> Any:
        """Hand out a batch and count it, with no other thread in between."""
        pool = self._driver.pool
        with pool.claim():
            pool.require_idle(self._driver.everyone.ids)
            self._progress = self._progress.settled()
            batch = self._progress.ahead[0].hand_out(pool) if self._progress.ahead else self._collect()
            if not isinstance(batch, TensorDict):
                self._progress = replace(self._progress, ahead=self._progress.ahead[1:])
                raise cast(Exception, batch)
            if self._lag and len(self._progress.ahead) < 2 and number != self._batches:
                self._start()
            progress = replace(self._progress, episodes=max(self._progress.episodes, self._usage.episodes))
            progress, ids = progress.after(to_array(batch["is_init"]).reshape(-1, self._steps))
            ids = ids.reshape(batch.batch_size)
            if "collector" in self._driver.group_sizes:  # A group of that name has a row for each agent.
                ids = ids[..., None].repeat(self._driver.group_sizes["collector"], -1)
            batch.set(("collector", "traj_ids"), torch.from_numpy(ids))
            result, tools = self._convert(batch, progress.tools)
            moves = progress.moves if progress.ahead else pool.moves
            progress = replace(progress, batches=number, moves=moves, ahead=progress.ahead[1:], tools=tools)
            self._progress, self._usage.episodes = progress, progress.episodes
            return result

    def _collect(self) -> TensorDict | Exception | None:
        """Play a batch now."""
        pool, runner = self._driver.pool, self._runner
        if self._checker is not None:
            pending = self._start()
            if pool.pending is not None:
                pool.pending.settle()
            if self._lag or not isinstance(pending.outcome, TensorDict):
                self._progress = replace(self._progress, ahead=(pending,)).settled()
            return pending.hand_out(pool)
        goes_on, self._progress = self._progress.moves == pool.moves, replace(self._progress, moves=None)
        runner.actor.refresh()
        if goes_on:
            runner.restart_finished(self._progress.carried)
        else:
            runner.start()
        with torch.no_grad(), exploring(self._exploration):
            if self._asynchronous and not pool.is_single:
                batch, carried = runner.run_apart(self._steps)
                self._progress = replace(self._progress, carried=tuple(carried))
                return batch
            return runner.run(self._steps, until_done=False)

    def _start(self) -> PendingBatch:
        """Start a batch in the workers. An error in doing so is that batch's own."""
        assert self._checker is not None
        progress, pending = self._progress, PendingBatch()
        # Without a lag, a batch that is not handed out at once is dropped, since the weights may change.
        self._progress = replace(progress, moves=None, ahead=(*progress.ahead, pending) if self._lag else ())
        try:
            pending.start(
                self._driver,
                self._runner,
                self._checker,
                self._forms,
                steps=self._steps,
                exploration=self._exploration,
                goes_on=progress.moves == self._driver.pool.moves,
            )
        except Exception as error:
            pending.fail(error, progress.moves)
        return pending


def _interaction_type(value: Any) -> InteractionType:
    name = str(getattr(value, "name", value)).upper()
    if name not in InteractionType.__members__:
        choices = [name.lower() for name in InteractionType.__members__]
        raise ArgumentError(f"exploration_type must be one of {choices}, not {value!r}.")
    return InteractionType[name]


def _checked_lag(pool: Pool, in_workers: bool, lag: int, asynchronous: bool) -> int:
    if in_workers and pool.host is not None:
        raise ArgumentError("policy_in_workers=True needs workers. Give it a VectorEnv with num_workers of 1 or more.")
    if in_workers and asynchronous:
        raise ArgumentError(
            "With policy_in_workers=True each worker already goes at its own pace. Leave asynchronous=True out."
        )
    if isinstance(lag, bool) or not hasattr(lag, "__index__") or lag not in (0, 1):
        raise ArgumentError(f"lag must be 0 or 1, not {lag!r}.")
    if lag and not in_workers:
        raise ArgumentError("lag=1 has the workers play while you learn, so it needs policy_in_workers=True.")
    return int(lag)
