"""What the docs promise of one env. Nothing here comes from marlenv.

An `Env` never changes. Its methods return the env as it is afterwards, and those that are given what marlenv showed
raise `Mismatch` if this env could not have shown it.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

LEARNER = 0
FRESH = "a seed that repeats no earlier episode"
UNKNOWN = "any seed or none"


class Mismatch(AssertionError):
    pass


def expect(what, expected, shown):
    if expected != shown:
        raise Mismatch(f"{what} should be {expected}, but is {shown}")


class Frame(NamedTuple):
    """An observation, which is the whole game too. None stands for a field that the model cannot know."""

    time: int | None = None
    deal: int | None = None  # The one draw that a reset makes from the env's generator.
    level: int | None = None  # From the reset's options.
    trail: int | None = None  # A checksum of the actions and settings of all steps.
    bonus: int | None = None
    handicap: int | None = None
    first: int | None = None  # The last actions, with 0 for an agent that did not act.
    second: int | None = None
    out: int | None = None  # The time at which the second agent finished, or 0.
    turns: int | None = None  # Whether the agents take turns.

    @property
    def is_over(self):
        return self.time is not None and (self.time == 5 or (self.time >= 2 and self.trail % 4 == 0))

    @property
    def alive(self):
        return not self.is_over, not self.is_over and not self.out

    @property
    def acting(self):
        return tuple(
            alive and bool(self.out or not self.turns or self.time % 2 == agent)
            for agent, alive in enumerate(self.alive)
        )

    @property
    def seeing(self):
        """Who observes it. An agent that finished on an earlier step has zeros."""
        return True, self.out in (0, self.time)

    @property
    def terminated(self):
        return False, bool(self.out)

    @property
    def rewards(self):
        """Of the step that led to it."""
        return self.time, 10 + self.time if self.seeing[1] else 50 * self.is_over

    @property
    def returns(self):
        """Of the episode that it ends."""
        last = self.out or self.time
        return sum(range(self.time + 1)), 10 * last + sum(range(last + 1)) + 50 * (last < self.time)

    @property
    def moves(self):
        """How often each agent has acted."""
        shared = self.out or self.time
        second = shared // 2 if self.turns else shared
        return self.time - second * self.turns, second

    @property
    def note(self):
        """The info that has no place in the tensors."""
        return f"{self.deal} at {self.time}"

    def matching(self, shown):
        known = Frame(*(theirs if ours is None else ours for ours, theirs in zip(self, shown, strict=True)))
        expect("The observation", known, shown)
        return shown


UNSEEN = Frame()
"""Where a call that was broken off may have left a game."""


class Step(NamedTuple):
    """What the data says of one step of one env. A step by hand has no `before` and no `lineup`."""

    before: Frame | None
    lineup: tuple | None
    actions: tuple
    after: Frame
    rewards: tuple
    done: bool
    failed: bool


class Stream(NamedTuple):
    """A place in a stream of chance, named by the user's seed or by the moment at which marlenv chose one."""

    name: object
    position: int = 0

    def advanced(self):
        return Stream(self.name, self.position + 1)


class Game(NamedTuple):
    """What a snapshot holds of one env."""

    frame: Frame
    deals: Stream
    bonus: int
    handicap: int


@dataclass
class Chance:
    """What each place in each stream gave when it was first seen. It must give the same after a restore or a load.

    This way the model need not know how marlenv derives seeds, or draws actions and lineups.
    """

    reseed: bool
    known: dict = field(default_factory=dict)
    moment: tuple = ()  # Differs for each call and env.


class Players(NamedTuple):
    """Who chooses the actions. A policy's action is ten times its mark, plus the turns that it remembers."""

    marks: tuple | None  # Of the learner and of each opponent that there has been. None plays at random.
    weights: tuple | None = None  # Of the same, in a league.


