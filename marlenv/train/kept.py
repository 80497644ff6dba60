"""`keep=`: the last value that a key had in an episode."""

from collections.abc import Iterable

import torch
from torch import Tensor

from marlenv._errors import ArgumentError
from marlenv.data.leaves import Key
from marlenv.data.tensors import Tensors, assign
from marlenv.train.carry import Seam
from marlenv.train.steps import NOT_COMPACT, Steps, pick

_OUTCOMES = {"observation", "state", "info", "info_mask", "alive", "done", "terminated", "truncated"}
_GIVEN_WHERE = {"observation": "alive", "action": "mask"}  # On an agent's other steps these hold placeholders.


def kept_leaves(steps: Steps, keep: Iterable[Key]) -> Tensors:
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


def where_given(steps: Steps, key: Key) -> Tensor | None:
    """The steps on which `key` holds data, as `[envs, time]` or `[envs, time, agents]`. None means all of them."""
    path = key[key[0] == "next" :]
    group = path[: path[0] in steps.sizes]
    name, *rest = path[len(group) :]
    places: list[Key] = [(*group, _GIVEN_WHERE[name])] if group and name in _GIVEN_WHERE else []
    if name in ("info", "info_mask"):  # One mask covers all the parts of a value, such as those of a text.
        places = [("next", *group, "info_mask", *rest[:depth]) for depth in range(len(rest), 0, -1)]
    flags = next((entry for place in places if isinstance(entry := steps.get(*place), Tensor)), None)
    return None if flags is None else flags.reshape(*steps.shape, *(steps.sizes[one] for one in group)).bool()


def last_given(steps: Steps, seam: Seam, key: Key, value: Tensor, given: Tensor, ends: Tensor) -> Tensor:
    """For each episode's part of a row, `value` on the last step where it was `given`.

    The parts end at `ends`, which count through the rows. A part without such a step has what earlier batches left
    under `("next", *key)`, or else what its first input shows.
    """
    firsts = torch.cat([ends.new_zeros(1), ends + 1])[:-1]
    result = pick(steps.leaves(*key[key[0] == "next" :]).get((), value), firsts, 2).to(value.dtype)
    if (left := seam.left(("next", *key), value[:, 0])) is not None:
        rows = seam.goes_on.nonzero()[:, 0]
        assign(result, torch.searchsorted(firsts, rows * steps.shape[1]), pick(left, rows, 1))

    size = given.shape[2:].numel()
    place = torch.arange(1, given.shape[:2].numel() + 1, device=steps.device)
    latest = pick((given.reshape(-1, size) * place[:, None]).cummax(0).values, ends, 1) - 1
    part, agent = (latest >= firsts[:, None]).nonzero().T
    entries = result.view(len(ends) * size, *value.shape[given.ndim :])
    assign(entries, part * size + agent, pick(value, latest[part, agent] * size + agent, given.ndim))
    return result
