"""What a search needs of snapshots: repeated ids, joins, new chance, and games that `call` has rewritten."""

import functools

import numpy as np
import pytest
import torch
from batched_envs import Clock, PlainRace, Race, Sticks
from gymnasium import spaces
from helpers import assert_same, refused, through_a_file

from marlenv import BatchedEnv, Collector, MarlEnvError, PettingZooEnv, Snapshot, VectorEnv, step_mdp


def games(td):
    return td.exclude("env_id")


def roller(compiled=False):
    class Roller(BatchedEnv):
        """Shows a draw from `rng`, and the seed that `on_seed` last gave."""

        def __init__(self):
            seen = spaces.Box(-1, 2**31, (2,), np.float64)
            super().__init__(["a_0"], seen, spaces.Discrete(2), arrays={"key": -1}, compiled=compiled)

        def on_seed(self, ids, seeds):
            self.key[ids] = seeds
            if 13 in seeds:
                self.integers(ids, 0)

        def reset(self, ids, options):
            self.step(ids)

        def step(self, ids):
            self.observation[ids, 0] = np.stack([self.random(ids), self.key[ids]], 1)

        def smudge(self, ids):
            self.observation[ids] = 0.5

    return Roller()


def rolled(env, td):
    return env.step(env.rand_action(td))["next", "a", "observation"][..., 0, :].tolist()


class Refilled(Sticks):
    def refill(self, ids, sticks):
        self.sticks[ids] = sticks
        self.show(ids)


class Moved(Race):
    def move(self, ids):
        self.observation["square"][ids], self.action_mask[ids] = 1, [False, True, False]


@pytest.mark.parametrize("task", [Race, PlainRace])
@pytest.mark.parametrize("ids", [[2, 0, 2], [1, 1], [0, 2, 2, 1, 0]])
def test_an_id_can_be_saved_more_than_once(task, ids):
    env, nodes = VectorEnv(task, 3, seed=0), VectorEnv(task, len(ids))
    td = step_mdp(env.rollout(1)[:, -1])
    assert_same(games(nodes.restore(env.snapshot(ids))), games(td[ids]))
    with refused(ValueError, "repeated"):
        env.restore(env.snapshot(0), ids=[1, 1])
    with refused(ValueError, "no envs [3]"):
        env.snapshot([3, 3])


@pytest.mark.parametrize("task", [Race, PlainRace])
def test_joined_snapshots_hold_the_games_of_each_in_order(task):
    one, other, nodes = VectorEnv(task, 2, seed=0), VectorEnv(task, 3, seed=1), VectorEnv(task, 5)
    wanted = torch.cat([step_mdp(env.rollout(1)[:, -1]) for env in (one, other)])
    both = Snapshot.cat([one.snapshot(), one.snapshot()[[]], through_a_file(other.snapshot())])
    assert_same(games(nodes.restore(through_a_file(both))), games(wanted))


def test_joined_games_keep_their_own_settings_and_cannot_mix_shared_ones():
    env, parts = VectorEnv(Clock, 2), []
    env.reset()
    for name, value in (("level", 1), ("level", 2), ("bonus", 5)):
        env.set_attr(name, value)
        parts.append(env.snapshot(0))
    with refused(ValueError, "different set_attr values"):
        env.restore(Snapshot.cat(parts[1:]))
    data = env.rollout(1, tensordict=env.restore(Snapshot.cat(parts[:2])))
    assert data["next", "a", "reward"][:, 0, 0, 0].tolist() == [1, 2]


def test_what_cannot_be_joined_is_refused():
    def saved(dtype):
        class Kept(Clock):
            def __init__(self):
                arrays = {"t": dtype(0), "gift": 0.0}
                BatchedEnv.__init__(self, ["a_0"], spaces.Discrete(2), spaces.Discrete(2), arrays=arrays)

        env = PettingZooEnv(Kept if dtype else Clock)
        env.reset()
        return env.snapshot()

    with refused(ValueError, "at 1", "task"):
        Snapshot.cat([saved(None), saved(np.int8)])
    with refused(ValueError, "at 1", "'t'"):
        Snapshot.cat([saved(np.int8), saved(np.int64)])
    with refused(ValueError, "at least one"):
        Snapshot.cat([])
    for wrong in (None, [1], saved(None)):
        with refused(TypeError, "list of snapshots"):
            Snapshot.cat(wrong)


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "compiled"), [(0, False), (0, True), (2, False)])
def test_a_seed_gives_restored_games_the_chance_that_a_reset_would(workers, compiled):
    task = functools.partial(roller, compiled)
    with VectorEnv(task, 4, num_workers=workers, seed=[5, 6, 7, 8]) as env:
        first = env.reset()
        assert first["a", "observation"][:, 0, 1].tolist() == [5, 6, 7, 8]
        saved, ids = through_a_file(env.snapshot([3, 0, 3])), [3, 0, 2]
        td = env.restore(saved, ids=ids, seed=[20, None, 21])
        assert_same(*(games(one).exclude("episode_seed") for one in (td, first[[3, 0, 3]])))
        assert td["episode_seed"].tolist() == [-1, 5, -1]
        draws = [(20, 0), (5, 1), (21, 0)]
        assert rolled(env, td) == [[np.random.default_rng(seed).random(2)[at], seed] for seed, at in draws]
        wanted = VectorEnv(task, 4).reset(seed=9)["a", "observation"][ids, 0].tolist()
        assert rolled(env, env.restore(saved[0], ids=ids, seed=9)) == wanted
        env.call("smudge", ids=[3])
        seen = env.restore(through_a_file(env.snapshot([3, 1, 3])), ids=ids)["a", "observation"][:, 0].tolist()
        assert seen == [[0.5, 0.5], first["a", "observation"][1, 0].tolist(), [0.5, 0.5]]


