"""Choosing the actions for a policy that writes `"logits"` and no `"action"`."""

import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict.nn import InteractionType
from tensordict.nn.probabilistic import interaction_type

from marlenv._errors import ActionError
from marlenv.collect.driver import Driver
from marlenv.collect.play.agents import AGENTS, ENVS, Call, take_agents
from marlenv.data.chance.sampling import noise_shapes
from marlenv.data.layout import mask_key
from marlenv.data.leaves import Array, Key, under
from marlenv.data.selection import Selection
from marlenv.data.tensors import Tensors, to_array

LOGITS, LOG_PROB = "logits", ("action_log_prob",)

_NO_NOISE = np.empty(0)
_WRITE_ACTIONS = "Let the policy choose, and write 'action' and 'action_log_prob' itself."


class _Part(NamedTuple):
    """One leaf of a group's action.

    Attributes:
        action: Its key within the group, as `logits` is that of its logits. `mask` is a key from the root.
        shape: That of one agent's mask.
        columns: Where its choices find their noise in a draw. Each takes the first of the numbers that a random
            action would.
    """

    action: Key
    logits: Key
    mask: Key
    shape: tuple[int, ...]
    columns: slice
    is_one_hot: bool


class _Agents(NamedTuple):
    """The agents that a policy wrote logits for.

    Attributes:
        name: What errors call the policy.
        shape: Their batch size.
        indices: The index in its group of the agent in each of `envs`. None stands for the whole group in each.
    """

    name: str
    group: str
    shape: tuple[int, ...]
    envs: Array
    indices: Array | None

    def of(self, array: Array, envs: Array) -> Array:
        """Their entries of an array that has one for each agent of the group, in the rows `envs`."""
        return array[envs] if self.indices is None else take_agents(array, envs, self.indices)


