"""What is carried from one batch to the next, env by env."""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from marlenv._errors import ArgumentError
from marlenv.learn.order import is_rescaled, require_order
from marlenv.learn.steps import Steps
from marlenv.tensors.flat import Tensors
from marlenv.tensors.table import TensorTable

_UNDER_WAY = ("under_way",)
_OTHER_VIEW = (
    "A batch starts on other observations than the last one ended on, so steps seem to be missing, and the turns and "
    "episodes under way are dropped. Pass every batch in order. If you change its observations, pass "
    "check_order=False."
)


@dataclass(frozen=True)
class Seam:
    """How a batch joins those before it. Each tensor has one entry for each of its rows.

    Attributes:
        ids: The env. Without `"env_id"`, the row's place.
        goes_on: The first step follows the last that was seen of this env, in the same episode.
        skipped: An episode was under way, and the first step neither follows nor is marked as a start.
        carried: What was left for this batch. It counts only where `goes_on`.
        frames: What the batch's last step shows, to check the next batch against.
    """

    ids: Tensor
    goes_on: Tensor
    skipped: Tensor
    carried: Tensors
    frames: Tensors

    @classmethod
    def find(cls, table: TensorTable, steps: Steps, group: str | None, observations: bool) -> "Seam":
        """Check a batch's order, and compare its start with `table`, which is given room for its envs."""
        witnesses = require_order(steps, group, observations)
        ids = _env_ids(steps)
        table.move_to(steps.device)
        if len(ids) and (needed := int(ids.max()) + 1) > table.shape[0]:
            table.resize(0, needed)
        stored = {key: tensor.index_select(0, ids) for key, tensor in table.tensors.items() if key[0] == "carried"}
        expected = ~steps.flag("is_init")[:, 0, 0]
        expected &= table.tensors[_UNDER_WAY][ids] if _UNDER_WAY in table.tensors else False
        skipped, other_view = torch.zeros_like(expected), torch.zeros_like(expected)
        frames: Tensors = {_UNDER_WAY: ~steps.flag("next", "done")[:, -1, 0]}
        for witness in witnesses:
            # A key that a script casts or reshapes between batches is another witness.
            key = ("frame", *witness.key, f"{witness.after.dtype}{list(witness.after.shape[2:])}")
            frames["seen", *key], frames[key] = frames[_UNDER_WAY], witness.after[:, -1]
            if key in table.tensors:
                compared = expected & table.tensors["seen", *key][ids]
                left, found = table.tensors[key].index_select(0, ids), witness.before[:, 0]
                differs = compared & witness.contradicts(left, found)
                if not witness.is_observation:
                    skipped |= differs
                elif differs.any() and not is_rescaled(left[compared], found[compared]):
                    other_view |= differs
        if (other_view & ~skipped).any():
            warnings.warn(_OTHER_VIEW, stacklevel=3)
        skipped |= other_view
        return cls(ids, expected & ~skipped, skipped, {key[1:]: value for key, value in stored.items()}, frames)

    def resumed(self, key: tuple[str, ...], like: Tensor) -> Tensor:
        """What was left under `key`, and zero where the episode does not go on. `like` has its shape."""
        if key not in self.carried:
            return torch.zeros_like(like)
        value = self.carried[key]
        if value.shape != like.shape:
            raise ArgumentError(
                f"Earlier batches had shape {tuple(value.shape[1:])} for an env's {key}, and this one has "
                f"{tuple(like.shape[1:])}. For the batches of another task, call reset() first."
            )
        return value.masked_fill(~self.goes_on.view(-1, *[1] * (value.ndim - 1)), 0)

    def leave(self, table: TensorTable, values: Tensors) -> None:
        """Keep `values`, which have one entry for each row, for the next batch."""
        table.replace(self.ids, {("carried", *key): value for key, value in values.items()} | self.frames, 1)


def _env_ids(steps: Steps) -> Tensor:
    if not steps.has("env_id"):
        return torch.arange(steps.shape[0], device=steps.device)
    each_step: Tensor = steps.batch["env_id"].reshape(steps.shape)
    ids = each_step[:, 0]
    if (each_step != ids[:, None]).any():
        raise ArgumentError("Each row of the batch must follow one env. Pass it before flattening or shuffling.")
    if len(torch.unique(ids)) < len(ids):  # Such as several vector envs stacked.
        raise ArgumentError("The batch has several rows with the same 'env_id'. Pass one collector's batches.")
    return ids
