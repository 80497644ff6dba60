"""Where one batch ends and the next begins, and what is carried across, env by env."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marlenv._errors import ArgumentError
from marlenv.data.leaves import Array, Key
from marlenv.data.table import TensorTable
from marlenv.data.tensors import Tensors, per_row
from marlenv.data.transfer import download, move
from marlenv.migrate import without_observations
from marlenv.train.order import ENV, SEED, STEP, TRAJECTORY, Order, differs
from marlenv.train.steps import Steps, pick

_UNDER_WAY = ("under_way",)


@dataclass(frozen=True)
class BatchBoundary:
    """How a batch joins those before it. Each tensor has one entry for each of its rows.

    Attributes:
        table: By env, where it stopped and what was carried, with room for this batch's envs.
        order: Where the batch's own steps belong. None if it `is_next`, so that nothing need be checked.
        ids: The env. Without `"env_id"`, the row's place.
        rows: Where the envs are in the table. None if the batch stands alone, as padded or flattened episodes do.
        goes_on: The first step follows the last that was seen of this env, in the same episode.
        starts_over: Episodes were under way, and the batch goes on with none of them.
        carried: What was left for this batch. It counts only where `goes_on`.
        ending: Where the batch stops, to check the next batch against.
        also: The tensors that were to come to the CPU with the order.
    """

    table: TensorTable
    order: Order | None
    ids: Tensor
    rows: Tensor | slice | None
    goes_on: Tensor
    starts_over: bool
    carried: Tensors
    ending: Tensors
    also: dict[Key, Array]

    @classmethod
    def find(cls, table: TensorTable, steps: Steps, also: Tensors | None = None) -> "BatchBoundary":
        """Check a batch's order, and compare its start with `table`, which is not changed."""
        if steps.is_next:
            return cls._unchecked(table, steps, also or {})
        stops = {key: one for key, one in table.tensors.items() if key[0] != "carried"}
        order, arrays = Order.read(steps, stops | (also or {}))
        left = {key: arrays.pop(key) for key in stops}
        places, envs = np.arange(steps.shape[0]), torch.arange(steps.shape[0], device=steps.device)
        ids = order.found[ENV][:, 0] if ENV in order.found else places
        if _stands_alone(order, steps, ids):
            return cls(table, order, envs, None, torch.zeros_like(envs, dtype=torch.bool), False, {}, {}, arrays)

        if (more := int(ids.max()) + 1 - table.shape[0]) > 0:
            left = {key: np.pad(array, (0, more)) for key, array in left.items()}
        left = {key: array[ids] for key, array in left.items()}
        under_way = left.get(_UNDER_WAY, np.zeros(len(ids), bool))
        follows = _follows(order, left, under_way, ids) & ~order.is_init[:, 0]
        table = table.sharing_tensors()
        table.move_to(steps.device)
        table.resize(0, table.shape[0] + max(more, 0))

        in_place = np.array_equal(ids, places)
        envs = envs if in_place else _column(steps, ENV, 0).contiguous()
        if not follows.any():
            goes_on = torch.zeros_like(envs, dtype=torch.bool)
        elif np.array_equal(
            follows, under_way & ~order.is_init[:, 0]
        ):  # The device can tell, which saves a copy to it.
            goes_on = pick(table.tensors[_UNDER_WAY], envs, 1) & ~steps.is_init()[:, 0, 0]
        else:
            goes_on = torch.from_numpy(follows).to(steps.device)
        carried = {
            key[1:]: tensor[: len(ids)] if in_place else pick(tensor, envs, 1)
            for key, tensor in table.tensors.items()
            if key[0] == "carried"
        }
        rows, starts_over = slice(len(ids)) if in_place else envs, bool(under_way.any() and not follows.any())
        return cls(table, order, envs, rows, goes_on, starts_over, carried, _ending(order, steps), arrays)

    @classmethod
    def _unchecked(cls, table: TensorTable, steps: Steps, also: Tensors) -> "BatchBoundary":
        envs, goes_on = torch.arange(steps.shape[0], device=steps.device), ~steps.is_init()[:, 0, 0]
        carried = {key[1:]: tensor for key, tensor in move(table.tensors, steps.device).items()}
        return cls(TensorTable(envs.shape), None, envs, slice(None), goes_on, False, carried, {}, download(also))

    def carried_value(self, key: Key, like: Tensor) -> Tensor | None:
        """What was left under `key`, if anything. It counts only where `goes_on`, and `like` has its shape."""
        value = self.carried.get(key)
        if value is not None and value.shape != like.shape:
            raise ArgumentError(
                f"Earlier batches had shape {tuple(value.shape[1:])} for an env's {key}, and this one has "
                f"{tuple(like.shape[1:])}. For the batches of another task, call reset() first."
            )
        return value

    def carried_or_zero(self, key: Key, like: Tensor) -> Tensor:
        """What was left under `key`, and zero where the episode does not go on."""
        value = self.carried_value(key, like)
        return torch.zeros_like(like) if value is None else value.masked_fill(per_row(~self.goes_on, value), 0)

    def beginnings(self, steps: Steps, starts: Tensor) -> Tensor:
        """The first steps of episodes. A batch that marks none is taken to begin with one, unless it goes on."""
        if self.order is None:
            return steps.is_init()[..., 0]
        if self.order.is_known:  # A replay buffer sets "is_init" on the first step of any slice.
            return steps.is_init()[..., 0] & (steps.leaves(*STEP)[()].reshape(steps.shape) == 0)
        if steps.has("is_init"):
            return steps.is_init()[..., 0]
        return torch.cat([~self.goes_on[:, None], starts[:, 1:]], 1)

    def next_table(self, values: Tensors) -> TensorTable:
        """The table for the next batch, which carries `values`. They have one entry for each row."""
        if self.rows is None:
            return self.table
        table, carried = TensorTable(self.table.shape), {("carried", *key): value for key, value in values.items()}
        if self.order is None:
            table.tensors = carried
        else:
            table.tensors = {key: tensor.clone() for key, tensor in self.table.tensors.items()}
            table.replace(self.rows, carried | self.ending, 1)
        return table


