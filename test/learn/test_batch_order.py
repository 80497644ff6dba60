"""Batches whose steps are out of order are refused, and gaps between batches are noticed."""

import functools

import pytest
import torch
from helpers import assert_same, refused

from marlenv import AgentTransitions, Collector, EpisodeStats, PettingZooEnv, VectorEnv, agent_sequences, gae

GROUPS = {"tictactoe_v3": "player", "simple_spread_v4": "agent"}
both_tasks = pytest.mark.parametrize(("task", "group"), GROUPS.items())


@functools.cache
def _played(task):
    data = VectorEnv(task, 4, seed=0).rollout(60, break_when_any_done=False)
    for step in (data, data["next"]):
        step[GROUPS[task], "state_value"] = step[GROUPS[task], "mask"][..., None] * 0.5
    data.names = None
    return data


def played(task):
    return _played(task).clone()


def advantages(batch, group):
    return gae(batch.clone(), group, gamma=0.9, lmbda=0.8)[group, "advantage"]


def shuffled(data):
    return data[..., torch.randperm(data.shape[-1], generator=torch.Generator().manual_seed(0))]


DISORDERS = {
    "flattened": lambda data: data[:, 3:11].reshape(-1),
    "time-major": lambda data: data.transpose(0, 1),
    "time-major and flattened": lambda data: data.transpose(0, 1).reshape(-1),
    "shuffled": lambda data: shuffled(data.reshape(-1)),
    "shuffled in time": shuffled,
    "one env shuffled": lambda data: shuffled(data[0]),
    "reversed": lambda data: data[:, [4, 3, 2, 1]],
    "with a hole": lambda data: data[:, [0, 1, 4, 5]],
}


@both_tasks
@pytest.mark.parametrize("disorder", DISORDERS)
@pytest.mark.parametrize("hidden", [(), ("env_id",)], ids=["with ids", "without ids"])
def test_steps_out_of_order_are_refused(task, group, disorder, hidden):
    batch = DISORDERS[disorder](played(task).exclude(*hidden))
    sequences = functools.partial(agent_sequences, group=group, length=4)
    for tool in (functools.partial(advantages, group=group), AgentTransitions(group), EpisodeStats(), sequences):
        with refused(ValueError, "must be time", "flattening"):
            tool(batch)


@both_tasks
def test_steps_in_order_are_taken_in_any_arrangement(task, group):
    data = played(task)
    expected = advantages(data, group)
    assert torch.equal(advantages(data[2], group), expected[2])
    assert torch.equal(advantages(data[:, 7:], group), expected[:, 7:])
    assert torch.equal(advantages(data.reshape(2, 2, 60), group), expected.unflatten(0, (2, 2)))
    assert torch.equal(advantages(torch.stack([data[3], data[0]]), group), expected[[3, 0]])
    assert torch.equal(advantages(torch.cat([data, data], 1), group), torch.cat([expected, expected], 1))
    assert torch.equal(advantages(data.reshape(-1), group), expected.flatten(0, 1))  # Each env begins with a reset.
    padded = torch.cat([data, torch.zeros_like(data[:, :3])], 1)
    assert torch.equal(advantages(padded, group)[:, :60], expected)


def test_a_script_may_rewrite_the_inputs_and_strike_out_turns():
    data = played("simple_spread_v4")
    expected = advantages(data, "agent")
    data["agent", "observation"] /= 3
    data["agent", "mask"][..., 0] = False
    assert torch.equal(advantages(data, "agent"), expected * torch.tensor([[0], [1], [1]]))


@pytest.mark.parametrize("side", [(), ("next",)])
def test_a_script_may_clip_one_side(side):
    data = played("simple_spread_v4")
    expected = advantages(data, "agent")
    data[(*side, "agent", "observation")].clamp_(-1.5, 1.5)
    assert torch.equal(advantages(data, "agent"), expected)


def test_noise_between_batches_is_not_dropped_without_a_word():
    data, stats = played("simple_spread_v4"), EpisodeStats()
    stats(data[:, :10])
    data["agent", "observation"] += torch.randn_like(data["agent", "observation"])
    data["next", "agent", "observation"][:, :-1] = data["agent", "observation"][:, 1:]
    with pytest.warns(UserWarning, match="steps seem to be missing"):
        stats(data[:, 10:])


def test_nan_in_an_observation_is_no_disorder():
    data = played("simple_spread_v4")
    data["agent", "observation"][:, 5] = data["next", "agent", "observation"][:, 4] = torch.nan
    assert EpisodeStats()(data)["length"].tolist() == [25] * 8


