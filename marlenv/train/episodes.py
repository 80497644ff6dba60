"""`EpisodeStats`: returns and lengths for logging."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.utils import NestedKey
from torch import Tensor

from marlenv._errors import ArgumentError, ArgumentTypeError
from marlenv.data.leaves import Key
from marlenv.data.table import TensorTable
from marlenv.data.tensors import Tensors, assign, nest
from marlenv.train.boundary import BatchBoundary, load_boundary_table
from marlenv.train.flags import as_numbers, spread
from marlenv.train.order import ENV, SEED
from marlenv.train.steps import NOT_COMPACT, GroupSteps, Steps, as_key, pick
from marlenv.train.tool import BatchTool, Writes
from marlenv.train.turns import sum_ahead

_BEGUN = ("is_init",)  # Summed like a reward, it is 1 for an episode whose start was seen. No group has this name.
_OUTCOMES = {"observation", "state", "info", "info_mask", "alive", "done", "terminated", "truncated"}
_GIVEN_WHERE = {"observation": "alive", "action": "mask"}  # On an agent's other steps these hold placeholders.


class EpisodeStats(BatchTool[TensorTable]):
    """Turns consecutive batches into a flat TensorDict with one entry for each finished episode.

    | key | shape | meaning |
    |---|---|---|
    | `group, "return"` | `[episodes, n]`, or `[episodes, n, k]` for vector rewards | the sum of each agent's rewards |
    | `group, "length"` | `[episodes, n]` | the steps that each agent was alive for |
    | `group, "turns"` | `[episodes, n]` | the actions that each took, if the batch has `"mask"` |
    | `group, "league", "policy"` and `"learner"` | `[episodes, n]` | who played each, if the batch has them |
    | `"length"` | `[episodes]` | the steps of the episode |
    | `"env_id"` | `[episodes]` | the env that played it |
    | `"episode_seed"` | `[episodes]` | the seed of its reset, or -1 |
    | `"truncated"` | `[episodes]` | whether it was stopped early, as by a time limit |

    A return includes what an agent is paid after it has finished. Episodes under way wait for the next batch. Those
    that end in a `"failed"` step are left out, and so are those whose start was not seen. A batch that does not go on
    from the last one is refused.

    Args:
        keep: Keys to add, such as `[("player", "info", "won")]`, each read under `"next"` where it exists there. An
            info is as the env last gave it, an observation is the agent's last, and an action is the last that it
            took. Any other key is read on the episode's last step.
    """

    _KIND, _FIELDS = "EpisodeStats", ("so_far",)

    def __init__(self, *, keep: Iterable[NestedKey] = ()) -> None:
        self._keep = as_keys(keep)
        super().__init__()

    def _empty_state(self) -> TensorTable:
        return TensorTable((0,))

    def _to_fields(self, state: TensorTable) -> dict[str, Any]:
        return {"so_far": state.state_dict(), "keep": json.dumps(self._keep)}

    def _require_settings(self, fields: Mapping[str, Any]) -> None:
        if "keep" not in fields:  # Formats 1 and 2 do not say.
            return
        kept = [tuple(key) for key in json.loads(fields["keep"])]
        if new := [key for key in self._keep if not any(key[: len(one)] == one for one in kept)]:
            raise ArgumentError(f"The state's episodes have not kept {new} so far. Load it with keep={kept}.")

    def _from_fields(self, fields: Mapping[str, Any]) -> TensorTable:
        return load_boundary_table(fields["so_far"])

    def _process(self, state: TensorTable, steps: Steps) -> tuple[TensorDict, TensorTable, Writes]:
        boundary = BatchBoundary.find(state, steps)
        starts, done = steps.starts()[..., 0], steps.flag("next", "done")[..., 0]
        amounts = _amounts(steps)
        kept = self._kept(steps, amounts)
        amounts[_BEGUN] = boundary.beginnings(steps, starts)

        sums = _Sums(starts, boundary)
        totals = {key: sums.of(key, amount) for key, amount in amounts.items()}
        latest = {
            key: _last_given(steps, boundary, key, value, given, sums.ends)
            for key, value in kept.items()
            if (given := _where_given(steps, key)) is not None
        }
        carried = totals | {("next", *key): value for key, value in latest.items()}
        so_far = boundary.next_table({key: pick(value, sums.last, 1) for key, value in carried.items()})

        whole = pick(done & ~steps.flag("next", "failed")[..., 0], sums.ends, 2) & (totals.pop(_BEGUN) > 0)
        finished = whole.nonzero()[:, 0]
        ends = pick(sums.ends, finished, 1)
        episodes = {key: pick(value, finished, 1) for key, value in (totals | latest).items()}
        episodes |= {key: pick(value, ends, 2) for key, value in kept.items() if key not in latest}
        return nest(episodes, ends.shape, steps.sizes, steps.batch.device), so_far, ()

    def _kept(self, steps: Steps, amounts: Tensors) -> Tensors:
        """The keys that are passed on and not summed, each `[envs, time, ...]`."""
        kept: Tensors = {
            (group, "league", name): value
            for group in steps.sizes
            for name in ("policy", "learner")
            for value in steps.leaves(group, "league", name).values()
        }
        rows = torch.arange(steps.shape[0], device=steps.device)[:, None].expand(steps.shape)
        kept[ENV] = steps.get(*ENV).reshape(steps.shape) if steps.has(*ENV) else rows * (not steps.has("filled"))
        kept[SEED] = steps.get(*SEED).reshape(steps.shape) if steps.has(*SEED) else torch.full_like(rows, -1)
        kept[("truncated",)] = steps.flag("next", "truncated")[..., 0]
        kept |= _kept_leaves(steps, self._keep)
        if taken := [key for key in kept if key[:1] in amounts or key[:2] in amounts]:
            raise ArgumentError(f"keep names {taken}, which EpisodeStats writes itself. Rename that in the batch.")
        return kept


def as_keys(keep: Iterable[NestedKey]) -> list[Key]:
    """What a user gave as `keep`, as flat keys."""
    if isinstance(keep, str) or not isinstance(keep, Iterable):
        raise ArgumentTypeError(f"keep must be a list of keys. Try keep=[{keep!r}].")
    return [as_key("Each key in keep", key) for key in keep]


class _Sums:
    """Sums over each episode's part of a row. Places count through the rows as if they were one.

    Attributes:
        ends: The last place of each part.
        last: The part that ends each row.
    """

    def __init__(self, starts: Tensor, boundary: BatchBoundary) -> None:
        self._boundary, self._goes_on, time = boundary, ~starts.flip(1), starts.shape[1]
        is_end = torch.cat([starts[:, 1:], torch.ones_like(starts[:, :1])], 1)
        self.ends = is_end.flatten().nonzero()[:, 0]
        self.last = as_numbers(is_end).sum(1).cumsum(0) - 1
        self._first = torch.cat([self.last.new_zeros(1), self.last + 1])[:-1]
        self._flipped_ends = self.ends + (time - 1) - 2 * (self.ends % time)

    def of(self, key: Key, amount: Tensor) -> Tensor:
        """The sum of `[envs, time, ...]` for each part, with what earlier batches left under `key`."""
        return self._count(key, amount) if amount.dtype == torch.bool else self._add(key, amount)

    def _count(self, key: Key, flags: Tensor) -> Tensor:
        so_far = pick(as_numbers(flags).flatten(0, 1).cumsum(0, dtype=torch.int32), self.ends, 1)
        counts = so_far.long()
        counts[1:] -= so_far[:-1]
        return counts.index_add_(0, self._first, self._boundary.carried_or_zero(key, pick(counts, self._first, 1)))

    def _add(self, key: Key, amount: Tensor) -> Tensor:
        """Unlike counts, these are no differences of a running sum, which would lose digits and spread NaN."""
        backwards = amount.flip(1)
        backwards[:, -1] += self._boundary.carried_or_zero(key, amount[:, 0])
        weights = as_numbers(spread(self._goes_on[..., None], amount.shape[2:].numel()), amount.dtype)
        return pick(sum_ahead(backwards, weights), self._flipped_ends, 2)


def _amounts(steps: Steps) -> Tensors:
    """What each step adds to its episode's sums, as `[envs, time, ...]`."""
    amounts: Tensors = {}
    for group in steps.sizes:
        agents = GroupSteps(steps, group)
        amounts[group, "return"] = agents.rewards().squeeze(3)
        amounts[group, "length"] = agents.per_agent(group, "alive").bool()
        if steps.has(group, "mask"):
            amounts[group, "turns"] = agents.acting()
    amounts[("length",)] = torch.ones(steps.shape, dtype=torch.bool, device=steps.device)
    return amounts


