"""Reading a batch of steps, whatever its batch dimensions, as `[envs, time]`."""

from typing import Any

import torch
from tensordict import TensorDictBase, is_tensor_collection
from tensordict.utils import NestedKey, unravel_key
from torch import Tensor

from marlenv._errors import ArgumentError, ArgumentTypeError
from marlenv.data.leaves import Key
from marlenv.data.tensors import Tensors, flatten, group_sizes, require_tensordict
from marlenv.train.flags import spread

NOT_COMPACT = "Keep all of 'next': leave compact_obs off in TorchRL's collector."


class Steps:
    """A batch with time as its last dimension.

    Attributes:
        shape: `[envs, time]`.
        sizes: The number of agents in each group.
        device: Where the flags are.
        is_next: It has a row for each env, and is known to follow the last batch wherever it begins with no reset.
    """

    def __init__(self, batch: TensorDictBase, *, is_next: bool = False) -> None:
        require_tensordict(batch, "The batch")
        timed = batch.ndim and batch.batch_size[-1] and "time" not in batch.names[:-1] and "next" in batch.keys()
        self.sizes = group_sizes(batch["next"]) if timed else {}
        if not self.sizes:
            raise ArgumentError(
                f"The batch must hold steps, with groups under 'next', and time as its last dimension. It has batch "
                f"size {list(batch.batch_size)} and names {batch.names}. Pass it as a rollout or a collector gave it."
            )
        self.batch, self.is_next = batch, is_next
        self._entries: dict[Key, Any] = {(): batch}
        self.shape = (batch.batch_size[:-1].numel(), batch.batch_size[-1])
        self.device: torch.device = next(iter(self.get("next").values(True, True))).device

    def get(self, *key: Any) -> Any:
        """The entry at `key`, or None. Each is looked up once, which costs a small batch more than its arithmetic."""
        if key not in self._entries:
            parent = self.get(*key[:-1])
            self._entries[key] = parent.get(key[-1], None) if is_tensor_collection(parent) else None
        return self._entries[key]

    def has(self, *key: Any) -> bool:
        """Whether the batch has `key`."""
        return self.get(*key) is not None

    def by_time(self, tensor: Tensor) -> Tensor:
        """A tensor of the batch as `[envs, time, ...]`."""
        if self.batch.ndim == 2:
            return tensor
        return tensor.reshape((*self.shape, *tensor.shape[self.batch.ndim :]))

    def leaves(self, *key: str) -> Tensors:
        """The tensors at or under `key`, by what follows it, each `[envs, time, ...]`. None if the batch lacks it."""
        if (entry := self.get(*key)) is None:
            return {}
        tensors = {(): entry} if isinstance(entry, Tensor) else flatten(entry)
        return {rest: self.by_time(tensor) for rest, tensor in tensors.items()}

    def flag(self, *key: str, size: int = 1) -> Tensor:
        """A flag of the episode as `[envs, time, size]`. False if the batch lacks it."""
        flag: Tensor | None = self.get(*key)
        if flag is None:
            if key == ("next", "failed") and self.has("failed"):
                raise ArgumentError(f"The batch has 'failed', but not under 'next'. {NOT_COMPACT}")
            return torch.zeros(*self.shape, size, dtype=torch.bool, device=self.device)
        return spread(flag.reshape(*self.shape, 1).bool(), size)

    def is_init(self) -> Tensor:
        """Whether a step comes straight after a reset, as `[envs, time, 1]`. False if the batch does not say."""
        if self.has("is_init") or not self.has("episode_step"):
            return self.flag("is_init")
        step: Tensor = self.get("episode_step")
        return (step == 0).reshape(*self.shape, 1)

    def starts(self) -> Tensor:
        """Whether a step is the first of an episode or follows the last of one, as `[envs, time, 1]`."""
        starts = self.is_init().clone()
        starts[:, 1:] |= self.flag("next", "done")[:, :-1]
        return starts


