"""The check that each batch was played as the original policies would have played it.

`WorkerCopies` keep some of the batch's inputs as questions, and answer them. The parent's `CopyChecker` puts the same
questions to the originals. With a lag the originals have changed by then, so they answer the last batch's questions as
the batch starts, and the copies are asked those too.
"""

import collections
import contextlib
import functools
import pickle
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from tensordict.nn import InteractionType

from marlenv.collect.play.answers import Answer, Question, answers, difference
from marlenv.collect.play.copying import load, seal_of
from marlenv.collect.play.modes import before_each_call
from marlenv.collect.play.policy import parts_of
from marlenv.collect.workers.originals import answers_of_original, device_of
from marlenv.collect.workers.pickling import refusal
from marlenv.collect.workers.saved_policy import Description, MemoryFile, SavedPolicy, digest, opened
from marlenv.collect.workers.tensors import TensorPickler
from marlenv.data.transfer import CPU
from marlenv.pool.memfd import Board

Part = tuple[int, Any]
"""A policy's place among those that were sent, and a key of its `parts_of`."""

_ROWS = 256  # The agents' rows that a batch is checked on,
_FEWEST_ROWS = 8  # but no question has fewer.
_IN_TURN = 2  # How many of the policies that passed, and have not changed since, are checked again in a batch.


@dataclass(frozen=True)
class CheckRequest:
    """What the workers are to ask their copies.

    Attributes:
        names: The name of each saved policy, and its `with_own_code`.
        board: The number of the board on which the first is posted, if memory is shared.
        wanted: The places of the policies to ask.
        excused: The workers that need ask none, by the names in their reports.
        questions: The pickled questions that the originals have answered already, by part.
    """

    seed: int
    exploration: InteractionType
    names: list[tuple[str, bool]]
    board: int | None
    wanted: set[int]
    excused: set[str]
    questions: bytes


@dataclass
class _Report:
    """What one worker found."""

    worker: str
    changed: int | None = None  # The place of a policy that changed itself.
    played: set[Part] = field(default_factory=set)
    questions: dict[Part, list[Question]] = field(default_factory=dict)  # From this batch.
    answers: dict[Part, list[Answer]] = field(default_factory=dict)  # To the check's questions, or else to those.


