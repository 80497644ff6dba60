"""Where each key of a batch lies in one piece of memory."""

from collections.abc import Mapping

from marlenv.layout.layout import Layout, aligned
from marlenv.layout.leaves import Array, Arrays, Key
from marlenv.remote.tensors import Form
from marlenv.tensors.flat import torch_dtype

_ALIGNMENT = 64


class Plan:
    """The keys of a batch, one after the other, each with a row for each of `num_envs`.

    Attributes:
        size: The bytes that they take.
    """

    def __init__(self, forms: Mapping[Key, Form], num_envs: int) -> None:
        self.forms, self._num_envs, self._starts, self.size = forms, num_envs, dict[Key, int](), 0
        for key, form in forms.items():
            self._starts[key] = self.size
            self.size += aligned(form.nbytes * num_envs, _ALIGNMENT)

    def rows(self, memory: Array) -> Arrays:
        """The `[num_envs, nbytes]` bytes of each key."""
        return {
            key: memory[self._starts[key] :][: form.nbytes * self._num_envs].reshape(self._num_envs, form.nbytes)
            for key, form in self.forms.items()
        }


def own_forms(layout: Layout, steps: int) -> dict[Key, Form]:
    """The keys that a batch of so many steps has, whatever its policy writes."""
    outcome = {("next", *key): leaf for key, leaf in (layout.inputs | layout.rewards).items()}
    leaves = layout.inputs | layout.actions | outcome
    return {key: Form(torch_dtype(leaf.dtype), (steps, *leaf.shape)) for key, leaf in leaves.items()}
