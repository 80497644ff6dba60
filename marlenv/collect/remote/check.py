"""The check that each batch was played as the original policies would have played it.

A worker's `Copies` keep some of the batch's inputs as questions, and answer them. The parent's `Examiner` puts the same
questions to the originals. With a lag the originals have changed by then, so they answer the last batch's questions as
the batch starts, and the copies are asked those too.
"""

import collections
import contextlib
import functools
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from tensordict.nn import InteractionType

from marlenv.collect.play.copying import from_bytes
from marlenv.collect.play.modes import witnessed
from marlenv.collect.play.policy import parts_of
from marlenv.collect.remote.answers import Answer, Question, answers, answers_of_original, device_of, difference
from marlenv.collect.remote.copies import Description, Parcel, refusal
from marlenv.collect.remote.tensors import TensorPickler
from marlenv.data.transfer import CPU

Part = tuple[int, Any]
"""A policy's place among the parcels, and a key of its `parts_of`."""

_ROWS = 256  # The agents' rows that a batch is checked on,
_FEWEST_ROWS = 8  # but no question has fewer.
_IN_TURN = 2  # How many of the policies that passed, and have not changed since, are checked again in a batch.


@dataclass(frozen=True)
class Exam:
    """What the workers are to ask their copies.

    Attributes:
        with_own_code: That of each parcel.
        wanted: The places of the policies to ask.
        questions: The pickled questions that the originals have answered already, by part.
    """

    seed: int
    exploration: InteractionType
    with_own_code: list[bool]
    wanted: set[int]
    questions: bytes


@dataclass
class _Report:
    """What one worker found."""

    changed: int | None = None  # The place of a policy that changed itself.
    questions: dict[Part, list[Question]] = field(default_factory=dict)  # From this batch.
    answers: dict[Part, list[Answer]] = field(default_factory=dict)  # To the exam's questions, or else to those.


