"""Where each key of a batch lies in one piece of memory."""

from collections.abc import Mapping

import numpy as np
import torch

from marlenv.layout.layout import Layout
from marlenv.layout.leaves import Array, Arrays, Key
from marlenv.remote.tensors import Form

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
            self.size += -(-form.nbytes * num_envs // _ALIGNMENT) * _ALIGNMENT

    def rows(self, memory: Array) -> Arrays:
        """The `[num_envs, nbytes]` bytes of each key."""
        return {
            key: memory[self._starts[key] :][: form.nbytes * self._num_envs].reshape(self._num_envs, form.nbytes)
            for key, form in self.forms.items()
        }


def own_forms(layout: Layout, steps: int) -> dict[Key, Form]:
    """The keys that a batch of so many steps has, whatever its policy writes."""
    leaves = (
        layout.inputs
        | layout.actions
        | {("next", *key): leaf for key, leaf in (layout.inputs | layout.rewards).items()}
    )
    return {
        key: Form(torch.from_numpy(np.empty(0, leaf.dtype)).dtype, (steps, *leaf.shape)) for key, leaf in leaves.items()
    }
