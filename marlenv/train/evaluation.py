"""`evaluate`: a fair sample of whole episodes."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType
from tensordict.utils import NestedKey
from tqdm import tqdm

from marlenv._errors import WorkerError, require_count
from marlenv.collect.collector import Collector
from marlenv.collect.env.base import EnvBase, driver_of
from marlenv.collect.play.actor import ActorMaker, PolicyLike, make_actor, policies_in
from marlenv.collect.play.modes import OwnGenerators, scoring
from marlenv.collect.usage import usage_of
from marlenv.data.leaves import Array
from marlenv.data.tensors import to_array
from marlenv.data.values import name_envs
from marlenv.train.aside import eval_mode, set_aside
from marlenv.train.episodes import EpisodeStats

_BATCH_STEPS, _BATCH_BYTES = 32, 64 << 20  # The most that is played between two looks at the count.
_MOST_FAILURES = 20


def evaluate(
    env: EnvBase,
    policy: PolicyLike = None,
    *,
    episodes: int,
    exploration_type: InteractionType | str = "random",
    keep: Iterable[NestedKey] = (),
    seed: int | None = None,
) -> TensorDict:
    """Reset the env, play exactly `episodes` whole episodes, and return the table of `EpisodeStats` for them.

    Each env plays a share that is fixed beforehand. Taking the first episodes to end would favour short ones.
    The table is ordered by env and time. On a terminal, a bar shows the progress.

    Modules play in eval mode. If a `Collector` is using the env, it goes on afterwards as if nothing had happened. An
    env whose games cannot be put back is then refused.

    Without a `Collector`, it ends the games in progress. Under `on_failure="restart"`, an episode that fails is played
    again, and an env that fails 20 times in a row is an error.

    Args:
        env: A `PettingZooEnv` or a `VectorEnv`.
        policy: As for `rollout`.
        episodes: The number of episodes.
        exploration_type: As for `Collector`.
        keep: As for `EpisodeStats`.
        seed: Seeds the env, a league's lineups and torch, all for the length of the evaluation.
    """
    episodes, tables = require_count("episodes", episodes), []
    with seeded(env, [policy], seed), progress_bar(episodes) as bar:
        for _, table in play_shares(env, policy, episodes, exploration_type, keep):
            if len(table):
                tables.append(table)
            bar.update(len(table))
    joined: TensorDict = TensorDict.cat(tables)
    ordered: TensorDict = joined[joined["env_id"].argsort(stable=True)]
    return ordered


def play_shares(
    env: EnvBase, policy: PolicyLike, episodes: int, exploration: InteractionType | str, keep: Iterable[NestedKey] = ()
) -> Iterator[tuple[TensorDict, TensorDict]]:
    """Batches, each with those of its episodes that count, until every env has played its share."""
    driver, stats = driver_of(env), EpisodeStats(keep=keep)
    ids = driver.everyone.ids
    left = episodes // len(ids) + (ids < episodes % len(ids))
    failures = np.zeros_like(left)  # Since each env's last whole episode.
    steps = int(np.clip(_BATCH_BYTES // (2 * driver.layout.row_size * len(ids)), 1, _BATCH_STEPS))
    for batch in Collector(env, policy, frames_per_batch=steps * len(ids), exploration_type=exploration):
        table = stats(batch)
        envs = to_array(table["env_id"])
        counts = np.arange(len(envs)) - np.searchsorted(envs, envs) < left[envs]
        left -= np.bincount(envs[counts], minlength=len(ids))
        if ("failed",) in driver.layout.leaves:
            failures += to_array(batch["next", "failed"]).sum((1, 2))
            failures[envs] = 0
            _require_progress(ids[(failures >= _MOST_FAILURES) & (left > 0)])
        yield batch, table[torch.from_numpy(counts)]
        if not left.any():
            break
    with driver.pool.claim():
        make_actor(driver, policy).restart(ids)  # The games under way are given up, so a league keeps nobody for them.


@contextlib.contextmanager
def seeded(env: EnvBase, policies: list[PolicyLike], seed: int | None) -> Iterator[None]:
    """Have an env to oneself, with the policies in eval mode. `seed` seeds it, leagues' lineups and torch meanwhile."""
    driver, seed = driver_of(env), None if seed is None else require_count("seed", seed, minimum=0)
    with driver.pool.claim(), eval_mode(policies), scoring(), contextlib.ExitStack() as stack:
        actors = [make_actor(driver, policy) for policy in policies if isinstance(policy, ActorMaker)]
        for actor in actors if usage_of(driver).collectors else ():
            stack.enter_context(actor.set_aside())
        if (seed := stack.enter_context(set_aside(driver, policies, seed))) is not None:
            for actor in actors:
                actor.seed(seed)
            driver.pool.seed(seed, driver.everyone.ids)
            parts = (part for policy in policies for part in policies_in(policy))
            stack.enter_context(OwnGenerators(seed, driver.device, parts).in_use())
        yield


class _Bar(tqdm):  # type: ignore[misc]
    _lock = threading.RLock()  # tqdm's own would fix the start method of `multiprocessing` for the whole program.
    monitor_interval = 0


def progress_bar(episodes: int) -> Any:
    """A bar that shows only on a terminal."""
    return _Bar(total=episodes, unit="episode", disable=None, leave=False)


def _require_progress(hopeless: Array) -> None:
    if len(hopeless):
        raise WorkerError(
            f"{name_envs(hopeless)} failed {_MOST_FAILURES} times without finishing an episode, so they cannot play "
            "their share. Build the env with on_failure='raise' to see the error.",
            hopeless,
        )