def _kept_leaves(steps: Steps, keep: Iterable[Key]) -> Tensors:
    """The tensors at or under each key of `keep`, from `"next"` where they exist there."""
    kept: Tensors = {}
    for key in keep:
        leaves = steps.leaves(*key) | steps.leaves("next", *key)
        if not leaves:
            raise ArgumentError(
                f"keep names {key}, which is neither in the batch nor under its 'next'. "
                "Give a list of whole keys, such as keep=[('player', 'info', 'won')]."
            )
        for path in ((*key, *rest) for rest in leaves):
            if path[path[0] in steps.sizes] in _OUTCOMES and not steps.has("next", *path):
                raise ArgumentError(f"keep names {path}, but 'next' lacks its last value. {NOT_COMPACT}")
        kept |= {(*key, *rest): value for rest, value in leaves.items()}
    return kept


def _where_given(steps: Steps, key: Key) -> Tensor | None:
    """The steps on which `key` holds data, as `[envs, time]` or `[envs, time, agents]`. None means all of them."""
    path = key[key[0] == "next" :]
    group = path[: path[0] in steps.sizes]
    name, *rest = path[len(group) :]
    places: list[Key] = [(*group, _GIVEN_WHERE[name])] if group and name in _GIVEN_WHERE else []
    if name in ("info", "info_mask"):  # One mask covers all the parts of a value, such as those of a text.
        places = [("next", *group, "info_mask", *rest[:depth]) for depth in range(len(rest), 0, -1)]
    flags = next((entry for place in places if isinstance(entry := steps.get(*place), Tensor)), None)
    return None if flags is None else flags.reshape(*steps.shape, *(steps.sizes[one] for one in group)).bool()


