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
    first: int | None = None  # The last actions.
    second: int | None = None

    @property
    def is_over(self):
        return self.time is not None and (self.time == 5 or (self.time >= 2 and self.trail % 4 == 0))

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
    reward: float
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
    memory: int | None = 0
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
            earlier = {value for place, value in self.drawn if place[0] == "deal" and place[1] != deals}
            expect("Whether the new episode repeats an earlier one", False, shown.deal in earlier)
        frame = Frame(0, deal, self.level if level is None else level, 0, self.bonus, self.handicap, 0, 0)
        env = self._draw(chance, ("deal", deals), frame.matching(shown).deal)
        env = replace(env, seed=None, seed_is_given=False, deals=deals.advanced())
        return replace(env, frame=shown, lost=False, lineup=None, memory=0)

    def moved(self, actions):
        """The frame that these actions lead to."""
        time, deal, level, trail = self.frame[:4]
        if time is not None:
            time += 1
            trail = (31 * trail + actions[0] + 2 * actions[1] + 5 * self.bonus + 7 * self.handicap) % 10_007
        return Frame(time, deal, level, trail, self.bonus, self.handicap, *actions)

    def step(self, step):
        expect("Whether the env can step", self.can_step, True)
        expect("failed", self.lost, step.failed)
        if self.lost:
            self.frame.matching(step.after)
            expect("The reward and done of a failed step", (0, True), (step.reward, step.done))
            return replace(self, frame=None)
        frame = self.moved(step.actions).matching(step.after)
        expect("The reward and done", (frame.time, frame.is_over), (step.reward, step.done))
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
        env = replace(self, bonus=saved.bonus, handicap=saved.handicap, lost=False, lineup=None, memory=0)
        if not chance.reseed:
            env = replace(env, deals=saved.deals, seed=self.seed if self.seed_is_given else None)
        return replace(env, frame=saved.frame if shown is None else saved.frame.matching(shown))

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
        return replace(self, frame=None, lineup=None, memory=0)

    def _draw(self, chance, place, shown):
        expect(f"The draw at {place}", chance.known.get(place, shown), shown)
        return replace(self, drawn=self.drawn | {(place, shown)})

    def _act(self, chance, players, step):
        if players.marks is None:
            return replace(self._draw(chance, ("actions", self.actions), step.actions), actions=self.actions.advanced())
        if self.memory is None:  # An unseen batch played the game from its start.
            env = replace(self, memory=step.before.time, lineup=step.lineup)
        else:
            env = self if self.lineup else self._line_up(chance, players.weights, step.lineup)
        expect("The lineup", env.lineup, step.lineup)
        expect("The actions", tuple(10 * players.marks[index] + env.memory for index in env.lineup), step.actions)
        return replace(env, memory=env.memory + 1)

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
