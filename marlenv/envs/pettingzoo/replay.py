"""Snapshots of a PettingZoo env, which is not to be trusted with a copy: its episode is recorded and played again."""

import pickle
import zlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from marlenv._errors import EnvStateError
from marlenv.data.layout import Layout
from marlenv.data.leaves import Array, Key, Role
from marlenv.envs.block import Attributes, own_copy, pickled
from marlenv.envs.pettingzoo.sim import Sim
from marlenv.envs.pettingzoo.wrappers import adapter_of, layers

MAX_ACTION_BYTES = 16 << 20
"""An episode stops being recorded when its actions take this much."""

# Infos may hold the time of day. The others are not the env's own doing.
_UNCHECKED = (Role.INFO, Role.INFO_MASK, Role.ENV_ID, Role.FAILED, Role.EPISODE, Role.ACTION)

_NO_EPISODE = "The env has no episode to save: it was not reset, or was restarted since. Call reset() first."
_NO_SEED = (
    "A PettingZoo env is saved as the seed and the actions of its episode, and this episode has no seed. "
    "Leave out reseed=False, or pass reseed=True, so that every episode gets one."
)
_TOO_LONG = (
    f"The actions of this episode take more than {MAX_ACTION_BYTES >> 20} MiB, so they are no longer recorded and it "
    "cannot be saved. Cut episodes with max_episode_steps=."
)


class Recorder:
    """Resets and steps a sim, and records each episode that has a seed."""

    def __init__(self, sim: Sim, layout: Layout, row: Array, attributes: Attributes) -> None:
        self._sim, self._layout, self._attributes = sim, layout, attributes
        self._actions = [
            (layout.view(key, row, layout.offsets[key]), leaf.kind == "one_hot") for key, leaf in layout.actions.items()
        ]
        self._log: bytearray | None = None  # The actions of each step: leaf after leaf, one-hot ones as indices.
        self._obstacle = _NO_EPISODE  # Why there is no log.
        self._episode: dict[str, Any] = {}

    @property
    def sim(self) -> Sim:
        """The sim that it records."""
        return self._sim

    def reset(self, seed: int | None, options: Any) -> None:
        """Start an episode."""
        self._log, self._obstacle = None, _NO_SEED
        if seed is not None:
            kept = None if options is None else own_copy(options)
            self._episode = {"seed": seed, "options": kept, "settings": {-1: self._attributes.values}, "steps": 0}
            self._log = bytearray()
        self._sim.reset(seed, options)

    def step(self) -> bool:
        """Take one step, and say whether it ended the episode."""
        if (log := self._log) is not None:
            for action, one_hot in self._actions:
                log += (action.argmax(-1) if one_hot else action).tobytes()
            self._episode["steps"] += 1
            if len(log) > MAX_ACTION_BYTES:
                self._log, self._obstacle = None, _TOO_LONG
        return self._sim.step()

    def note_setting(self, name: str) -> None:
        """Record that `set_attr` has just set this attribute."""
        if self._log is not None:
            self._episode["settings"].setdefault(self._episode["steps"], {})[name] = self._attributes.values[name]

    def save(self) -> bytes:
        """The episode so far. Its settings go by the step that they came before, or -1 for the reset."""
        if self._log is None:
            raise EnvStateError(self._obstacle)
        return pickled(self._episode | {"actions": bytes(self._log), "checksums": self._checksums(), "mended": True})

    def replay(self, saved: bytes) -> tuple[int, int]:
        """Play what `save` gave, and refuse to end anywhere else. Returns the episode's seed and its steps so far."""
        episode = pickle.loads(saved)
        try:
            self._play(episode)
        except Exception as error:
            raise _did_not_repeat(f"raised {error!r}") from error
        changed = set() if "mended" in episode else _changed_by_mends(self._sim.env)
        for key, checksum in self._checksums(changed).items():
            if checksum != episode["checksums"].get(key):
                raise _did_not_repeat(f"ended with another {key}")
        return episode["seed"], episode["steps"]

    def _play(self, episode: Mapping[str, Any]) -> None:
        self._attributes.become(episode["settings"][-1])
        self.reset(episode["seed"], episode["options"])
        offset, ended = 0, False
        for step in range(episode["steps"] + 1):
            for name, value in episode["settings"].get(step, {}).items():
                self._attributes.assign(name, value)
                self.note_setting(name)
            if step == episode["steps"]:
                return
            if ended:
                raise EnvStateError(f"The episode was over after {step} of its {episode['steps']} steps.")
            for action, one_hot in self._actions:
                shape = action.shape[: action.ndim - one_hot]
                stored = np.ndarray(shape, action.dtype, episode["actions"], offset)
                action[...] = stored[..., None] == np.arange(action.shape[-1]) if one_hot else stored
                offset += stored.nbytes
            ended = self.step()

    def _checksums(self, without: Collection[Role] = ()) -> dict[Key, int]:
        views = self._layout.views(self._sim.comparable_row())
        unchecked = (*_UNCHECKED, *without)
        checksums = {
            key: zlib.crc32(views[key].data) for key, leaf in self._layout.leaves.items() if leaf.role not in unchecked
        }
        if (adapter := adapter_of(self._sim.env)) is not None:  # It tells of other draws that no agent has seen yet.
            checksums[("np_random",)] = zlib.crc32(adapter.chance())
        return checksums


def last_values(saved: bytes) -> dict[str, Any]:
    """The `set_attr` values at the end of an episode that `Recorder.save` gave."""
    return {name: value for values in pickle.loads(saved)["settings"].values() for name, value in values.items()}


def note_mended(env: Any, roles: Collection[Role]) -> None:
    """Say that a mend changes these parts of `env`'s data. An episode saved without mends is not compared in them."""
    if roles:
        env._changed_by_mend = frozenset(roles)


def _changed_by_mends(env: Any) -> set[Role]:
    return {role for layer in layers(env) for role in getattr(layer, "__dict__", {}).get("_changed_by_mend", ())}


def _did_not_repeat(how: str) -> EnvStateError:
    return EnvStateError(
        f"The snapshot cannot be restored: the same seed, options and actions {how}. So the env depends on something "
        "else, such as a global random generator or a counter that outlives reset; `marlenv check` looks for those. "
        "Call reset() to go on with a new episode."
    )
