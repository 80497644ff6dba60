"""A `WorkerError` has the seed and the actions that led to it."""

import pickle

import pytest
from crashing import Crashing

from marlenv import Collector, VectorEnv, WorkerError
from marlenv.migrate import load_error


def crashing(**options):
    return VectorEnv(Crashing, 2, **{"seed": [7, 8], "probe_steps": 0} | options)


def crash(play):
    with pytest.raises(WorkerError) as caught:
        play()
    return pickle.loads(pickle.dumps(caught.value))


def assert_tells_what_the_env_got(error):
    assert [list(actions) for actions in error.actions] == [["a_0", "a_1", "b"], ["a_0", "b"], ["a_0", "b"]]
    assert f"<{error.seed} {error.actions}>" in str(error)
    assert f"env {error.env_ids[0]} had the seed {error.seed}." in str(error)


@pytest.mark.parametrize("options", [{}, {"categorical_actions": False}])
def test_the_error_has_what_the_env_was_sent(options):
    assert_tells_what_the_env_got(crash(lambda: crashing(**options).rollout(5)))


@pytest.mark.slow
def test_it_comes_from_workers_whoever_plays():
    with crashing(num_workers=1) as env:
        assert_tells_what_the_env_got(crash(lambda: env.rollout(5)))
        assert_tells_what_the_env_got(
            crash(lambda: next(iter(Collector(env, frames_per_batch=8, policy_in_workers=True))))
        )


def test_an_aec_env_has_one_action_a_step():
    error = crash(lambda: crashing(parallel=False).rollout(20))
    assert [agent for (agent,) in error.actions] == ["a_0", "a_1", "b", "a_0", "b", "a_0", "b"]


def test_a_failed_reset_has_no_actions():
    error = crash(lambda: crashing(bad_seed=3).reset(seed=[2, 3]))
    assert (error.env_ids, error.seed, error.actions) == ([1], 3, [])


def test_what_is_not_known_is_none():
    unseeded = crash(lambda: crashing(seed=None, reseed=False).rollout(5))
    for error in (unseeded, load_error("WorkerError", "From an old pickle.")):
        assert (error.seed, error.actions) == (None, None)
        assert "had the seed" not in str(error)


def test_the_log_of_a_restart_has_the_seed(caplog):
    crashing(on_failure="restart").rollout(3)
    assert "env 0 had the seed 7." in caplog.text