def load_boundary_table(saved: Mapping[str, Any]) -> TensorTable:
    """The table that `BatchBoundary.find` takes, from its `state_dict`."""
    table = TensorTable.from_state_dict(saved)
    table.tensors = without_observations(table.tensors)
    return table


def _stands_alone(order: Order, steps: Steps, ids: Array) -> bool:
    """Whether the rows are not one for each env. Nothing can be carried then, so they must hold whole episodes."""
    if steps.has("filled") or not order.real.all() or not len(ids):
        why = "The batch is padded"
    elif ENV in order.found and (order.found[ENV] != ids[:, None]).any():
        why = "A row of the batch holds several envs"
    elif not np.diff(np.sort(ids)).all():
        why = "The batch has several rows with the same 'env_id'"
    else:
        return False
    if not order.is_whole_episodes():
        raise ArgumentError(
            f"{why}, and some of its episodes are not whole. Its last dimension must be time, with each row following "
            "one env. Pass one collector's batches before flattening or padding them, or what WholeEpisodes returns."
        )
    return True


def _follows(order: Order, left: dict[Key, Array], under_way: Array, ids: Array) -> Array:
    """The rows whose first step may follow what was `left`. Refuses a batch that is known to come out of turn."""
    known = {key: left["has", *key] for key in order.found if ("has", *key) in left}
    follows = under_way.copy()
    for key, has in known.items():
        follows &= ~(has & differs(key, left["expected", *key], order.found[key][:, 0]))
    if not (order.is_known and STEP in known):
        return follows
    # TorchRL's collector can mark a batch's last step as done although the env goes on.
    was_cut = ~under_way & np.all([left["expected", *key] == order.found[key][:, 0] for key in (STEP, SEED)], 0)
    astray = known[STEP] & ~follows & ~was_cut & ~order.is_init[:, 0]
    if TRAJECTORY in known:  # The same batch again may well begin with a reset.
        same = [left["first", *key] == order.found[key][:, 0] for key in (STEP, SEED, TRAJECTORY)]
        astray |= np.all([*same, known[TRAJECTORY], order.found[SEED][:, 0] >= 0], 0)
    if astray.any():
        row = astray.argmax()
        stop = f"before step {left['expected', *STEP][row]}" if under_way[row] else "at the end"
        raise ArgumentError(
            f"The batch does not go on from the last one, so a batch was skipped or repeated. Env {ids[row]} stopped "
            f"{stop} of the episode with seed {left['expected', *SEED][row]}, and is now on step "
            f"{order.found[STEP][row, 0]} of one with seed {order.found[SEED][row, 0]}. Pass every batch once and in "
            "order. Or call reset() first, which drops the turns and episodes under way."
        )
    return follows


def _ending(order: Order, steps: Steps) -> Tensors:
    """For each row: whether an episode is under way, what its next step must hold, and what its first one held."""
    under_way = ~steps.flag("next", "done")[:, -1, 0]
    ending: Tensors = {_UNDER_WAY: under_way}
    for key in (STEP, SEED, TRAJECTORY) if order.is_known else (TRAJECTORY,):
        if key in order.found:
            ending["has", *key] = torch.ones_like(under_way)
            ending["first", *key], ending["expected", *key] = _column(steps, key, 0), _column(steps, key, -1)
    if order.is_known:
        step = _column(steps, ("next", *STEP), -1) if steps.has("next", *STEP) else _column(steps, STEP, -1) + 1
        ending["expected", *STEP] = step
    return ending


def _column(steps: Steps, key: Key, step: int) -> Tensor:
    """A key of the order on one step of each row."""
    column: Tensor = steps.get(*key).reshape(steps.shape)[:, step].long()
    return column
