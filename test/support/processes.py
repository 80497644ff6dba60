"""Looking at the processes that a test started."""

import sys

import psutil
import pytest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's own facilities")


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before
