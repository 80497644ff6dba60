"""`EpisodeStats`: returns and lengths for logging."""

import torch
from tensordict import TensorDict, TensorDictBase

from marlenv.env.mdp import group_sizes
from marlenv.env.table import TensorTable
from marlenv.env.tensors import Tensors, nest
from marlenv.learn.carry import env_ids
from marlenv.learn.turns import GroupView, require_batch, sum_ahead


class EpisodeStats:
    """Turns consecutive batches into a flat TensorDict with one entry for each finished episode.

    | key | shape | meaning |
    |---|---|---|
    | `group, "return"` | `[episodes, n]` | the sum of each agent's rewards |
    | `group, "length"` | `[episodes, n]` | the rows that each agent was alive for |
    | `group, "turns"` | `[episodes, n]` | the actions that each took, if the batch has `"mask"` |
    | `"length"` | `[episodes]` | the rows of the episode |
    | `"env_id"` | `[episodes]` | the env that played it |

    Episodes under way wait for the next batch. Those that end in a `"failed"` step are left out.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Drop the episodes under way."""
        self._so_far = TensorTable((0,))

    @torch.no_grad()
    def __call__(self, batch: TensorDictBase) -> TensorDict:
        """The episodes that end in `batch`, ordered by env and time. There may be none."""
        require_batch(batch)
        sizes = group_sizes(batch["next"])
        amounts: Tensors = {}
        for group in sizes:
            view = GroupView(batch, group)
            amounts[group, "return"] = view.per_agent("next", group, "reward")
            amounts[group, "length"] = view.per_agent(group, "alive").long()
            if batch.get((group, "mask"), None) is not None:
                amounts[group, "turns"] = view.acting().long()
        done = view.root_flag("next", "done")
        amounts[("length",)] = torch.ones_like(done, dtype=torch.int64)
        goes_on = ~view.root_flag("is_init")
        goes_on[:, 1:] &= ~done[:, :-1]

        ids = env_ids(batch, self._so_far, done.device)
        before, totals = self._so_far.get(ids), {}
        for key, amount in amounts.items():
            amount = amount.clone()
            if key in before:
                amount[:, 0] += torch.where(goes_on[:, 0], before[key], 0)
            totals[key] = sum_ahead(amount.flip(1), goes_on.flip(1).to(amount.dtype)).flip(1)
        self._so_far.put(ids, {key: torch.where(done[:, -1], 0, total[:, -1]) for key, total in totals.items()}, 1)

        env, row = (done & ~view.root_flag("next", "failed"))[..., 0].nonzero(as_tuple=True)
        episodes = {key: total[env, row] for key, total in totals.items()}
        episodes[("length",)], episodes[("env_id",)] = episodes[("length",)][:, 0], ids[env]
        return nest(episodes, env.shape, sizes, batch.device)
