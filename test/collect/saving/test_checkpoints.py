"""A `Collector`'s state where something has gone wrong, and without its games."""

import contextlib
import io
import itertools
import os
import signal
import sys
from functools import partial

import numpy as np
import pytest
import torch
from batched_envs import Clock
from envs import Dice, Paid
from helpers import assert_same, refused, through_a_file

from marlenv import Collector, League, MarlEnvError, VectorEnv

both_kinds = pytest.mark.parametrize("task", [Clock, Paid])


def collector_of(task, **options):
    env = VectorEnv(task, 2, **options)
    return env, Collector(env, frames_per_batch=6)


def taught(task, **options):
    """Each step pays env 0 the bonus of 100, and env 1 also a level of 20 and the 3 of its options."""
    env, collector = collector_of(task, seed=0, **options)
    env.set_attr("bonus", 100.0), env.set_attr("level", 20.0, ids=1), env.set_options({"gift": 3}, ids=1)
    return env, collector


def pay(collector):
    return [row.unique().tolist() for row in next(iter(collector))["next", "a", "reward"]]


def assert_still_taught(state, task, **loading):
    env, resumed = collector_of(task)
    env.set_attr("level", 7.0)
    resumed.load_state_dict(through_a_file(state), **loading)
    assert pay(resumed) == [[100], [123]]


@both_kinds
@pytest.mark.parametrize("batches", [0, 1])
@pytest.mark.parametrize(("saving", "loading"), [(True, True), (True, False), (False, True)])
def test_a_state_holds_every_setting_with_or_without_games(task, batches, saving, loading):
    collector = taught(task)[1]
    list(itertools.islice(collector, batches))
    assert_still_taught(collector.state_dict(games=saving), task, games=loading)


@both_kinds
@pytest.mark.parametrize("on_failure", ["raise", "restart"])
def test_a_state_after_a_lost_worker_has_the_others_games_and_all_settings(task, on_failure):
    env, collector = taught(task, num_workers=2, on_failure=on_failure)
    with env:
        next(iter(collector))
        os.kill(env.worker_pids[1], signal.SIGKILL)
        state = collector.state_dict()
    assert_still_taught(state, task)
    (resumed := collector_of(task)[1]).load_state_dict(state)
    assert next(iter(resumed))["a", "observation"][:, 0, 0, 0].tolist() == [3, 0]


@both_kinds
def test_a_restart_after_a_restore_has_the_settings_of_the_restored_game(task):
    env, collector = taught(task, num_workers=1, on_failure="restart")
    with env:
        env.reset()
        snapshot = env.snapshot()
        env.set_attr("level", 1.0)
        env.restore(snapshot)
        os.kill(env.worker_pids[0], signal.SIGKILL)
        assert pay(collector) == [[100], [123]]


def test_a_worker_that_died_before_a_state_was_loaded_changes_nothing_after_it():
    env, collector = collector_of(Dice, num_workers=1, on_failure="restart", seed=0)
    with env:
        next(iter(collector))
        state = collector.state_dict(games=False)
        collector.load_state_dict(state)
        wanted = next(iter(collector))
        os.kill(env.worker_pids[0], signal.SIGKILL)
        collector.load_state_dict(state)
        assert_same(next(iter(collector)), wanted)


def test_a_state_can_be_taken_and_loaded_from_inside_a_batch():
    env, states = taught(Clock)[0], []

    def policy(agents):
        states.append(collector.state_dict())
        return agents.set("action", torch.zeros(agents.shape, dtype=torch.int64))

    collector = Collector(env, {"a": policy}, frames_per_batch=6)
    assert pay(collector) == [[100], [123]]
    assert_still_taught(states[1], Clock)


def test_an_interrupt_on_any_line_of_a_recorded_reset_leaves_a_state_that_loads():
    env, collector = taught(Paid)
    for line in itertools.count(0, 3):
        env.rollout(4)
        lines = itertools.count()

        def trace(frame, event, _, line=line, lines=lines):
            if event == "line" and next(lines) == line:
                raise KeyboardInterrupt
            return trace if os.path.join("marlenv", "envs") in frame.f_code.co_filename else None

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            with contextlib.suppress(KeyboardInterrupt):
                env.reset()
                break
        finally:
            sys.settrace(before)
        assert_still_taught(collector.state_dict(), Paid)
    assert line > 50


