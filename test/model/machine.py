"""A state machine that makes each call on marlenv, and tells the plain model of it.

To add a feature, give it a rule here or an argument of `build`, and say in `plain_run` what the docs promise of it.
No strategy or precondition may depend on what a call did, since an interrupt falls on another line when a worker
answers sooner. So a call that cannot work is made all the same, and must be refused.
"""

import itertools

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from interrupts import interrupt_before
from plain_env import Players
from plain_run import Run
from rig import EVERYONE, NUM_ENVS, Rig, Signer, frames_in, rows_in, steps_in, through_a_file, with_actions
from telltales import CRASH, BatchedTelltale

from marlenv import MarlEnvError, WorkerError, step_mdp

BROKEN_OFF, REFUSED, RAN_OUT = object(), object(), object()

flags, picks, values = st.booleans(), st.integers(0, 5), st.integers(1, 3)
some_envs = st.just(EVERYONE) | st.lists(st.sampled_from(EVERYONE), min_size=1, unique=True)


def interrupts(lines):
    """No interrupt, or the line of one. The call runs up to about that many, and often far fewer."""
    return st.sampled_from([0, 0, 0, lines // 4, lines]).flatmap(lambda end: st.integers(0, end) if end else st.none())


class Machine(RuleBasedStateMachine):
    """Runs `task` in envs whose numbers of workers come from `worker_counts`."""

    def __init__(self, task, on_failure, worker_counts):
        super().__init__()
        self.task, self.on_failure, self.worker_counts = task, on_failure, worker_counts
        self.batched, self.restarts = task is BatchedTelltale, on_failure == "restart"
        # No seed or mark is used twice, so that each shows where it came from.
        self.unused_seeds, self.unused_marks = itertools.count(1), itertools.count(1)
        self.rig, self.snapshots, self.states, self.added = None, [], [], set()

    @initialize(
        policy=st.sampled_from(["league", "module", "random"]), steps=values, reseed=st.integers(0, 3), under_way=flags
    )
    def build(self, policy, steps, reseed, under_way):
        """A run that is `under_way` has something to lose from its first call on."""
        self.kind, self.steps, self.reseed = policy, steps, reseed < (2 if self.batched else 3)
        self.restorable = self.batched or self.reseed
        self.learner, self.first_seeds = Signer(next(self.unused_marks)), self.seeds(EVERYONE)
        self.model = Run(self.first_seeds, reseed=self.reseed, batched=self.batched)
        self.build_env(self.worker_counts[0], self.first_seeds)
        self.rig.collect(policy, self.learner, steps)
        if under_way:
            self.set_attr("bonus", 1, EVERYONE, None)
            self.set_attr("handicap", 2, [0, 2], None)
            self.set_options(3, [1, 2], None)
            for frozen in [True, False] * (policy == "league"):
                self.add_opponent(frozen, None)
            self.batch(None)

    def teardown(self):
        if self.rig:
            self.rig.env.close()

    # Playing

    @rule(ids=some_envs, seeded=flags, level=st.none() | values, interrupt=interrupts(850))
    def reset(self, ids, seeded, level, interrupt):
        seeds, options = self.seeds(ids) if seeded else None, level and {"level": level}
        td = self.move(lambda: self.rig.env.reset(ids=ids, seed=seeds, options=options), ids, interrupt)
        if td is BROKEN_OFF:
            return self.model.break_off_play(ids)
        if seeded:
            self.model.set_seed(ids, seeds)
        self.model.reset(ids, frames_in(td), level)
        self.rig.latest = td if ids == EVERYONE else None
        return None

    @rule(ids=some_envs, action=values, resets=flags, interrupt=interrupts(2000))
    def step(self, ids, action, resets, interrupt):
        self.step_by_hand(ids, [(action, index) for index in ids], resets, interrupt)

    @rule(ids=some_envs, resets=flags, interrupt=interrupts(3000))
    def crash_the_first_env_of_a_step(self, ids, resets, interrupt):
        if self.strike(ids):
            self.step_by_hand(ids, [(CRASH, CRASH), *[(0, 0)] * (len(ids) - 1)], resets, interrupt)

    @rule(
        steps=st.integers(1, 6), start=st.sampled_from(["reset", "latest", "until done"]), interrupt=interrupts(12000)
    )
    def rollout(self, steps, start, interrupt):
        rig, until_done = self.rig, start == "until done"
        latest = rig.latest if start == "latest" else None
        data = self.move(
            lambda: rig.env.rollout(steps, rig.policy, break_when_any_done=until_done, tensordict=latest),
            EVERYONE,
            interrupt,
        )
        if data is BROKEN_OFF:
            return self.model.break_off_play(EVERYONE)
        ends = data["next", "done"].any(0).flatten().tolist()
        assert len(ends) == (ends.index(True) + 1 if until_done and any(ends) else steps)
        return self.model.rollout(self.players(), self.take(data), goes_on=latest is not None)

    @rule(count=values, interrupt=interrupts(7000))
    def batches(self, count, interrupt):
        for line in [*[None] * (count - 1), interrupt]:
            self.batch(line)

    # Settings

    @rule(interrupt=interrupts(80))
    def set_seed(self, interrupt):
        seeds = self.seeds(EVERYONE)
        self.insist(lambda: self.rig.env.set_seed(seeds), interrupt)
        self.model.set_seed(EVERYONE, seeds)

    @rule(name=st.sampled_from(["bonus", "handicap"]), value=values, ids=some_envs, interrupt=interrupts(420))
    def set_attr(self, name, value, ids, interrupt):
        ids = EVERYONE if self.batched and name == "bonus" else ids
        self.change(lambda: self.rig.env.set_attr(name, value, ids=ids), ids, interrupt, **{name: value})

    @rule(level=st.none() | values, ids=some_envs, interrupt=interrupts(200))
    def set_options(self, level, ids, interrupt):
        options = level and {"level": level}
        self.change(lambda: self.rig.env.set_options(options, ids=ids), ids, interrupt, level=level or 0)

    # Snapshots and states

    @precondition(lambda self: self.restorable)
    @rule(ids=some_envs, interrupt=interrupts(720))
    def snapshot(self, ids, interrupt):
        refusable = self.model.may_refuse_snapshot(ids)
        snapshot = self.attempt(lambda: self.rig.env.snapshot(ids), ids, interrupt, refusable=refusable)
        if snapshot is not BROKEN_OFF and snapshot is not REFUSED:
            self.snapshots.append((through_a_file(snapshot), self.model.snapshot(ids)))

    @precondition(lambda self: self.restorable)
    @rule(age=picks, first=picks, ids=some_envs, interrupt=interrupts(3000))
    def restore(self, age, first, ids, interrupt):
        if not self.snapshots:
            return self.snapshot(ids, None)
        snapshot, games = self.snapshots[-1 - age % len(self.snapshots)]
        places = [(first + place) % len(games) for place in range(len(ids))]
        snapshot, games = snapshot[places] if len(games) > 1 else snapshot, [games[place] for place in places]
        refusable = self.model.may_refuse_restore(ids, games)
        td = self.move(lambda: self.rig.env.restore(snapshot, ids), ids, interrupt, refusable=refusable)
        if td is BROKEN_OFF:
            self.model.break_off_restore(ids, games)
        elif td is not REFUSED:
            self.model.restore(ids, games, frames_in(td))
            self.rig.latest = td if ids == EVERYONE else None
        return None

    @rule(without_games=flags, interrupt=interrupts(1500))
    def save(self, without_games, interrupt):
        games = self.restorable and not without_games
        state = self.insist(lambda: self.rig.collector.state_dict(games=games), interrupt)
        self.model.lose(sorted(self.rig.dead))
        self.states.append((through_a_file(state), self.model.saved(), games))

    @rule(age=picks, workers=st.none() | picks, same_seed=flags, without_games=flags, interrupt=interrupts(3200))
    def load(self, age, workers, same_seed, without_games, interrupt):
        """Load into a new env, or with `workers=None` into the one that there is."""
        if not self.states:
            self.save(without_games=False, interrupt=None)
        state, saved, games = self.states[-1 - age % len(self.states)]
        added = [mark for mark, _ in saved.opponents if mark in self.added]
        if is_new := workers is not None or bool(self.rig.dead):
            count = self.worker_counts[(workers or 0) % len(self.worker_counts)]
            self.build_env(count, self.first_seeds if same_seed else self.seeds(EVERYONE))
        if is_new or any(str(mark) not in self.rig.policy for mark in added):
            self.rig.collect(self.kind, self.learner, self.steps, added)
        self.insist(lambda: self.rig.collector.load_state_dict(state, games=not without_games), interrupt)
        self.model = saved.loaded(games=games and not without_games)
        self.rig.batches = self.rig.latest = None

    @rule(workers=picks, games=st.sampled_from(["kept", "kept", "not saved", "not loaded"]), ahead=flags)
    def resume(self, workers, games, ahead):
        """The three calls that matter most together. A run that goes `ahead` shows the draws that must come again."""
        self.save(without_games=games == "not saved", interrupt=None)
        if ahead:
            self.batches(2, None)
        self.load(0, workers, same_seed=True, without_games=games == "not loaded", interrupt=None)
        self.batches(2, None)

    # The policy

    @precondition(lambda self: self.kind != "random")
    @rule()
    def learn(self):
        self.learner.mark.fill_(next(self.unused_marks))

    @precondition(lambda self: self.kind == "league")
    @rule(frozen=flags, interrupt=interrupts(720))
    def add_opponent(self, frozen, interrupt):
        league, mark = self.rig.policy, int(self.learner.mark) if frozen else next(self.unused_marks)
        add = league.freeze if frozen else lambda name: league.add(name, Signer(mark))
        self.insist(lambda: str(mark) in league or add(str(mark)), interrupt)
        self.model.opponents.append((mark, 1))
        if frozen:
            self.learn()
        else:
            self.added.add(mark)

    @precondition(lambda self: self.kind == "league")
    @rule(pick=picks, weight=st.sampled_from([None, 0, 3]), interrupt=interrupts(100))
    def weigh_or_remove_opponent(self, pick, weight, interrupt):
        league, opponents = self.rig.policy, self.model.opponents
        assert league.names == ["learner", *(str(mark) for mark, _ in opponents)]
        assert [str(mark) in league for mark, _ in opponents] == [one is not None for _, one in opponents]
        if places := [place for place, (_, one) in enumerate(opponents) if one is not None]:
            mark, _ = opponents[place := places[pick % len(places)]]
            change = league.remove if weight is None else lambda name: league.set_weights({name: weight})
            self.insist(lambda: str(mark) in league and change(str(mark)), interrupt)
            opponents[place] = mark, weight

    # Faults

    @precondition(lambda self: any(self.worker_counts))
    @rule(pick=picks, then_save=flags)
    def kill_worker(self, pick, then_save):
        rig = self.rig
        if rig.workers and self.strike(ids := rig.workers[pick % len(rig.workers)]):
            rig.kill(pick % len(rig.workers))
            rig.dead.update([] if self.restarts else ids)
            self.model.lose(ids)
        if then_save:
            self.save(without_games=False, interrupt=None)

    # What the rules share

    def build_env(self, workers, seeds):
        self.teardown()
        self.rig = Rig(self.task, num_workers=workers, seed=seeds, reseed=self.reseed, on_failure=self.on_failure)

    def seeds(self, ids):
        return [next(self.unused_seeds) for _ in ids]

    def players(self):
        if self.kind == "random":
            return Players(None)
        return self.model.players(int(self.learner.mark), league=self.kind == "league")

    def attempt(self, call, ids, interrupt, *, refusable=False, crashes=False):
        """What a call on these envs returns, or `BROKEN_OFF` or `REFUSED`. It raises any error that it should not."""
        try:
            with interrupt_before(interrupt):
                return call()
        except KeyboardInterrupt:
            return BROKEN_OFF
        except WorkerError:
            if not crashes and self.rig.dead.isdisjoint(ids):
                raise
            return BROKEN_OFF
        except MarlEnvError:
            if not refusable:
                raise
            return REFUSED

    def move(self, call, ids, interrupt, **excuses):
        """`attempt` a call that moves envs."""
        outcome = self.attempt(call, ids, interrupt, **excuses)
        if outcome is not REFUSED:
            assert outcome is BROKEN_OFF or self.rig.dead.isdisjoint(ids), "The envs of a dead worker moved."
            self.rig.latest = None
        return outcome

    def change(self, call, ids, interrupt, **settings):
        """`attempt` a call that gives envs these settings."""
        if self.attempt(call, ids, interrupt) is BROKEN_OFF:
            self.model.break_off_setting(ids, **settings)
        else:
            self.model.set(ids, **settings)

    def insist(self, call, interrupt):
        """Make a call that must work. If it is interrupted, make it again as a user would."""
        outcome = self.attempt(call, [], interrupt)
        return call() if outcome is BROKEN_OFF else outcome

    def strike(self, ids):
        """Whether these envs can fail once more before marlenv gives up on them."""
        if any(self.rig.strikes[index] == 3 for index in ids):
            return False
        for index in ids:
            self.rig.strikes[index] += self.restarts
        return True

    def take(self, data):
        """The steps of each env in a rollout or a batch, which become the latest."""
        rows, self.rig.latest = rows_in(data), step_mdp(data[..., -1])
        self.rig.strikes = [count * rows[index][-1].failed for index, count in enumerate(self.rig.strikes)]
        return rows

    def batch(self, interrupt):
        rig = self.rig
        if rig.batches is None:
            rig.batches = iter(rig.collector)
            self.model.iterate()
        batch = self.attempt(lambda: next(rig.batches, RAN_OUT), EVERYONE, interrupt)
        if batch is RAN_OUT:
            rig.batches = None
            self.model.run_out()
            self.batch(interrupt)
        elif batch is BROKEN_OFF:
            rig.batches = rig.latest = None
            self.model.break_off_batch()
        else:
            assert (batch.shape, rig.dead) == ((NUM_ENVS, self.steps), set())
            self.model.batch(self.players(), self.take(batch), batch["collector", "traj_ids"].tolist())

    def step_by_hand(self, ids, actions, resets, interrupt):
        env, td, crashes = self.rig.env, with_actions(ids, actions), actions[0] == (CRASH, CRASH)
        outcome = self.move(
            lambda: env.step_and_maybe_reset(td)[1] if resets else env.step(td),
            ids,
            interrupt,
            refusable=self.model.may_refuse_step(ids),
            crashes=crashes and not self.restarts,
        )
        if outcome is REFUSED:
            return
        if crashes and self.restarts:  # In a batched env, the others of that call and worker fail with it.
            self.model.lose(ids[:1], maybe=outcome is BROKEN_OFF)
            self.model.lose(ids[1:] if self.batched else [], maybe=True)
        if outcome is BROKEN_OFF:
            self.model.break_off_step(ids, actions, resets=resets)
        else:
            self.model.step(ids, steps_in(td), frames_in(outcome) if resets else None)
