"""`step` and `rollout`: actions, policies, seeds and memory."""

import gc
import random
import tracemalloc

import numpy as np
import pytest
import torch
from envs import PAIR, THREE, Dice, InTurn, Together
from gymnasium import spaces
from helpers import assert_same, refused
from policies import counting
from tensordict import TensorDict

from marlenv import PettingZooEnv, VectorEnv, step_mdp

pytestmark = pytest.mark.oldest


def whole_counting(td):
    counting(td["a"])
    td["next", "a", "count"] = td["a"].pop("next")["count"]
    td["next", "steps"] = td.get("steps", torch.zeros(td.batch_size)) + 1
    return td


def by_hand(env, steps, policy):
    td, rows = env.reset(), []
    for _ in range(steps):
        row, td = env.step_and_maybe_reset(policy(td))
        rows.append(row)
    return rows


@pytest.mark.parametrize(
    "make", [lambda: PettingZooEnv("tictactoe_v3", seed=0), lambda: VectorEnv("tictactoe_v3", 3, seed=0)]
)
def test_a_hand_written_loop_equals_a_rollout(make):
    env = make()
    assert_same(torch.stack(by_hand(env, 30, env.rand_action), -1), make().rollout(30, break_when_any_done=False))


def test_step_mdp_gives_the_next_input():
    env = PettingZooEnv(Together(announce=lambda t: {"reward": t}))
    data = env.rollout(2)
    assert_same(step_mdp(data[0]), data[1].exclude("next", ("a", "action")))


def test_chained_rollouts_equal_one():
    whole = PettingZooEnv(Dice, seed=0).rollout(12, {"a": counting}, break_when_any_done=False)
    env, parts = PettingZooEnv(Dice, seed=0), []
    for steps in (3, 2, 7):  # The second stops where an episode does.
        start = step_mdp(parts[-1][-1]) if parts else None
        parts.append(env.rollout(steps, {"a": counting}, break_when_any_done=False, tensordict=start))
    assert_same(torch.cat(parts), whole)


@pytest.mark.parametrize("policy", [{"a": counting}, whole_counting])
def test_recurrent_state_advances_for_those_who_act_and_is_zeroed_by_a_reset(policy):
    data = PettingZooEnv(InTurn).rollout(6, policy, break_when_any_done=False)
    assert data["a", "count"].tolist() == [[0, 0], [1, 0], [1, 1], [2, 1], [0, 0], [1, 0]]
    assert data["next", "a", "count"][3].tolist() == [2, 2]


def test_recurrent_state_at_the_root_advances_on_every_step():
    data = PettingZooEnv(InTurn).rollout(6, whole_counting, break_when_any_done=False)
    assert data["steps"].tolist() == [0, 1, 2, 3, 0, 1]


def test_recurrent_state_works_the_same_by_hand():
    rows = by_hand(PettingZooEnv(InTurn, seed=0), 6, whole_counting)
    assert "count" not in rows[0]["a"].keys()
    assert_same(
        torch.stack(rows[1:]), PettingZooEnv(InTurn, seed=0).rollout(6, whole_counting, break_when_any_done=False)[1:]
    )


def test_each_groups_policy_sees_its_own_keys_and_the_rest_play_at_random():
    def policy(group):
        assert (group.batch_size, "a" in group.keys()) == ((1,), False)
        return TensorDict(action=torch.tensor([2]), value=group["observation"][:, :1] * 2, batch_size=[1])

    data = PettingZooEnv(Together(["a_0", "b_0"], length=40), seed=0).rollout(40, {"a": policy})
    assert (data["a", "action"].unique().tolist(), data["b", "action"].unique().tolist()) == ([2], [0, 1, 2])
    assert data["a", "value"].flatten().tolist() == list(range(0, 80, 2))


def test_gradients_reach_what_a_policy_recorded():
    weight = torch.ones((), requires_grad=True)
    env = PettingZooEnv(Together)
    env.rollout(9, lambda td: env.rand_action(td).set("score", weight * td["a", "observation"][0, 0]))[
        "score"
    ].sum().backward()
    assert weight.grad == 0 + 1 + 2 + 3


@pytest.mark.filterwarnings("ignore:The policy gave")
def test_a_policy_that_edits_its_input_corrupts_nothing():
    def vandal(td):
        env.rand_action(td)
        for key in ("observation", "mask", "action_mask", "alive"):
            td["player", key].zero_()
        return td

    env = PettingZooEnv("tictactoe_v3", seed=0)
    assert_same(env.rollout(9, vandal), PettingZooEnv("tictactoe_v3", seed=0).rollout(9))


