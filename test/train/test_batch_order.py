"""Batches whose steps are out of order are refused, and so are batches that come out of turn."""

import functools

import pytest
import torch
from helpers import assert_same, refused

from marlenv import (
    AgentTransitions,
    Collector,
    EpisodeStats,
    PettingZooEnv,
    VectorEnv,
    WholeEpisodes,
    agent_sequences,
    gae,
)

GROUPS = {"tictactoe_v3": "player", "simple_spread_v4": "agent"}
KEYS = [(*side, name) for side in ((), ("next",)) for name in ("episode_step", "episode_seed")]
CARRIERS = {"stats": EpisodeStats, "whole": WholeEpisodes, "turns": functools.partial(AgentTransitions, "player")}
every_carrier = pytest.mark.parametrize("make", CARRIERS.values(), ids=CARRIERS)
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
    return gae(batch.clone(), group, gamma=0.9, lmbda=0.8, team=True)[group, "advantage"]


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
    "strided": lambda data: data[:, ::2],
    "with a step twice": lambda data: data[:, [0, 1, 1, 2]],
    "with rows swapped midway": lambda data: torch.cat([data[:, :2], data[[1, 0, 3, 2], 2:4]], 1),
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
    padded[group, "state_value"][:, 60:] = 9
    assert torch.equal(advantages(padded, group)[:, :60], expected)


def test_a_script_may_strike_out_turns():
    data = played("simple_spread_v4")
    expected = advantages(data, "agent")
    data["agent", "mask"][..., 0] = False
    assert torch.equal(
        gae(data, "agent", gamma=0.9, lmbda=0.8)["agent", "advantage"], expected * torch.tensor([[0], [1], [1]])
    )


def test_observations_may_be_changed_in_any_way():
    data, stats, transitions = played("simple_spread_v4"), EpisodeStats(), AgentTransitions("agent")
    for side in (data, data["next"]):
        side["agent", "observation"].normal_()
    assert sum(len(stats(piece)) for piece in data.split(7, 1)) == 4 * 2
    assert sum(len(transitions(piece)) for piece in data.split(7, 1)) == 4 * 60 * 3


def test_an_episode_whose_start_was_not_seen_is_left_out():
    data, stats = played("simple_spread_v4")[0], EpisodeStats()
    assert stats(data[20:])["length"].tolist() == [25]
    stats(data[:10])
    stats.reset()
    assert [len(stats(piece)) for piece in data[10:].split(10)] == [0, 0, 0, 1, 0]


def test_without_is_init_a_batch_is_taken_to_begin_an_episode():
    stats = EpisodeStats()
    pieces = played("simple_spread_v4")[0].exclude("is_init", *KEYS).split(10)
    assert torch.cat([stats(piece) for piece in pieces])["length"].tolist() == [25, 25]


def test_a_batch_without_the_two_keys_is_taken_as_it_is():
    data, stats = played("simple_spread_v4").exclude(*KEYS), EpisodeStats()
    stats(data[:, :24:2])
    episodes = stats(data[:, 24:25])
    assert (episodes["length"].tolist(), episodes["episode_seed"].tolist()) == ([13] * 4, [-1] * 4)


@every_carrier
@pytest.mark.parametrize("reseed", [True, False])
@pytest.mark.parametrize(("seen", "wrong"), [(1, 2), (1, 0), (2, 1), (3, 4)])
def test_a_skipped_or_repeated_batch_is_refused_and_nothing_is_lost(make, reseed, seen, wrong):
    env = VectorEnv("tictactoe_v3", 4, seed=0, reseed=reseed)
    if not reseed and wrong == 0:
        seen, wrong = seen + 1, 1  # Without seeds, the first batch again is just a reset.
    batches, tool, untouched = list(Collector(env, frames_per_batch=8, total_frames=48)), make(), make()
    for batch in batches[:seen]:
        tool(batch), untouched(batch)
    with refused(ValueError, "skipped or repeated", "reset()"):
        tool(batches[wrong])
    for batch in batches[seen:]:
        assert_same(tool(batch), untouched(batch))
    tool.reset()
    assert_same(tool(batches[wrong]), make()(batches[wrong]))


