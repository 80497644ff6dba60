"""Drawn sequences of calls, faults and interrupts, beside a plain model.

`MODEL_EFFORT=n` draws `n` times as many, and other ones on each run.
"""

import os

import pytest
from hypothesis import settings
from hypothesis.stateful import run_state_machine_as_test
from machine import Machine
from processes import nothing_is_left_behind  # noqa: F401
from telltales import BatchedTelltale, Telltale

EFFORT = int(os.environ.get("MODEL_EFFORT", 0))

pytestmark = [
    pytest.mark.parametrize("on_failure", ["raise", "restart"]),
    pytest.mark.parametrize("task", [Telltale, BatchedTelltale]),
    pytest.mark.filterwarnings("ignore:The options given to reset served that reset alone"),
]


def run(make, sequences, calls):
    run_state_machine_as_test(
        make,
        settings=settings(
            max_examples=sequences * (EFFORT or 1),
            stateful_step_count=calls,
            derandomize=not EFFORT,
            report_multiple_bugs=False,
        ),
    )


def test_any_calls_in_one_process_give_the_models_data(task, on_failure):
    run(lambda: Machine(task, on_failure, [0]), sequences=30, calls=30)


def test_any_calls_with_workers_give_the_models_data(task, on_failure):
    run(lambda: Machine(task, on_failure, [2, 0, 1, 0]), sequences=3, calls=30)