def _last_given(steps: Steps, boundary: BatchBoundary, key: Key, value: Tensor, given: Tensor, ends: Tensor) -> Tensor:
    """For each episode's part of a row, `value` on the last step where it was `given`.

    The parts end at `ends`, which count through the rows. A part without such a step has what earlier batches left
    under `("next", *key)`, or else what its first input shows.
    """
    firsts = torch.cat([ends.new_zeros(1), ends + 1])[:-1]
    result = pick(steps.leaves(*key[key[0] == "next" :]).get((), value), firsts, 2).to(value.dtype)
    if (left := boundary.carried_value(("next", *key), value[:, 0])) is not None:
        rows = boundary.goes_on.nonzero()[:, 0]
        assign(result, torch.searchsorted(firsts, rows * steps.shape[1]), pick(left, rows, 1))

    size = given.shape[2:].numel()
    place = torch.arange(1, given.shape[:2].numel() + 1, device=steps.device)
    latest = pick((given.reshape(-1, size) * place[:, None]).cummax(0).values, ends, 1) - 1
    part, agent = (latest >= firsts[:, None]).nonzero().T
    entries = result.view(len(ends) * size, *value.shape[given.ndim :])
    assign(entries, part * size + agent, pick(value, latest[part, agent] * size + agent, given.ndim))
    return result