class WorkerCopies:
    """A worker's copies. One is kept for the next batch, unless it changed or its batch failed."""

    def __init__(self) -> None:
        self._name = uuid.uuid4().hex
        self._kept: dict[str, tuple[SavedPolicy, Any]] = {}  # By the name of the parent's `SavedPolicy`.
        self._loaded: list[tuple[SavedPolicy, Any]] = []
        self._seen: dict[int, dict[bool, Question]] = {}  # By the id of a part: its first call, and a later one.

    def load(self, parcels: list[bytes], check: CheckRequest) -> list[Any]:
        """The policies for a batch."""
        kept = {name: self._kept[name] for name, _ in check.names if name in self._kept}
        self._kept, self._loaded = {}, []
        for sent, (name, with_own_code) in zip(parcels, check.names, strict=True):
            if name not in kept:
                data = sent if sent or check.board is None else MemoryFile.posted(name, check.board)
                policy = load(opened(data), CPU)
                kept[name] = SavedPolicy(Description(policy, with_own_code), data), policy
            self._loaded.append(kept[name])
        return [policy for _, policy in self._loaded]

    def watched(self) -> contextlib.AbstractContextManager[None]:
        """Keep some of the inputs that the copies get."""
        calls, self._seen = collections.Counter[int](), {}

        def note(part: Any, *arguments: Any) -> None:
            calls[id(part)] += 1
            if (count := calls[id(part)]) in (1, 2, 4) or count % 10 == 0:
                self._seen.setdefault(id(part), {})[count > 1] = Question(*arguments).copy()

        return before_each_call(note)

    def report(self, check: CheckRequest) -> bytes:
        """Check the copies that played."""
        report, given = _Report(self._name), pickle.loads(check.questions)
        rows = max(_ROWS // max(len(self._seen), 1), _FEWEST_ROWS)
        for place, (saved, policy) in enumerate(self._loaded):
            played = {name: part for name, part in parts_of(policy).items() if id(part) in self._seen}
            report.played |= {(place, name) for name in played}
            if is_same := not played or saved.holds(policy):
                self._kept[check.names[place][0]] = saved, policy
                if place not in check.wanted or self._name in check.excused:
                    continue
            asked = {}
            for name, part in played.items():
                *first, latest = self._seen[id(part)].values()
                whole = [latest] if latest.rows >= rows and all(map(latest.is_like, first)) else [*first, latest]
                own = [question.thinned(rows // len(whole)) for question in whole]
                asked[name] = given.get((place, name), own)
                found = answers(part, asked[name], check.seed, check.exploration)
                if any(isinstance(one, str) for one in found):  # It may take only as many rows as it plays with.
                    own, asked[name] = whole, given.get((place, name), whole)
                    found = answers(part, asked[name], check.seed, check.exploration)
                report.questions[place, name], report.answers[place, name] = own, found
            if not is_same and not _has_forgotten(saved, policy, asked, check):
                report.changed = place
        self._loaded, self._seen = [], {}
        return TensorPickler.dumps(report)


def _has_forgotten(saved: SavedPolicy, played: Any, asked: dict[Any, list[Question]], check: CheckRequest) -> bool:
    """Whether a copy that played a batch is like a new one, once both were `asked`. A last output is forgotten so."""
    new = saved.copy()
    for name, questions in asked.items():
        answers(parts_of(new)[name], questions, check.seed, check.exploration)
    found = digest(played, saved.with_own_code)
    return found is not None and found == digest(new, saved.with_own_code)


@dataclass
class _Record:
    """What the parent knows of one policy."""

    saved: SavedPolicy
    questions: dict[Any, list[Question]]  # The latest, for each of its parts.
    has_passed: bool = False
    proof: object = None  # What `_proof` gave when the policy was last seen to equal `saved`.


class CopyChecker:
    """Packs one collector's policies, and refuses a batch that they would have played otherwise.

    Attributes:
        must_wait: The originals cannot answer before a batch has given questions, so they must not change until then.
    """

    def __init__(self, env_device: torch.device, exploration: InteractionType, lags: bool, board: Board | None) -> None:
        self._env_device, self._exploration, self._lags, self.must_wait = env_device, exploration, lags, lags
        self._records: dict[int, _Record] = {}  # By the policy's id. One that reuses an id differs in bytes or seal.
        self._turn, self._board = 0, board
        self._excused: set[str] = set()

    def pack(self, policies: list[Any]) -> list[tuple[str, bytes]]:
        """Each policy as it is now: a name that changes with it, and its bytes.

        The first is the one that learns. If memory is shared, it is posted on the board, and its bytes here are empty.
        """
        records, digests = {}, dict[Any, bytes | None]()
        for policy in {id(policy): policy for policy in policies}.values():
            record = self._records.get(id(policy))
            if record is None or record.proof is None or record.proof != _proof(policy, record.saved, digests):
                in_file = self._board is not None and policy is policies[0]
                saved = SavedPolicy.of(policy, record.saved if record else None, in_file)
                if record is None or record.saved is not saved:
                    record = _Record(saved, record.questions if record else {})
                record.proof = _proof(policy, saved, digests)
            records[id(policy)] = record
        self._records, all_saved = records, [records[id(policy)].saved for policy in policies]
        if self._board is not None and isinstance(first := all_saved[0].data, MemoryFile):
            self._board.post([all_saved[0].name], [first.descriptor], topic="policy")
        return [(saved.name, saved.data if isinstance(saved.data, bytes) else b"") for saved in all_saved]

    def start_check(self, policies: list[Any], seed: int) -> tuple[CheckRequest, Callable[[list[bytes]], None]]:
        """The check for the policies that were just packed, and what judges the workers' reports on it."""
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
        names = [(record.saved.name, record.saved.with_own_code) for record in records]
        board = self._board.number if self._board else None
        excused = self._excused if len(policies) == 1 else set()  # Any worker may be the only one to play an opponent.
        check = CheckRequest(seed, self._exploration, names, board, wanted, excused, TensorPickler.dumps(given))
        return check, functools.partial(self._judge, policies, records, known, seed)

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
        # The next batch needs only one, unless some workers play parts that others do not.
        is_alike = all(report.played == reports[0].played for report in reports)
        self._excused = {report.worker for report in reports if is_alike and report is not reports[first]}
        for part, report in speakers.items():
            policy, record, questions = policies[part[0]], records[part[0]], report.questions[part]
            record.questions[part[1]] = questions
            if part not in known and parts_of(policy).get(part[1]) is None:
                continue
            original, same_device = known.get(part) or self._ask(policy, record, part, questions, seed)
            problem = difference(original, report.answers[part], same_device)
            if problem and (part in known or record.saved.holds(policy)):  # Otherwise it was changed meanwhile.
                record.has_passed = False
                raise refusal(
                    f"answers otherwise in a worker than here{_which(part[0])}: given the same inputs and seeds, "
                    f"{problem}. It uses something that is not copied, such as the result of a cached function, an "
                    "import inside a function, a variable of an installed package, or the time. Let the policy hold "
                    "that value or name it as a global, or leave policy_in_workers out"
                )
            record.has_passed, record.proof = not problem, None if problem else record.proof
        self.must_wait = False

    def _ask(
        self, policy: Any, record: _Record, part: Part, questions: list[Question], seed: int
    ) -> tuple[list[Answer], bool]:
        """The original's answers, and whether they are the CPU's. If its device is in the way, a copy here answers."""
        original = parts_of(policy)[part[1]]
        device = device_of(original, self._env_device)
        if (found := answers_of_original(original, questions, seed, self._exploration, device)) is not None:
            return found, device == CPU
        copy = parts_of(record.saved.copy())[part[1]]
        return answers(copy, questions, seed, self._exploration), True


def _proof(policy: Any, saved: SavedPolicy, digests: dict[Any, bytes | None]) -> object:
    """A value that is the same only while a policy is, or None if only its bytes can tell.

    A sealed copy can change only through the code that it shares. Most share the same, so `digests` keeps those.
    """
    if (seal := seal_of(policy)) is None:
        return None
    if (key := (saved.with_own_code, *map(id, saved.code))) not in digests:
        digests[key] = digest(saved.code, saved.with_own_code)
    return digests[key] and (seal, digests[key])


def _which(place: int) -> str:
    return " (it is one of the league's opponents)" if place else ""
