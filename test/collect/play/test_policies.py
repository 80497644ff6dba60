"""Everyday policies and scripts that could go wrong without a word."""

import warnings

import numpy as np
import pytest
import torch
from envs import Together
from helpers import refused

from marlenv import Collector, League, PettingZooEnv, VectorEnv, step_mdp

pytestmark = pytest.mark.oldest

SEATS = {"x": ["player_0"], "o": ["player_1"]}


def first_legal(agents):
    return agents.set("action", agents["action_mask"].int().argmax(-1))


def counts_own_turns(agents):
    first_legal(agents)
    if agents["mask"].any():
        agents["next", "count"] = agents.get("count", torch.zeros(agents.batch_size)) + 1
    return agents


def for_whole_env(td):
    counts_own_turns(td["x"]), first_legal(td["o"])
    return td


@pytest.mark.parametrize("policy", [{"x": counts_own_turns}, for_whole_env])
def test_state_outlasts_a_step_on_which_it_is_not_written(policy):
    env = PettingZooEnv("connect_four_v3", group_map=SEATS, seed=0)
    data = env.rollout(5, policy)
    assert data["next", "x", "count"].flatten().tolist() == [1, 1, 2, 2, 3]
    assert "next" not in data["x"].keys()
    assert env.rollout(2, policy, tensordict=step_mdp(data[-1]))["next", "x", "count"].flatten().tolist() == [3, 4]


@pytest.mark.parametrize("apart", [False, True])
def test_state_outlasts_it_in_a_hand_written_loop_too(apart):
    venv = VectorEnv("connect_four_v3", 1, group_map=SEATS)
    td = venv.reset()
    for _ in range(5):
        td = (venv.send(for_whole_env(td)) or venv.recv() if apart else venv.step_and_maybe_reset(for_whole_env(td)))[1]
    assert td["x", "count"].item() == 3


def test_a_groups_policy_is_told_of_a_reset_without_that_being_recorded():
    data = VectorEnv(Together, 3).rollout(
        6, {"a": lambda agents: first_legal(agents).set("told", agents["is_init"])}, break_when_any_done=False
    )
    assert torch.equal(data["a", "told"], data["is_init"][:, :, None].expand(3, 6, 2, 1))
    assert "is_init" not in data["a"].keys()


EDITS = [
    lambda agents: agents.set("action_mask", agents["action_mask"] & (torch.arange(3) > 0)),
    lambda agents: agents["observation"].add_(1),
]


def editing(edit, *, writes_more=True):
    def policy(agents):
        edit(agents)
        return first_legal(agents.set("action_log_prob", torch.zeros(agents.shape)) if writes_more else agents)

    return policy


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("wrap", [lambda policy: {"a": policy}, League])
@pytest.mark.parametrize("edit", EDITS)
def test_what_a_policy_computed_from_a_changed_input_is_not_recorded(edit, wrap, mode):
    with refused(ValueError, "other values", "action_log_prob", "key of your own"), mode():
        PettingZooEnv(Together).rollout(9, wrap(editing(edit)))


@pytest.mark.parametrize(
    "policy",
    [
        *(editing(edit, writes_more=False) for edit in EDITS),
        editing(lambda agents: agents.update(agents.clone())),
        editing(lambda agents: agents.set("observation", agents["observation"].double())),
        editing(lambda agents: agents.set("observation", agents["observation"].bfloat16()[..., None])),
    ],
)
def test_a_policy_may_cast_its_input_or_change_it_only_to_choose_an_action(policy):
    with warnings.catch_warnings(action="error"):
        data, plain = (PettingZooEnv(Together).rollout(9, {"a": one}) for one in (policy, first_legal))
    assert all(torch.equal(data["a", key], plain["a", key]) for key in ("observation", "action_mask"))


def test_a_stale_input_is_refused_and_the_latest_still_goes_on():
    env = PettingZooEnv("connect_four_v3", seed=0)
    data = env.rollout(4)
    for stale in (step_mdp(data[1]), step_mdp(data[1]).exclude("episode_step", "episode_seed")):
        with refused(ValueError, "latest input", "snapshot"):
            env.rollout(1, tensordict=stale)
    assert env.rollout(1, tensordict=step_mdp(data[-1]))["player", "observation", "observation"][0, 0].sum() == 4


def test_a_constant_observation_hides_no_stale_input():
    env = PettingZooEnv(Together, see=lambda agent, t: np.zeros(2, np.float32))
    first, second = env.rollout(2), env.rollout(2)
    for stale, key in ((step_mdp(second[0]), "episode_step"), (step_mdp(first[1]), "episode_seed")):
        with refused(ValueError, key):
            env.rollout(1, tensordict=stale)


@pytest.mark.parametrize(
    "edit",
    [
        lambda td: td.float(),
        lambda td: td.to(torch.bfloat16),
        lambda td: td.exclude("episode_step", ("agent", "observation")),
        lambda td: td.set(("agent", "normalised"), td["agent", "observation"] / 3 - 1),
    ],
)
def test_the_latest_input_may_be_cast_cut_down_or_added_to(edit):
    env = VectorEnv("simple_spread", 2, seed=0)
    latest = step_mdp(env.rollout(3)[:, -1])
    data = env.rollout(1, tensordict=edit(latest.clone()).update(latest.select("env_id")))
    assert torch.equal(data["agent", "observation"][:, 0], latest["agent", "observation"])


@pytest.mark.parametrize("by_snapshot", [False, True])
def test_an_input_from_another_branch_of_the_episode_is_refused(by_snapshot):
    def pushing(action):
        return {"agent": lambda agents: agents.set("action", torch.full(agents.shape, action))}

    env = PettingZooEnv("simple_spread")
    start, snapshot = env.reset(seed=0), env.snapshot()
    left = env.rollout(3, pushing(1), tensordict=start)
    env.rollout(3, pushing(2), tensordict=env.restore(snapshot) if by_snapshot else env.reset(seed=0))
    with refused(ValueError, "latest input", "observation"):
        env.rollout(1, tensordict=step_mdp(left[-1]))


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("reseed", lambda: PettingZooEnv(Together, reseed="no")),
        ("use_mask", lambda: VectorEnv(Together, 1, use_mask="False")),
        ("break_when_any_done", lambda: PettingZooEnv(Together).rollout(1, break_when_any_done="no")),
        ("asynchronous", lambda: Collector(PettingZooEnv(Together), frames_per_batch=1, asynchronous="no")),
    ],
)
def test_a_string_is_no_flag(name, use):
    with refused(TypeError, name, "True or False"):
        use()


def test_ray_without_workers_is_refused():
    with refused(ValueError, "num_workers"):
        VectorEnv(Together, 1, backend="ray")


def test_by_agent_looks_past_what_is_no_tensor():
    env = PettingZooEnv(Together)
    assert env.by_agent(env.reset().set_non_tensor("note", "hello"), "alive") == {"a_0": True, "a_1": True}


def test_set_attr_reaches_past_a_converters_copy():
    with VectorEnv("simple_spread", 1) as venv:
        venv.set_attr("render_mode", "rgb_array")
        venv.reset()
        assert venv.render().std() > 0
