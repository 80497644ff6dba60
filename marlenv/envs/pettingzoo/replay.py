"""What a sim's log gives: the actions that led to an error, and snapshots, since no copy of an env can be trusted."""

import itertools
import pickle
import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from marlenv import migrate
from marlenv._errors import EnvStateError
from marlenv.data.accessors import make_reader
from marlenv.data.leaves import Array, Key, Role, under
from marlenv.data.options import Agent
from marlenv.envs.block import Attributes, pickled
from marlenv.envs.pettingzoo.sim import MAX_ACTION_BYTES, EpisodeLog, Sim
from marlenv.envs.pettingzoo.wrappers import adapter_of, layers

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


def save(sim: Sim) -> bytes:
    """The sim's episode so far, with checksums of the frame that it has reached."""
    log = sim.log
    if log.actions is None:
        raise EnvStateError(_TOO_LONG if log.seed is not None else _NO_SEED if log.is_begun else _NO_EPISODE)
    episode = {"seed": log.seed, "options": log.options, "settings": log.settings, "steps": log.steps}
    return pickled(episode | {"actions": bytes(log.actions), "checksums": _checksums(sim), "mended": True})


def replay(sim: Sim, attributes: Attributes, saved: bytes) -> tuple[int, int]:
    """Play what `save` gave, and refuse to end anywhere else. Returns the episode's seed and its steps so far."""
    episode = pickle.loads(saved)
    try:
        _play(sim, attributes, episode)
    except Exception as error:
        raise _did_not_repeat(f"raised {error!r}") from error
    for key, checksum in _checksums(sim, migrate.changed_by_mends(episode, layers(sim.env))).items():
        if checksum != episode["checksums"].get(key):
            raise _did_not_repeat(f"ended with another {key}")
    return episode["seed"], episode["steps"]


def sent_actions(sim: Sim) -> list[dict[Agent, Any]] | None:
    """`{agent: action}` for each step of the sim's episode, as the env got them. None if they are not logged."""
    if sim.log.actions is None:
        return None
    layout, asked = sim.layout, iter(sim.log.asked)
    row = {
        key: np.zeros(_logged_shape(*leaf), leaf[0].dtype)
        for key, leaf in zip(layout.actions, sim.actions, strict=True)
    }
    readers = {}
    for group, members in layout.groups.items():
        for index, agent in enumerate(members):
            views = {path: array[index, ...] for path, array in under(row, group, "action").items()}
            readers[agent] = make_reader(layout.env_spec.action_spaces[agent], views)
    sent, logged = [], _logged_leaves(sim, bytes(sim.log.actions))
    for _ in range(sim.log.steps):
        for array in row.values():
            array[...] = next(logged)
        sent.append({agent: readers[agent]() for agent in iter(asked.__next__, None)})
    return sent


def _logged_shape(action: Array, one_hot: bool) -> tuple[int, ...]:
    return action.shape[: action.ndim - one_hot]


def _logged_leaves(sim: Sim, actions: bytes) -> Iterator[Array]:
    """The action leaves in a log, step after step."""
    offset = 0
    for action, one_hot in itertools.cycle(sim.actions):
        stored = np.ndarray(_logged_shape(action, one_hot), action.dtype, actions, offset)
        offset += stored.nbytes
        yield stored


def _play(sim: Sim, attributes: Attributes, episode: Mapping[str, Any]) -> None:
    sim.log = EpisodeLog({-1: episode["settings"][-1]})
    attributes.assign_only(episode["settings"][-1])
    sim.reset(episode["seed"], episode["options"])
    logged, ended = _logged_leaves(sim, episode["actions"]), False
    for step in range(episode["steps"] + 1):
        for name, value in episode["settings"].get(step, {}).items():
            attributes.assign(name, value)
            sim.log.note_setting(name, value)
        if step == episode["steps"]:
            return
        if ended:
            raise EnvStateError(f"The episode was over after {step} of its {episode['steps']} steps.")
        for action, one_hot in sim.actions:
            stored = next(logged)
            action[...] = stored[..., None] == np.arange(action.shape[-1]) if one_hot else stored
        ended = sim.step()


def _checksums(sim: Sim, without: Collection[Role] = ()) -> dict[Key, int]:
    views, unchecked = sim.layout.views(sim.comparable_row()), (*_UNCHECKED, *without)
    checksums = {
        key: zlib.crc32(views[key].data) for key, leaf in sim.layout.leaves.items() if leaf.role not in unchecked
    }
    if (adapter := adapter_of(sim.env)) is not None:  # It tells of other draws that no agent has seen yet.
        checksums[("np_random",)] = zlib.crc32(adapter.chance())
    return checksums


def _did_not_repeat(how: str) -> EnvStateError:
    return EnvStateError(
        f"The snapshot cannot be restored: the same seed, options and actions {how}. So the env has been changed, or "
        "it depends on something else, such as a global random generator or a counter that outlives reset; "
        "`marlenv check` looks for those. Call reset() to go on with a new episode."
    )
