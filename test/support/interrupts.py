"""Ctrl-C on a chosen line of the package."""

import contextlib
import itertools
import sys
from pathlib import Path

import torch
from tensordict.nn.probabilistic import interaction_type, set_interaction_type

import marlenv

PACKAGE = str(Path(marlenv.__file__).parent)


@contextlib.contextmanager
def interrupt_before(line):
    """Raise KeyboardInterrupt before the `line`th line that the package runs, if it runs that many. None never does."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(PACKAGE) else None

    before = sys.gettrace()
    # Leaving a `with` block counts as a line, so the interrupt can skip the exit that would put these two back.
    with torch.set_grad_enabled(torch.is_grad_enabled()), set_interaction_type(interaction_type()):
        sys.settrace(before if line is None else trace)
        try:
            yield
        finally:
            sys.settrace(before)