class Copies:
    """A worker's copies. One is kept for the next batch, unless it changed or its batch failed."""

    def __init__(self) -> None:
        self._kept: dict[int, tuple[Parcel, Any]] = {}  # By the id of the parcel's bytes, which it holds.
        self._loaded: list[tuple[Parcel, Any]] = []
        self._seen: dict[int, dict[bool, Question]] = {}  # By the id of a part: its first call, and a later one.

    def load(self, parcels: list[bytes], exam: Exam) -> list[Any]:
        """The policies for a batch."""
        kept = {id(saved): self._kept[id(saved)] for saved in parcels if id(saved) in self._kept}
        self._kept, self._loaded = {}, []
        for saved, with_own_code in zip(parcels, exam.with_own_code, strict=True):
            if id(saved) not in kept:
                policy = from_bytes(saved, CPU)
                kept[id(saved)] = Parcel(Description(policy, with_own_code), saved), policy
            self._loaded.append(kept[id(saved)])
        return [policy for _, policy in self._loaded]

    def watched(self) -> contextlib.AbstractContextManager[None]:
        """Keep some of the inputs that the copies get."""
        calls, self._seen = collections.Counter[int](), {}

        def note(part: Any, *arguments: Any) -> None:
            calls[id(part)] += 1
            if (count := calls[id(part)]) in (1, 2, 4) or count % 10 == 0:
                self._seen.setdefault(id(part), {})[count > 1] = Question(*arguments).copy()

        return witnessed(note)

    def report(self, exam: Exam) -> bytes:
        """Examine the copies that played."""
        report, given = _Report(), pickle.loads(exam.questions)
        rows = max(_ROWS // max(len(self._seen), 1), _FEWEST_ROWS)
        for place, (parcel, policy) in enumerate(self._loaded):
            played = {name: part for name, part in parts_of(policy).items() if id(part) in self._seen}
            if not played or parcel.holds(policy):
                self._kept[id(parcel.saved)] = parcel, policy
                if place not in exam.wanted:
                    continue
            asked = {}
            for name, part in played.items():
                *first, latest = self._seen[id(part)].values()
                whole = [latest] if latest.rows >= rows and all(map(latest.is_like, first)) else [*first, latest]
                own = [question.thinned(rows // len(whole)) for question in whole]
                asked[name] = given.get((place, name), own)
                found = answers(part, asked[name], exam.seed, exam.exploration)
                if any(isinstance(one, str) for one in found):  # It may take only as many rows as it plays with.
                    own, asked[name] = whole, given.get((place, name), whole)
                    found = answers(part, asked[name], exam.seed, exam.exploration)
                report.questions[place, name], report.answers[place, name] = own, found
            if id(parcel.saved) not in self._kept and not _has_forgotten(parcel, policy, asked, exam):
                report.changed = place
        self._loaded, self._seen = [], {}
        return TensorPickler.dumps(report)


def _has_forgotten(parcel: Parcel, played: Any, asked: dict[Any, list[Question]], exam: Exam) -> bool:
    """Whether a copy that played a batch is like a new one, once both were `asked`. A last output is forgotten so."""
    new = from_bytes(parcel.saved, CPU)
    for name, questions in asked.items():
        answers(parts_of(new)[name], questions, exam.seed, exam.exploration)
    try:
        one, other = (Description(policy, parcel.with_own_code) for policy in (played, new))
    except Exception:  # It has come to hold what cannot be copied.
        return False
    return one.structure == other.structure and list(map(bytes, one.values())) == list(map(bytes, other.values()))


@dataclass
class _Record:
    """What the parent knows of one policy."""

    parcel: Parcel
    questions: dict[Any, list[Question]]  # The latest, for each of its parts.
    has_passed: bool = False


class Examiner:
    """Packs one collector's policies, and refuses a batch that they would have played otherwise.

    Attributes:
        must_wait: The originals cannot answer before a batch has given questions, so they must not change until then.
    """

    def __init__(self, env_device: torch.device, exploration: InteractionType, lags: bool) -> None:
        self._env_device, self._exploration, self._lags, self.must_wait = env_device, exploration, lags, lags
        self._records: dict[int, _Record] = {}  # By the policy's id. A policy that reuses one does not fit the parcel.
        self._turn = 0

    def pack(self, policies: list[Any]) -> list[tuple[str, bytes]]:
        """Each policy as it is now: a name that changes with it, and its bytes."""
        records = {}
        for policy in {id(policy): policy for policy in policies}.values():
            last = self._records.get(id(policy))
            parcel = Parcel.of(policy, last.parcel if last else None)
            records[id(policy)] = (
                last if last and last.parcel is parcel else _Record(parcel, last.questions if last else {})
            )
        self._records = records
        return [(parcel.name, parcel.saved) for parcel in (records[id(policy)].parcel for policy in policies)]

    def set_exam(self, policies: list[Any], seed: int) -> tuple[Exam, Callable[[list[bytes]], None]]:
        """The exam for the policies that were just packed, and what judges the workers' reports on it."""
        records = [self._records[id(policy)] for policy in policies]
        self._turn += _IN_TURN
        wanted = {0, *((self._turn + step) % len(records) for step in range(_IN_TURN))}
        wanted |= {place for place, record in enumerate(records) if not record.has_passed}
        given = {
            (place, name): questions
            for place in (wanted if self._lags else ())
            for name, questions in records[place].questions.items()
            if parts_of(policies[place]).get(name) is not None
        }
        known = {part: self._ask(policies[part[0]], records[part[0]], part, own, seed) for part, own in given.items()}
        with_own_code = [record.parcel.with_own_code for record in records]
        exam = Exam(seed, self._exploration, with_own_code, wanted, TensorPickler.dumps(given))
        return exam, functools.partial(self._judge, policies, records, known, seed)

    def _judge(
        self,
        policies: list[Any],
        records: list[_Record],
        known: dict[Part, tuple[list[Answer], bool]],
        seed: int,
        pickled: list[bytes],
    ) -> None:
        reports: list[_Report] = list(map(pickle.loads, pickled))
        if changed := [report.changed for report in reports if report.changed is not None]:
            raise refusal(
                f"changed itself as it played{_which(changed[0])}, and that would be lost with the copy. Update "
                "statistics, counters and schedules in the parent, from the batches, and put layers such as batch "
                "normalisation in eval mode while you collect. Keep state from step to step under 'next'. Or leave "
                "policy_in_workers out"
            )
        first = seed % len(reports)  # One worker speaks for each part, and they take turns.
        speakers = {part: report for report in reports[first:] + reports[:first] for part in report.answers}
        for part, report in speakers.items():
            policy, record, questions = policies[part[0]], records[part[0]], report.questions[part]
            record.questions[part[1]] = questions
            if part not in known and parts_of(policy).get(part[1]) is None:
                continue
            original, same_device = known.get(part) or self._ask(policy, record, part, questions, seed)
            problem = difference(original, report.answers[part], same_device)
            if problem and (part in known or record.parcel.holds(policy)):  # Otherwise it was changed meanwhile.
                record.has_passed = False
                raise refusal(
                    f"answers otherwise in a worker than here{_which(part[0])}: given the same inputs and seeds, "
                    f"{problem}. It uses something that is not copied, such as the result of a cached function, an "
                    "import inside a function, a variable of an installed package, or the time. Let the policy hold "
                    "that value or name it as a global, or leave policy_in_workers out"
                )
            record.has_passed = not problem
        self.must_wait = False

    def _ask(
        self, policy: Any, record: _Record, part: Part, questions: list[Question], seed: int
    ) -> tuple[list[Answer], bool]:
        """The original's answers, and whether they are the CPU's. If its device is in the way, a copy here answers."""
        original = parts_of(policy)[part[1]]
        device = device_of(original, self._env_device)
        if (found := answers_of_original(original, questions, seed, self._exploration, device)) is not None:
            return found, device == CPU
        copy = parts_of(from_bytes(record.parcel.saved, CPU))[part[1]]
        return answers(copy, questions, seed, self._exploration), True


def _which(place: int) -> str:
    return " (it is one of the league's opponents)" if place else ""