class GroupSteps:
    """One group's part of a batch.

    Attributes:
        shape: `[envs, time, agents]`.
    """

    def __init__(self, steps: Steps, group: str) -> None:
        if not isinstance(group, str) or group not in steps.sizes:
            raise ArgumentError(f"The batch has no group {group!r}. Its groups are {list(steps.sizes)}.")
        self.steps, self.name = steps, group
        self.shape = (*steps.shape, steps.sizes[group])

    def vectors(self, *key: Any, size: int | None, hint: str = "") -> Tensor:
        """A key with `size` numbers for each agent, or any count for None, as `[envs, time, agents, size]`."""
        batch, agents = self.steps.batch, self.shape[2]
        tensor: Tensor | None = self.steps.get(*key)
        if tensor is None:
            raise ArgumentError(f"The batch has no {key}. {hint}".strip())
        own = tensor.shape[batch.ndim :]
        size = size or own[1:].numel()
        if own != (agents, size) and (own, size) != ((agents,), 1):
            why = " It needs one number for each part of the reward." if size > 1 else ""
            wanted = (*batch.batch_size, agents, size)
            raise ArgumentError(f"{key} has shape {tuple(tensor.shape)}, but must have {wanted}.{why}")
        return tensor.reshape(*self.shape, size)

    def shared(self, *key: Any, size: int, hint: str = "") -> Tensor:
        """A key with `size` numbers for the whole env, repeated for each agent as `[envs, time, agents, size]`."""
        batch, tensor = self.steps.batch, self.steps.get(*key)
        if not isinstance(tensor, Tensor):
            raise ArgumentError(f"The batch has no {key}. {hint}".strip())
        if tensor.shape[batch.ndim :].numel() != size:
            wanted = (*batch.batch_size, size)
            raise ArgumentError(f"{key} has shape {tuple(tensor.shape)}, but at the root it must have {wanted}.")
        return tensor.reshape(*self.shape[:2], 1, size).expand(*self.shape, size)

    def per_agent(self, *key: Any, hint: str = "") -> Tensor:
        """A key with one number for each agent, as `[envs, time, agents]`."""
        return self.vectors(*key, size=1, hint=hint)[..., 0]

    def flag(self, *key: str) -> Tensor:
        """A flag of the episode for each agent."""
        return self.steps.flag(*key, size=self.shape[2])

    def is_init(self) -> Tensor:
        """`Steps.is_init` for each agent."""
        return spread(self.steps.is_init(), self.shape[2])

    def already(self, name: str) -> Tensor:
        """An agent's flag before each step. A batch that has it only under `"next"` shows it one step later."""
        if self.steps.has(self.name, name):
            return self.per_agent(self.name, name).bool()
        flags = self.per_agent("next", self.name, name).bool().roll(1, 1) & ~self.steps.starts()
        flags[:, 0] = False
        return flags

    def rewards(self) -> Tensor:
        """The rewards as `[envs, time, agents, k]`, where `k` is 1 unless they are vectors."""
        return self.vectors("next", self.name, "reward", size=None)

    def acting(self, *prefix: str) -> Tensor:
        """The group's `mask`."""
        return self.per_agent(*prefix, self.name, "mask", hint="Turns are read from it: keep use_mask=True.").bool()

    def openings(self) -> Tensor:
        """Where turns open. In a league, only the learner's count."""
        return self.of_learner(self.acting())

    def of_learner(self, flags: Tensor) -> Tensor:
        """`flags`, cleared for the agents that a league's other policies play."""
        learner = (self.name, "league", "learner")
        return flags & self.per_agent(*learner).bool() if self.steps.has(*learner) else flags

    def endings(self) -> tuple[Tensor, Tensor]:
        """Each agent's next `done` and `terminated`.

        TorchRL's transforms cut an episode at the root alone. That ends it for the agents too.
        """
        done = self.per_agent("next", self.name, "done", hint=NOT_COMPACT).bool()
        terminated = self.per_agent("next", self.name, "terminated").bool()
        cut = self.flag("next", "done") & ~done
        return done | cut, terminated | (cut & self.flag("next", "terminated"))

    def own_keys(self, *prefix: str, reserved: set[str]) -> Tensors:
        """The agents' tensors, each `[envs, time, agents, ...]`. None may have a name that the result needs."""
        if not self.steps.has(*prefix, self.name):
            raise ArgumentError(f"The batch has no {(*prefix, self.name)}.")
        tensors = self.steps.leaves(*prefix, self.name)
        if taken := {key[0] for key in tensors} & reserved:
            raise ArgumentError(f"The result has {sorted(taken)} of its own. Rename that in group {self.name!r}.")
        return tensors


def as_key(name: str, key: NestedKey) -> Key:
    """The argument `name` as a flat tuple of strings."""
    flat = unravel_key(key) if isinstance(key, str | tuple) else ()
    if not flat:
        raise ArgumentTypeError(f"{name} must be a string or a tuple of strings, not {key!r}.")
    return (flat,) if isinstance(flat, str) else tuple(flat)


def pick(tensor: Tensor, index: Tensor, dims: int) -> Tensor:
    """The entries at `index`, which counts through the first `dims` dimensions as if they were one."""
    rest = tensor.shape[dims:]
    if rest.numel() == 1 and tensor.dtype not in (torch.uint16, torch.uint32, torch.uint64):
        # A vector has a much faster kernel, though not for those dtypes.
        return tensor.reshape(-1).index_select(0, index).view(-1, *rest)
    entries = tensor.reshape(tensor.shape[:dims].numel(), rest.numel())
    return entries.index_select(0, index).view(len(index), *rest)
