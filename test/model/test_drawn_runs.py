"""Drawn sequences of calls, faults and interrupts, beside a plain model.

`MODEL_EFFORT=n` draws `n` times as many, and other ones on each run.
"""

import pytest
from machine import EFFORT, run
from processes import nothing_is_left_behind  # noqa: F401
from telltales import BatchedTelltale, Telltale, TurnTelltale

pytestmark = [
    pytest.mark.parametrize("on_failure", ["raise", "restart"]),
    pytest.mark.parametrize("task", [Telltale, TurnTelltale, BatchedTelltale]),
    pytest.mark.filterwarnings("ignore:The options given to reset served that reset alone"),
]


def test_any_calls_in_one_process_give_the_models_data(task, on_failure):
    run(task, on_failure, [0], sequences=15, calls=30, share=f"{task.__name__} {on_failure}")


def test_any_calls_with_workers_give_the_models_data(task, on_failure):
    run(task, on_failure, [2, 0, 1, 0], sequences=2, calls=30)


def test_any_calls_with_the_policy_in_the_workers_give_the_models_data(task, on_failure):
    if not EFFORT and (task, on_failure) not in [(TurnTelltale, "restart"), (BatchedTelltale, "raise")]:
        pytest.skip("only in the long run, since each worker imports torch")
    workers, kills = ([2, 0, 2, 1], 4) if EFFORT else ([2, 0, 2], 1)
    run(task, on_failure, workers, lags=[1, 0, 1, None], kills=kills, sequences=4, calls=40)
