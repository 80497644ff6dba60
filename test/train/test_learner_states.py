"""`state_dict` and `load_state_dict` of `AgentTransitions` and `EpisodeStats`."""

import functools

import pytest
import torch
from envs import Together, knockout
from helpers import assert_same, refused

from marlenv import AgentTransitions, EpisodeStats, VectorEnv

TOOLS = {"transitions": functools.partial(AgentTransitions, "p", gamma=0.9, lmbda=0.8), "stats": EpisodeStats}
both_tools = pytest.mark.parametrize("make", TOOLS.values(), ids=TOOLS)


@pytest.fixture
def batches():
    data = VectorEnv(knockout, 2).rollout(12, break_when_any_done=False)
    for step in (data, data["next"]):
        step["p", "state_value"] = torch.rand(2, 12, 3, 1)
    return data[:, :3], data[:, 3:]


def is_plain(value):
    if type(value) is dict:
        return all(isinstance(key, str) and is_plain(item) for key, item in value.items())
    return isinstance(value, torch.Tensor | str | int)


@both_tools
def test_a_saved_state_goes_on_alike_any_number_of_times(make, batches, tmp_path):
    tool = make()
    empty = tool.state_dict()
    tool(batches[0])
    state = tool.state_dict()
    expected = tool(batches[1])
    assert is_plain(state)
    torch.save(state, tmp_path / "state.pt")
    for saved in (state, state, torch.load(tmp_path / "state.pt")):
        resumed = make()
        resumed.load_state_dict(saved)
        assert_same(resumed(batches[1]), expected)
    tool(batches[0])
    tool.load_state_dict(empty)
    assert len(tool(batches[1])) == len(expected) - 2


def cut_copies(state):
    """`state` without one entry, at any depth, or with one tensor shortened."""
    for key, value in state.items():
        yield {name: item for name, item in state.items() if name != key}
        if isinstance(value, dict):
            yield from (state | {key: cut} for cut in cut_copies(value))
        elif isinstance(value, torch.Tensor):
            yield state | {key: value[:-1]}


@both_tools
def test_a_bad_state_is_refused_and_changes_nothing(make, batches):
    tool, untouched = make(), make()
    tool(batches[0]), untouched(batches[0])
    state = tool.state_dict()
    for cut in cut_copies(state):
        with refused(ValueError, "cut short"):
            tool.load_state_dict(cut)
    with refused(ValueError, "version 99", "Upgrade"):
        tool.load_state_dict(state | {"format_version": 99})
    with refused(ValueError, "AgentTransitions", "EpisodeStats"):
        tool.load_state_dict((AgentTransitions("p") if make is EpisodeStats else EpisodeStats()).state_dict())
    with refused(TypeError, "dict"):
        tool.load_state_dict("state.pt")
    assert_same(tool(batches[1]), untouched(batches[1]))


def test_a_state_for_another_group_or_without_values_is_refused():
    with refused(ValueError, "'p'", "'q'"):
        AgentTransitions("q").load_state_dict(AgentTransitions("p").state_dict())
    with refused(ValueError, "state_value", "gamma"):
        TOOLS["transitions"]().load_state_dict(AgentTransitions("p").state_dict())


@pytest.mark.parametrize("tool", [AgentTransitions("p"), EpisodeStats()])
def test_a_batch_with_another_number_of_agents_is_refused(tool, batches):
    tool(batches[0])
    with refused(ValueError, "another task", "reset()"):
        tool(VectorEnv(Together, 2, agents=("p_0", "p_1")).rollout(2))
