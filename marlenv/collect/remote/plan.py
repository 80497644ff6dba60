"""Where each key of a batch lies in shared memory."""

from collections.abc import Mapping, Sequence

from marlenv.collect.remote.tensors import Form
from marlenv.data.layout import Layout, aligned
from marlenv.data.leaves import Array, Arrays, Key
from marlenv.data.tensors import torch_dtype

SMALLEST = 256 << 10
"""Fewer bytes are not worth a mapping, of which a process can have only so many."""

_ALIGNMENT = 64
_MOST_APART = 16  # Each segment that is kept for later batches holds a descriptor.


class Plan:
    """The keys of a batch, each with a row for each of `num_envs`.

    Whoever keeps one key must not keep the memory of the others. So each large key has a segment to itself, and is
    handed out as it lies. The rest lie one after the other in a common segment, from which the parent copies them.

    Attributes:
        size: The bytes that they take.
        apart: The keys that have a segment to themselves.
        sizes: The bytes of each segment, by its key. The common one is under None.
    """

    def __init__(self, forms: Mapping[Key, Form], num_envs: int) -> None:
        self.forms, self._num_envs, self._starts = forms, num_envs, dict[Key, int]()
        largest = sorted(forms, key=lambda key: -forms[key].nbytes)[:_MOST_APART]
        self.apart = {key for key in largest if forms[key].nbytes * num_envs >= SMALLEST}
        self.sizes: dict[Key | None, int] = {}
        for key, form in forms.items():
            self._starts[key] = start = self.sizes.get(self._segment(key), 0)
            self.sizes[self._segment(key)] = start + aligned(max(1, form.nbytes * num_envs), _ALIGNMENT)
        self.size = sum(self.sizes.values())

    def rows(self, segments: Sequence[Array]) -> Arrays:
        """The `[num_envs, nbytes]` bytes of each key, in segments of its `sizes`."""
        memory, rows = dict(zip(self.sizes, segments, strict=True)), {}
        for key, form in self.forms.items():
            own = memory[self._segment(key)][self._starts[key] :][: form.nbytes * self._num_envs]
            rows[key] = own.reshape(self._num_envs, form.nbytes)
        return rows

    def _segment(self, key: Key) -> Key | None:
        return key if key in self.apart else None


def own_forms(layout: Layout, steps: int) -> dict[Key, Form]:
    """The keys that a batch of so many steps has, whatever its policy writes."""
    outcome = {("next", *key): leaf for key, leaf in (layout.inputs | layout.rewards).items()}
    leaves = layout.inputs | layout.actions | outcome
    return {key: Form(torch_dtype(leaf.dtype), (steps, *leaf.shape)) for key, leaf in leaves.items()}
