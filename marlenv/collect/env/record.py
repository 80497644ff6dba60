"""The record of one episode, agent by agent, so that an env with other layout options can play it and be compared."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from marlenv._errors import ArgumentError
from marlenv.data.chance.seeds import NO_SEED
from marlenv.data.groups import Groups, make_groups
from marlenv.data.layout import EPISODE_SEED, EPISODE_STEP, Layout
from marlenv.data.leaves import Array, Arrays, Key, Role, corner, under
from marlenv.data.options import Agent, MarlGroupMapType
from marlenv.data.tensors import flatten, require_tensordict, to_array

TOLERANCE = 1e-5
"""How far a twin's floats may be from its task's."""

_NEXT = "next"
# Infos may hold the time of day. The other roles are not the env's own doing.
_COMPARED = (Role.ENDING, Role.ALIVE, Role.ACTS, Role.REWARD, Role.OBSERVATION, Role.LEGAL, Role.STATE)
_FROM_WHOLE = "WholeEpisodes cuts batches into episodes."


class Record:
    """A copy of an episode's steps, fitted to `layout`. Steps that cannot be played there are refused.

    Attributes:
        seed: That of the episode's reset.
        length: The number of steps, without padding.
        actions: Each action leaf of the layout, as `[length, n, ...]`.
    """

    def __init__(self, steps: TensorDictBase, layout: Layout) -> None:
        self._layout, arrays = layout, _unpadded(steps)
        self.seed, self.length = _seed_of(arrays), len(arrays[EPISODE_STEP])
        places = {
            agent: (group, index)
            for group, members in _groups_of(arrays, layout).items()
            for index, agent in enumerate(members)
        }
        self._inputs, self._outcomes = (_by_agent(part, places) for part in (arrays, under(arrays, _NEXT)))
        self.actions = {key: self._action(key) for key in layout.actions}
        self._shows_all = layout.env_spec.parallel or (layout.options.observe == "all" and self._shows_waiting())

    def differences(self, frame: Arrays, taken: int) -> Iterator[str]:
        """How the env's frame after so many steps differs from the record, in the keys that both have."""
        sources = [(self._outcomes, taken - 1)] * (taken > 0) + [(self._inputs, taken)] * (taken < self.length)
        for key, leaf in [entry for role in _COMPARED for entry in self._layout.with_role(role).items()]:
            owners: Any = [(..., None)] if leaf.group is None else enumerate(self._layout.groups[leaf.group])
            for index, agent in owners:
                name, shown = key[leaf.group is not None :], frame[key][index]
                for recorded in [source[agent][name][step] for source, step in sources if name in source[agent]]:
                    is_view = leaf.role in (Role.OBSERVATION, Role.LEGAL)
                    if is_view and not self._both_show(frame, key[0], index, shown, recorded):
                        continue
                    if difference := _difference(shown, recorded):
                        whose = "" if agent is None else f" of {agent!r}"
                        yield f"{name if name[1:] else name[0]!r}{whose} {difference}"

    def _both_show(self, frame: Arrays, group: str, index: Any, shown: Array, recorded: Array) -> bool:
        """Whether to compare an agent's view. With `observe="acting"`, that of one who waits is zeros or an old one."""
        if self._shows_all or frame[group, "mask"][index]:
            return True
        return bool(shown.any() and recorded.any() and not frame[group, "truncated"][index].any())

    def _shows_waiting(self) -> bool:
        """Whether an input shows two live agents' observations, which `observe="acting"` never does."""
        count = np.zeros(self.length, np.intp)
        for agent in self._layout.env_spec.agents:
            own = self._inputs[agent]
            seen = [leaf.reshape(self.length, -1).any(1) for leaf in under(own, "observation").values()]
            count += np.any(seen, 0) & own.get(("alive",), False)
        return bool((count > 1).any())

    def _action(self, key: Key) -> Array:
        layout, choices = self._layout, self._layout.choices.get(key)
        shape = layout.actions[key].shape if choices is None else choices.shape[:-1]
        actions = np.zeros((self.length, *shape), layout.actions[key].dtype)
        for index, agent in enumerate(layout.groups[key[0]]):
            space = layout.env_spec.action_spaces[agent]
            own, given = layout.describe(space, "action space")[key[2:]].shape, self._inputs[agent].get(key[1:])
            if given is not None and choices is not None and given.ndim == len(own) + 2:
                given = given.argmax(-1)  # It is one-hot.
            if given is None or given.ndim != len(own) + 1 or any(np.greater(own, given.shape[1:])):
                raise ArgumentError(
                    f"The steps hold no actions of {agent!r} that fit its space, {space}. "
                    "Build this env with the task and the arguments that the episode was played with."
                )
            with np.errstate(invalid="ignore"):  # The action of an agent that does not act may be anything.
                actions[:, index][:, *corner(own)] = given[:, *corner(own)]
        if choices is None or layout.options.categorical_actions:
            return actions
        return np.equal(actions[..., None], np.arange(choices.shape[-1])).astype(np.int64)