@dataclass(frozen=True)
class Env:
    seed: int | str | None  # For the next reset.
    deals: Stream
    actions: Stream
    lineups: Stream | None = None
    seed_is_given: bool = False  # By `set_seed`, so that it outlasts a restore.
    drawn: frozenset = frozenset()  # Each place in a stream that this env's past has shown, and what it gave.
    frame: Frame | None = None
    lost: bool = False  # Its game went with a worker or an exception, and it has not started another.
    bonus: int = 0
    handicap: int = 0
    level: int = 0  # The standing options.
    lineup: tuple | None = None
    memory: tuple | None = (0, 0)
    collected: bool = False  # Nothing has moved an env since the last batch.

    @classmethod
    def built(cls, seed):
        return cls(seed, Stream(seed), Stream(seed))

    @property
    def can_step(self):
        return self.frame is not None and not self.frame.is_over

    @property
    def has_game(self):
        return self.frame is not None and not self.lost

    def seeded(self, seed):
        return replace(self, seed=seed, seed_is_given=True, actions=Stream(seed))

    def reset(self, chance, shown, level=None):
        seed = FRESH if self.lost and self.seed is None else self.seed
        deals = self.deals if seed is None else Stream(seed if isinstance(seed, int) else (seed, chance.moment))
        deal = None
        if isinstance(deals.name, int) and not (chance.reseed and deals.position):
            deal = int(np.random.default_rng(deals.name).integers(2**31, size=deals.position + 1)[-1])
        elif (isinstance(deals.name, int) or deals.name[0] == FRESH) and (chance.reseed or not deals.position):
            earlier = {value for place, value in self.drawn if place[0] in ("deal", "unseeded") and place[1] != deals}
            expect("Whether the new episode repeats an earlier one", False, shown.deal in earlier)
        frame = Frame(0, deal, self.level if level is None else level, 0, self.bonus, self.handicap, 0, 0, 0)
        env = self._draw(chance, ("deal", deals), frame.matching(shown).deal)
        env = replace(env, seed=None, seed_is_given=False, deals=deals.advanced())
        return replace(env, frame=shown, lost=False, lineup=None, memory=(0, 0))

    def moved(self, actions):
        """The frame that these actions lead to."""
        if self.frame.time is None:
            return Frame(bonus=self.bonus, handicap=self.handicap)
        time, deal, level, trail, *_, out, turns = self.frame
        first, second = (action * acts for action, acts in zip(actions, self.frame.acting, strict=True))
        trail = (31 * trail + first + 2 * second + 5 * self.bonus + 7 * self.handicap) % 10_007
        out = out or (time + 1) * (trail % 5 == 1)
        return Frame(time + 1, deal, level, trail, self.bonus, self.handicap, first, second, out, turns)

    def step(self, step):
        expect("Whether the env can step", self.can_step, True)
        expect("failed", self.lost, step.failed)
        if self.lost:
            self.frame.matching(step.after)
            expect("The rewards and done of a failed step", ((0, 0), True), (step.rewards, step.done))
            return replace(self, frame=None)
        frame = self.moved(step.actions).matching(step.after)
        expect("The rewards and done", (frame.rewards, frame.is_over), (step.rewards, step.done))
        return replace(self, frame=frame)

    def play(self, chance, players, steps):
        """Take the steps of a rollout or a batch, with a reset wherever one is needed."""
        env = self
        for step in steps:
            env = env if env.can_step else env.reset(chance, step.before)
            env = replace(env, frame=env.frame.matching(step.before))._act(chance, players, step).step(step)
        return env

    def restored(self, chance, saved, shown=None):
        """It is given a saved `Game`, with the `set_attr` values that it had there."""
        env = replace(self, bonus=saved.bonus, handicap=saved.handicap, lost=False, lineup=None, memory=(0, 0))
        if not chance.reseed:
            env = replace(env, deals=saved.deals, seed=self.seed if self.seed_is_given else None)
        return replace(env, frame=saved.frame if shown is None else saved.frame.matching(shown))

    def evaluated(self, chance, seed, ends):
        """An evaluation's episodes had these last frames. They have the env's settings, and it is as it was."""
        env, trained = self, {value for place, value in self.drawn if place[0] == "deal"}
        for number, end in enumerate(ends):
            Frame(level=self.level, bonus=self.bonus, handicap=self.handicap).matching(end)
            if seed is None:
                expect("Whether the evaluation repeats an episode of training", False, end.deal in trained)
                env = env._draw(chance, ("unseeded", chance.moment, number), end.deal)
            else:
                env = env._draw(chance, ("evaluation", seed, chance.moment[1], number), end.deal)
        return env

    def without_game(self, chance):
        """As a state holds it when its game is left out."""
        needs_seed = self.seed is None and (self.lost or not chance.reseed)
        return replace(self, frame=None, lost=False, seed=FRESH if needs_seed else self.seed, lineups=None)

    def in_doubt(self, chance):
        """A call that was broken off may have drawn from any of its streams."""
        stream = Stream((UNKNOWN, chance.moment))
        return replace(self, seed=UNKNOWN, seed_is_given=True, deals=stream, actions=stream, lineups=None)

    def broken(self):
        """It needs a reset."""
        return replace(self, frame=None, lineup=None, memory=(0, 0))

    def _draw(self, chance, place, shown):
        expect(f"The draw at {place}", chance.known.get(place, shown), shown)
        return replace(self, drawn=self.drawn | {(place, shown)})

    def _act(self, chance, players, step):
        env, acting = self, [agent for agent, acts in enumerate(step.before.acting) if acts]
        if players.marks is None:
            for agent in acting:
                env = env._draw(chance, ("actions", self.actions, agent), step.actions[agent])
            return replace(env, actions=self.actions.advanced())
        if self.memory is None:  # An unseen batch played the game from its start.
            env = replace(self, memory=step.before.moves, lineup=step.lineup)
        elif not self.lineup:
            env = self._line_up(chance, players.weights, step.lineup)
        expect("The lineup", env.lineup, step.lineup)
        for agent in acting:
            expect("The action", 10 * players.marks[env.lineup[agent]] + env.memory[agent], step.actions[agent])
        return replace(env, memory=tuple(turns + (agent in acting) for agent, turns in enumerate(env.memory)))

    def _line_up(self, chance, weights, shown):
        if weights is None:
            return replace(self, lineup=(LEARNER, LEARNER))
        opponents = [index for index, weight in enumerate(weights) if weight] or [LEARNER]
        if min(shown) != LEARNER or max(shown) not in opponents:
            raise Mismatch(f"The lineup should have the learner and one of {opponents}, but is {shown}")
        lineups = self.lineups or Stream(chance.moment)
        return replace(
            self._draw(chance, ("lineup", lineups, weights), shown), lineup=shown, lineups=lineups.advanced()
        )
