"""What `marlenv check` has found."""

from collections.abc import Hashable
from dataclasses import dataclass, field


@dataclass
class Findings:
    """Faults by topic, so that each is told once; notes, which are no faults; and how many steps were played."""

    faults: dict[Hashable, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    steps: int = 0

    def add_fault(self, topic: Hashable, message: str) -> None:
        """Keep the first message on a topic."""
        self.faults.setdefault(topic, message)
