"""What is carried from one batch to the next, env by env."""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from marlenv._errors import ArgumentError
from marlenv.layout.leaves import Key
from marlenv.learn.flags import any_of
from marlenv.learn.order import Witness, find_witnesses, is_rescaled, require_order
from marlenv.learn.steps import Steps, pick
from marlenv.tensors.flat import Tensors, per_row
from marlenv.tensors.table import TensorTable
from marlenv.tensors.transfer import CPU, move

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
        rows: Where the envs are in the table.
        goes_on: The first step follows the last that was seen of this env, in the same episode.
        skipped: An episode was under way, and the first step neither follows nor is marked as a start.
        carried: What was left for this batch. It counts only where `goes_on`.
        frames: What the batch's last step shows, to check the next batch against.
    """

    ids: Tensor
    rows: Tensor | slice
    goes_on: Tensor
    skipped: Tensor
    carried: Tensors
    frames: Tensors

    @classmethod
    def find(cls, table: TensorTable, steps: Steps, group: str | None, observations: bool) -> "Seam":
        """Check a batch's order, and compare its start with `table`, which is given room for its envs."""
        witnesses = find_witnesses(steps, group, observations)
        each_step = _env_ids(steps)
        ids = each_step[:, 0].contiguous()
        table.tensors = move(table.tensors, steps.device)
        expected, views = _compare(table, steps, ids, witnesses)
        questions: Tensors = {("ids",): ids, ("mixed",): any_of(each_step != ids[:, None])}
        questions |= {("differs", *key): any_of(view["differs"]) for key, view in views.items()}
        agreeing, answers = require_order(steps, witnesses, questions)
        in_place = _make_room(table, answers["ids",], bool(answers["mixed",]))

        differing = [one for one in agreeing if answers.get(("differs", *one.key), False)]
        skipped = torch.zeros_like(expected)
        for witness in differing:
            if not witness.is_observation:
                skipped |= views[witness.key]["differs"]
        if other_views := _not_rescaled({one.key: views[one.key] for one in differing if one.is_observation}):
            other_view = torch.stack(other_views).any(0)
            if (other_view & ~skipped).any():
                warnings.warn(_OTHER_VIEW, stacklevel=4)
            skipped |= other_view

        frames: Tensors = {_UNDER_WAY: ~steps.flag("next", "done")[:, -1, 0]}
        for witness in agreeing:
            key = _frame_key(witness)
            frames["seen", *key], frames[key] = frames[_UNDER_WAY], witness.after[:, -1]
        carried = {key[1:]: pick(tensor, ids, 1) for key, tensor in table.tensors.items() if key[0] == "carried"}
        return cls(ids, slice(len(ids)) if in_place else ids, expected & ~skipped, skipped, carried, frames)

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
        return value.masked_fill(per_row(~self.goes_on, value), 0)

    def beginnings(self, steps: Steps, starts: Tensor) -> Tensor:
        """The first steps of episodes. A batch without `"is_init"` is taken to begin with one, unless it goes on."""
        if steps.has("is_init"):
            return steps.flag("is_init")[..., 0]
        return torch.cat([~(self.goes_on | self.skipped)[:, None], starts[:, 1:]], 1)

    def leave(self, table: TensorTable, values: Tensors) -> None:
        """Keep `values`, which have one entry for each row, for the next batch."""
        table.replace(self.rows, {("carried", *key): value for key, value in values.items()} | self.frames, 1)


def _env_ids(steps: Steps) -> Tensor:
    """The env of each step, as `[envs, time]` or `[envs, 1]`."""
    if not steps.has("env_id"):
        return torch.arange(steps.shape[0], device=steps.device)[:, None]
    each_step: Tensor = steps.get("env_id").reshape(steps.shape)
    return each_step


def _make_room(table: TensorTable, ids: Tensor, mixed: bool) -> bool:
    """Give `table` a row for each of `ids`, which are on the CPU. Returns whether they are 0, 1, 2 and so on."""
    if mixed:
        raise ArgumentError(
            "Each row of the batch must follow one env. Pass it before flattening, shuffling or padding."
        )
    envs = np.sort(ids.numpy())
    if (envs[1:] == envs[:-1]).any():  # Such as several vector envs stacked.
        raise ArgumentError("The batch has several rows with the same 'env_id'. Pass one collector's batches.")
    if len(envs) and envs[-1] >= table.shape[0]:
        table.resize(0, int(envs[-1]) + 1)
    return np.array_equal(ids.numpy(), np.arange(len(ids)))


def _frame_key(witness: Witness) -> Key:
    """A key that a script casts or reshapes between batches is another witness."""
    return ("frame", *witness.key, f"{witness.after.dtype}{list(witness.after.shape[2:])}")


def _compare(
    table: TensorTable, steps: Steps, ids: Tensor, witnesses: list[Witness]
) -> tuple[Tensor, dict[Key, dict[str, Tensor]]]:
    """The rows that should go on from `table`, and for each witness in it, what was left and what is found."""
    expected, views = ~steps.flag("is_init")[:, 0, 0], {}
    if not table.shape[0] or _UNDER_WAY not in table.tensors:
        return torch.zeros_like(expected), {}
    rows = ids.clamp(0, table.shape[0] - 1)  # The table has no room for new envs yet.
    expected &= (rows == ids) & pick(table.tensors[_UNDER_WAY], rows, 1)
    for witness in witnesses:
        if (key := _frame_key(witness)) in table.tensors:
            compared = expected & pick(table.tensors["seen", *key], rows, 1)
            left, found = pick(table.tensors[key], rows, 1), witness.before[:, 0]
            differs = compared & any_of(witness.contradictions(left, found), -1)
            views[witness.key] = {"left": left, "found": found, "compared": compared, "differs": differs}
    return expected, views


def _not_rescaled(views: dict[Key, dict[str, Tensor]]) -> list[Tensor]:
    """The rows that differ, for each observation whose differences are more than a new scale."""
    seen = move({(key, name): part for key, view in views.items() for name, part in view.items()}, CPU)
    return [
        view["differs"]
        for key, view in views.items()
        if not is_rescaled(*(seen[key, side][seen[key, "compared"]] for side in ("left", "found")))
    ]
