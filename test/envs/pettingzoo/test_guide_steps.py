"""A turn-based env whose `step` makes the calls that docs/custom_env.md lists, in the order of that list."""

import re

from envs import InTurn
from helpers import ROOT, F, T, flat, returns

from marlenv import PettingZooEnv


class Shootout(InTurn):
    """Each mover knocks out the next player for a point, and the turn goes to whoever is left after that one."""

    def __init__(self):
        super().__init__(agents=("p_0", "p_1", "p_2"))
        self.steps = re.findall(r"^\d\. (.*)", (ROOT / "docs/custom_env.md").read_text(), re.M)

    def step(self, action):
        mover = self.agent_selection
        for line in self.steps:
            if "_was_dead_step(action)" in line and (self.terminations[mover] or self.truncations[mover]):
                self._was_dead_step(action)
                return
            if "`_cumulative_rewards` to 0" in line:
                self._cumulative_rewards[mover] = 0
            if line.startswith("Make the move"):
                self.shoot(mover)
            for method in re.findall(r"`(\w+)\(\)`", line):
                getattr(self, method)()

    def shoot(self, mover):
        standing = [agent for agent in self.agents if not self.terminations[agent]]
        target, self.agent_selection = (standing[(standing.index(mover) + ahead) % len(standing)] for ahead in (1, 2))
        self.rewards[mover], self.rewards[target] = 1, -1
        self.terminations[target], self.terminations[mover] = True, len(standing) == 2


def test_a_player_who_is_knocked_out_finishes_on_that_move():
    data = PettingZooEnv(Shootout).rollout(9)
    assert data["p", "mask"].tolist() == [[T, F, F], [F, F, T]]
    assert data["next", "p", "alive"].tolist() == [[T, F, T], [F, F, F]]
    assert flat(data, "next", "p", "terminated") == [[F, T, F], [T, T, T]]
    assert returns(data, "p") == [0, -1, 1]


class SharedPrize(Shootout):
    """The last shot also pays the player who was knocked out first, in the way that the guide gives."""

    def shoot(self, mover):
        super().shoot(mover)
        if self.terminations[mover]:
            self.rewards["p_1"], self._cumulative_rewards["p_1"] = 5, 0


def test_a_player_who_is_out_can_be_paid():
    assert flat(PettingZooEnv(SharedPrize).rollout(9), "next", "p", "reward") == [[1, -1, 0], [-1, 5, 1]]
