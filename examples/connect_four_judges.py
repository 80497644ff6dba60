"""Two fixed players of Connect Four, by which the examples judge what they have trained."""

import functools

import torch

ROWS, COLUMNS = 6, 7
# A board is held as bits, seven for each column, from the bottom up.
BITS = 1 << (7 * torch.arange(COLUMNS) + torch.arange(ROWS).flip(0)[:, None])


def has_four(bits):
    pairs = [(bits & bits >> shift, shift) for shift in (1, 6, 7, 8)]
    return functools.reduce(torch.bitwise_or, [pair & pair >> 2 * shift for pair, shift in pairs]) != 0


def drops(mine, theirs):
    """The square that a piece would land on in each column, or 0 where it is full."""
    return ((mine | theirs)[..., None] + BITS[-1]) & BITS.sum(0)


def outcomes(mine, theirs, depth):
    """For each column, positive if it wins within `depth` moves and negative if it loses. Sooner counts for more."""
    drop = drops(mine, theirs)
    after, result = mine[..., None] | drop, torch.zeros_like(drop)
    if depth > 1:
        result = -outcomes(theirs[..., None].expand_as(after), after, depth - 1).amax(-1)
        result[result == 99] = 0  # The board is full.
    return result.masked_fill(has_four(after), depth).masked_fill(drop == 0, -99)


def best_by(rate):
    def policy(players):
        mine, theirs = (players["observation", "observation"] * BITS[..., None]).sum((1, 2)).unbind(-1)
        ratings = rate(mine, theirs) + torch.rand(len(players), COLUMNS) / 2
        return players.set("action", ratings.masked_fill(~players["action_mask"], -torch.inf).argmax(-1))

    return policy


JUDGES = {
    "win or block": best_by(lambda mine, theirs: 2 * outcomes(mine, theirs, 1) + outcomes(theirs, mine, 1)),
    "depth 4": best_by(lambda mine, theirs: outcomes(mine, theirs, 4)),
}
