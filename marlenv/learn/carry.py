"""What is carried from one batch to the next, env by env."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from marlenv._errors import ArgumentError
from marlenv.layout.leaves import Array, Key
from marlenv.learn.order import ENV, SEED, STEP, TRAJECTORY, Order, differs
from marlenv.learn.steps import Steps, pick
from marlenv.tensors.flat import Tensors, per_row
from marlenv.tensors.table import TensorTable
from marlenv.tensors.transfer import upload

_UNDER_WAY = ("under_way",)
_ORDER_PARTS = ("under_way", "has", "expected", "first")  # The parts of a table that say where each env stopped.


@dataclass(frozen=True)
class Seam:
    """How a batch joins those before it. Each tensor has one entry for each of its rows.

    Attributes:
        order: Where the batch's own steps belong.
        ids: The env. Without `"env_id"`, the row's place.
        rows: Where the envs are in the table. None if the batch stands alone, as padded or flattened episodes do.
        goes_on: The first step follows the last that was seen of this env, in the same episode.
        starts_over: Episodes were under way, and the batch goes on with none of them.
        carried: What was left for this batch. It counts only where `goes_on`.
        ending: Where the batch stops, to check the next batch against.
    """

    order: Order
    ids: Tensor
    rows: Tensor | slice | None
    goes_on: Tensor
    starts_over: bool
    carried: Tensors
    ending: Tensors

    @classmethod
    def find(cls, table: TensorTable, steps: Steps) -> "Seam":
        """Check a batch's order, and compare its start with `table`, which is given room for its envs."""
        # Older states also hold observations, which are of no use.
        table.tensors = {key: one for key, one in table.tensors.items() if key[0] in ("carried", *_ORDER_PARTS)}
        order, left = Order.read(steps, {key: one for key, one in table.tensors.items() if key[0] != "carried"})
        places = np.arange(steps.shape[0])
        ids = order.found[ENV][:, 0].astype(np.int64) if ENV in order.found else places
        if _stands_alone(order, steps, ids):
            sent = upload({"ids": places, "goes on": np.zeros(len(ids), bool)}, steps.device)
            return cls(order, sent["ids"], None, sent["goes on"], False, {}, {})

        if (more := int(ids.max()) + 1 - table.shape[0]) > 0:
            left = {key: np.pad(array, (0, more)) for key, array in left.items()}
        left = {key: array[ids] for key, array in left.items()}
        under_way = left.get(_UNDER_WAY, np.zeros(len(ids), bool))
        goes_on = _follows(order, left, under_way, ids) & ~order.is_init[:, 0]
        table.move_to(steps.device)
        table.resize(0, table.shape[0] + max(more, 0))

        ending = upload(_ending(order) | {("ids",): ids, ("goes on",): goes_on}, steps.device)
        envs, going_on = ending.pop(("ids",)), ending.pop(("goes on",))
        carried = {key[1:]: pick(tensor, envs, 1) for key, tensor in table.tensors.items() if key[0] == "carried"}
        rows = slice(len(ids)) if np.array_equal(ids, places) else envs
        return cls(order, envs, rows, going_on, bool(under_way.any() and not goes_on.any()), carried, ending)

    def left(self, key: Key, like: Tensor) -> Tensor | None:
        """What was left under `key`, if anything. It counts only where `goes_on`, and `like` has its shape."""
        value = self.carried.get(key)
        if value is not None and value.shape != like.shape:
            raise ArgumentError(
                f"Earlier batches had shape {tuple(value.shape[1:])} for an env's {key}, and this one has "
                f"{tuple(like.shape[1:])}. For the batches of another task, call reset() first."
            )
        return value

    def resumed(self, key: Key, like: Tensor) -> Tensor:
        """What was left under `key`, and zero where the episode does not go on."""
        value = self.left(key, like)
        return torch.zeros_like(like) if value is None else value.masked_fill(per_row(~self.goes_on, value), 0)

    def beginnings(self, steps: Steps, starts: Tensor) -> Tensor:
        """The first steps of episodes. A batch that marks none is taken to begin with one, unless it goes on."""
        if self.order.is_known:  # A replay buffer sets "is_init" on the first step of any slice.
            return steps.is_init()[..., 0] & (steps.get(*STEP).reshape(steps.shape) == 0)
        if steps.has("is_init"):
            return steps.is_init()[..., 0]
        return torch.cat([~self.goes_on[:, None], starts[:, 1:]], 1)

    def leave(self, table: TensorTable, values: Tensors) -> None:
        """Keep `values`, which have one entry for each row, for the next batch."""
        if self.rows is not None:
            table.replace(self.rows, {("carried", *key): value for key, value in values.items()} | self.ending, 1)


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
    astray = known[STEP] & ~follows & ~order.is_init[:, 0]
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


def _ending(order: Order) -> dict[Key, Array]:
    """For each row: whether an episode is under way, what its next step must hold, and what its first one held."""
    ending: dict[Key, Array] = {_UNDER_WAY: ~order.done[:, -1]}
    for key in (STEP, SEED, TRAJECTORY) if order.is_known else (TRAJECTORY,):
        if key in order.found:
            ending["has", *key] = np.ones(len(order.done), bool)
            ending["expected", *key] = order.expected[key][:, -1].astype(np.int64)
            ending["first", *key] = order.found[key][:, 0].astype(np.int64)
    return ending
