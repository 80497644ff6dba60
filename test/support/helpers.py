"""What several test files need."""

import contextlib
import io
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from marlenv import MarlEnvError

ROOT = Path(__file__).parents[2]
T, F = True, False

both_apis = pytest.mark.parametrize("parallel", [True, False], ids=["parallel", "aec"])


def flat(data, *key):
    """A key as nested lists, without a last dimension of 1."""
    return data[key].squeeze(-1).tolist()


def returns(data, group):
    return data["next", group, "reward"].sum(-3).squeeze(-1).tolist()


def assert_same(one, other):
    assert one.batch_size == other.batch_size
    assert set(one.keys(True, True)) == set(other.keys(True, True))
    for key, value in one.items(True, True):
        assert value.dtype == other[key].dtype, key
        assert torch.equal(value, other[key]), key


@contextlib.contextmanager
def refused(kind, *words):
    """Expect a marlenv error that is also a `kind` and mentions all `words`."""
    with pytest.raises(kind) as caught:
        yield caught
    assert isinstance(caught.value, MarlEnvError)
    for word in words:
        assert word in str(caught.value)


def python_env():
    path = os.pathsep.join(filter(None, [str(ROOT / "test/support"), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, "MPLBACKEND": "Agg", "RL_LOGGING_LEVEL": "WARNING"}


def run_python(*args, check=True, **settings):
    command = [sys.executable, *map(str, args)]
    result = subprocess.run(command, capture_output=True, text=True, env=python_env(), **settings)
    assert not check or result.returncode == 0, result.stderr
    return result


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def snippets(page, needs=None):
    """A page's Python blocks, each with the `text` block that follows it, if one does.

    A block after `<!-- needs: x -->` counts only when `needs` is x.
    """
    pattern = r"(?:<!-- needs: (\w+) -->\n)?```python\n(.*?)```(?:\s*```text\n(.*?)```)?"
    return [(code, shown) for tag, code, shown in re.findall(pattern, page.read_text(), re.S) if (tag or None) == needs]


def assert_snippets_print_what_is_shown(page, folder, needs=None):
    blocks = snippets(page, needs)
    script = folder / "snippets.py"
    script.write_text("\nprint('<block>')\n".join(code for code, _ in blocks))
    printed = run_python(script, cwd=folder).stdout.split("<block>\n")
    for (_, shown), output in zip(blocks, printed, strict=True):
        assert not shown or output == shown, output


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))