def test_a_seed_for_restore_leaves_random_actions_and_reseeding_alone():
    env, untouched = (VectorEnv(Race, 8, seed=0) for _ in range(2))
    env.reset()
    one, other = env.rand_action(env.restore(env.snapshot(), seed=4)), untouched.rand_action(untouched.reset())
    assert_same(one.exclude("episode_seed"), other.exclude("episode_seed"))
    assert_same(env.reset(), untouched.reset())


@pytest.mark.parametrize(("task", "seed", "word"), [(PlainRace, 1, "batched"), (Race, -1, "seed"), (Race, [1, 2], "2")])
def test_a_seed_that_cannot_be_used_is_refused_before_anything_changes(task, seed, word):
    env = PettingZooEnv(task, seed=0)
    td = env.rand_action(env.reset())
    with refused(ValueError, word):
        env.restore(env.snapshot(), seed=seed)
    env.step(td)


@pytest.mark.slow
@pytest.mark.parametrize("num_workers", [0, 2])
def test_without_a_seed_on_seed_gets_a_random_one_for_the_first_reset_alone(num_workers):
    def keys(td):
        return td["a", "observation"][:, 0, 1].tolist()

    with VectorEnv(roller, 6, num_workers=num_workers, reseed=False) as env:
        first = keys(env.reset(seed=[7, None, None, None, None, None]))
        assert (first[0], len(set(first)), keys(env.reset())) == (7, 6, first)
        resumed = VectorEnv(roller, 6, reseed=False)
        resumed.restore(env.snapshot())
        assert keys(resumed.reset()) == first


def test_a_fault_in_on_seed_leaves_the_env_in_need_of_a_reset():
    env = PettingZooEnv(roller)
    td = env.rand_action(env.reset())
    with pytest.raises(MarlEnvError, match="on_seed"):
        env.restore(env.snapshot(), seed=13)
    with refused(RuntimeError, "reset"):
        env.step(td)


@pytest.mark.parametrize("observe", ["all", "acting"])
def test_a_rewritten_game_shows_what_one_that_was_played_there_shows(observe):
    env, played = (VectorEnv(Refilled, 2, observe=observe) for _ in range(2))
    td, wanted = env.reset(), played.reset()
    for taken in (2, 2, 0, 0):  # Eight of the ten sticks.
        wanted = step_mdp(played.step(wanted.set(("player", "action"), torch.full((2, 2), taken))))
    env.call("refill", 2, ids=[1])
    again = played.restore(env.snapshot())["player"]
    assert_same(again[0], td["player"][0])
    assert_same(again[1], wanted["player"][1])


@pytest.mark.parametrize("compiled", [False, True])
def test_rewriting_reaches_the_live_agents_and_changes_nothing_else(compiled):
    env, nodes = (VectorEnv(Moved, 32, seed=0, compiled=compiled) for _ in range(2))
    td = env.reset()
    for _ in range(5):
        td = env.step_and_maybe_reset(env.rand_action(td))[1]
    wanted, alive = td.clone(), td["runner", "alive"]
    wanted["runner", "observation", "square"][alive] = 1
    wanted["runner", "action_mask"][alive] = torch.tensor([False, True, False])
    env.call("move")
    assert not alive.all()
    assert_same(nodes.restore(env.snapshot()), wanted)


def test_saving_a_rewritten_game_changes_no_run():
    envs = [VectorEnv(Moved, 4, seed=0) for _ in range(3)]
    plain, saved, resumed = (Collector(env, frames_per_batch=8) for env in envs)
    for collector, env in zip((plain, saved), envs, strict=False):
        next(iter(collector))
        env.call("move")
    envs[1].snapshot()
    resumed.load_state_dict(saved.state_dict())
    wanted = next(iter(plain))
    assert_same(next(iter(saved)), wanted)
    assert_same(next(iter(resumed)), wanted)
