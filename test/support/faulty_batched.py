"""Batched races that each have one fault, or one difference from `PlainRace`, for `marlenv check` to find."""

import numpy as np
from batched_envs import RUNNERS, SQUARE, PlainRace, Race
from gymnasium import spaces

from marlenv import BatchedEnv


class ResetsEveryone(Race):
    def reset(self, ids, options):
        super().reset(ids, options)
        self.action_mask[:] = True


class StepsEveryone(Race):
    def step(self, ids):
        super().step(np.arange(self.num_envs))


class PaysByRank(Race):
    def step(self, ids):
        super().step(ids)
        self.reward[ids] *= self.squares[ids].max()


class SortsIds(Race):
    def step(self, ids):
        super().step(ids)
        self.observation["square"][np.sort(ids), :, 0] = self.squares[ids]


class SharesAGenerator(Race):
    def __init__(self):
        super().__init__()
        self.wind = np.random.default_rng(0)

    def step(self, ids):
        super().step(ids)
        self.reward[ids] *= self.wind.random((len(ids), 1))


class UsesNumpysGenerator(Race):
    def step(self, ids):
        super().step(ids)
        self.reward[ids] *= np.random.random()


class HidesAToll(Race):
    def reset(self, ids, options):
        super().reset(ids, options)
        self.toll = getattr(self, "toll", np.zeros(self.num_envs))
        self.toll[ids] = self.random(ids)

    def step(self, ids):
        super().step(ids)
        self.reward[ids] *= self.toll[ids, None]


class NeverGoesBack(Race):
    def reset(self, ids, options):
        reached = self.squares[ids] // 2
        super().reset(ids, options)
        self.squares[ids] += reached


class HalvesSquares(Race):
    def step(self, ids):
        super().step(ids)
        self.squares[:, 0][ids] = self.squares[ids, 0] + 0.5


class Overshoots(Race):
    def step(self, ids):
        super().step(ids)
        self.observation["square"][ids] += 1


class PaysLate(Race):
    def step(self, ids):
        super().step(ids)
        self.reward[ids] = -1


class SwapsEnvsAndAgents(Race):
    def step(self, ids):
        super().step(ids)
        self.reward[ids] = self.reward[ids].T


class Stated(Race):
    def __init__(self):
        declared = {"arrays": {"squares": np.zeros(2, int)}, "info_spaces": {"sprinted_home": bool}}
        BatchedEnv.__init__(self, RUNNERS, SQUARE, spaces.Discrete(3), state_space=spaces.Box(0, 10, ()), **declared)

    def step(self, ids):
        super().step(ids)
        self.state[ids] = self.squares[ids].sum(-1)


class KeepsScratch(Race):
    """This is sound: nothing that it keeps outside its arrays lasts from one call to the next."""

    def step(self, ids):
        self.scratch = {self.squares[ids].max(): self.squares[ids] * 0.5}
        self.squares += 0
        super().step(ids)


class Fines(Race):
    """runner_1 pays `fine` more for a sprint."""

    def __init__(self, fine=0.5):
        super().__init__()
        self.fine = fine

    def step(self, ids):
        super().step(ids)
        self.reward[ids, 1] -= self.fine * (self.action[ids, 1] == 2)


def rounds():
    return Fines(1e-6)


def without_infos():
    class Silent(PlainRace):
        def step(self, actions):
            return *super().step(actions)[:4], {}

    return Silent()


class SkipsADraw(Race):
    """Its first episodes are right, and the later ones start from other draws."""

    def step(self, ids):
        super().step(ids)
        self.random(ids[self.terminated[ids].all(-1)])
