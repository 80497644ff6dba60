"""Drawn sequences with the policy in Ray's actors. Runs only under test/loopback."""

import os

import pytest

if not os.environ.get("MARLENV_LOOPBACK"):
    pytest.skip("Ray is started only under test/loopback", allow_module_level=True)

import ray
from machine import run
from telltales import BatchedTelltale

pytestmark = pytest.mark.ray


@pytest.mark.filterwarnings("ignore:The options given to reset served that reset alone")
def test_any_calls_with_the_policy_in_the_actors_give_the_models_data():
    with ray.init(address="local", num_cpus=4, object_store_memory=100_000_000, include_dashboard=False):
        run(BatchedTelltale, "restart", [2, 0], lags=[1, 0], kills=1, backend="ray", sequences=2, calls=40)
