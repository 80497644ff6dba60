"""A truncated agent that shows zeros for want of a last observation gets a warning, since critics bootstrap there."""

import warnings

import pytest
from envs import InTurn, Move, Together, in_api
from helpers import both_apis

from marlenv import PettingZooEnv, VectorEnv


def blind(parallel, **stage):
    """Has no observation on the step that ends the episode."""
    return in_api(parallel, see=lambda agent, t: None if t == 4 else [1, 1], **stage)


def warnings_of(env, steps=12):
    with env, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        data = env.rollout(steps, break_when_any_done=False)
    assert data["next", "done"].any()
    return [str(one.message) for one in caught if "last observation" in str(one.message)]


@both_apis
def test_a_truncation_without_an_observation_warns_once(parallel):
    (message,) = warnings_of(PettingZooEnv(blind(parallel)))
    assert "'a_0'" in message
    assert ("Have step return" if parallel else "have observe return") in message


def test_workers_warn_once_between_them():
    venv = VectorEnv(lambda: Together(see=lambda agent, t: None if t == 4 else [1, 1]), 2, num_workers=2)
    assert len(warnings_of(venv)) == 1


def test_an_agent_that_is_truncated_while_the_others_play_on_warns():
    env = Together(events={2: {"a_1": "truncate"}}, see=lambda agent, t: None if (agent, t) == ("a_1", 2) else [1, 1])
    (message,) = warnings_of(PettingZooEnv(env))
    assert "'a_1'" in message


def test_a_cut_that_hides_a_waiting_agent_names_the_option():
    (message,) = warnings_of(PettingZooEnv(InTurn(), observe="acting", max_episode_steps=2))
    assert "observe='all'" in message


@both_apis
def test_a_terminated_agent_needs_no_last_observation(parallel):
    ending = dict.fromkeys(("a_0", "a_1"), "terminate")
    script = {"events": {4: ending}} if parallel else {"moves": [Move()] * 3 + [Move(events=ending)]}
    assert not warnings_of(PettingZooEnv(blind(parallel, **script)))


@both_apis
@pytest.mark.parametrize("options", [{}, {"observe": "acting"}, {"max_episode_steps": 2}])
def test_a_sound_task_does_not_warn(parallel, options):
    assert not warnings_of(PettingZooEnv("simple_spread", parallel, max_cycles=3, **options))


def test_an_observation_of_zeros_and_an_agent_that_never_joins_do_not_warn():
    assert not warnings_of(PettingZooEnv(Together(absent=["a_1"], see=lambda agent, t: [0, 0])))
