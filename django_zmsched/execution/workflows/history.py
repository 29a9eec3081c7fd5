"""Tells which of the recorded calls a call is, and in which order they were answered.

A call is found by its name. The uses of one name are told apart by their branch, and within a
branch by their order. A name that one branch alone has used may move to another, as when a deploy
starts the tasks in another order.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from functools import cached_property
from operator import attrgetter

from ...store.records import Call, Record
from .tasks import Branch


class Ambiguous(Exception):
    """A recorded call may or may not be the one that is being made."""


class History:
    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.records = {record[:2]: record for record in sorted(records, key=attrgetter("use"))}
        #: The records that no call of this run has taken yet, by name and then by branch.
        self._left: dict[str, dict[str | None, deque[Record]]] = defaultdict(dict)
        for record in self.records.values():
            self._left[record.name].setdefault(record.branch, deque()).append(record)
        self._taken: set[tuple[str, int]] = set()
        self._last_use: Counter[str] = Counter()
        #: For each name, the branches that have recorded it, and those that call it in this run.
        self._recorders = {name: left.keys() - {None} for name, left in self._left.items()}
        self._callers: dict[str, set[str]] = defaultdict(set)
        #: Maps a name and its new caller to the branch that had it, under which it stays recorded.
        self._moved: dict[tuple[str, str], str] = {}
        self._given_away: set[tuple[str, str]] = set()
        #: The branches that have asked for a call that they had not recorded.
        self._diverged: set[str] = set()
        #: For each branch, the latest turn among its calls in this run.
        self._latest: dict[str, tuple[float, int]] = defaultdict(lambda: (0, 0))

    def identify(self, kind: str, name: str, branch: Branch | None, *, settled: bool) -> Call:
        """Return the call with the number of its use. If `settled`, no branch will ask first."""
        caller = branch.id if branch else ""
        if (name, caller) in self._given_away:
            raise Ambiguous
        self._callers[name].add(caller)
        label = self._moved.get((name, caller), caller)
        if (record := self._take(name, label)) is None:
            self._diverged.add(caller)
            former = self._former_owner(name, branch, settled) if self._left.get(name) else None
            if former is not None:
                label = self._moved[name, caller] = former
                self._given_away.add((name, former))
                record = self._take(name, label)
        self._latest[caller] = max(self._latest[caller], record.turn if record else (math.inf, 0))
        return Call(name, record.use if record else self._free_use(name), kind, label)

    def _take(self, name: str, label: str) -> Record | None:
        left = self._left.get(name, {})
        owners = [each for each in (label, None) if each in left]
        if not owners:
            return None
        owner = min(owners, key=lambda each: left[each][0].use)
        record = left[owner].popleft()
        if not left[owner]:
            del left[owner]
        self._taken.add(record[:2])
        return record

    def _free_use(self, name: str) -> int:
        use = self._last_use[name] + 1
        while (name, use) in self.records:
            use += 1
        self._last_use[name] = use
        return use

    def _former_owner(self, name: str, branch: Branch | None, settled: bool) -> str | None:
        """Return the branch under which this call was recorded, or None if the call is new."""
        labels = [label or "" for label in self._left[name]]
        owners = [branch.family.find(label) if branch else None for label in labels]
        records = next(iter(self._left[name].values()))
        if len(self._recorders[name]) > 1 or len(self._callers[name]) > 1:
            if all(owners):
                return None
        elif settled and self._has_moved(records[0], owners[0], branch):
            return labels[0]
        raise Ambiguous

    def _has_moved(self, record: Record, owner: Branch | None, caller: Branch | None) -> bool:
        """Whether a recorded call now belongs to `caller`, rather than to an owner that is late."""
        if owner is None or caller is None or owner.has_returned or caller.descends_from(owner):
            return True
        # A caller that is past the record's turn makes a new call, unless a deploy reordered them.
        if self._latest[caller.id] > record.turn:
            return False
        return owner.id in self._diverged or any(caller.id in left for left in self._left.values())

    @cached_property
    def _answers(self) -> deque[Record]:
        finished = (record for record in self.records.values() if record.point.finished)
        return deque(sorted(finished, key=attrgetter("turn")))

    def next_turn(self) -> tuple[int, int] | None:
        """Return the turn of the earliest answer that no call of this run has asked for."""
        while self._answers and self._answers[0][:2] in self._taken:
            self._answers.popleft()
        return self._answers[0].turn if self._answers else None

    def skip_to(self, turn: tuple[int, int]) -> None:
        """Stop expecting calls for the answers before `turn`. A deploy may have dropped them."""
        while self._answers and self._answers[0].turn < turn:
            self._answers.popleft()