@pytest.mark.parametrize("shape", [(2,), (64, 64)])
def test_nothing_returned_is_changed_later_or_shares_memory(shape):
    env = PettingZooEnv(Together(observation_space=spaces.Box(0, 9, shape)))
    data = env.rollout(6, break_when_any_done=False)
    row, following = env.step_and_maybe_reset(env.rand_action(env.reset()))
    kept = [data["next"].clone(), row.clone()]
    for edited in (data.exclude("next"), following, step_mdp(row)):
        edited.zero_()
    env.rollout(3)
    assert_same(data["next"], kept[0])
    assert_same(row, kept[1])
    assert all(value.is_contiguous() for value in data.values(True, True))


@pytest.mark.parametrize(
    ("space", "one_hot", "action", "word"),
    [
        (THREE, False, [0, 3], "from 0 to 2"),
        (THREE, False, [0, -1], "-1"),
        (THREE, False, [0, 0.5], "0.5"),
        (THREE, False, [0, float("nan")], "nan"),
        (THREE, False, [[0], [1]], "(2, 1)"),
        (THREE, True, [[1, 0, 0], [1, 1, 0]], "one-hot"),
        (THREE, True, [[1, 0, 0], [0, 0, 0]], "one-hot"),
        (THREE, True, [0, 1], "categorical_actions"),
        (PAIR, False, [[0, 0], [0, float("nan")]], "NaN"),
        (PAIR, False, [0.0, 0.0], "(2, 2)"),
        (spaces.MultiDiscrete([2, 3]), False, [[0, 2], [2, 0]], "[1, 2]"),
        (spaces.MultiBinary(2), False, [[0, 1], [2, 0]], "whole numbers"),
        (spaces.Box(0, 9, (1,), np.uint8), False, [[0], [256]], "256"),
        ({"a_0": THREE, "a_1": spaces.Discrete(2)}, False, [2, 2], "from 0 to 1"),
    ],
)
def test_a_bad_action_is_refused_before_the_env_moves(space, one_hot, action, word):
    env = PettingZooEnv(Together(action_space=space), categorical_actions=not one_hot)
    td = env.reset()
    with refused(ValueError, "Agent 'a_", word):
        env.step(td.set(("a", "action"), torch.tensor(action)))
    assert env.unwrapped.received == []
    assert env.step(env.rand_action(td))["next", "a", "observation"][0, 0] == 1


def test_only_the_actions_of_those_who_act_matter():
    env = PettingZooEnv(InTurn(agents=["a_0", "a_1", "b_0"]))
    td = env.reset()
    with refused(ValueError, "'a_0' acts now", "rand_action"):
        env.step(td)
    env.step(td.set(("a", "action"), torch.tensor([2, float("nan")])))
    assert env.unwrapped.received == [{"a_0": 2}]


def test_box_actions_out_of_bounds_go_to_the_env_as_its_own_copy():
    env = PettingZooEnv(Together(action_space=PAIR))
    env.rollout(2, lambda td: td.set(("a", "action"), 500 + td["a", "observation"].double()))
    assert [(step["a_0"].dtype, step["a_0"][0]) for step in env.unwrapped.received] == [
        (np.float32, 500),
        (np.float32, 501),
    ]


@pytest.mark.parametrize(
    ("policy", "kind", "word"),
    [
        ({"b": counting}, ValueError, "['b']"),
        ("greedy", TypeError, "'greedy'"),
        (lambda td: None, TypeError, "NoneType"),
    ],
)
def test_bad_policies(policy, kind, word):
    with refused(kind, word):
        PettingZooEnv(Together).rollout(2, policy)


@pytest.mark.parametrize("seed", [0, 7])
def test_the_seed_reaches_the_env_unchanged_once(seed):
    env = PettingZooEnv(Together, reseed=False, seed=seed)
    env.rollout(9, break_when_any_done=False)
    env.reset(seed=4, options={"level": 2})
    assert env.unwrapped.options == {"level": 2}
    env.set_seed(5)
    env.reset()
    assert env.unwrapped.seeds == [seed, None, None, 4, 5]


def test_reseed_gives_each_episode_its_own_repeatable_seed():
    def seeds():
        env = PettingZooEnv(Together, seed=3)
        env.rollout(16, break_when_any_done=False)
        return env.unwrapped.seeds

    assert seeds() == seeds()
    assert (seeds()[0], len(set(seeds()) - {None})) == (3, 4)