class Chooser:
    """Draws legal actions from logits. In a step, all that choose so in an env share one draw from its stream."""

    def __init__(self, driver: Driver) -> None:
        self._driver, layout = driver, driver.layout
        self._parts: dict[str, list[_Part]] = {group: [] for group in layout.groups}
        shapes = noise_shapes(layout)
        ends = itertools.pairwise([0, *itertools.accumulate(map(math.prod, shapes.values()))])
        for (key, shape), (start, end) in zip(shapes.items(), ends, strict=True):
            columns, is_one_hot = slice(start, end, shape[-1]), layout.actions[key].kind == "one_hot"
            self._parts[key[0]].append(
                _Part(key[1:], (LOGITS, *key[2:]), mask_key(key), shape[1:], columns, is_one_hot)
            )
        # Why a group's actions cannot be drawn from logits.
        self._obstacles = {
            key[0]: f"{agent!r} has a joint mask, and parts that are drawn one by one would not keep to it"
            for agent, (key, _) in layout.joint_masks.items()
        } | {
            key[0]: f"{key} is a {'MultiBinary' if leaf.kind == 'binary' else 'Box'}, and marlenv draws only from "
            "Discrete and MultiDiscrete spaces"
            for key, leaf in layout.actions.items()
            if key not in layout.choices
        }

    def for_calls(self, calls: Iterable[Call]) -> list[Call]:
        """Add actions and log-probabilities to what those of a step's calls wrote that gave logits. Returns them."""
        if not (drawn := [call for call in calls if self._leaves_choice(call.group, call.written)]):
            return drawn
        # Only the envs that need a draw take one, so that no env's stream depends on which others step with it.
        needs = np.zeros(self._driver.num_envs, bool)
        for call in drawn:
            needs[call.arrays[ENVS]] = True
        in_all = np.count_nonzero(needs) == len(needs)
        ids = self._driver.everyone.ids if in_all else np.flatnonzero(needs)
        noise = self._noise(ids)
        for call in drawn:
            envs = call.arrays[ENVS]
            agents = _Agents(call.name, call.group, envs.shape, envs, call.arrays[AGENTS])
            call.written |= self._choose(agents, call.written, noise, envs if in_all else ids.searchsorted(envs))
        return drawn

    def for_groups(self, written: Tensors, selection: Selection) -> Tensors:
        """The actions and log-probabilities of the groups that `written` gives logits for, by keys from the root."""
        groups = {group: own for group in self._parts if self._leaves_choice(group, own := under(written, group))}
        if not groups:
            if (LOGITS,) in written and not written.keys() & self._driver.layout.actions.keys():
                raise ActionError(
                    "The policy wrote 'logits' at the root. Write them under a group, as "
                    f"{(next(iter(self._parts)), LOGITS)}, or pass {{group: policy}}."
                )
            return {}
        ids = selection.ids
        chosen: Tensors = {}
        noise, rows = self._noise(ids), np.arange(len(ids))
        for group, own in groups.items():
            agents = _Agents("The policy", group, (*selection.batch_size, self._driver.group_sizes[group]), ids, None)
            chosen |= {(group, *key): value for key, value in self._choose(agents, own, noise, rows).items()}
        return chosen

    def _leaves_choice(self, group: str, written: Tensors) -> bool:
        names = {key[0] for key in written if key}
        return LOGITS in names and "action" not in names and bool(self._parts[group])

    def _noise(self, ids: Array) -> Array | None:
        """The next draw of these envs, or None if the best actions are wanted."""
        return self._driver.pool.sampler.take(ids) if interaction_type() in (InteractionType.RANDOM, None) else None

    def _choose(self, agents: _Agents, written: Tensors, noise: Array | None, rows: Array) -> Tensors:
        """The keys to add to `written`. `rows` says where the agents' envs are in `noise`."""
        driver, group = self._driver, agents.group
        if obstacle := self._obstacles.get(group):
            raise ActionError(f"{agents.name} wrote 'logits' and no 'action', but {obstacle}. {_WRITE_ACTIONS}")
        added: Tensors = {}
        for part in self._parts[group]:
            logits, count = _logits_of(part, agents, written), part.shape[-1]
            values = np.ascontiguousarray(to_array(logits), np.float64).reshape(-1, count)
            legal = np.ascontiguousarray(agents.of(driver.arrays[part.mask], agents.envs)).reshape(-1, count)
            own = _NO_NOISE
            if noise is not None:
                own = agents.of(noise[:, part.columns].reshape(len(noise), driver.group_sizes[group], -1), rows).ravel()
            chosen, log_probs = driver.pool.sampler.choose(values, legal, own)
            if np.count_nonzero(faulty := np.isnan(log_probs)):
                self._require_idle(agents, part, faulty, values, legal)
                log_probs[faulty] = 0
            shape = agents.shape + part.shape[:-1]
            action = chosen.reshape(shape)
            if part.is_one_hot:
                action = (action[..., None] == np.arange(count)).astype(np.int64)
            added[part.action] = torch.from_numpy(action)
            if logits.requires_grad and torch.is_grad_enabled():
                log_prob = _with_graph(logits.reshape(-1, count), legal, chosen, faulty).reshape(shape)
            else:
                dtype = np.float64 if logits.dtype is torch.float64 else np.float32
                log_prob = torch.from_numpy(log_probs.astype(dtype).reshape(shape))
                log_prob = log_prob if logits.is_cpu else log_prob.to(logits.device)
            if len(part.shape) > 1:
                log_prob = log_prob.flatten(len(agents.shape)).sum(-1)
            added[LOG_PROB] = added[LOG_PROB] + log_prob if LOG_PROB in added else log_prob
        return added

    def _require_idle(self, agents: _Agents, part: _Part, faulty: Array, values: Array, legal: Array) -> None:
        """Refuse logits that give no probabilities, unless their agents do not act."""
        driver, group = self._driver, agents.group
        acts = agents.of(driver.arrays[group, "mask"], agents.envs).ravel()
        each = len(faulty) // len(acts)
        if not len(culprits := np.flatnonzero(faulty & acts.repeat(each))):
            return
        row, size = culprits[0], driver.group_sizes[group]
        place: Any = row // each
        place, index = divmod(place, size) if agents.indices is None else (place, agents.indices[place])
        own = values[row][legal[row]]
        if np.isnan(own).any():
            fault = "NaN for a legal action", "Look for NaN in its inputs and its weights."
        elif own.max() > 0:
            fault = "infinity for a legal action", "Look for an overflow. To rule actions out, give them -inf."
        else:
            fault = "-inf for every legal action", "Give at least one of them a finite logit."
        env = f" of env {agents.envs[place] + driver.pool.first_id}" if driver.everyone.batch_size else ""
        raise ActionError(
            f"{agents.name} wrote {part.logits} with {fault[0]} of agent {driver.layout.groups[group][index]!r}{env}. "
            f"{fault[1]}"
        )


def _logits_of(part: _Part, agents: _Agents, written: Tensors) -> torch.Tensor:
    logits, shape = written.get(part.logits), agents.shape + part.shape
    if logits is None or logits.shape != shape or not logits.is_floating_point():
        found = "there is no such key" if logits is None else f"it is {logits.dtype} of shape {tuple(logits.shape)}"
        raise ActionError(
            f"{agents.name} wrote logits and no 'action' for group {agents.group!r}, so {part.logits} must be floats "
            f"of shape {shape}, which is that of {part.mask[1:]}, but {found}."
        )
    return logits


def _with_graph(logits: torch.Tensor, legal: Array, chosen: Array, faulty: Array) -> torch.Tensor:
    """The log-probabilities of the `chosen` values, as torch can differentiate them. The `faulty` rows get 0."""
    illegal, index, idle = (torch.from_numpy(array).to(logits.device) for array in (~legal, chosen, faulty))
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    masked = wide.masked_fill(idle[:, None], 0).masked_fill(illegal, -torch.inf)
    return masked.log_softmax(1).gather(1, index[:, None])[:, 0].masked_fill(idle, 0)
