"""A state machine that makes each call on marlenv, and tells the plain model of it.

To add a feature, give it a rule here or an argument of `build`, and say in `plain_run` what the docs promise of it.
No strategy or precondition may depend on what a call did, since an interrupt falls on another line when a worker
answers sooner. So a call that cannot work is made all the same, and must be refused.
"""

import contextlib
import itertools
import math
import os
import signal

from hypothesis import Phase, settings
from hypothesis import seed as with_seed
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from interrupts import interrupt_before
from plain_env import Players, Stream, expect
from plain_run import BATCHES, Run
from rig import (
    EVERYONE,
    NUM_ENVS,
    Rig,
    Signer,
    ends_in,
    frames_in,
    kill,
    policy_of,
    rows_in,
    set_alarm,
    steps_in,
    through_a_file,
    with_actions,
)
from telltales import CRASH, BatchedTelltale

from marlenv import Collector, MarlEnvError, Snapshot, TurnCollector, VectorEnv, WorkerError, evaluate, step_mdp

EFFORT = int(os.environ.get("MODEL_EFFORT", 0))
BROKEN_OFF, REFUSED, RAN_OUT = object(), object(), object()

flags, picks, values = st.booleans(), st.integers(0, 5), st.integers(1, 3)
some_envs = st.just(EVERYONE) | st.lists(st.sampled_from(EVERYONE), min_size=1, unique=True)