def test_an_episode_whose_start_was_not_seen_is_left_out():
    data, stats = played("simple_spread_v4")[0], EpisodeStats()
    assert stats(data[20:])["length"].tolist() == [25]
    stats(data[:10])
    stats.reset()
    assert [len(stats(piece)) for piece in data[10:].split(10)] == [0, 0, 0, 1, 0]


def test_without_is_init_a_batch_is_taken_to_begin_an_episode():
    stats = EpisodeStats()
    pieces = played("simple_spread_v4")[0].exclude("is_init").split(10)
    assert torch.cat([stats(piece) for piece in pieces])["length"].tolist() == [25, 25]


@pytest.mark.parametrize("envs", [0, slice(2), slice(None)])
def test_an_episode_with_a_skipped_batch_is_left_out(envs):
    data, stats = played("simple_spread_v4")[envs], EpisodeStats()
    first, _, *rest = data.split(5, -1)
    with pytest.warns(UserWarning, match="steps seem to be missing"):
        found = torch.cat([stats(piece) for piece in (first, *rest)])
    assert_same(found, EpisodeStats()(data[..., 25:]))


def test_no_turn_is_closed_across_a_skipped_batch():
    data, transitions = played("tictactoe_v3"), AgentTransitions("player")
    transitions(data[:, :1])
    with pytest.warns(UserWarning, match="steps seem to be missing"):
        found = transitions(data[:, 3:])
    assert_same(found, AgentTransitions("player")(data[:, 3:]))


@pytest.mark.parametrize("envs", [0, slice(None)])
def test_running_statistics_are_no_gap(envs):
    stats, lengths = EpisodeStats(), []
    for piece in played("simple_spread_v4")[envs].split(10, -1):
        seen = piece["agent", "observation"].flatten(0, -2)
        mean, deviation = seen.mean(0), seen.std(0) + 1e-3
        for step in (piece, piece["next"]):
            step["agent", "observation"] = ((step["agent", "observation"] - mean) / deviation).clamp(-2, 2)
        lengths += stats(piece)["length"].tolist()
    assert lengths == [25] * (2 if envs == 0 else 8)


def test_a_refused_batch_changes_nothing():
    batches, stats = (
        list(Collector(PettingZooEnv("simple_spread_v4"), frames_per_batch=15, total_frames=30)),
        EpisodeStats(),
    )
    stats(batches[0])
    with refused(ValueError, "in order"):
        stats(shuffled(batches[1]))
    assert stats(batches[1])["length"].tolist() == [25]


def test_without_the_check_observations_may_change_and_no_episode_is_dropped():
    data, stats = played("simple_spread_v4"), EpisodeStats(check_order=False)
    noisy = data.clone()
    noisy["agent", "observation"][:, 7::2] += 1
    with refused(ValueError, "check_order=False"):
        advantages(noisy, "agent")
    estimated = gae(noisy.clone(), "agent", gamma=0.9, lmbda=0.8, check_order=False)
    assert torch.equal(estimated["agent", "advantage"], advantages(data, "agent"))
    assert len(AgentTransitions("agent", check_order=False)(noisy)) == 4 * 60 * 3
    assert agent_sequences(noisy, "agent", 5, check_order=False)["filled"].sum() == 4 * 60 * 3
    assert len(stats(noisy[:, :7])) + len(stats(noisy[:, 7:])) == 4 * 2
    with refused(ValueError, "must be time"):  # The other keys still count.
        EpisodeStats(check_order=False)(data.transpose(0, 1))


@pytest.mark.parametrize(("env", "step"), [(0, 1), (2, 24), (2, 26), (63, 29)])
def test_one_wrong_number_in_a_large_batch_is_found(env, step):
    data = VectorEnv("fast/simple_spread_v4", 64, seed=0).rollout(30, break_when_any_done=False)
    data["agent", "observation"][env, step, 2, 3] += 100
    with refused(ValueError, f"Step {step} of the batch"):
        EpisodeStats()(data)


def test_the_default_device_does_not_matter():
    def results():
        stats, transitions = EpisodeStats(), AgentTransitions("agent", gamma=0.9, lmbda=0.8)
        tools = (stats, transitions, lambda piece: agent_sequences(piece, "agent", 4))
        return [tool(piece) for piece in pieces for tool in tools], advantages(data, "agent")

    data = played("simple_spread_v4")
    data["agent", "observation"] += torch.rand_like(data["agent", "observation"])  # For the rarer checks.
    pieces = data.split(20, 1)
    expected, expected_advantages = results()
    with torch.device("meta"):
        found, found_advantages = results()
    assert torch.equal(found_advantages, expected_advantages)
    for one, other in zip(found, expected, strict=True):
        assert_same(one, other)