def test_global_random_state_is_left_alone():
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    one, other = (PettingZooEnv(Dice, probe_steps=3).rollout(5) for _ in range(2))
    assert states() == before
    assert not torch.equal(one["a", "observation"], other["a", "observation"])


@pytest.mark.parametrize("shape", [(50,), (100, 100)])
@pytest.mark.parametrize("until_done", [True, False])
def test_peak_memory_follows_the_data(shape, until_done):
    env = PettingZooEnv(Together(observation_space=spaces.Box(0, 999, shape), length=700 if until_done else 50))
    env.unwrapped.step = lambda actions, step=env.unwrapped.step: (step(actions), env.unwrapped.received.clear())[0]
    tracemalloc.start()
    data = env.rollout(10**12 if until_done else 700, break_when_any_done=until_done)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert data["a", "observation"].flatten(1)[:, -1].tolist() == [t % env.unwrapped.length for t in range(700)]
    assert peak < 1.3 * data.bytes()


def large_env():
    """It shows the number of the step in every pixel, and 100 steps take 16 MB."""
    return PettingZooEnv(Together(observation_space=spaces.Box(0, 999, (100, 100)), length=999), seed=0)


def go_on(env, latest):
    return env.rollout(100, break_when_any_done=False, tensordict=latest)


@pytest.mark.parametrize(
    "keep", [lambda seen: seen, lambda seen: seen[5:, 0], lambda seen: seen.numpy()[::2], np.from_dlpack]
)
def test_the_memory_of_a_rollout_is_not_used_again_while_any_view_of_it_lives(keep):
    env = large_env()
    latest, kept = env.reset(), []
    for index in range(6):
        data = go_on(env, latest)
        assert data["a", "observation"][:, 0, -1, -1].tolist() == list(range(100 * index, 100 * index + 100))
        if index % 3 != 1:
            view = keep(data["next", "a", "observation"])
            kept.append((view, np.asarray(view).copy()))
        latest = step_mdp(data[-1]).clone()
        del data
    assert all(np.array_equal(view, copy) and copy.all() for view, copy in kept)


def test_a_loop_of_rollouts_takes_no_fresh_memory_and_close_frees_what_it_kept():
    env = large_env()
    tracemalloc.start()
    data = go_on(env, env.reset())
    data = go_on(env, step_mdp(data[-1]))
    size, held = data.bytes(), tracemalloc.get_traced_memory()[0]
    tracemalloc.reset_peak()
    for _ in range(4):
        gc.collect()  # With tensordict 0.11, a dropped rollout can be held by a cycle.
        data = go_on(env, step_mdp(data[-1]))
    peak = tracemalloc.get_traced_memory()[1]
    del data
    env.close()
    gc.collect()
    left = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert peak < held + size / 10
    assert left < size / 10


def test_a_rollout_that_cannot_fit_is_refused_before_it_starts():
    env = PettingZooEnv(Together)
    with refused(MemoryError, "GB", "Collector"):
        env.rollout(10**13, break_when_any_done=False)
    assert not env.unwrapped.seeds


def test_tensors_go_to_the_envs_device():
    env = PettingZooEnv(Together, device="meta")
    for data in (env.reset(), env.rollout(3), env.fake_tensordict()):
        assert {data.device.type} | {value.device.type for value in data.values(True, True)} == {"meta"}


@pytest.mark.parametrize("one_hot", [False, True])
def test_pettingzoo_style_dicts_in_and_out(one_hot):
    space = spaces.Dict(move=spaces.Discrete(3, start=5), aim=PAIR)
    env = PettingZooEnv(InTurn(action_space=space), categorical_actions=not one_hot)
    action = {"a_0": {"move": 6, "aim": np.float32([1, 2])}}
    td = env.step(env.set_actions(env.reset(), action))
    np.testing.assert_equal([env.unwrapped.received[0], env.by_agent(td, "action")], [action, action])
    assert env.by_agent(td["next"], "mask") == {"a_0": False, "a_1": True}
    with refused(ValueError, "'a_1' acts now"):
        env.set_actions(step_mdp(td), action)
    with refused(TypeError, "set_actions"):
        env.step(action)


def test_one_env_gives_an_attribute_from_beneath_its_wrappers():
    assert PettingZooEnv("simple_spread", max_cycles=7).get_attr("max_cycles") == 7