@pytest.mark.parametrize("mark", ["episode_seed", "traj_ids"])
def test_a_gap_of_exactly_one_episode_is_refused(mark):
    env = PettingZooEnv("simple_spread_v4", max_cycles=4, seed=0, reseed=mark == "episode_seed")
    data, stats = next(iter(Collector(env, frames_per_batch=12))), EpisodeStats()
    data = data.exclude("collector") if mark == "episode_seed" else data
    stats(data[:6])
    with refused(ValueError, "skipped"):
        stats(data[10:])


def test_an_episode_that_is_given_other_chance_goes_on():
    env, stats = PettingZooEnv("simple_spread_v4", seed=0), EpisodeStats()
    first, rest = env.rollout(25).split([10, 15])
    rest["episode_seed"][:] = rest["next", "episode_seed"][:] = -1
    stats(first)
    for episodes in (stats(rest), EpisodeStats()(torch.cat([first, rest]))):
        assert (episodes["length"].tolist(), episodes["episode_seed"].tolist()) == ([25], [-1])


def test_a_slice_from_a_replay_buffer_is_no_episode():
    piece = played("simple_spread_v4")[0, 20:25]
    piece["is_init"][0] = True
    assert len(EpisodeStats()(piece)) == 0


@pytest.mark.parametrize(
    "arrange",
    [
        lambda whole: whole,
        lambda whole: whole.exclude("filled"),
        lambda whole: whole.reshape(-1),
        lambda whole: whole.exclude("filled").reshape(-1),
        lambda whole: whole[whole["filled"]],
        lambda whole: whole[whole["filled"]].exclude("filled"),
        lambda whole: whole[whole["filled"]].exclude("filled", *KEYS),
    ],
)
def test_whole_episodes_give_turns_and_stats_in_any_arrangement(arrange):
    data, stats, transitions = played("tictactoe_v3"), EpisodeStats(), AgentTransitions("player", gamma=1, lmbda=1)
    stats(data[:, :3]), transitions(data[:, :3])
    whole = WholeEpisodes()(data)
    episodes, turns = stats(arrange(whole)), transitions(arrange(whole))
    assert_same(episodes.exclude("episode_seed"), EpisodeStats()(data).exclude("episode_seed"))
    steps = whole[whole["filled"]]
    assert torch.equal(turns["env_id"], steps["env_id"])
    returns = episodes["player", "return"].repeat_interleave(episodes["length"], 0)[steps["player", "mask"]]
    assert torch.equal(turns["value_target"][:, 0], returns)
    assert len(stats(data[:, 3:])) == len(episodes)  # What was under way is still there.


@every_carrier
def test_envs_in_one_row_are_refused_unless_their_episodes_are_whole(make):
    with refused(ValueError, "several envs", "not whole"):
        make()(played("tictactoe_v3")[:, :3].reshape(-1))


def test_a_refused_batch_changes_nothing():
    batches, stats = (
        list(Collector(PettingZooEnv("simple_spread_v4"), frames_per_batch=15, total_frames=30)),
        EpisodeStats(),
    )
    stats(batches[0])
    with refused(ValueError, "in order"):
        stats(shuffled(batches[1]))
    assert stats(batches[1])["length"].tolist() == [25]


@pytest.mark.parametrize(("env", "step"), [(0, 1), (2, 24), (2, 26), (63, 29)])
def test_one_wrong_number_in_a_large_batch_is_found(env, step):
    data = VectorEnv("fast/simple_spread_v4", 64, seed=0).rollout(30, break_when_any_done=False)
    data["episode_step"][env, step] += 100
    with refused(ValueError, f"Step {step} of the batch"):
        EpisodeStats()(data)


def test_the_default_device_does_not_matter():
    def results():
        stats, transitions = EpisodeStats(), AgentTransitions("agent", gamma=0.9, lmbda=0.8)
        tools = (stats, transitions, lambda piece: agent_sequences(piece, "agent", 4))
        return [tool(piece) for piece in pieces for tool in tools], advantages(data, "agent")

    data = played("simple_spread_v4")
    pieces = data.split(20, 1)
    expected, expected_advantages = results()
    with torch.device("meta"):
        found, found_advantages = results()
    assert torch.equal(found_advantages, expected_advantages)
    for one, other in zip(found, expected, strict=True):
        assert_same(one, other)
