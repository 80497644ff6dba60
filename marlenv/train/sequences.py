"""`agent_sequences`: each agent's own turns in order, for recurrent networks."""

from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from marlenv._errors import ArgumentError, require_count
from marlenv._limits import require_room
from marlenv.data.leaves import Array
from marlenv.data.tensors import Tensors, flatten, nest, require_tensordict
from marlenv.data.transfer import download, upload
from marlenv.train.advantages import LOSS_MASK
from marlenv.train.order import ENV, SEED, STEP, require_order
from marlenv.train.steps import GroupSteps, Steps, pick

_PLACE_BYTES = 18  # At each place: the index of its turn, "agent", "filled" and "is_init".
_AGENT, _DONE = ("agent",), ("next", "done")


class _Sorted(NamedTuple):
    """Turns by env, agent and time. `begins` marks those that do not follow the one before in its agent's episode."""

    entries: Tensors
    agent: Tensor
    begins: Tensor


@torch.no_grad()
def agent_sequences(batch: TensorDictBase, group: str | None = None, length: int | None = None) -> TensorDict:
    """Turns as `[sequences, length]`: those that open in a batch, or those that `AgentTransitions` returned.

    A sequence is consecutive turns of one agent in one episode, padded at the end. An agent's
    recurrent state moves only on its own turns, so a network that is run along a sequence, from the
    state at its first place, gives the outputs that were collected. Every turn is there once. In a
    league, only the learner's are. Sequences are ordered by env, agent and time.

    | key | holds | on padding |
    |---|---|---|
    | the agent's own keys, or all of a turn's | their values for that turn | zeros, but `"action_mask"` is True |
    | `"agent"` | its index in the group | the same |
    | `"filled"` | True | False |
    | `"is_init"`, with a last dimension of 1 | whether the turn opens on the first step of its episode | False |

    Args:
        batch: Steps in order, with time as the last dimension. Without a group, turns in the order that they came in.
        group: The group whose turns to take from the steps.
        length: The most turns in a sequence, which must be given. More than that go on in the next one.
    """
    if length is None:
        raise ArgumentError("Give the most turns in a sequence, as in agent_sequences(turns, length=8).")
    length = require_count("length", length)
    turns = _sort_turns(batch) if group is None else _sort_steps(batch, group)
    turn_size = sum(value.shape[1:].numel() * value.element_size() for value in turns.entries.values())
    turn_at, firsts = _arrange(turns.begins, length, turn_size)

    def padded(values: Tensor, padding: int) -> Tensor:
        entries = torch.cat([values, values.new_full((1, *values.shape[1:]), padding)])
        return pick(entries, turn_at.flatten(), 1).view(*turn_at.shape, *values.shape[1:])

    # A masked distribution with no legal action gives NaN, which would spread through the gradients.
    sequences = {
        key: padded(value, "action_mask" in key[: 1 + (key[0] == "next")]) for key, value in turns.entries.items()
    }
    sequences[_AGENT] = turns.agent[firsts, None].repeat(1, length)
    sequences[("filled",)] = turn_at < len(turns.agent)
    if ("advantage",) in sequences:
        sequences.setdefault((LOSS_MASK,), sequences["filled",][..., None].clone())
    return nest(sequences, turn_at.shape, {}, batch.device, [None, "time"])


def _sort_steps(batch: TensorDictBase, group: str) -> _Sorted:
    steps = Steps(batch)
    agents = GroupSteps(steps, group)
    require_order(steps)
    own = agents.own_keys(reserved={"agent", "filled"})
    _, time, size = agents.shape

    env, agent, step = agents.openings().transpose(1, 2).nonzero().T.contiguous()
    step += env * time
    player, episode = env * size + agent, pick(steps.starts().flatten().cumsum(0), step, 1)
    begins = torch.ones_like(player, dtype=torch.bool)
    begins[1:] = (player[1:] != player[:-1]) | (episode[1:] != episode[:-1])
    place = step * size + agent
    entries = {key: pick(value, place, 3) for key, value in own.items()}
    return _Sorted(entries | {("is_init",): pick(steps.is_init(), step, 2)}, agent, begins)


def _sort_turns(turns: TensorDictBase) -> _Sorted:
    require_tensordict(turns, "The turns")
    tensors = flatten(turns)
    if turns.ndim != 1 or not {_AGENT, _DONE, STEP, SEED} <= tensors.keys():
        raise ArgumentError(
            "Without a group, agent_sequences takes the flat turns of AgentTransitions, with their 'agent', "
            "'episode_step', 'episode_seed' and ('next', 'done'). For a batch of steps, name its group too."
        )
    if ("filled",) in tensors:
        raise ArgumentError("The result has ['filled'] of its own. Rename that in the turns.")
    arrays = download({key: tensors[key].flatten() for key in (_AGENT, _DONE, STEP, SEED, ENV) if key in tensors})
    step, seed, done = arrays[STEP], arrays[SEED], arrays[_DONE]
    player = arrays.get(ENV, 0) * (arrays[_AGENT].max(initial=0) + 1) + arrays[_AGENT]

    def neighbours(order: Array) -> tuple[Array, Array]:
        """For each turn but the first: whether the one before leaves its episode going, and whether it is earlier."""
        goes_on = (np.diff(player[order]) == 0) & (np.diff(seed[order]) == 0) & ~done[order[:-1]]
        return goes_on, np.diff(step[order]) > 0

    goes_on, is_later = neighbours(by_episode := np.lexsort((seed, player)))
    if (goes_on & ~is_later & (seed[by_episode[1:]] >= 0)).any():
        raise ArgumentError("An agent's turns are not in order. Pass the turns before shuffling or repeating them.")
    goes_on, is_later = neighbours(order := np.argsort(player, kind="stable"))
    begins = np.append(True, ~(goes_on & is_later))[: len(order)]
    sent = upload({"order": order, "begins": begins}, tensors[STEP].device)
    entries = {key: pick(value, sent["order"], 1) for key, value in tensors.items()}
    entries[("is_init",)] = (entries[STEP] == 0)[:, None]
    return _Sorted(entries, entries.pop(_AGENT), sent["begins"])


def _arrange(begins: Tensor, length: int, turn_size: int) -> tuple[Tensor, Tensor]:
    """Cut sorted turns into sequences.

    Returns the turn at each place, with the count of turns on padding, and each sequence's first turn.
    """
    count = len(begins)
    turn = torch.arange(count, device=begins.device)
    earlier = turn - (turn * begins).cummax(0).values
    firsts = (earlier % min(length, count + 1) == 0).nonzero()[:, 0]
    if begins.is_cpu:
        size = max(len(firsts), 1) * length * (turn_size + _PLACE_BYTES)
        require_room(size, f"{len(firsts):,} sequences of length={length:,}", "Use a smaller length.")
    ends = torch.cat([firsts, firsts.new_full((1,), count)])[1:]
    turn_at = firsts[:, None] + torch.arange(length, device=begins.device)
    return turn_at.masked_fill_(turn_at >= ends[:, None], count), firsts
