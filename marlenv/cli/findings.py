"""What `marlenv check` has found."""

import contextlib
import traceback
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Findings:
    """Faults, and notes which are no faults, by topic so that each is told once; and how many steps were played."""

    faults: dict[Hashable, str] = field(default_factory=dict)
    notes: dict[Hashable, str] = field(default_factory=dict)
    steps: int = 0

    def add_fault(self, topic: Hashable, message: str) -> None:
        """Keep the first fault on a topic."""
        self.faults.setdefault(topic, message)

    def add_note(self, topic: Hashable, message: str) -> None:
        """Keep the first note on a topic."""
        self.notes.setdefault(topic, message)

    @contextlib.contextmanager
    def closing(self, env: Any) -> Iterator[Any]:
        """Close `env` afterwards. If that fails it is a fault, which hides no other and does not end the check."""
        try:
            yield env
        finally:
            try:
                env.close()
            except (Exception, SystemExit) as error:
                self.add_fault("close", describe(error, "as it was closed"))


def describe(error: BaseException, when: str) -> str:
    """What an env raised, and where."""
    trace = "".join(traceback.format_exception(error, limit=-3))
    if isinstance(error, SystemExit):
        return (
            f"The env called sys.exit() {when}, which would end a training run or a worker. "
            f"Return instead, or raise an exception if something is wrong:\n{trace}"
        )
    return f"The env raised {error!r} {when}:\n{trace}"
