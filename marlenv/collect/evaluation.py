"""`evaluate`: a fair sample of whole episodes."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType
from tensordict.utils import NestedKey
from tqdm import tqdm

from marlenv._errors import require_count
from marlenv.collect.collector import Collector
from marlenv.env.base import EnvBase, driver_of
from marlenv.learn.episodes import EpisodeStats
from marlenv.play.actor import PolicyLike, make_actor
from marlenv.tensors.flat import to_array

_BATCH_STEPS, _BATCH_BYTES = 32, 64 << 20  # The most that is played between two looks at the count.


def evaluate(
    env: EnvBase,
    policy: PolicyLike = None,
    *,
    episodes: int,
    exploration_type: InteractionType | str = "random",
    keep: Iterable[NestedKey] = (),
) -> TensorDict:
    """Reset the env, play exactly `episodes` whole episodes, and return the table of `EpisodeStats` for them.

    Each env plays a share that is fixed beforehand. Taking the first episodes to end would favour short ones.
    The table is ordered by env and time. On a terminal, a bar shows the progress.

    Args:
        env: A `PettingZooEnv` or a `VectorEnv`.
        policy: As for `rollout`.
        episodes: The number of episodes.
        exploration_type: As for `Collector`.
        keep: As for `EpisodeStats`.
    """
    episodes, tables = require_count("episodes", episodes), []
    with progress_bar(episodes) as bar:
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
    steps = int(np.clip(_BATCH_BYTES // (2 * driver.layout.row_size * len(ids)), 1, _BATCH_STEPS))
    for batch in Collector(env, policy, frames_per_batch=steps * len(ids), exploration_type=exploration):
        table = stats(batch)
        envs = to_array(table["env_id"])
        counts = np.arange(len(envs)) - np.searchsorted(envs, envs) < left[envs]
        left -= np.bincount(envs[counts], minlength=len(ids))
        yield batch, table[torch.from_numpy(counts)]
        if not left.any():
            break
    make_actor(driver, policy).restart(ids)  # The games under way are given up, so a league keeps nobody for them.


def progress_bar(episodes: int) -> Any:
    """A bar that shows only on a terminal."""
    return tqdm(total=episodes, unit="episode", disable=None, leave=False)
