"""Whether steps follow one another. Dimension names are easily lost, so this is read from the data.

A step goes on from the one before if it shows what that one's `"next"` showed. The keys that are
compared are called witnesses.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from marlenv._errors import ArgumentError
from marlenv.layout.leaves import Key
from marlenv.learn.flags import any_of, clear_rows
from marlenv.learn.steps import Steps
from marlenv.tensors.flat import Tensors
from marlenv.tensors.transfer import CPU, move

_GROUPS = 4  # So many groups are compared, which keeps the cost flat where there are thousands.
_FEATURES = 128  # So many numbers of an agent's observation, at most, which keeps images cheap.
_CHANGED = " If you change observations, change those under 'next' alike, or pass check_order=False."


@dataclass(frozen=True)
class Witness:
    """A key before and after each step, as `[envs, time, agents, features]`."""

    key: Key
    before: Tensor
    after: Tensor

    @property
    def is_observation(self) -> bool:
        """Scripts may have changed such a key."""
        return self.key[1:2] == ("observation",)

    def contradictions(self, left: Tensor, found: Tensor) -> Tensor:
        """Where one step `left` something and the following one `found` something else, in one last dimension."""
        if self.key[1:] == ("mask",):  # A script may strike out turns that it does not learn from.
            return (found.bool() & ~left.bool()).flatten(-2)
        return _words(left) != _words(found)

    def breaks(self) -> Tensor:
        """The contradictions between each step and the following one, as `[envs, time - 1, parts]`."""
        return self.contradictions(self.after[:, :-1], self.before[:, 1:])

    def was_changed(self, joined: Tensor) -> bool:
        """Whether a script's changes explain the breaks among the steps that are `joined` to the one before."""
        before, after = move({"before": self.before, "after": self.after}, CPU).values()
        return _is_rewritten(before, after) or is_rescaled(after[:, :-1][joined], before[:, 1:][joined])


def require_order(
    steps: Steps, witnesses: Sequence[Witness], also: Tensors | None = None
) -> tuple[list[Witness], Tensors]:
    """Refuse a batch in which a step neither goes on from the one before nor is in another episode.

    Returns the witnesses that agree, and `also` on the CPU. It travels with their verdicts, so that a batch in
    order on another device is waited for once.
    """
    if steps.device.type == "meta":  # It holds no data.
        return [], {}
    apart, verdicts = steps.starts()[:, 1:, 0], {}
    if apart.numel():
        rows = apart.flatten()
        verdicts = {("broken", *one.key): any_of(clear_rows(one.breaks().flatten(0, 1), rows)) for one in witnesses}
    answers = move(verdicts | (also or {}), CPU)
    suspects = [one for one in witnesses if answers.pop(("broken", *one.key), False)]
    changed = _changed(steps, suspects, ~apart) if suspects else []
    return [one for one in witnesses if one.key not in changed], answers


def _changed(steps: Steps, suspects: Sequence[Witness], joined: Tensor) -> list[Key]:
    """The keys whose breaks are a script's changes. Breaks that are neither those nor padding are refused."""
    compared = joined & ~_padding(steps)[:, 1:]
    broken = move({one.key: compared & any_of(one.breaks(), -1) for one in suspects} | {(): joined}, CPU)
    changed = [one for one in suspects if broken[one.key].any()]
    for witness in changed:
        if not (witness.is_observation and witness.was_changed(broken[()])):
            step = int(broken[witness.key].nonzero()[0, 1])
            edit = _CHANGED if witness.is_observation else ""
            raise ArgumentError(
                f"Step {step + 1} of the batch does not go on from step {step}, as {witness.key} shows. The last "
                f"dimension of {list(steps.batch.batch_size)} must be time, in order. Pass the batch before "
                f"flattening, shuffling or transposing it.{edit}"
            )
    return [one.key for one in changed]


def _is_rewritten(before: Tensor, after: Tensor) -> bool:
    """Whether no frame but a blank one is on both sides, as when a script scales the inputs alone."""
    before, after = _words(before).long(), _words(after).long()
    weights = torch.randint(2**62, before.shape[-1:], generator=torch.Generator().manual_seed(0), device=CPU) | 1
    inputs, results = ((frames * weights).sum(-1) for frames in (before, after))
    return not torch.isin(inputs[inputs != 0], results).any()


def is_rescaled(left: Tensor, found: Tensor) -> bool:
    """Whether two `[frames, agents, features]` are one set of frames on two scales, as normalising and clipping give.

    Then each feature that differs keeps its order. It takes three frames to tell, or else three agents in all.
    """
    if len(left) < 3:
        left, found = left.flatten(0, 1), found.flatten(0, 1)
    if len(left) < 3 or not left.is_floating_point():
        return False
    changed = (left != found).any(0)
    old, new = left[:, changed], found[:, changed]
    order = new.argsort(dim=0, stable=True)
    order = order.gather(0, old.gather(0, order).argsort(dim=0, stable=True))
    old_rise, new_rise = (frames.gather(0, order).diff(dim=0) for frames in (old, new))
    # Clipping makes ties on one side, so one side must follow from the other.
    follows = not (new_rise[old_rise == 0] != 0).any() or not (old_rise[new_rise == 0] != 0).any()
    return bool(follows and (new_rise >= 0).all() and ((old_rise > 0) & (new_rise > 0)).any())


def find_witnesses(steps: Steps, first: str | None, observations: bool) -> list[Witness]:
    """The keys to compare, with those of group `first` among them, and `observations` only if that is True."""
    found = []
    for key in (("env_id",), ("collector", "traj_ids")):
        for rest, ids in steps.leaves(*key).items():
            ids = _sample(ids[:, :, None])
            found.append(Witness((*key, *rest), ids, ids))
    groups = list(itertools.islice(steps.sizes, _GROUPS))
    if first is not None and first not in groups:
        groups[-1] = first
    for group, name in itertools.product(
        groups, ("mask", "alive", "observation") if observations else ("mask", "alive")
    ):
        following = steps.leaves("next", group, name)
        for rest, before in steps.leaves(group, name).items():
            after = following.get(rest)
            if after is not None and (after.shape, after.dtype) == (before.shape, before.dtype) and after.numel():
                found.append(Witness((group, name, *rest), _sample(before), _sample(after)))
    return found


def _sample(tensor: Tensor) -> Tensor:
    """Evenly spread numbers of each agent's entry. The stride is prime to the usual counts of channels."""
    features = tensor.reshape(*tensor.shape[:3], tensor.shape[3:].numel())
    if features.shape[3] <= _FEATURES:
        return features.contiguous()
    stride = -(-features.shape[3] // _FEATURES)
    return features[..., :: next(n for n in itertools.count(stride) if n % 2 and n % 3)].contiguous()


def _words(frames: Tensor) -> Tensor:
    """The bytes of each `[agents, features]` as wide integers, which compare fast and find NaN equal to itself."""
    flat = frames.flatten(-2)
    size, start = flat.shape[-1] * flat.itemsize, int(flat.storage_offset()) * flat.itemsize
    word = next(w for w in (torch.int64, torch.int32, torch.int16, torch.int8) if not (size | start) % w.itemsize)
    return flat.view(word)


def _padding(steps: Steps) -> Tensor:
    """The steps on which no agent is alive. Those are zeros that fill up a short episode."""
    alive = [flags.flatten(2).any(2) for group in steps.sizes for flags in steps.leaves(group, "alive").values()]
    return ~torch.stack(alive).any(0) if alive else torch.zeros(steps.shape, dtype=torch.bool, device=steps.device)
