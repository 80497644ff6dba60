"""Whether steps follow one another, as `"episode_step"`, `"episode_seed"`, `"env_id"` and `"traj_ids"` say."""

from dataclasses import dataclass

import numpy as np

from marlenv._errors import ArgumentError
from marlenv.data.leaves import Array, Key
from marlenv.data.tensors import Tensors
from marlenv.data.transfer import download
from marlenv.train.steps import Steps

STEP, SEED, ENV, TRAJECTORY = ("episode_step",), ("episode_seed",), ("env_id",), ("collector", "traj_ids")
_NEXT_STEP, _FILLED, _DONE, _IS_INIT = ("next", *STEP), ("filled",), ("next", "done"), ("is_init",)


@dataclass(frozen=True)
class Order:
    """Where each step of a batch belongs. The arrays are `[envs, time]`, on the CPU.

    Attributes:
        found: Those of the four keys that the batch has.
        is_init: The step comes straight after a reset.
        done: The step ends its episode.
        real: The step is no padding.
        is_known: The batch has the two keys that every env writes. Otherwise it is taken as it is.
    """

    found: dict[Key, Array]
    is_init: Array
    done: Array
    real: Array
    is_known: bool

    @classmethod
    def read(cls, steps: Steps, also: Tensors | None = None) -> tuple["Order", dict[Key, Array]]:
        """Refuse a batch with a break inside an episode. `also` comes to the CPU in the same wait for a device."""
        keys = [key for key in (STEP, SEED, ENV, TRAJECTORY, _NEXT_STEP, _FILLED, _DONE) if steps.has(*key)]
        tensors = {key: steps.get(*key) for key in keys} | {_IS_INIT: steps.is_init()}
        arrays = download(tensors | (also or {}))
        own = {key: arrays.pop(key).reshape(steps.shape) for key in tensors}
        found: dict[Key, Array] = {key: own[key] for key in (STEP, SEED, ENV, TRAJECTORY) if key in own}
        done = own[_DONE].astype(bool, copy=False) if _DONE in own else np.zeros(steps.shape, bool)
        expected, real = dict(found), np.ones(steps.shape, bool)
        if STEP in found:
            expected[STEP] = own[_NEXT_STEP] if _NEXT_STEP in own else found[STEP] + 1
            real = (expected[STEP] != 0) | done  # Padding is zeros, and no step leads to step 0.
        if _FILLED in own:
            real = own[_FILLED].astype(bool, copy=False)
        order = cls(found, own[_IS_INIT], done, real, STEP in found and SEED in found)
        if order.is_known:
            order._refuse_breaks(steps, expected)
        return order, arrays

    def has_cuts(self) -> bool:
        """Whether a reset follows a step that did not end its episode, as where rollouts were joined."""
        return bool((self.is_init[:, 1:] & self.real[:, :-1] & ~self.done[:, :-1]).any())

    def is_whole_episodes(self) -> bool:
        """Whether every episode of the batch begins and ends in it."""
        goes_on = self.real & ~self.done
        follows = self.real[:, 1:] & ~self.is_init[:, 1:]
        begins = self.is_init[:, 0] | ~self.real[:, 0]
        return bool(begins.all() and not goes_on[:, -1].any() and np.array_equal(goes_on[:, :-1], follows))

    def _refuse_breaks(self, steps: Steps, expected: dict[Key, Array]) -> None:
        """`expected` is what each key must hold on the following step of the episode."""
        joined = self.real[:, 1:] & ~self.is_init[:, 1:]
        faults = {key: differs(key, expected[key][:, :-1], found[:, 1:]) for key, found in self.found.items()}
        faults[STEP] |= self.done[:, :-1]
        for key, fault in faults.items():
            if (broken := fault & joined).any():
                row, step = np.argwhere(broken)[0]
                before, after = self.found[key][row, step : step + 2]
                raise ArgumentError(
                    f"Step {step + 1} of the batch does not go on from step {step}: {key[-1]!r} goes from {before} to "
                    f"{after}. The last dimension of {list(steps.batch.batch_size)} must be time, in order and with "
                    "no step left out. Pass the batch before flattening, shuffling or transposing it."
                )


def differs(key: Key, expected: Array, found: Array) -> Array:
    """Where `key` shows that a step is not the expected one. A game that is given other chance loses its seed."""
    other: Array = expected != found
    return other & (found != -1) if key == SEED else other


def require_order(steps: Steps, also: Tensors | None = None) -> dict[Key, Array]:
    """Refuse a batch with a break inside an episode, and return `also` on the CPU. A meta device holds no data."""
    return {} if steps.device.type == "meta" else Order.read(steps, also)[1]
