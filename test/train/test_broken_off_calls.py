"""The tools and leagues that carry work between batches, under Ctrl-C, signal handlers and threads."""

import copy
import functools
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from envs import Together
from helpers import assert_same, refused
from interrupts import PACKAGE, interrupt_before
from policies import counting

from marlenv import AgentTransitions, Collector, EpisodeStats, League, MarlEnvError, VectorEnv, WholeEpisodes, step_mdp

pytestmark = pytest.mark.slow

every_tool = pytest.mark.parametrize(
    "make",
    [WholeEpisodes, EpisodeStats, functools.partial(AgentTransitions, "player")],
    ids=["whole", "stats", "turns"],
)


@pytest.fixture(scope="module")
def batches():
    return VectorEnv("tictactoe_v3", 6, seed=0).rollout(18, break_when_any_done=False).split([5, 4, 9], -1)


def fed(make, batches):
    tool = make()
    for batch in batches:
        tool(batch)
    return tool


def which(make, batches):
    """A function that says how many batches a tool has had, by what it makes of the last. 0 stands for a reset."""
    wanted = {2: fed(make, batches[:2])(batches[2]), 0: make()(batches[2])}
    assert len(wanted[2]) > len(wanted[0]) > 0

    def count(tool):
        try:
            found = tool(batches[2])
        except MarlEnvError:
            return 1
        return next(had for had, one in wanted.items() if one.shape == found.shape and (one == found).all())

    return count


def loaded(make, state):
    tool = make()
    tool.load_state_dict(state)
    return tool


@every_tool
def test_a_state_taken_on_any_line_of_a_call_is_from_before_or_after_it(make, batches):
    tool, states, lines = fed(make, batches[:1]), [], itertools.count()

    def handler(frame, event, _):
        if event == "line" and next(lines) % 7 == 0:
            states.append(tool.state_dict())
        return handler if frame.f_code.co_filename.startswith(PACKAGE) else None

    before = sys.gettrace()
    sys.settrace(handler)
    try:
        tool(batches[1])
    finally:
        sys.settrace(before)
    count = which(make, batches)
    assert count(tool) == 2
    counts = [count(loaded(make, state)) for state in states]
    assert counts[0] == 1
    assert counts == sorted(counts)


@every_tool
def test_after_ctrl_c_on_any_line_the_work_under_way_is_as_before_or_after_the_call(make, batches):
    count, ready = which(make, batches), fed(make, batches[:1])
    for line in itertools.count(0, 7):
        tool = copy.deepcopy(ready)
        try:
            with interrupt_before(line):
                tool(batches[1])
            break
        except KeyboardInterrupt:
            if tool.state_dict()["checksum"] == ready.state_dict()["checksum"]:
                tool(batches[1])
            assert count(tool) == 2
    assert line > 100


@every_tool
def test_a_refused_batch_drops_nothing(make, batches):
    tool = fed(make, batches[:2])
    with refused(ValueError, "order"):
        tool(batches[2][:, torch.arange(8, -1, -1)])
    assert_same(tool(batches[2]), fed(make, batches[:2])(batches[2]))


@every_tool
def test_a_state_from_another_thread_waits_for_the_call(make, batches):
    tool, states = fed(make, batches[:1]), []

    def look_in(frame, event, _):
        if frame.f_code.co_name == "next_table":
            states.append(threads.submit(tool.state_dict))
            with pytest.raises(TimeoutError):
                states[0].result(0.1)

    with ThreadPoolExecutor(1) as threads:
        before = sys.gettrace()
        sys.settrace(look_in)
        try:
            tool(batches[1])
        finally:
            sys.settrace(before)
    assert which(make, batches)(loaded(make, states[0].result())) == 2


def test_a_rollout_that_is_broken_off_leaves_no_recurrent_state_to_a_collector_of_the_same_league():
    env, league = VectorEnv(Together, 2, length=1000), League(counting)
    batches, broken_off = iter(Collector(env, league, frames_per_batch=4)), 0
    for line in range(0, 100_000, 3):
        batch = next(batches)
        assert torch.equal(batch["a", "count"][..., 0], batch["episode_step"]), line
        try:
            with interrupt_before(line):
                env.rollout(1, league, tensordict=step_mdp(batch[:, -1]))
        except KeyboardInterrupt:
            broken_off += 1
        else:
            break
    assert broken_off > 50
