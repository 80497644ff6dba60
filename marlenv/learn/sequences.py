"""`agent_sequences`: each agent's own turns in order, for recurrent networks."""

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from marlenv._errors import require_count, require_flag
from marlenv._limits import require_room
from marlenv.learn.order import find_witnesses, require_order
from marlenv.learn.steps import GroupSteps, Steps, pick
from marlenv.tensors.flat import nest

_PLACE_BYTES = 18  # At each place: the index of its turn, "agent", "filled" and "is_init".


@torch.no_grad()
def agent_sequences(batch: TensorDictBase, group: str, length: int, *, check_order: bool = True) -> TensorDict:
    """The turns that open in a batch, as `[sequences, length]`.

    A sequence is consecutive turns of one agent in one episode, padded at the end. An agent's
    recurrent state moves only on its own turns, so a network that is run along a sequence, from the
    state at its first place, gives the outputs that were collected. Every turn is there once. In a
    league, only the learner's are. Sequences are ordered by env, agent and time.

    | key | holds | on padding |
    |---|---|---|
    | the agent's own keys | their values on the step that opens the turn | zeros, but `"action_mask"` is True |
    | `"agent"` | its index in the group | the same |
    | `"filled"` | True | False |
    | `"is_init"`, with a last dimension of 1 | whether that step is the first of its episode | False |

    Args:
        batch: Steps in order, with time as the last dimension.
        group: The group whose turns to take.
        length: The most turns in a sequence. More than that go on in the next one.
        check_order: If False, observations are not compared to check the order of the steps, so you may change them.
    """
    length = require_count("length", length)
    steps = Steps(batch)
    agents = GroupSteps(steps, group)
    require_order(steps, find_witnesses(steps, group, require_flag("check_order", check_order)))
    own = agents.own_keys(reserved={"agent", "filled"})
    _, time, size = agents.shape

    env, agent, step = agents.openings().transpose(1, 2).nonzero().T.contiguous()
    step += env * time
    episode = pick(steps.starts().flatten().cumsum(0), step, 1)
    turn_size = sum(value.shape[3:].numel() * value.element_size() for value in own.values())
    turn_at, firsts = _arrange(env * size + agent, episode, length, turn_size)

    def padded(turns: Tensor, padding: int = 0) -> Tensor:
        entries = torch.cat([turns, turns.new_full((1, *turns.shape[1:]), padding)])
        return pick(entries, turn_at.flatten(), 1).view(*turn_at.shape, *turns.shape[1:])

    place = step * size + agent
    # A masked distribution with no legal action gives NaN, which would spread through the gradients.
    sequences = {key: padded(pick(value, place, 3), key[0] == "action_mask") for key, value in own.items()}
    sequences[("is_init",)] = padded(pick(steps.flag("is_init"), step, 2))
    sequences[("agent",)] = agent[firsts, None].repeat(1, length)
    sequences[("filled",)] = turn_at < len(step)
    return nest(sequences, turn_at.shape, {}, batch.device, [None, "time"])


def _arrange(player: Tensor, episode: Tensor, length: int, turn_size: int) -> tuple[Tensor, Tensor]:
    """Cut turns, which are sorted by player and time, into sequences.

    Returns the turn at each place, with the count of turns on padding, and each sequence's first turn.
    """
    count = len(player)
    turn = torch.arange(count, device=player.device)
    begins = torch.ones_like(player, dtype=torch.bool)
    begins[1:] = (player[1:] != player[:-1]) | (episode[1:] != episode[:-1])
    earlier = turn - (turn * begins).cummax(0).values
    firsts = (earlier % min(length, count + 1) == 0).nonzero()[:, 0]
    if player.is_cpu:
        size = max(len(firsts), 1) * length * (turn_size + _PLACE_BYTES)
        require_room(size, f"{len(firsts):,} sequences of length={length:,}", "Use a smaller length.")
    ends = torch.cat([firsts, firsts.new_full((1,), count)])[1:]
    turn_at = firsts[:, None] + torch.arange(length, device=player.device)
    return turn_at.masked_fill_(turn_at >= ends[:, None], count), firsts
