"""Which policy plays which team in the games of a tournament."""

import itertools
import math

import numpy as np

Lineup = tuple[int, ...]
"""The policy of each team."""

_ENOUGH_LINEUPS = 120  # All those of five policies. Each starts the envs afresh, so beyond this they are repeated.


def schedule(policies: int, teams: int, episodes: int) -> tuple[list[Lineup], int]:
    """The lineups, and the games that each must play for every two policies to meet in at least `episodes`.

    Every policy has each team equally often, and any two meet as often with their teams exchanged.
    """
    if teams == 2:
        return list(itertools.permutations(range(policies), 2)), episodes // 2
    generator, lineups = np.random.default_rng(0), set[Lineup]()
    enough = min(_ENOUGH_LINEUPS, _count_lineups(policies, teams))
    meetings = np.zeros(policies - 1, np.intp)  # Of policy 0 with each other. By symmetry, all pairs have one of these.
    while not meetings.all() or (meetings.min() < episodes and len(lineups) < enough):
        order = generator.permutation(policies)
        if policies > teams:  # Not all can play, so the pair that has met least comes first.
            order = order[np.argsort(~np.isin(order, [0, int(meetings.argmin()) + 1]), kind="stable")]
        for lineup in _family(generator.permutation(np.resize(order, teams)).tolist(), policies) - lineups:
            lineups.add(lineup)
            if 0 in lineup:
                meetings[[other - 1 for other in set(lineup) if other]] += 1
    return sorted(lineups), -(-episodes // int(meetings.min()))


def _family(lineup: list[int], policies: int) -> set[Lineup]:
    """What a lineup becomes as the policies, standing in a ring, are turned and mirrored, and the teams shift.

    The turns treat all policies alike, and for any two there is a mirror that exchanges them. The shifts give each
    policy every team against the same others, so that no team's advantage shows in a return.
    """
    shifts = [lineup[start:] + lineup[:start] for start in range(len(lineup))]
    moves = itertools.product(shifts, range(policies), (1, -1))
    return {tuple((turn + sign * one) % policies for one in shifted) for shifted, turn, sign in moves}


def _count_lineups(policies: int, teams: int) -> int:
    """How many lineups share out the teams as evenly as can be."""
    each, more = divmod(teams, policies)
    orders: int = math.factorial(teams) // (math.factorial(each) ** policies * (each + 1) ** more)
    return math.comb(policies, more) * orders
