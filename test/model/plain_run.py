"""What the docs promise of a run: some envs, a collector and its policy. Nothing here comes from marlenv.

A call that is broken off may or may not have reached each env. So the model keeps, for each env, the set of `Env`s
that it may be. Later data rules some out, and it is a fault when none is left.

A batch under way moves the envs as it starts, but is counted when it is handed out. The model must be shown it
before it is told of any later call on the envs.
"""

import copy
import itertools
from dataclasses import replace
from typing import NamedTuple

from plain_env import UNSEEN, Chance, Env, Game, Mismatch, Players, expect

BATCHES = 4
"""How many an iterator yields."""


class UnderWay(NamedTuple):
    """A batch that has started, and that the model has not seen."""

    players: Players
    killed: frozenset = frozenset()  # The envs whose workers were killed since, before or after they finished it.


class Run:
    """Each method is told of one call and of what it returned. `shown` has an entry for each id."""

    def __init__(self, seeds, *, reseed, batched):
        self.chance, self.batched, self.calls = Chance(reseed), batched, itertools.count()
        self.ids = range(len(seeds))
        self.envs = [{Env.built(seed)} for seed in seeds]
        self.opponents = []  # A mark and a weight for each that there has been.
        self.batches, self.resumes = {0}, False
        self.episodes, self.episode_of, self.missed_a_batch = 0, {}, False
        self.skips_numbers = False  # Another collector has used some, which shows when an episode next starts.
        self.under_way, self.ahead = None, ()  # The latter were seen, and are yet to be handed out.
        self.stored = ()  # The batches ahead that came from a state, which holds no other infos.

    def may_refuse_step(self, ids):
        return any(not env.can_step for index in ids for env in self.envs[index])

    def may_refuse_snapshot(self, ids):
        return any(not env.has_game for index in ids for env in self.envs[index])

    def may_refuse_restore(self, ids, games):
        bonuses = {env.bonus for envs in [*games, *(self.envs[index] for index in ids)] for env in envs}
        return self.batched and len(ids) < len(self.ids) and len(bonuses) > 1

    def may_lack_a_seed(self):
        """Whether a game may be one that cannot be saved."""
        games = (env for envs in self.envs for env in envs if env.has_game)
        return not (self.batched or self.chance.reseed) and any(
            env.deals.position != 1 or not isinstance(env.deals.name, int) for env in games
        )

    def other_infos(self, ids, shown):
        """The env, step and text of each, where `shown` has the steps of each env."""
        return [
            (index, time, frame.note)
            for index, steps in sorted(zip(ids, shown, strict=True))
            for time, step in enumerate(steps)
            for frame in [step.before] * bool(step.before and not step.before.time) + [step.after] * (not step.failed)
        ]

    def set(self, ids, *, maybe=False, **values):
        self._update(ids, lambda env, _: [replace(env, **values), *[env] * maybe])

    def set_seed(self, ids, seeds):
        self._update(ids, lambda env, place: [env.seeded(seeds[place])])

    def lose(self, ids, *, maybe=False):
        self.set(ids, maybe=maybe, lost=True)

    def kill(self, ids):
        if self.under_way:
            self.under_way = self.under_way._replace(killed=self.under_way.killed | set(ids))
        else:
            self.lose(ids)

    def reset(self, ids, shown, level=None):
        self._move(ids, lambda env, place: [env.reset(self.chance, shown[place], level)])

    def step(self, ids, shown, following):
        self._move(ids, lambda env, place: [env.step(shown[place])])
        for index, step, frame in zip(ids, shown, following, strict=False):
            if step.done:
                self.reset([index], [frame])
            else:
                expect("The following input", step.after, frame)

    def snapshot(self, ids):
        def saved(env, _):
            expect("Whether the env has a game to save", env.has_game, True)
            return [env]

        self._update(ids, saved)
        return [{Game(env.frame, env.deals, env.bonus, env.handicap) for env in self.envs[index]} for index in ids]

    def restore(self, ids, games, shown):
        for place, index in enumerate(ids):
            pairs = set(itertools.product(self.envs[index], games[place]))
            self.envs[index] = _possible(index, pairs, self._restored, len(ids), shown[place])
        self.set(self.ids, collected=False)

    def rollout(self, players, shown, *, goes_on):
        self.set(self.ids, lineups=None, **({} if goes_on else {"frame": None}))
        self._move(self.ids, lambda env, place: [env.play(self.chance, players, shown[place])])

    def evaluate(self, episodes, seed, shown):
        """`shown` has the last frame of each episode of each env."""
        shares = [len(range(index, episodes, len(self.ids))) for index in self.ids]
        expect("The number of episodes of each env", shares, [len(ends) for ends in shown])
        self._update(self.ids, lambda env, place: [env.evaluated(self.chance, seed, shown[place])])

    def end_games(self):
        """Games that could not be saved may have been given up. The streams and settings are as they were."""
        self._update(self.ids, lambda env, _: [env, replace(env.without_game(self.chance), collected=False)])

    def replace_collector(self):
        """The new one starts with a reset, and numbers its episodes on."""
        self.batches, self.resumes, self.ahead = {0}, False, ()
        self.set(self.ids, collected=False)

    def players(self, mark, *, league):
        marks, weights = zip((mark, 0), *self.opponents, strict=True)
        return Players(marks, weights if league else None)

    def iterate(self):
        self.batches, self.resumes = self.batches if self.resumes else {0}, False

    def run_out(self):
        expect("Whether all batches were yielded", BATCHES in self.batches, True)
        self.batches = {BATCHES}

    def batch(self, players, shown, numbers, *, lag):
        """A batch is handed out. `players` are those of this moment, who play any batch that starts now."""
        if not self.ahead:
            self._play(self.under_way or UnderWay(players), shown)
        expect("The batch that was under way", self.ahead[0], shown)
        self.ahead = self.ahead[1:]
        self.batches = {count + 1 for count in self.batches if count < BATCHES}
        expect("Whether a batch was left", bool(self.batches), True)
        self._number_episodes(shown, numbers)
        if lag and not self.ahead and self.batches != {BATCHES}:
            self.under_way = UnderWay(players)

    def see_ahead(self, shown, *, may_fail):
        """`shown` are the batches that a state holds."""
        if self.under_way and shown:
            self._play(self.under_way, shown[0])
        elif self.under_way and may_fail:
            killed, self.under_way = self.under_way.killed, None
            self.break_off_play(self.ids)
            self.lose(sorted(killed))
        elif self.under_way:
            expect("Whether the last batch was yielded, since none is under way", True, BATCHES in self.batches)
            self.under_way = None
        expect("The batches ahead", self.ahead, shown)

    def saved(self):
        state = copy.copy(self)
        state.envs, state.opponents, state.episode_of = list(self.envs), list(self.opponents), dict(self.episode_of)
        return state

    def loaded(self, *, games):
        """The run that goes on from this saved one."""
        run = self.saved()
        run.resumes, run.stored = True, run.ahead
        run._update(run.ids, lambda env, _: [env if games and env.has_game else env.without_game(run.chance)])
        return run

    def break_off(self, ids, reached):
        """A call left each of these envs as it was, in need of a reset, or as one of those that `reached` gives."""

        def outcomes(env, place):
            env = env.in_doubt(self.chance)
            whole = [env, *reached(env, place)]
            return whole + [one.broken() for one in whole]

        self._update(ids, outcomes)
        self.set(self.ids, maybe=True, collected=False)

    def break_off_setting(self, ids, **values):
        """The envs may or may not have the new values, and may need a reset. They have drawn nothing."""
        self.set(ids, maybe=True, **values)
        self._update(ids, lambda env, _: [env, env.broken()])
        self.set(self.ids, maybe=True, collected=False)

    def break_off_step(self, ids, actions, *, resets):
        def reached(env, place):
            if not env.can_step:
                return []
            after = replace(env, frame=None if env.lost else env.moved(actions[place]))
            after = replace(after, frame=UNSEEN) if env.frame == UNSEEN and not env.lost else after
            return [after, *[_unseen(env)] * (resets and not after.can_step)]

        self.break_off(ids, reached)

    def break_off_restore(self, ids, games):
        self.break_off(ids, lambda env, place: [env.restored(self.chance, saved) for saved in games[place]])

    def break_off_play(self, ids):
        self.break_off(ids, lambda env, _: [_unseen(env)])

    def break_off_batch(self, players, ahead, *, lag):
        """If that happens as the batch is handed out, the next goes on from its end. A state now holds `ahead`."""
        self.batches, self.missed_a_batch = self.batches | {count + 1 for count in self.batches}, True
        if not self.ahead:
            self.break_off(self.ids, lambda env, _: [replace(_unseen(env), collected=True)])
        elif self.ahead[:1] != ahead[:1]:
            self.ahead = self.ahead[1:]
        started = ahead[len(self.ahead) :]
        if lag and not started:
            self.break_off_play(self.ids)
        for shown in started if lag else ():
            self._play(UnderWay(players), shown)
        expect("The number of batches ahead", len(self.ahead), len(ahead))
        expect("The batches ahead", self.ahead, ahead)

    def _play(self, batch, shown):
        def played(env, place):
            env = env if env.collected else replace(env, frame=None, lineups=None)
            return [replace(env.play(self.chance, batch.players, shown[place]), collected=True)]

        def played_or_killed(env, place):
            def killed(early):
                return [replace(one, lost=not early) for one in played(replace(env, lost=env.lost or early), place)]

            return _possible(place, [True, False], killed) if place in batch.killed else played(env, place)

        self._update(self.ids, played_or_killed)
        self.under_way, self.ahead = None, (*self.ahead, shown)

    def _restored(self, pair, count, shown):
        env, saved = pair
        if self.batched and count < len(self.ids):
            expect("The bonus that the env shares with others", env.bonus, saved.bonus)
        return [env.restored(self.chance, saved, shown)]

    def _number_episodes(self, shown, numbers):
        for time, index in itertools.product(range(len(shown[0])), self.ids):
            number, starts = numbers[index][time], shown[index][time].before.time == 0
            if starts:
                if self.missed_a_batch or self.skips_numbers:
                    self.episodes, self.skips_numbers = max(self.episodes, number), False
                self.episode_of[index], self.episodes = self.episodes, self.episodes + 1
            elif self.missed_a_batch and time == 0 and number >= self.episode_of.get(index, 0):
                self.episode_of[index], self.episodes = number, max(self.episodes, number + 1)
            expect(f"The number of env {index}'s episode on step {time}", self.episode_of[index], number)
        self.missed_a_batch = False

    def _move(self, ids, change):
        self._update(ids, change)
        self.set(self.ids, collected=False)

    def _update(self, ids, change):
        call = next(self.calls)
        for place, index in enumerate(ids):
            self.chance.moment = call, index
            envs = _possible(index, self.envs[index], change, place)
            certain = frozenset.intersection(*(env.drawn for env in envs))
            self.envs[index] = {env if env.drawn == certain else replace(env, drawn=certain) for env in envs}
            self.chance.known.update(certain)


def _unseen(env):
    return replace(env, frame=UNSEEN, lost=False, lineup=None, memory=None)


def _possible(index, before, change, *arguments):
    after, reasons = set(), set()
    for one in before:
        try:
            after.update(change(one, *arguments))
        except Mismatch as reason:
            reasons.add(str(reason))
    if not after:
        raise Mismatch(f"Env {index}: " + "\nor: ".join(sorted(reasons)))
    return after