class Drifting(Dice):
    """Its observations depend on all earlier episodes, as those of a wrapper with running statistics do."""

    looks = 0

    def reset(self, seed=None, options=None):
        self.looks += 1
        seen, infos = super().reset(seed, options)
        return {agent: value + self.looks for agent, value in seen.items()}, infos

    def step(self, actions):
        seen, *rest = super().step(actions)
        return {agent: value + self.looks for agent, value in seen.items()}, *rest


def test_games_that_cannot_be_restored_can_be_left_out_and_all_else_goes_on():
    def make():
        league = League(None, seed=0)
        return league, Collector(VectorEnv(Drifting, 2, seed=0), league, frames_per_batch=6, total_frames=36)

    (league, collector), (other_league, resumed) = make(), make()
    league.add("random", None)
    last = list(itertools.islice(collector, 3))[-1]
    with refused(RuntimeError, "games=False"):
        resumed.load_state_dict(collector.state_dict())
    assert other_league.names == ["learner"]
    resumed.load_state_dict(collector.state_dict(), games=False)
    first, *rest = resumed
    assert (len(rest), other_league.names, bool(first["is_init"][:, 0].all())) == (2, ["learner", "random"], True)
    assert (
        first["collector", "traj_ids"][:, 0].tolist()
        == (last["collector", "traj_ids"].max() + torch.tensor([1, 2])).tolist()
    )


@pytest.mark.parametrize("fault", ["games", "league"])
def test_a_load_that_is_refused_late_puts_everything_back(fault):
    class Fickle(Paid):
        def reset(self, seed=None, options=None):
            if self.level == 20 and is_loading and fault == "games":
                raise RuntimeError("Not today.")
            return super().reset(seed, options)

    is_loading, env = False, taught(Fickle)[0]
    next(iter(source := Collector(env, League(None) if fault == "league" else None, frames_per_batch=6)))
    collector, calm = (collector_of(Fickle, seed=1)[1] for _ in "12")
    next(iter(collector)), next(iter(calm))
    is_loading = True
    with pytest.raises(MarlEnvError, match=r"Not today|League"):
        collector.load_state_dict(source.state_dict())
    for _ in range(3):
        assert_same(next(iter(collector)), next(iter(calm)))


def test_a_state_with_other_info_keys_is_refused():
    with refused(ValueError, "info.won", "info_spaces="):
        collector_of(Dice)[1].load_state_dict(collector_of(Dice, info_spaces={"won": bool})[1].state_dict())


@pytest.mark.parametrize("reseed", [False, True])
def test_a_state_loads_whichever_reseed_it_was_saved_with(reseed):
    env, collector = collector_of("fast/simple_spread_v4", seed=0, reseed=reseed)
    next(iter(collector))
    other, resumed = collector_of("fast/simple_spread_v4", reseed=not reseed)
    resumed.load_state_dict(through_a_file(collector.state_dict()))
    assert_same(next(iter(resumed)), next(iter(collector)))
    assert [bool((one.reset()["episode_seed"] >= 0).all()) for one in (env, other)] == [reseed, not reseed]


@pytest.mark.parametrize("reseed", [False, True])
def test_episodes_after_a_state_without_games_repeat_no_earlier_ones_and_are_the_same_each_time(reseed):
    collector, openings = collector_of(Dice, seed=0, reseed=reseed)[1], []
    for _ in range(4):
        state, copies = collector.state_dict(games=False), [collector_of(Dice, seed=0, reseed=reseed)[1] for _ in "12"]
        for one in copies:
            one.load_state_dict(state)
        collector, batch = copies[0], next(iter(copies[0]))
        assert_same(next(iter(copies[1])), batch)
        openings += batch["a", "observation"][:, 0, 0, 0].tolist()
    assert len(set(openings)) == 8


