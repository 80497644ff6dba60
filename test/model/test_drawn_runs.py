"""Drawn sequences of calls, faults and interrupts, beside a plain model. They find faults where two features meet.

`machine.py` has the rules, each of which makes a call on the real env and collector of `rig.py`, and tells the model in
`plain_run.py` and `plain_env.py`, which import nothing from marlenv. `telltales.py` is one game in three kinds of env.

The model does not know how marlenv derives seeds. It notes each draw when it first sees it, and requires the same one
after a restore or a load. After an interrupt it keeps every state that an env may be in, so a sequence goes on without
a reset. It checks a batch under way when that is handed out, or reads it from a state if another call comes first.

An evaluation or a refused load must leave the model as it was, with three exceptions. Games that have no seed cannot be
saved. Ctrl-C may fall while the games are put back. A worker that stays dead may leave other envs in need of a reset.

A worker takes seconds to import torch, so the sequences with the policy there share their envs, and each starts by
loading the state of a new run. `MODEL_EFFORT=n` draws `n` times as many sequences, and other ones on each run, and it
shortens one that fails.
"""

import pytest
from machine import EFFORT, run
from processes import nothing_is_left_behind  # noqa: F401
from telltales import BatchedTelltale, Telltale, TurnTelltale

pytestmark = [
    pytest.mark.slow,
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