def _unpadded(steps: TensorDictBase) -> Arrays:
    """A copy of every tensor, as `[length, ...]`."""
    require_tensordict(steps, "The argument of replay")
    if not steps.ndim or steps.batch_size[:-1].numel() != 1:
        raise ArgumentError(
            f"replay takes one episode's steps, with batch size [steps], but these have {list(steps.batch_size)}. "
            "Of several envs or episodes, choose one, as in data[0]."
        )
    first = (0,) * (steps.ndim - 1)
    arrays = {key: to_array(tensor)[first] for key, tensor in flatten(steps, strict=False).items()}
    filled = arrays.get(("filled",), np.ones(steps.shape[-1])).astype(bool).ravel()
    if not filled.any():
        raise ArgumentError("There are no steps to replay.")
    return {key: array[filled] for key, array in arrays.items()}


def _seed_of(arrays: Arrays) -> int:
    """The seed of steps that are one episode's, from its first."""
    if EPISODE_SEED not in arrays or EPISODE_STEP not in arrays:
        raise ArgumentError(
            "The steps have no 'episode_seed' or no 'episode_step', so their episode cannot be started again. "
            "Pass the steps of a rollout or a Collector, with those keys."
        )
    if ("agent",) in arrays:
        raise ArgumentError("These are turns, which cannot be replayed. Pass the steps of a rollout or a Collector.")
    seeds, counts = arrays[EPISODE_SEED], arrays[EPISODE_STEP]
    if counts[0]:
        raise ArgumentError(f"The steps do not start an episode: the first is its step {counts[0]}. {_FROM_WHOLE}")
    if len(breaks := np.flatnonzero((counts != np.arange(len(counts))) | (seeds != seeds[0]) & (seeds != NO_SEED))):
        raise ArgumentError(
            f"The steps are not those of one episode in order: step {breaks[0]} does not follow the one before it. "
            f"Pass steps[:{breaks[0]}]. {_FROM_WHOLE}"
        )
    if (seeds == NO_SEED).any():
        raise ArgumentError(
            "The episode has no seed ('episode_seed' is -1), so it cannot be played again. Record it in an env that "
            "was built without reseed=False, and give its game no other chance with restore(seed=)."
        )
    return int(seeds[0])


def _groups_of(arrays: Arrays, layout: Layout) -> Groups:
    """The agents in the record's groups. Steps do not name them, so each group is this env's or a standard one."""
    agents = layout.env_spec.agents
    sizes = {key[0]: one.shape[1] for key, one in arrays.items() if key[1:2] == ("action",) and one.ndim > 1}
    maps = [layout.groups]
    for kind in (None, *MarlGroupMapType):
        with contextlib.suppress(ArgumentError):  # These agents' names do not allow that map.
            maps.append(make_groups(agents, kind, lambda members: True))
    known = {(name, len(members)): members for groups in reversed(maps) for name, members in groups.items()}
    found = {name: known[name, size] for name, size in sizes.items() if (name, size) in known}
    if Counter(agent for members in found.values() for agent in members) != Counter(agents):
        raise ArgumentError(
            f"The steps have actions for groups of the sizes {sizes}, but this env's groups are {layout.groups}. "
            "Build it with the task, the arguments and the group_map= that the episode was played with."
        )
    return found


def _by_agent(arrays: Arrays, places: dict[Agent, tuple[str, int]]) -> dict[Agent, Arrays]:
    """Each agent's `[length, ...]` arrays by their keys within its group. Those of the root are under None."""
    own = {
        agent: {key: one[:, index] for key, one in under(arrays, group).items() if one.shape[1:2] > (index,)}
        for agent, (group, index) in places.items()
    }
    return own | {None: arrays}


def _difference(shown: Array, recorded: Array) -> str | None:
    """The first difference, outside the padding that only one of the two has."""
    if shown.ndim != recorded.ndim:
        return f"has shape {shown.shape} here, and {recorded.shape} in the record"
    common = corner(tuple(map(min, shown.shape, recorded.shape)))
    shown, recorded = np.asarray(shown)[common], np.asarray(recorded)[common]
    apart = shown != recorded
    if shown.dtype.kind == "f" and apart.any():
        apart = ~np.isclose(shown, recorded, rtol=TOLERANCE, atol=TOLERANCE, equal_nan=True)
    if not apart.any():
        return None
    place = np.argwhere(apart)[0].tolist()
    return (
        f"{f'at {place} ' if apart.size > 1 else ''}is {shown[*place]!s} here, and {recorded[*place]!s} in the record"
    )