def test_saving_an_episode_without_a_seed_names_both_ways_out():
    collector = collector_of(Dice, seed=0, reseed=False)[1]
    list(itertools.islice(collector, 3))
    with refused(RuntimeError, "reseed=True", "games=False"):
        collector.state_dict()


def test_an_env_that_is_not_restorable_saves_all_but_its_games():
    task = partial(Clock, restorable=False)
    env, collector = taught(task)
    with refused(RuntimeError, "restorable=False", "games=False"):
        collector.state_dict()
    next(iter(collector))
    with refused(RuntimeError, "restorable=False"):
        env.snapshot()
    with refused(RuntimeError, "restorable=False", "games=False"):
        collector.state_dict()
    assert_still_taught(collector.state_dict(games=False), task)


def test_equal_settings_in_another_order_are_equal():
    one, other = VectorEnv(Clock, 2, seed=0), VectorEnv(Clock, 2, seed=0)
    one.set_attr("bonus", 1.0), one.set_attr("notes", {"x": 1, "y": np.ones(2)}), one.rollout(2)
    other.set_attr("notes", {"y": np.ones(2), "x": 1}), other.set_attr("bonus", 1.0)
    assert other.restore(one.snapshot(0), ids=0)["a", "observation"].unique().tolist() == [2]
    other.set_attr("notes", {"y": np.zeros(2), "x": 1})
    with refused(ValueError, "Restore all of them"):
        other.restore(one.snapshot(0), ids=0)


def test_a_state_for_another_list_of_tasks_is_refused():
    one, same, other = (collector_of([partial(Dice, length=n) for n in (4, m)])[1] for m in (7, 7, 6))
    same.load_state_dict(one.state_dict())
    with refused(ValueError, "length: 7", "length: 6"):
        other.load_state_dict(one.state_dict())


@both_kinds
@pytest.mark.parametrize("kind", ["snapshot", "state"])
def test_no_flipped_bit_gives_other_data(task, kind):
    env, collector = taught(task)
    next(iter(collector))
    torch.save(env.snapshot() if kind == "snapshot" else collector.state_dict(), file := io.BytesIO())

    def resume(saved):
        return env.restore(saved) if kind == "snapshot" else collector.load_state_dict(saved) or next(iter(collector))

    expected, refusals = resume(torch.load(io.BytesIO(file.getvalue()))), 0
    for bit in np.random.default_rng(0).integers(8 * file.tell(), size=150):
        damaged = bytearray(file.getvalue())
        damaged[bit // 8] ^= 1 << bit % 8
        try:
            saved = torch.load(io.BytesIO(damaged))
        except Exception:
            continue
        try:
            assert_same(resume(saved), expected)
        except MarlEnvError:
            refusals += 1
    assert refusals > 10


def test_a_set_attr_that_meets_a_lost_worker_is_recorded_for_all_envs():
    env, collector = taught(Paid, num_workers=2)
    with env:
        env.set_attr("bonus", 1.0)
        os.kill(env.worker_pids[0], signal.SIGKILL)
        with refused(RuntimeError, "died"):
            env.set_attr("bonus", 100.0)
        assert_still_taught(collector.state_dict(), Paid)


def test_a_signal_handler_can_take_a_state_while_the_program_takes_one():
    env, collector = taught(Clock, num_workers=2)
    states, before = [], signal.signal(signal.SIGPROF, lambda *_: states.append(collector.state_dict()))
    try:
        next(iter(collector))
        signal.setitimer(signal.ITIMER_PROF, 0.02, 0.02)
        while len(states) < 20:
            assert collector.state_dict()["ids"] == [0, 1]
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0), signal.signal(signal.SIGPROF, before), env.close()
    assert_still_taught(states[-1], Clock)


def test_envs_restored_after_a_state_without_games_share_their_later_episodes():
    env, collector = collector_of("fast/simple_spread_v4", seed=0, reseed=False)
    next(iter(collector))
    game = env.snapshot(0)
    collector.load_state_dict(collector.state_dict(games=False))
    env.restore(game)
    first, second = env.reset()["agent", "observation"]
    assert torch.equal(first, second)
