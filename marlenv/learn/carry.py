"""What is carried from one batch to the next, env by env."""

from dataclasses import dataclass

import torch
from torch import Tensor

from marlenv._errors import ArgumentError
from marlenv.env.table import TensorTable
from marlenv.env.tensors import Tensors
from marlenv.learn.order import Witness, require_order
from marlenv.learn.steps import Steps

_UNDER_WAY = ("under_way",)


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
    def find(cls, table: TensorTable, steps: Steps, group: str | None = None) -> "Seam":
        """Check a batch's order, and compare its start with `table`, which is given room for its envs."""
        witnesses = require_order(steps, group)
        ids = _env_ids(steps)
        table.move_to(steps.device)
        if len(ids) and (needed := int(ids.max()) + 1) > table.shape[0]:
            table.resize(0, needed)
        stored = {key: tensor.index_select(0, ids) for key, tensor in table.tensors.items() if key[0] == "carried"}
        expected = ~steps.flag("is_init")[:, 0, 0]
        expected &= table.tensors[_UNDER_WAY][ids] if _UNDER_WAY in table.tensors else False
        skipped = torch.zeros_like(expected)
        frames: Tensors = {_UNDER_WAY: ~steps.flag("next", "done")[:, -1, 0]}
        for witness in witnesses:
            # A key that a script casts or reshapes between batches is another witness.
            key = ("frame", *witness.key, f"{witness.after.dtype}{list(witness.after.shape[2:])}")
            frames["seen", *key], frames[key] = frames[_UNDER_WAY], witness.after[:, -1]
            if key in table.tensors:
                skipped |= _differs(witness, table.tensors[key][ids], expected & table.tensors["seen", *key][ids])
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


def _differs(witness: Witness, left: Tensor, expected: Tensor) -> Tensor:
    """The envs among those `expected` to go on that start on another frame than they were `left` on."""
    found = witness.before[:, 0]
    differs = expected & witness.contradicts(left, found)
    if witness.is_observation and differs.any() and _is_rescaled(left[expected], found[expected]):
        return torch.zeros_like(differs)
    return differs


def _is_rescaled(left: Tensor, found: Tensor) -> bool:
    """Whether each feature was merely shifted and scaled, as running statistics do from batch to batch.

    Any two points lie on a line, so it takes three envs to tell, or else three agents in all.
    """
    if len(left) < 3:
        left, found = left.flatten(0, 1), found.flatten(0, 1)
    if len(left) < 3 or not left.is_floating_point():
        return False
    changed = (left != found).any(0)
    old, new = (frames[:, changed].float() - frames[:1, changed].float() for frames in (left, found))
    varies = old.any(0) | new.any(0)
    return bool(varies.any() and (torch.cosine_similarity(old, new, 0)[varies] > 0.999).all())