def interrupts(lines):
    """No interrupt, or the line of one. The call runs up to about that many, and often far fewer."""
    return st.sampled_from([0, 0, 0, lines // 4, lines]).flatmap(lambda end: st.integers(0, end) if end else st.none())


def run(*arguments, sequences, calls, share=None, **options):
    """Draw sequences for a `Machine` of these arguments. In the seeded set, each `share` has other ones."""
    limits = settings(
        max_examples=sequences * (EFFORT or 1),
        stateful_step_count=calls,
        derandomize=not EFFORT,
        report_multiple_bugs=False,
        phases=tuple(Phase) if EFFORT else [Phase.generate],  # Shrinking with workers outlasts the time limit.
    )
    with contextlib.ExitStack() as stack:
        kept = {}
        stack.callback(lambda: [rig.close() for rig in kept.values()])

        def machine():
            return Machine(*arguments, kept=kept, **options)

        run_state_machine_as_test(with_seed(share)(machine) if share and not EFFORT else machine, settings=limits)


class Machine(RuleBasedStateMachine):
    """Runs `task` in envs whose numbers of workers come from `worker_counts`.

    Args:
        kept: Rigs to use again, since a worker takes seconds to import torch.
        lags: Those of its collectors. None leaves the policy in the parent.
        kills: The most workers that a sequence kills.
    """

    def __init__(self, task, on_failure, worker_counts, *, kept, lags=(None,), kills=math.inf, backend="process"):
        super().__init__()
        self.kept, self.lags, self.kills, self.backend = kept, lags, kills, backend
        self.reuses = any(lag is not None for lag in lags)
        self.task, self.on_failure, self.worker_counts = task, on_failure, worker_counts
        self.batched, self.restarts = task is BatchedTelltale, on_failure == "restart"
        # No seed or mark is used twice, so that each shows where it came from.
        self.unused_seeds, self.unused_marks = itertools.count(1), itertools.count(1)
        self.rig, self.snapshots, self.states, self.added = None, [], [], set()

    @initialize(
        policy=st.sampled_from(["league", "module", "random"]),
        steps=values,
        reseed=st.integers(0, 3),
        under_way=flags,
        lag=picks,
    )
    def build(self, policy, steps, reseed, under_way, lag):
        """A run that is `under_way` has something to lose from its first call on."""
        self.kind, self.steps, self.reseed = policy, steps, reseed < (2 if self.batched else 3)
        self.options = {"reseed": self.reseed, "on_failure": self.on_failure}
        self.restorable = self.batched or self.reseed
        self.learner, self.first_seeds = Signer(next(self.unused_marks)), self.seeds(EVERYONE)
        self.known = Run(self.first_seeds, reseed=self.reseed, batched=self.batched)
        is_used = self.build_env(self.worker_counts[0], self.first_seeds)
        self.rig.collect(policy, self.learner, steps, self.lags[lag % len(self.lags)])
        if is_used:  # The state of a run that has not begun wipes out its past.
            with VectorEnv(self.task, NUM_ENVS, seed=self.first_seeds, **self.options) as env:
                unused = Collector(env, policy_of(policy, self.learner), frames_per_batch=NUM_ENVS * steps)
                self.rig.collector.load_state_dict(unused.state_dict(games=False))
            self.known = self.known.loaded(games=False)
        if under_way:
            self.set_attr("bonus", 1, EVERYONE, None)
            self.set_attr("handicap", 2, [0, 2], None)
            self.set_options(3, [1, 2], None)
            for frozen in [True, False] * (policy == "league"):
                self.add_opponent(frozen, None)
            self.batch(None)

    def teardown(self):
        rig, self.rig = self.rig, None
        # A kept rig stands in for a new env, so it must have no loss left to meet.
        if rig and self.reuses and rig.workers and not rig.dead and not any(rig.strikes):
            self.kept[len(rig.workers), self.reseed] = rig
        elif rig:
            rig.close()

    @property
    def model(self):
        """The model, once it has seen the batch under way. That waits for the batch, so make the call first."""
        if self.known.under_way:
            self.known.see_ahead(self.ahead(), may_fail=bool(self.rig.dead))
        return self.known

    # Playing

    @rule(ids=some_envs, seeded=flags, level=st.none() | values, interrupt=interrupts(850))
    def reset(self, ids, seeded, level, interrupt):
        seeds, options = self.seeds(ids) if seeded else None, level and {"level": level}
        td = self.move(lambda: self.rig.env.reset(ids=ids, seed=seeds, options=options), ids, interrupt)
        if td is BROKEN_OFF:
            return self.model.break_off_play(ids)
        if seeded:
            self.model.set_seed(ids, seeds)
        self.model.reset(ids, frames := frames_in(td), level)
        self.expect_other_infos([(index, 0, frame.note) for index, frame in sorted(zip(ids, frames, strict=True))])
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
        self.model.rollout(self.players(), rows := self.take(data), goes_on=latest is not None)
        infos = self.model.other_infos(EVERYONE, rows)
        if latest is not None:  # These resets were those of an earlier call.
            earlier = [(index, 0, frame.note) for index, frame in enumerate(frames_in(latest)) if not frame.time]
            infos = [info for info in infos if info not in earlier]
        return self.expect_other_infos(infos)

    @rule(count=values, interrupt=interrupts(7000))
    def batches(self, count, interrupt):
        for line in [*[None] * (count - 1), interrupt]:
            self.batch(line)

    @rule()
    def break_the_loop(self):
        self.rig.batches = None

    @rule(count=values)
    def use_a_second_iterator(self, count):
        """The first goes on afterwards, with its own count."""
        first, yielded, self.rig.batches = self.rig.batches, self.known.batches, None
        self.batches(count, None)
        if first and not self.rig.dead:
            self.rig.batches, self.known.batches = first, yielded
            self.batch(None)

    @rule()
    def use_a_second_collector(self):
        self.model.replace_collector()
        self.rig.replace_collector(self.steps)
        self.batch(None)

    @rule(count=values, interrupt=interrupts(5000))
    def use_a_turn_collector(self, count, interrupt):
        """Whatever came before, and after Ctrl-C, its turns are true. The first collector then starts with a reset."""
        if self.rig.dead:
            return

        def policy(agents):
            return agents.update({"action": agents["agent"] + 1, "state_value": agents["observation"][:, 0]})

        model, sizes = self.model, {"frames_per_batch": NUM_ENVS * self.steps}
        collector = TurnCollector(self.rig.env, policy, gamma=1, lmbda=0, after_death="ignore", **sizes)
        for line in [interrupt, *[None] * count]:
            if (batch := self.attempt(lambda: next(iter(collector)), EVERYONE, line)) is not BROKEN_OFF:
                turns = batch[0]["a"]
                assert turns["episode_step"].tolist() == turns["observation"][:, 0].tolist()
                for turn in turns[turns["agent"] == 0]:  # It is paid the time on each of its turn's one or two steps.
                    time, found = turn["episode_step"].item(), (turn["next", "reward"].item(), turn["advantage"].item())
                    assert found in [(time + 1, time + 2), (2 * time + 3, 2 * time + 5)]
        model.break_off_play(EVERYONE)
        model.set(EVERYONE, collected=False)
        model.skips_numbers, self.rig.latest, self.rig.strikes = True, None, [0] * NUM_ENVS
        self.batch(None)

    @rule(
        own=flags,
        episodes=st.integers(1, 4),
        seed=st.sampled_from([None, 1000]),
        stop=st.none() | values,
        interrupt=interrupts(16000),
    )
    def evaluate(self, own, episodes, seed, stop, interrupt):
        """Of the collector's `own` policy or the learner. Ctrl-C comes in a policy's call `stop`, or on a line."""
        rig, infos = self.rig, self.rig.other_infos()
        policy = rig.policy if own else {"a": self.learner}
        set_alarm(stop or 0, signal.SIGINT)
        table = self.attempt(
            lambda: evaluate(rig.env, policy, episodes=episodes, seed=seed, keep=[("a", "observation")]),
            EVERYONE,
            None if stop else interrupt,
            refusable=lambda: self.model.may_lack_a_seed() and (self.model.batches != {BATCHES} or rig.collectors > 1),
        )
        set_alarm(0, signal.SIGINT)
        model = self.model
        if table is BROKEN_OFF and (rig.dead or not stop):  # It may have been saving the games, or putting them back.
            model.break_off_play(EVERYONE)
            rig.latest = None
        else:
            self.expect_other_infos(infos)
            assert self.learner.training
            if table is not BROKEN_OFF and table is not REFUSED:
                model.evaluate(episodes, seed, ends_in(table))
            if table is not REFUSED and model.may_lack_a_seed() and BATCHES in model.batches:
                model.end_games()
                rig.latest = None
        self.batch(None)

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
    @rule(ids=some_envs | st.lists(st.sampled_from(EVERYONE), min_size=2, max_size=5), interrupt=interrupts(720))
    def snapshot(self, ids, interrupt):
        snapshot = self.attempt(
            lambda: self.rig.env.snapshot(ids), ids, interrupt, refusable=lambda: self.model.may_refuse_snapshot(ids)
        )
        if snapshot is not BROKEN_OFF and snapshot is not REFUSED:
            self.snapshots.append((through_a_file(snapshot), self.model.snapshot(ids)))

    @precondition(lambda self: self.restorable)
    @rule(age=picks, first=picks, ids=some_envs, seeded=flags, interrupt=interrupts(3000))
    def restore(self, age, first, ids, seeded, interrupt):
        if not self.snapshots:
            return self.snapshot(ids, None)
        snapshot, games = self.snapshots[-1 - age % len(self.snapshots)]
        places = [(first + place) % len(games) for place in range(len(ids))]
        snapshot, games = snapshot[places] if len(games) > 1 else snapshot, [games[place] for place in places]
        seeds = self.seeds(ids) if seeded and self.batched else None
        for place, seed in enumerate(seeds or []):
            games[place] = {game._replace(deals=Stream(seed)) for game in games[place]}
        infos = self.rig.other_infos()
        td = self.move(
            lambda: self.rig.env.restore(snapshot, ids, seeds),
            ids,
            interrupt,
            refusable=lambda: self.model.may_refuse_restore(ids, games),
        )
        if td is BROKEN_OFF:
            self.model.break_off_restore(ids, games)
        elif td is not REFUSED:
            self.model.restore(ids, games, frames_in(td))
            self.expect_other_infos(infos)
            self.rig.latest = td if ids == EVERYONE else None
        return None

    @precondition(lambda self: self.restorable and not self.batched)  # Batched games may differ in what envs share.
    @rule()
    def join_snapshots(self):
        if self.snapshots:
            snapshots, games = zip(*self.snapshots[-2:], strict=True)
            self.snapshots.append((Snapshot.cat(snapshots), list(itertools.chain(*games))))

    @rule(without_games=flags, interrupt=interrupts(1500))
    def save(self, without_games, interrupt):
        games = self.restorable and not without_games
        state = self.insist(lambda: self.rig.collector.state_dict(games=games), interrupt)
        self.model.lose(sorted(self.rig.dead))
        self.states.append((through_a_file(state), self.model.saved(), games))

    @rule(
        age=picks,
        workers=st.none() | picks,
        lag=picks,
        same_seed=flags,
        without_games=flags,
        interrupt=interrupts(3200),
    )
    def load(self, age, workers, lag, same_seed, without_games, interrupt):
        """Load into a new env, or with `workers=None` into the one that there is."""
        if not self.states:
            self.save(without_games=False, interrupt=None)
        state, saved, games = self.states[-1 - age % len(self.states)]
        added = [mark for mark, _ in saved.opponents if mark in self.added]
        if is_new := workers is not None or bool(self.rig.dead):
            count = self.worker_counts[(workers or 0) % len(self.worker_counts)]
            self.build_env(count, self.first_seeds if same_seed else self.seeds(EVERYONE))
        lag = self.lags[lag % len(self.lags)] if self.rig.workers else None
        if is_new or lag != self.rig.lag or any(str(mark) not in self.rig.policy for mark in added):
            self.rig.collect(self.kind, self.learner, self.steps, lag, added)
        self.insist(lambda: self.rig.collector.load_state_dict(state, games=not without_games), interrupt)
        self.known = saved.loaded(games=games and not without_games)
        self.rig.batches = self.rig.latest = None

    @rule(fault=st.sampled_from(["damaged", "size", "policy", "policy"]))
    def load_what_is_refused(self, fault):
        """A state of another size, a damaged one or one of another kind of policy changes nothing."""
        rig, is_league = self.rig, (self.kind == "league") != (fault == "policy")
        state = rig.foreign_state(
            policy_of("league" if is_league else "module", Signer(0)), self.steps + (fault == "size")
        )
        state["episodes"] += fault == "damaged"
        if fault != "policy" or not rig.dead:
            assert (
                self.attempt(lambda: rig.collector.load_state_dict(state), [], None, refusable=lambda: True) is REFUSED
            )
            self.batch(None)

    @rule(workers=picks, lag=picks, games=st.sampled_from(["kept", "kept", "not saved", "not loaded"]), ahead=flags)
    def resume(self, workers, lag, games, ahead):
        """The three calls that matter most together. A run that goes `ahead` shows the draws that must come again."""
        self.save(without_games=games == "not saved", interrupt=None)
        if ahead:
            self.batches(2, None)
        self.load(0, workers, lag, same_seed=True, without_games=games == "not loaded", interrupt=None)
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
        self.known.opponents.append((mark, 1))
        if frozen:
            self.learn()
        else:
            self.added.add(mark)

    @precondition(lambda self: self.kind == "league")
    @rule(pick=picks, weight=st.sampled_from([None, 0, 3]), interrupt=interrupts(100))
    def weigh_or_remove_opponent(self, pick, weight, interrupt):
        league, opponents = self.rig.policy, self.known.opponents
        assert league.names == ["learner", *(str(mark) for mark, _ in opponents)]
        assert [str(mark) in league for mark, _ in opponents] == [one is not None for _, one in opponents]
        if places := [place for place, (_, one) in enumerate(opponents) if one is not None]:
            mark, _ = opponents[place := places[pick % len(places)]]
            change = league.remove if weight is None else lambda name: league.set_weights({name: weight})
            self.insist(lambda: str(mark) in league and change(str(mark)), interrupt)
            opponents[place] = mark, weight

    # Faults

    @precondition(lambda self: any(self.worker_counts))
    @rule(pick=picks, step=st.none() | values, then_save=flags)
    def kill_worker(self, pick, step, then_save):
        """Now, whatever it is doing, or on that `step` of the next batch to start if it has a copy of the policy."""
        rig, in_a_batch = self.rig, step and self.rig.lag is not None and self.kind != "random"
        model = self.model if in_a_batch else self.known
        if rig.workers and self.kills and self.strike(ids := rig.workers[pick % len(rig.workers)]):
            pid, self.kills = rig.env.worker_pids[pick % len(rig.workers)], self.kills - 1
            rig.dead.update([] if self.restarts else ids)
            model.kill(ids)
            if in_a_batch:
                self.learner.fuse = pid, min(step, self.steps)
                self.batch(None)
                self.learner.fuse = None
            if not (in_a_batch and model.under_way):
                kill(pid)
        if then_save:
            self.save(without_games=False, interrupt=None)

    # What the rules share

    def build_env(self, workers, seeds):
        """Returns whether the env is a used one, which has other seeds."""
        self.teardown()
        used = self.kept.pop((workers, self.reseed), None)
        self.rig = used or Rig(self.task, workers, self.backend if workers else "process", seed=seeds, **self.options)
        return bool(used)

    def ahead(self):
        added = [mark for mark, _ in self.known.opponents if mark in self.added]
        return self.rig.ahead(policy_of(self.kind, self.learner, added), self.steps)

    def seeds(self, ids):
        return [next(self.unused_seeds) for _ in ids]

    def players(self):
        if self.kind == "random":
            return Players(None)
        return self.known.players(int(self.learner.mark), league=self.kind == "league")

    def attempt(self, call, ids, interrupt, *, refusable=lambda: False, crashes=False):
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
            if not refusable():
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

    def expect_other_infos(self, infos):
        expect("The other infos", [] if self.batched else infos, self.rig.other_infos())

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
            self.known.iterate()
        # If the call fails, the model cannot learn what became of a batch that it has not seen.
        model = self.known if interrupt is None and not rig.dead else self.model
        batch = self.attempt(lambda: next(rig.batches, RAN_OUT), EVERYONE, interrupt)
        if batch is RAN_OUT:
            rig.batches = None
            model.run_out()
            self.batch(interrupt)
        elif batch is BROKEN_OFF:
            rig.batches = rig.latest = None
            model.break_off_batch(self.players(), self.ahead(), lag=rig.lag)
        else:
            assert batch.shape == (NUM_ENVS, self.steps)
            assert model.ahead or not rig.dead, "The envs of a dead worker moved."
            is_old = model.ahead or (model.under_way and model.under_way.killed)
            rows = rows_in(batch) if is_old else self.take(batch)
            is_stored = model.ahead and rows in model.stored
            self.expect_other_infos([] if is_stored else model.other_infos(EVERYONE, rows))
            model.batch(self.players(), rows, batch["collector", "traj_ids"].tolist(), lag=rig.lag)
            if is_old or model.under_way:
                rig.latest = None
            if model.under_way and BATCHES in model.batches:  # An interrupt has left it open whether that was the last.
                model.see_ahead(self.ahead(), may_fail=bool(rig.dead))

    def step_by_hand(self, ids, actions, resets, interrupt):
        env, td, crashes = self.rig.env, with_actions(ids, actions), actions[0] == (CRASH, CRASH)
        outcome = self.move(
            lambda: env.step_and_maybe_reset(td)[1] if resets else env.step(td),
            ids,
            interrupt,
            refusable=lambda: self.model.may_refuse_step(ids),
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
            steps, following = steps_in(td), frames_in(outcome) if resets else []
            self.model.step(ids, steps, following)
            infos = [(index, 1, frame.note) for index, frame in zip(ids, following, strict=False) if not frame.time]
            self.expect_other_infos(sorted(self.model.other_infos(ids, [[step] for step in steps]) + infos))
