"""Contenders in other processes, which may have another venv or another marlenv. They sleep between their turns."""

import contextlib
import functools
import multiprocessing.connection
import os
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LOOPBACK = ROOT / "test/loopback"


class Remote:
    """A process with one torch thread, which holds one contender at a time. It imports marlenv from `root`."""

    def __init__(self, python=(sys.executable,), root=ROOT):
        self.pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [*python, __file__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": str(root), "OMP_NUM_THREADS": "1"},
                stdout=sys.stderr,  # Some peers print as they load.
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.pipe.close()
        self.process.wait()

    def contender(self, make, *arguments):
        """The contender `make(*arguments)`, built and run over there."""
        return together([self], make, *arguments)


@contextlib.contextmanager
def together(remotes, make, *arguments):
    """The contender `make(*arguments)` in each of `remotes`. They start a run together, and then wait for no other."""

    def ask(message):
        for remote in remotes:
            remote.pipe.send(message)
        return sum(remote.pipe.recv() for remote in remotes)

    ask(pickle.dumps(functools.partial(make, *arguments)))  # The pipe's own pickler would try to share tensors.
    yield ask
    with contextlib.suppress(OSError, EOFError):  # One that failed has printed why, and is gone.
        ask(None)


def serve(pipe):
    with contextlib.suppress(EOFError):
        while True:
            with pickle.loads(pipe.recv())() as run:
                pipe.send(0)
                for count in iter(pipe.recv, None):
                    pipe.send(run(count))
            pipe.send(0)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    serve(multiprocessing.connection.Connection(int(sys.argv[1])))
